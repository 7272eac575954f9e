"""A rank's tasks that merge the kernel's changes in place with its own."""

import gc
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any, Literal

import torch

from nbaccel._runtime import recovery, sources, torch_compat, wrappers
from nbaccel._serialization import edits, fingerprints, functions, overrides
from nbaccel._serialization.fingerprints import ATOMS, Action, Path
from nbaccel._serialization.payload import Payload
from nbaccel._worker.rank import Rank
from nbaccel.magics import _records
from nbaccel.magics._records import Record, Recorder

_MOST_OBJECTS = 200_000

Holder = Literal["kernel", "ranks"]


class Received:
    """How each shared object stood when it last agreed with the kernel's."""

    def __init__(self, rank: Rank) -> None:
        self._shared = rank.shared
        self.records: dict[int, Record] = {}

    def note(self, values: Iterable[Any]) -> None:
        self.records = {t: record for t, record in self.records.items() if t in self._shared}
        recorder = Recorder(self._shared)
        for value in values:
            if (token := self._shared.token(value)) is not None:
                self.records[token] = recorder.record(value)

    def get(self, token: int) -> Record | None:
        return self.records.get(token) if token in self._shared else None


@dataclass(frozen=True)
class Reach:
    """Find the names and shared objects that a cell can get at, also through the rank's own values.

    The answer is `None` if they lead to too many objects to visit.
    """

    names: frozenset[str]

    def run(self, rank: Rank, /) -> tuple[set[str], set[int]] | None:
        namespace, names = rank.namespace, set(self.names)
        seen, waiting = {id(namespace)}, [namespace[name] for name in names if name in namespace]
        memory, visits = set(), 0
        while waiting:
            if id(value := waiting.pop()) in seen:
                continue
            seen.add(id(value))
            memory.add(_records.memory_of(value))
            if type(value) is FunctionType and value.__globals__ is namespace:
                names |= (used := namespace.keys() & functions.globals_in(value.__code__))
                waiting += [namespace[name] for name in used]
            inside = _inside(value)
            if not ATOMS.issuperset(map(type, inside)):
                waiting += [each for each in inside if type(each) not in ATOMS]
            if len(waiting) + (visits := visits + 1) > _MOST_OBJECTS:
                return None
        seen |= memory
        records = rank.own(Received).records.items()
        return names, {token for token, each in records if not seen.isdisjoint(each.addresses)}


def _inside(value: Any) -> list[Any]:
    """What `value` refers to, short of whole libraries."""
    kind = type(value)
    if kind is FunctionType:
        home = sys.modules.get(value.__module__)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), home]
    if issubclass(kind, ModuleType):
        attributes = object.__getattribute__(value, "__dict__")
        return (
            [v for k, v in attributes.items() if not k.startswith("__")] if _is_own(value) else []
        )
    if issubclass(kind, type):
        is_read = functions.is_local(value) or _is_own(sys.modules.get(value.__module__))
        return [*vars(value).values(), *value.__bases__] if is_read else []
    return [] if kind is FrameType else gc.get_referents(value)


def _is_own(module: object) -> bool:
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return isinstance(file, str) and not sources.is_library(file)


@dataclass(frozen=True)
class Edit:
    token: int
    path: Path
    action: Action
    variable: str
    """A name that leads to the object."""
    is_repeat: bool
    """Whether the object's holder has the same edit, so that the rank need not have the token."""


@dataclass(frozen=True)
class Merge:
    """Make the kernel's edits. The payload holds a value for each."""

    payload: Payload
    edits: tuple[Edit, ...]
    referred: frozenset[int]
    assigned: Mapping[str, int | None]
    """The variables that the rank has assigned since, with the tokens of the kernel's values."""

    def run(self, rank: Rank, /) -> tuple[frozenset[int], dict[Edit, Holder]]:
        """Returns the tokens that it lacks, as `Receive` does, and who won each clash."""
        shared, received = rank.shared, rank.own(Received)
        tokens = {*self.referred, *(edit.token for edit in self.edits)}
        held = {token: shared[token] for token in tokens if token in shared}
        if lacking := self.referred - held.keys():
            return lacking, {}
        rank.modules.refresh()
        values, entered = rank.unpack(self.payload)
        known = {e.token: record for e in self.edits if (record := received.get(e.token))}
        pairs = zip(self.edits, values, strict=True)
        wanted = {edit: v for edit, v in pairs if edit.token in known or not edit.is_repeat}
        recorder = Recorder(shared)
        now = {token: recorder.record(held[token]).fingerprint for token in known}
        clashing = {
            edit
            for edit in wanted
            if edit.token not in known
            or edits.touches(known[edit.token].fingerprint, now[edit.token], edit.path)
        }
        refused = {
            edit.variable
            for edit, value in wanted.items()
            if edit.variable in self.assigned
            and not self._may_take(rank, edit, value, edit in clashing)
        }
        outcomes: dict[Edit, Holder] = {}
        for edit, value in wanted.items():
            if edit.variable in refused or edit.token not in known or not _make(rank, edit, value):
                outcomes[edit] = "ranks"
        recorder = Recorder(shared)
        after = {token: recorder.record(shared[token]) for token in known if token in shared}
        for edit in wanted:
            if edit not in outcomes and (record := after.get(edit.token)):
                if edit in clashing and edits.touches(
                    now[edit.token], record.fingerprint, edit.path
                ):
                    outcomes[edit] = "kernel"
                before = received.records[edit.token].fingerprint
                agreed = edits.graft(before, record.fingerprint, edit.path)
                received.records[edit.token] = Record(agreed, record.holds, record.addresses)
        received.note(entered)
        return frozenset(), outcomes

    def _may_take(self, rank: Rank, edit: Edit, value: Any, clashes: bool) -> bool:
        """Whether a variable that the rank has assigned, as by `prepare`, can still follow."""
        own = wrappers.plain(rank.namespace.get(edit.variable))
        if edit.token not in rank.shared or rank.shared.token(own) != self.assigned[edit.variable]:
            return False
        target = rank.shared[edit.token]
        if isinstance(target, torch.Tensor) and recovery.strategies_that_cannot_regroup():
            return False  # the weights that count are the strategy's shards
        if isinstance(target, torch.nn.Module):
            parameters, _, children = torch_compat.MODULE_TABLES
            if not edit.path or edit.path[0][1] in (parameters, children):
                return False  # DDP and the optimizer would not know of the new weights
        return not clashes or (edit.action == "set" and type(value) in ATOMS)


def _make(rank: Rank, edit: Edit, value: Any) -> bool:
    target = rank.shared[edit.token]
    try:
        if edit.path:
            edits.apply(target, edit.path, edit.action, value)
        elif not edits.refill(target, value):
            names = [name for name, each in rank.namespace.items() if each is target]
            rank.namespace.update(dict.fromkeys(names, value))
            rank.shared.add(edit.token, value)
            return bool(names)
    except Exception:  # the rank has removed the place, or put something else there
        return False
    return True


@dataclass(frozen=True)
class Compare:
    """Say which variables the rank has changed, given the tokens of the kernel's values.

    For one that is not the kernel's object, the answer is its summary.
    """

    tokens: Mapping[str, int | None]

    def run(self, rank: Rank, /) -> dict[str, bool | int]:
        received, recorder = rank.own(Received), Recorder(rank.shared)

        def has_changed(token: int) -> bool:
            before, now = received.records[token], recorder.record(rank.shared[token])
            return any(fingerprints.differences(before.fingerprint, now.fingerprint, False))

        answers: dict[str, bool | int] = {}
        for name in self.tokens.keys() & rank.namespace.keys():
            value, token = wrappers.plain(rank.namespace[name]), self.tokens[name]
            with suppress(RuntimeError):  # its device has faulted
                if token is not None and rank.shared.token(value) == token:
                    parts = _records.with_parts([token], received.get)
                    answers[name] = any(map(has_changed, parts))
                else:
                    answers[name] = _records.summary(value)
        return answers


@dataclass(frozen=True)
class CompareSettings:
    """Say which of these attributes of the user's modules have other values in the rank.

    With each come the kernel's changes to it that the rank has had.
    """

    values: Mapping[tuple[str, str], Any]

    def run(self, rank: Rank, /) -> dict[tuple[str, str], Mapping[overrides.Place, bytes | None]]:
        def differs(own: Any, kernels: Any) -> bool:
            return not overrides.is_plain_data(own) or (
                own != kernels and repr(own) != repr(kernels)
            )

        return {
            (module, name): overrides.inside(rank.modules.wanted, module, name)
            for (module, name), value in self.values.items()
            if rank.modules.is_current(module)
            and differs(vars(sys.modules[module]).get(name), value)
        }
