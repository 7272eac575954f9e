"""A rank's tasks that move variables: receiving the kernel's, and sending its own."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nbaccel._runtime import recovery, wrappers
from nbaccel._serialization import fingerprints
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.process_state import ProcessState
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.rank import Rank
from nbaccel.magics._tasks.merging import Received


@dataclass(frozen=True)
class Follow:
    """Take over the kernel's environment, search path, settings and changes to modules."""

    process_state: ProcessState
    reloaded: frozenset[str]

    def run(self, rank: Rank, /) -> None:
        rank.follow(self.process_state, self.reloaded)


@dataclass(frozen=True)
class Receive:
    payload: Payload
    names: tuple[str, ...]
    referred: frozenset[int]

    def run(self, rank: Rank, /) -> frozenset[int]:
        """Returns the tokens that it lacks. If there are any, nothing has been done."""
        held = {token: rank.shared[token] for token in self.referred if token in rank.shared}
        if lacking := self.referred - held.keys():
            return lacking
        rank.modules.refresh()
        values, entered = rank.unpack(self.payload)
        rank.namespace.update(zip(self.names, values, strict=True))
        rank.own(Received).note(entered)
        rank.shared.release_all_but(set(map(id, rank.namespace.values())))
        return frozenset()


@dataclass(frozen=True)
class ListNames:
    def run(self, rank: Rank, /) -> list[str]:
        return [name for name in rank.namespace if isinstance(name, str)]


@dataclass(frozen=True)
class ForgetKernel:
    """Another kernel has attached, which shares no object with the rank yet."""

    def run(self, rank: Rank, /) -> list[str]:
        rank.shared = SharedObjects(rank.shared.shares_files)
        rank.kept.pop(Received, None)
        return ListNames().run(rank)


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
                rank.own(Received).note([value] * self.wanted)
        packer.add_variables(values)
        return packer.finish() if self.wanted else None


@dataclass(frozen=True)
class _WithAttributes:
    """A class of the kernel's is sent by reference, so one that holds settings needs this."""

    kind: type

    def __reduce__(self) -> Any:
        fields = (
            fingerprints.class_attributes(self.kind) if self.kind.__module__ == "__main__" else {}
        )
        data = {k: v for k, v in fields.items() if k[0] != "_" and not hasattr(v, "__get__")}
        return _edited, (self.kind, {} if issubclass(self.kind, enum.Enum) else data)


def _edited(kind: type, changed: Mapping[str, Any]) -> type:
    for name, value in changed.items():
        setattr(kind, name, value)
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
