"""What each side remembers of an object that both have, to tell later whether it has changed."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbaccel._libraries import registry as libraries
from nbaccel._runtime import wrappers
from nbaccel._serialization import fingerprints
from nbaccel._serialization.fingerprints import Fingerprint
from nbaccel._serialization.shared_objects import SharedObjects, is_definition

# These have a record of their own wherever they are found. A plain tensor does not, since moving
# a model to a device replaces its buffers.
APART = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, torch.utils.data.Dataset)


@dataclass(frozen=True, eq=False)
class Record:
    fingerprint: Fingerprint
    holds: frozenset[int]
    """The tokens of the shared objects inside it."""
    addresses: frozenset[int]
    """Of the objects and the memory that the fingerprint covers."""


class Recorder(fingerprints.Reader):
    def __init__(self, shared: SharedObjects) -> None:
        super().__init__()
        self._shared = shared
        self._holds: set[int] = set()
        self._addresses: set[int] = set()

    def record(self, value: Any) -> Record:
        self._holds, self._addresses = set(), {id(value), memory_of(value)}
        fingerprint = Fingerprint("live") if libraries.stays_in_kernel(value) else self.take(value)
        return Record(fingerprint, frozenset(self._holds), frozenset(self._addresses - {0}))

    def label(self, value: Any) -> Hashable:
        if libraries.stays_in_kernel(value):
            return "live", id(value)
        is_apart = is_definition(value) or issubclass(type(value), APART)
        token = self._shared.token(value)
        # Preparing a scheduler, say, may leave a wrapper where its optimizer was.
        if token is None and issubclass(type(value), APART):
            token = self._shared.token(wrappers.plain(value))
        if token is not None:
            self._holds.add(token)
            if is_apart:
                return "shared", token
        if not (is_apart or type(value) is tuple):
            self._addresses.update((id(value), memory_of(value)))
        return None


def memory_of(value: Any) -> int:
    """An address that a tensor or an array has in common with its views; otherwise 0."""
    if type(value) is np.ndarray:
        while isinstance(value.base, np.ndarray):
            value = value.base
        return int(value.ctypes.data)
    if not issubclass(type(value), torch.Tensor):
        return 0
    has_address = fingerprints.is_dense(value) and (value.is_cpu or value.is_cuda)
    return int(value.untyped_storage().data_ptr()) if has_address else 0


def with_parts(tokens: Iterable[int | None], record: Callable[[int], Record | None]) -> list[int]:
    """Those of `tokens` that have a record, and the tokens inside them, at any depth."""
    found, waiting = dict[int, None](), [token for token in tokens if token is not None]
    for token in waiting:
        if token not in found and (each := record(token)) is not None:
            found[token] = None
            waiting += each.holds
    return list(found)


def summary(value: Any) -> int:
    """Equal, as a rule, for equal values in two processes."""
    return fingerprints.Reader().take(wrappers.plain(value)).summary()
