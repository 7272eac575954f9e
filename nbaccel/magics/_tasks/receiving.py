"""A rank's tasks that move variables: receiving the kernel's, and sending its own."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbaccel._runtime import recovery, wrappers
from nbaccel._serialization import unpacking
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.process_state import ProcessState
from nbaccel._worker.rank import Rank
from nbaccel.magics import _fingerprints


@dataclass(frozen=True)
class Change:
    """To one variable. The payload holds a value for each of `keys`, or else the whole value."""

    name: str
    keys: tuple[Any, ...] | None = None
    removed: tuple[Any, ...] = ()
    into: int | None = None
    """The token of the rank's copy, which others may refer to, and which takes the new contents."""


@dataclass(frozen=True)
class Follow:
    """Take over the kernel's environment, search path and settings."""

    process_state: ProcessState

    def run(self, rank: Rank, /) -> None:
        rank.follow(self.process_state)


@dataclass(frozen=True)
class Receive:
    payload: Payload
    changes: tuple[Change, ...]
    referred: frozenset[int]

    def run(self, rank: Rank, /) -> frozenset[int]:
        """Returns the tokens that it lacks. If there are any, nothing has been done."""
        held = {token: rank.shared[token] for token in self.referred if token in rank.shared}
        if lacking := self.referred - held.keys():
            return lacking
        tokens = [change.into for change in self.changes if change.into is not None]
        old = {token: rank.shared[token] for token in tokens if token in rank.shared}
        values = iter(rank.unpack(self.payload)[0])
        for change in self.changes:
            if change.keys is not None:
                changed = {key: next(values) for key in change.keys}
                _edit(rank.namespace.get(change.name), changed, change.removed)
                continue
            value = next(values)
            if change.into in old and _refill(old[change.into], value):
                rank.shared.add(change.into, value := old[change.into])
            rank.namespace[change.name] = value
        rank.shared.release_all_but(set(map(id, rank.namespace.values())))
        return frozenset()


def update_tensor(token: int, data: torch.Tensor | None, requires_grad: bool) -> Any:
    tensor = unpacking.held(token)
    if data is not None:
        tensor.data = data.to(tensor.device)
    return tensor.requires_grad_(requires_grad)


def update_layer(layer: torch.nn.Module, state: Mapping[str, Any]) -> None:
    for name, part in state.items():
        if not name.endswith("_hooks") or part:  # the rank may have hooks of its own
            vars(layer)[name] = part


def _edit(target: Any, changed: Mapping[Any, Any], removed: tuple[Any, ...]) -> None:
    if isinstance(target, type):
        for key, value in changed.items():
            setattr(target, key, value)
        for key in set(removed) & vars(target).keys():
            delattr(target, key)
        return
    fields = target if isinstance(target, dict) else getattr(target, "__dict__", {})
    for key, value in changed.items():
        fields[key] = value
    for key in removed:
        fields.pop(key, None)


def _refill(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, if it can take them."""
    if old is new or type(old) is not type(new):
        return False
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if not old.flags.writeable:
            return False
        old[...] = new
    elif _fingerprints.has_own_state(type(old)) and hasattr(old, "__setstate__"):
        if isinstance(old, torch.nn.Module):
            return False
        old.__setstate__(new.__getstate__())
    else:
        return False
    return True


@dataclass(frozen=True)
class ListNames:
    def run(self, rank: Rank, /) -> list[str]:
        return [name for name in rank.namespace if isinstance(name, str)]


@dataclass(frozen=True)
class PackVariables:
    """Pack variables for the kernel, with the parts that they share still shared."""

    names: tuple[str, ...]
    wanted: bool
    among_others: bool

    def run(self, rank: Rank, /) -> Payload | None:
        # Making a sharded model whole takes every rank.
        if not (self.wanted or recovery.strategies_that_cannot_regroup()):
            return None
        packer = ToKernel(rank.shared)
        values = {name: rank.namespace[name] for name in self.names if name in rank.namespace}
        for name, value in values.items():
            if isinstance(value, type) and not self.among_others:
                values[name] = _WithAttributes(value)
        packer.add_variables(values)
        return packer.finish() if self.wanted else None


@dataclass(frozen=True)
class _WithAttributes:
    """A class of the kernel's is sent by reference, so one that holds settings needs this."""

    kind: type

    def __reduce__(self) -> Any:
        fields = _fingerprints.fields(self.kind) or {}
        data = {k: v for k, v in fields.items() if k[0] != "_" and not hasattr(v, "__get__")}
        return _edited, (self.kind, {} if issubclass(self.kind, enum.Enum) else data)


def _edited(kind: type, changed: Mapping[str, Any]) -> type:
    _edit(kind, changed, ())
    return kind


@dataclass(frozen=True)
class Match:
    """Share a pulled model's parameters by reference, for an optimizer built in the kernel."""

    tokens: Mapping[str, Mapping[str, int]]

    def run(self, rank: Rank, /) -> None:
        for name, tokens in self.tokens.items():
            model = rank.namespace.get(name)
            if isinstance(model, torch.nn.Module) and not recovery.strategies_that_cannot_regroup():
                for path, parameter in wrappers.plain(model).named_parameters():
                    if path in tokens:
                        rank.shared.add(tokens[path], parameter)
