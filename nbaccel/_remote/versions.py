"""Compares what another machine has installed with what the kernel has."""

import functools
import importlib.metadata
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from nbaccel._remote import greeting
from nbaccel._runtime import sources
from nbaccel.errors import ConfigError

PACKAGE = Path(__file__).parents[1]
NEEDED = (
    *("torch", "charset-normalizer", "click", "cloudpickle", "ipython", "numpy", "psutil"),
    *("PyYAML", "safetensors", "tblib", "tqdm", "xxhash"),
)
_PICKLED_ALIKE = {"torch": 2, "cloudpickle": 2, "numpy": 1}
"""How many leading parts of the version must agree."""

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Remedy:
    """Spells commands that the user can type on the kernel's machine."""

    python: str
    """The other machine's, as a word of its shell."""
    ssh: Sequence[str] = ()
    """What runs a line there, unless its files are the same as here."""

    def there(self, line: str) -> str:
        return shlex.join([*self.ssh, line]) if self.ssh else line


@functools.cache
def files() -> list[str]:
    return sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))


@functools.cache
def ours() -> Facts:
    return greeting.describe(files(), list(NEEDED))


def in_use() -> list[str]:
    """The installed packages of which the notebook's variables are modules, classes or objects."""
    names = set()
    for value in list(vars(sys.modules["__main__"]).values()):
        owner = value if issubclass(type(value), type | FunctionType | ModuleType) else type(value)
        name = owner.__name__ if issubclass(type(owner), ModuleType) else owner.__module__
        names.add(str(name).partition(".")[0])
    installed = sources.package_folders()
    return sorted(
        name
        for name in names - {"nbaccel", "IPython", "ipykernel", *NEEDED}
        if str(getattr(sys.modules.get(name), "__file__", "")).startswith(installed)
    )


def obstacles(theirs: Facts, remedy: Remedy) -> list[str]:
    """Why pickles cannot pass between here and there, each with what to do about it."""
    here = ours()
    if theirs["python"] != here["python"]:
        create = f"python{here['python']} -m venv ~/nbaccel-venv"
        return [
            f"It has Python {theirs['python']}, and the kernel has {here['python']}. Name another "
            f"with python=, such as the one that this makes:\n  {remedy.there(create)}"
        ]
    found = []
    wrong = [
        name
        for name in NEEDED
        if not (version := theirs["libraries"][name])
        or not _agree(version, here["libraries"][name] or version, _PICKLED_ALIKE.get(name, 0))
    ]
    if wrong:
        found.append(_describe(wrong, theirs["libraries"], remedy))
    if theirs["nbaccel"] != here["nbaccel"]:
        what = "another version of nbaccel than the kernel" if theirs["nbaccel"] else "no nbaccel"
        found.append(f"It has {what}. This gives it the kernel's:\n  {_copy(theirs, remedy)}")
    return found


def require_like(kernels: Facts, this: str) -> None:
    """On a machine that the kernel cannot ask beforehand, and that has been sent nbaccel."""
    here = {"Python": ours()["python"], **ours()["libraries"]}
    there = {"Python": kernels["python"], **kernels["libraries"]}
    parts = {"Python": 2, **_PICKLED_ALIKE}
    if wrong := [name for name in parts if not _agree(here[name], there[name], parts[name])]:
        facts = ", ".join(
            f"{name} {here[name]} where the kernel has {there[name]}" for name in wrong
        )
        pins = [f"{name}=={there[name].partition('+')[0]}" for name in wrong if name != "Python"]
        remedy = "another image_uri" if "Python" in wrong else f"requirements={pins!r}"
        raise ConfigError(f"{this} has {facts}. Give {remedy}.")


def doubts(theirs: Facts, remedy: Remedy) -> str:
    """Of the libraries that both have. One that is missing is named by the import that needs it."""
    differing = [
        name
        for name, version in theirs["libraries"].items()
        if name not in NEEDED and version
        if not _agree(version, greeting.version(name) or version, 2)
    ]
    return _describe(differing, theirs["libraries"], remedy) if differing else ""


def _agree(one: str, other: str, parts: int) -> bool:
    return one.split(".")[:parts] == other.split(".")[:parts]


def _describe(names: Sequence[str], theirs: Mapping[str, str | None], remedy: Remedy) -> str:
    # What follows a plus names the build, as in 2.8.0+cpu, and each machine has its own.
    wanted = {name: (greeting.version(name) or "").partition("+")[0] for name in names}
    facts = ", ".join(
        f"{name} {theirs[name]} where the kernel has {wanted[name]}"
        if theirs[name]
        else f"no {name}"
        for name in names
    )
    pins = shlex.join(f"{name}=={v}" if v else name for name, v in wanted.items())
    command = remedy.there(f"{remedy.python} -m pip install {pins}")
    return f"It has {facts}. This mends it:\n  {command}"


def _copy(theirs: Facts, remedy: Remedy) -> str:
    with suppress(importlib.metadata.PackageNotFoundError, ValueError, KeyError):
        recorded = importlib.metadata.distribution("nbaccel").read_text("direct_url.json")
        origin = json.loads(recorded or "")
        url = f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
        install = shlex.join(["-m", "pip", "install", "--force-reinstall", "--no-deps", url])
        return remedy.there(f"{remedy.python} {install}")
    pack = shlex.join(["tar", "-C", str(PACKAGE.parent), "-cf", "-", "nbaccel"])
    return f"{pack} | {remedy.there(shlex.join(['tar', '-C', theirs['site'], '-xf', '-']))}"
