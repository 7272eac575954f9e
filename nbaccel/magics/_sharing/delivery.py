"""Packs the variables that ranks lack, with the parts that they already have as references."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from nbaccel._driver import keyboard
from nbaccel._driver.foreground import Foreground
from nbaccel._serialization.packing import ToRanks
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects, is_definition
from nbaccel.errors import TransferError
from nbaccel.magics._records import APART, Record, Recorder
from nbaccel.magics._sharing.tracking import Sharing
from nbaccel.magics._tasks.receiving import Receive

# What two objects commonly share without its having a name of its own.
_PARTS = (torch.Tensor, *APART)
# These refer to a model, and are never the way to replace its weights.
FOLLOWERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_CONSTANTS = (ModuleType, str, int, float)


class VariableSender:
    """Sends the kernel's assignments, and records what each rank has been given."""

    def __init__(self, sharing: Sharing, shared: SharedObjects, world_size: int) -> None:
        self.sharing, self.shared, self.world_size = sharing, shared, world_size
        self.given: dict[int, dict[int, Record]] = defaultdict(dict)
        """By rank and token, how each object stood when that rank last caught up with it."""
        self.current: dict[int, Record] = {}
        """The records that are known to describe the kernel's objects as they are now."""
        self.tokens: dict[str, int | None] = {}
        """Of the value that each name had when it was last sent."""
        self.pulled: set[int] = set()
        """Tokens of parameters that are snapshots of those that the ranks go on training."""
        self._forgotten = 0

    def forget_the_dead(self) -> None:
        self.shared.release_all_but(self.sharing.variables_by_address())
        if (count := self.shared.forgotten) != self._forgotten:
            self._forgotten = count
            self.pulled = {token for token in self.pulled if token in self.shared}
            for records in (self.current, *self.given.values()):
                for token in [token for token in records if token not in self.shared]:
                    del records[token]

    def deliver(
        self,
        cell: Foreground,
        ranks: Collection[int],
        required: Collection[str],
        optional: Collection[str] = (),
        also_assigned: Collection[str] = (),
    ) -> None:
        """Send what `ranks` lack of these names. Optional ones that do not pickle are left out.

        So are those that the cell also assigns, such as `f` in `if main: f = open(...)`.
        """
        delivery = _Delivery(self, set(required), {*optional, *self.sharing.lasting}, also_assigned)
        lacking: dict[int, frozenset[int]] = dict.fromkeys(ranks, frozenset())
        # A rank may have dropped an object that the payload only refers to, and then says so.
        while lacking:
            with keyboard.interruptible():
                packed = delivery.pack(lacking)
            answers = cell.run({rank: task for rank, (task, _) in packed.items()})
            for rank in [rank for rank, tokens in answers.items() if not tokens]:
                task, records = packed[rank]
                self.sharing.sent(rank, task.names)
                self.given[rank].update(records)
                namespace = self.sharing.namespace
                self.tokens.update({n: self.shared.token(namespace.get(n)) for n in task.names})
            lacking = {rank: lacking[rank] | tokens for rank, tokens in answers.items() if tokens}

    def record(self, values: Iterable[Any]) -> dict[int, Record]:
        """How those of `values` that are shared stand now."""
        recorder = Recorder(self.shared)
        recorder.reads_mapped_files = not self.shared.shares_files  # Such ranks were sent a copy.
        tokens = ((self.shared.token(value), value) for value in values)
        records = {token: recorder.record(value) for token, value in tokens if token is not None}
        self.current.update(records)
        return records

    def enter_parameters(self, model: torch.nn.Module) -> dict[str, int]:
        """Tokens by parameter name, for a model of which the ranks have the original."""
        tokens = {path: self.shared.enter(each) for path, each in model.named_parameters()}
        self.pulled.update(tokens.values())
        return tokens


_Packed = tuple[Receive, dict[int, Record]]


class _Delivery:
    """One delivery. Packing a variable may show that others are needed, so the list grows."""

    def __init__(
        self,
        sender: VariableSender,
        required: set[str],
        optional: set[str],
        also_assigned: Collection[str],
    ) -> None:
        self._sender, self._sharing = sender, sender.sharing
        self._required, self._optional, self._also_assigned = required, optional, also_assigned
        self._dropped: set[str] = set()

    def pack(self, lacking: Mapping[int, frozenset[int]]) -> dict[int, _Packed]:
        """Ranks that lack the same things get the same payload."""
        alike: dict[Hashable, list[int]] = {}
        for rank, tokens in lacking.items():
            if self._lacking(rank, self._required | self._optional):
                alike.setdefault((tokens, frozenset(self._sharing.followed(rank))), []).append(rank)
        tasks = {}
        for ranks in alike.values():
            if packed := self._pack_for(ranks[0], lacking[ranks[0]]):
                tasks.update(dict.fromkeys(ranks, packed))
        return tasks

    def _lacking(self, rank: int, names: Collection[str]) -> list[str]:
        return sorted(
            n for n in names if n not in self._dropped and self._sharing.is_outdated(rank, n)
        )

    def _pack_for(self, rank: int, lacking: frozenset[int]) -> _Packed | None:
        while names := self._lacking(rank, self._required | self._optional):
            packer = SharingPacker(self._sender, lacking, lambda n: bool(self._lacking(rank, [n])))
            try:
                if packed := self._fill(packer, names, rank):
                    return packed
            except TransferError:
                name = packer.current
                if not name or (name in self._required and name not in self._also_assigned):
                    raise
                self._dropped.add(name)
        return None

    def _fill(self, packer: "SharingPacker", names: list[str], rank: int) -> _Packed | None:
        """`None` if it has to be packed again, since a part turned out to be stale in the rank."""
        namespace, repeated = packer.namespace, self._sharing.repeated
        packer.by_value |= {id(namespace[name]) for name in repeated.intersection(names)}
        # Models first, so that an optimizer's parameters are those that its model was sent with.
        names.sort(key=lambda name: isinstance(namespace[name], FOLLOWERS))
        listed = set(names)
        for name in names:
            packer.add_variable(name, afresh=name in repeated)
            if name in self._required:
                self._required |= packer.globals_used
            met = (packer.globals_used | packer.variables_met) - listed
            self._optional |= met
            listed |= met
            packer.variables_met.clear()
            for other in self._lacking(rank, met):
                if other in repeated and id(namespace[other]) in packer.referred:
                    return None
                packer.by_value |= {id(namespace[other])} if other in repeated else set()
                names.append(other)
        packer.current = ""
        task = Receive(packer.finish(), tuple(names), frozenset(packer.referred.values()))
        return task, self._sender.record(packer.introduced.values())


class SharingPacker(ToRanks):
    """Refers to what the ranks have, unless it is among the `lacking` tokens."""

    def __init__(
        self, sender: VariableSender, lacking: frozenset[int], is_lacking: Callable[[str], bool]
    ) -> None:
        super().__init__(sender.sharing.namespace, sender.shared, sender.world_size)
        self._sender, self._named = sender, sender.sharing.variables_by_address()
        self._lacking, self._is_lacking = lacking, is_lacking
        self.current = ""
        self.globals_used: set[str] = set()
        self.variables_met: set[str] = set()
        self.referred: dict[int, int] = {}
        self.by_value: set[int] = set()
        self._afresh: object = None
        self._copied: int | None = None

    def add_variable(self, name: str, afresh: bool) -> None:
        """With `afresh`, the rank's copy of this very object is replaced by the kernel's."""
        self.current, value = name, self.namespace[name]
        self._afresh = value if afresh and not isinstance(value, FOLLOWERS) else None
        self.add(name, value)
        self._afresh = None

    def add_contents(self, label: str, value: Any) -> None:
        """Pack a copy of `value`, from which the rank will fill the one that it has."""
        self._copied = id(value)
        self.add(label, value)

    def persistent_id(self, value: Any) -> int | None:
        address = id(value)
        if address == self._copied:
            self._copied = None
            return None
        names = self._named.get(address)
        if names is None and not issubclass(type(value), _PARTS):
            return None
        if names and (not is_definition(value) or value.__module__ == "__main__"):
            self.variables_met.update(names)
        elif is_definition(value):
            return None
        if address not in self.introduced and (token := self._usable_token(value)) is not None:
            self.referred[address] = token
            return token
        if isinstance(value, torch.nn.Module):
            # Only an optimizer means the ranks' weights by those of a pulled model.
            own = value.parameters(recurse=False)
            self.by_value |= {id(p) for p in own if self.shared.token(p) in self._sender.pulled}
        self.introduce(value)
        return None

    def _usable_token(self, value: Any) -> int | None:
        token = self.shared.token(value)
        if token is None or token in self._lacking or id(value) in self.by_value:
            return None
        # A model is replaced whole. Anything else goes on sharing the variables in it.
        is_inside = isinstance(self._afresh, torch.nn.Module) or id(value) not in self._named
        if self._afresh is not None and is_inside and not is_definition(value):
            return None
        return token

    def globals_to_pack(self, used: dict[str, Any]) -> dict[str, Any]:
        self.globals_used.update(used)
        # Variables are bound once all have arrived, but a `__setstate__` runs before that.
        return {
            name: value
            for name, value in used.items()
            if (is_definition(value) or isinstance(value, _CONSTANTS)) and self._is_lacking(name)
        }

    def finish(self) -> Payload:
        self._sender.sharing.lasting |= self.globals_used
        sent = (value for value in self.introduced.values() if id(value) in self.by_value)
        self._sender.pulled -= set(map(self.shared.token, sent))
        return super().finish()
