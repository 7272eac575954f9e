"""The classes and functions that this kernel has in common with a run's ranks."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbaccel._runs.folder import RunFolder
from nbaccel._serialization.packing import ToRanks
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects


@dataclass
class References:
    """One run's shared definitions: those that this kernel launched it with, or got in results."""

    shared: SharedObjects = field(default_factory=SharedObjects)
    maybe_unsent: set[int] = field(default_factory=set)
    """The tokens that were made for a call, which may have been called off."""

    def pack(self, function: Callable[..., Any], ranks: int) -> Payload:
        before = self.shared.definitions()
        packer = _ForCall(self.shared, before - self.maybe_unsent, ranks)
        packer.add("function", function)
        payload = packer.finish()
        self.maybe_unsent |= self.shared.definitions() - before
        return payload


class _ForCall(ToRanks):
    """A class that the ranks have goes by reference: by value it would replace their methods."""

    def __init__(self, shared: SharedObjects, in_ranks: frozenset[int], ranks: int) -> None:
        super().__init__(vars(sys.modules["__main__"]), shared, ranks)
        self._in_ranks = in_ranks

    def persistent_id(self, value: Any) -> int | None:
        token = self.shared.token(value) if issubclass(type(value), type) else None
        return token if token in self._in_ranks else None


_by_run: dict[str, References] = {}


def remember(folder: RunFolder, shared: SharedObjects) -> None:
    own = SharedObjects(shared.shares_files)  # The runs of a `map` have different ranks.
    for token in shared.definitions():
        own.add(token, shared[token])
    _by_run[folder.description.id] = References(own)


def of(folder: RunFolder) -> References:
    return _by_run.setdefault(
        folder.description.id, References(SharedObjects(not folder.way.exists()))
    )


def forget(folder: RunFolder) -> None:
    _by_run.pop(folder.description.id, None)
