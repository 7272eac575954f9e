"""Sorts this process's modules into installed ones, which may be preloaded, and the user's own."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType

from nbaccel._runtime import sources

# What runs a kernel or its tests, and libraries whose native threads or devices forbid a fork.
_NEVER_PRELOADED = (
    *("IPython", "ipykernel", "jupyter", "comm.", "zmq", "tornado", "jedi", "parso"),
    *("debugpy", "_pydev", "pydev", "google.colab", "kaggle", "papermill", "__editable__"),
    *("pytest", "_pytest", "xdist", "execnet", "hypothesis", "_hypothesis", "playwright"),
    *("pip.", "setuptools", "_distutils_hack", "pkg_resources", "coverage"),
    *("torch_xla", "_XLAC", "libtpu", "tensorflow", "jax", "deepspeed"),
)


@dataclass
class Inventory:
    installed: list[str] = field(default_factory=list)
    """In the order in which their imports ended."""
    own: dict[str, str] = field(default_factory=dict)
    """The file of each module that is not installed."""


_seen: set[str] = set()
_inventory = Inventory()


def take() -> Inventory:
    """The modules imported so far. Only those that are new since the last call cost anything."""
    if not sys.modules.keys() <= _seen:
        for name, file in files_of([name for name in list(sys.modules) if name not in _seen]):
            if not sources.is_library(file):
                _inventory.own[name] = file
            elif file.startswith(sources.package_folders()) and not (
                sources.is_ours(file) or f"{name}.".startswith(_NEVER_PRELOADED)
            ):
                _inventory.installed.append(name)
        _seen.update(list(sys.modules))
    return _inventory


def adopt(installed: list[str]) -> None:
    """In an agent: have its fork server import what a kernel on another machine has."""
    take().installed += installed


def files_of(names: list[str]) -> Iterator[tuple[str, str]]:
    """The file of each of `names` that was imported from one, without waking lazy modules."""
    for name in names:
        module = sys.modules.get(name)
        if issubclass(type(module), ModuleType) and name != "__main__":
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if getattr(spec, "name", None) == name and getattr(spec, "has_location", False):
                yield name, spec.origin
