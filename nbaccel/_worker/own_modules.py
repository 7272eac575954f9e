"""Keeps the user's modules, in a rank, as their files and the kernel's changes make them."""

import importlib
import pickle
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from nbaccel._runtime.events import Note, emit
from nbaccel._serialization import edits, imports
from nbaccel._serialization.fingerprints import Path
from nbaccel._serialization.overrides import Overrides, Place
from nbaccel._worker.patches import hosting, import_hooks

_ABSENT = object()


class OwnModules:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self.wanted: Mapping[Place, bytes | None] = {}
        self._applied: dict[Place, tuple[bytes | None, Any]] = {}
        """Each override, and the value that it has replaced."""
        self._checked: set[str] = set()

    def follow(self, overrides: Overrides, reloaded: Collection[str] = ()) -> None:
        """Take the kernel's changes. `reloaded` are the modules that it has reloaded."""
        self.wanted = overrides.values
        for name in overrides.unsure.keys() - self._checked if self._speaks else ():
            self._checked.add(name)
            if name not in sys.modules:
                import_hooks.after_import(
                    name, partial(_mention_differences, dict(overrides.unsure[name]))
                )
        self._reload(reloaded)
        self._apply()

    def refresh(self) -> None:
        """Reload the modules whose files have been edited."""
        if hosting.sources_read and self._reload(()):
            self._apply()

    def is_current(self, name: str) -> bool:
        """Whether the module has been imported, from its file as that is now."""
        _, time = hosting.sources_read.get(name, ("", None))
        return name in sys.modules and imports.file_time(sys.modules[name]) == time

    def _reload(self, also: Collection[str]) -> bool:
        read = {
            name: time
            for name, (file, time) in list(hosting.sources_read.items())
            if getattr(sys.modules.get(name), "__file__", None) == file
        }
        stale = {
            n
            for n, t in read.items()
            if n in also or imports.file_time(sys.modules[n]) not in (0, t)
        }
        # In the order in which their imports ended, so that each comes after those that it uses.
        order = [name for name in list(sys.modules) if name in read] if stale else []
        for name in order:
            if name in stale or _imports_any(sys.modules[name], stale):
                stale.add(name)
                try:
                    _reload(sys.modules[name])
                except BaseException:
                    # So that the next cell tries again, in the same order.
                    hosting.sources_read.update(
                        {n: (hosting.sources_read[n][0], -1) for n in stale}
                    )
                    sys.modules.update({n: sys.modules.pop(n) for n in order})
                    raise
                self._applied = {at: each for at, each in self._applied.items() if at[0] != name}
        return bool(stale)

    def _apply(self) -> None:
        for place, (data, replaced) in reversed(list(self._applied.items())):
            if self.wanted.get(place, _ABSENT) != data:
                del self._applied[place]
                with suppress(Exception):
                    _put(sys.modules[place[0]], place[1], replaced)
        for (name, path), data in self.wanted.items():
            if (name, path) in self._applied:
                continue
            try:
                module, replaced = importlib.import_module(name), _ABSENT
            except Exception:  # the code that needs the module will say so
                continue
            with suppress(LookupError, AttributeError):
                replaced = edits.look_up(module, path)
            self._applied[name, path] = data, replaced
            try:
                _put(module, path, _ABSENT if data is None else pickle.loads(data))
            except Exception as error:
                emit(
                    Note(
                        f"The kernel's change to `{edits.spell(name, path)}` could not be made in "
                        f"the ranks ({type(error).__name__}: {error}). "
                        "They have what the file gives."
                    )
                )


def _put(module: ModuleType, path: Path, value: Any) -> None:
    edits.apply(module, path, "remove" if value is _ABSENT else "set", value)


def _mention_differences(unsure: dict[Path, str], module: ModuleType) -> None:
    names = []
    for path, text in unsure.items():
        with suppress(Exception):
            if imports.show(edits.look_up(module, path)) != text:
                names.append(f"`{edits.spell(module.__name__, path)}`")
    unsure.clear()  # a reload may bring an edit
    if names:
        emit(
            Note(
                f"The ranks' {', '.join(names[:5])} is not the kernel's, but what the file gives. "
                f"`{module.__name__}` was imported before nbaccel, which cannot tell whether you "
                "have assigned it. Import nbaccel first."
            )
        )


def _imports_any(module: ModuleType, names: Collection[str]) -> bool:
    """Whether its top level names one of these modules, and so may hold values taken from it."""
    loader: Any = module.__loader__
    package = module.__name__.partition(".")[0]
    try:
        mentioned = loader.get_code(module.__name__).co_names
    except OSError:  # Its file is gone, as those that torch generates soon are.
        return False
    return any(
        name in mentioned
        or (
            package in (name.partition(".")[0], *mentioned) and name.rpartition(".")[2] in mentioned
        )
        for name in names
    )


def _reload(module: ModuleType) -> None:
    from IPython.extensions.autoreload import superreload

    name = module.__name__
    submodules = {
        k: v for k, v in vars(module).items() if sys.modules.get(f"{name}.{k}", _ABSENT) is v
    }
    try:
        superreload(module)  # which also renews the functions and classes that were taken from it
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        del hosting.sources_read[name]  # it was loaded from a path of the user's choosing
    vars(module).update({**submodules, **vars(module)})
