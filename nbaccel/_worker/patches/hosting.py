"""Patches imports and pickling in a rank, for the user's modules and for spawned children."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, TextIO

import cloudpickle

from nbaccel._runtime import sources
from nbaccel._serialization import inventory
from nbaccel._serialization.functions import is_local
from nbaccel._serialization.shared_objects import is_definition

sources_read: dict[str, tuple[str, int]] = {}
"""For each of the user's modules, its file, and the time that this had when it was imported."""


def prefer_own_modules(files: Mapping[str, str]) -> None:
    """Forget each preloaded module whose name, in the kernel, means a file of the user's."""
    for name, file in list(inventory.files_of(list(files))):
        if file != files[name]:
            for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                del sys.modules[loaded]


def see_every_edit() -> None:
    """Python trusts cached bytecode if an edit kept the file's size and its time in seconds."""
    plain = SourceFileLoader.path_stats
    sources.package_folders()  # now, since finding them may import a module

    def path_stats(loader: SourceFileLoader, path: str) -> Any:
        if not sources.is_library(path):
            with suppress(OSError, NotImplementedError):
                sources_read[loader.name] = path, os.stat(path).st_mtime_ns
                cached = cache_from_source(path)
                if os.stat(cached).st_mtime_ns <= os.stat(path).st_mtime_ns:
                    os.unlink(cached)
        return plain(loader, path)

    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign,assignment]


def send_definitions_to_spawned_children() -> None:
    """A spawned DataLoader worker has no `__main__` in which to look a cell's class up."""

    def by_value(_pickler: ForkingPickler, value: Any) -> Any:
        # A script's children import it again, as under plain Python.
        is_script = hasattr(sys.modules["__main__"], "__file__")
        if not is_script and is_definition(value) and get_spawning_popen() and is_local(value):
            pickler = _Collector(buffer := io.BytesIO())
            pickler.dump(value)
            pickler.dump(list(pickler.definitions))
            return _define, (buffer.getvalue(),)
        return NotImplemented

    ForkingPickler.reducer_override = by_value  # type: ignore[method-assign,assignment]


class _Collector(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            self.definitions.append(value)
        return super().reducer_override(value)


def _define(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    definition = unpickler.load()
    name_in_main(unpickler.load(), vars(sys.modules["__main__"]))  # a batch has to be pickled back
    return definition


def name_in_main(values: Iterable[Any], namespace: dict[str, Any]) -> None:
    """Plain `pickle`, as in `torch.save(model)`, finds a cell's class by its name in `__main__`."""
    for value in values:
        is_a_cells = is_definition(value) and value.__module__ == "__main__"
        if is_a_cells and value.__qualname__.isidentifier():
            namespace.setdefault(value.__qualname__, value)


class StreamByThread:
    """`sys.stdout` or `sys.stderr` of a process whose ranks are threads."""

    def __init__(self, default: TextIO) -> None:
        self._default, self._own = default, threading.local()

    def use(self, descriptor: int) -> None:
        self._own.stream = open(  # noqa: SIM115
            descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace"
        )
        self._own.stream.reconfigure(write_through=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self._own, "stream", self._default), name)
