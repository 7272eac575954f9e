"""Packs the variables that ranks lack, with the parts that they already have as references."""

from collections.abc import Callable, Collection, Hashable, Mapping
from types import ModuleType
from typing import Any

import torch

from nbaccel._driver import keyboard
from nbaccel._driver.foreground import Foreground
from nbaccel._runtime import torch_compat
from nbaccel._serialization import unpacking
from nbaccel._serialization.packing import ToRanks
from nbaccel._serialization.shared_objects import SharedObjects, is_definition
from nbaccel.errors import TransferError
from nbaccel.magics import _fingerprints
from nbaccel.magics._sharing.tracking import Need, Sharing
from nbaccel.magics._tasks.receiving import Change, Receive, update_layer, update_tensor

# What two objects commonly share without its having a name of its own.
_PARTS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset)
_LAYER_PARTS = (*torch_compat.MODULE_TABLES, "config")
_CONSTANTS = (ModuleType, str, int, float)


class VariableSender:
    """Brings ranks up to date with the kernel."""

    def __init__(self, sharing: Sharing, shared: SharedObjects, world_size: int) -> None:
        self.sharing, self.shared, self.world_size = sharing, shared, world_size
        self.as_entered: dict[int, Hashable] = {}
        """By token, how each tensor, model and dataset stood when the ranks got it."""
        self.pulled: set[int] = set()
        """Tokens of parameters that are snapshots of those that the ranks go on training."""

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
        named = self.sharing.variables_by_address()
        self.shared.release_all_but(named)
        self.as_entered = {t: state for t, state in self.as_entered.items() if t in self.shared}
        self.pulled &= self.as_entered.keys()
        delivery = _Delivery(self, ranks, named, set(required), {*optional, *self.sharing.lasting})
        delivery.also_assigned = also_assigned
        lacking: dict[int, frozenset[int]] = dict.fromkeys(ranks, frozenset())
        # A rank may have dropped an object that the payload only refers to, and then says so.
        while lacking:
            with keyboard.interruptible():
                tasks = delivery.pack(lacking)
            answers = cell.run(tasks)
            for rank in [rank for rank, tokens in answers.items() if not tokens]:
                self.sharing.sent(rank, [change.name for change in tasks[rank].changes])
            lacking = {rank: lacking[rank] | tokens for rank, tokens in answers.items() if tokens}

    def enter_parameters(self, model: torch.nn.Module) -> dict[str, int]:
        """Tokens by parameter name, for a model of which the ranks have the original."""
        tokens = {path: self.shared.enter(each) for path, each in model.named_parameters()}
        self.as_entered.update(
            {t: _fingerprints.of_tensors(self.shared[t]) for t in tokens.values()}
        )
        self.pulled.update(tokens.values())
        return tokens


class _Delivery:
    """One delivery. Packing a variable may show that others are needed, so the list grows."""

    def __init__(
        self,
        sender: VariableSender,
        ranks: Collection[int],
        named: Mapping[int, list[str]],
        required: set[str],
        optional: set[str],
    ) -> None:
        self._sender, self._ranks, self._named = sender, ranks, named
        self._required, self._optional = required, optional
        self._needs: dict[str, dict[int, Need | None]] = {}
        self._dropped: set[str] = set()
        self.also_assigned: Collection[str] = ()

    def pack(self, lacking: Mapping[int, frozenset[int]]) -> dict[int, Receive]:
        """Ranks that lack the same things get the same payload."""
        sharing = self._sender.sharing
        alike: dict[Hashable, list[int]] = {}
        for rank, tokens in lacking.items():
            alike.setdefault((tokens, sharing.history(rank)), []).append(rank)
        tasks = {}
        for ranks in alike.values():
            if task := self._pack_for(ranks[0], lacking[ranks[0]]):
                tasks.update(dict.fromkeys(ranks, task))
        return tasks

    def _need(self, name: str, rank: int) -> Need | None:
        if name not in self._needs:
            self._needs[name] = self._sender.sharing.needs(self._ranks, name, self._named)
        return None if name in self._dropped else self._needs[name][rank]

    def _pack_for(self, rank: int, lacking: frozenset[int]) -> Receive | None:
        def is_lacking(name: str) -> bool:
            return (need := self._need(name, rank)) is not None and not need.in_place

        while True:
            names = self._required | self._optional
            needs = {name: need for name in sorted(names) if (need := self._need(name, rank))}
            if not needs:
                return None
            packer = _Packer(self._sender, rank, self._named, lacking, needs, is_lacking)
            try:
                if task := self._fill(packer, needs, rank):
                    return task
            except TransferError:
                name = packer.current
                if not name or (name in self._required and name not in self.also_assigned):
                    raise
                self._dropped.add(name)

    def _fill(self, packer: "_Packer", needs: Mapping[str, Need], rank: int) -> Receive | None:
        """`None` if it has to be packed again, since a part turned out to be stale in the rank."""
        # Models first, so that an optimizer's parameters are those that its model was sent with.
        namespace, waiting = packer.namespace, dict(needs)
        order = sorted(
            waiting, key=lambda name: isinstance(namespace[name], _fingerprints.STATEFUL)
        )
        changes = []
        for name in order:
            changes.append(packer.add_variable(name, waiting[name]))
            if name in self._required:
                self._required |= packer.globals_used
            self._optional |= packer.globals_used | packer.variables_met
            for other in sorted((packer.globals_used | packer.variables_met) - waiting.keys()):
                if need := self._need(other, rank):
                    if id(namespace[other]) in packer.referred and need.afresh:
                        return None
                    waiting[other] = need
                    order.append(other)
        self._sender.sharing.lasting |= packer.globals_used | packer.variables_met
        return packer.finish_task(changes)


def _is_updated_in_place(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return bool(value.layout is torch.strided and value.is_leaf)
    return isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule)


class _Packer(ToRanks):
    def __init__(
        self,
        sender: VariableSender,
        rank: int,
        named: Mapping[int, list[str]],
        lacking: frozenset[int],
        needs: Mapping[str, Need],
        is_lacking: Callable[[str], bool],
    ) -> None:
        super().__init__(sender.sharing.namespace, sender.shared, sender.world_size)
        self._sender, self._named, self._lacking = sender, named, lacking
        self._is_lacking = is_lacking
        self.current = ""
        self.globals_used: set[str] = set()
        self.variables_met: set[str] = set()
        self.referred: dict[int, int] = {}
        self._by_value = {id(self.namespace[name]) for name, need in needs.items() if need.afresh}
        self._afresh: object = None
        self._to_update: dict[int, int] = {}
        stale = [v for v in sender.sharing.superseded(rank) if isinstance(v, torch.nn.Module)]
        self._stale = {id(each) for m in stale for each in (*m.parameters(), *m.buffers())}

    def add_variable(self, name: str, need: Need) -> Change:
        self.current, value = name, self.namespace[name]
        # An optimizer keeps to the rank's parameters even so.
        self._afresh = (
            value if need.afresh and not isinstance(value, _fingerprints.STATEFUL) else None
        )
        token = self.shared.token(value)
        if need.keys is not None:
            now = _fingerprints.fields(value) or {}
            for key in [key for key in need.keys if key in now]:
                self.add(
                    f"{name}[{key!r}]" if isinstance(value, dict) else f"{name}.{key}", now[key]
                )
            removed = tuple(key for key in need.keys if key not in now)
            return Change(name, tuple(key for key in need.keys if key in now), removed)
        if need.afresh or (need.in_place and not _is_updated_in_place(value)):
            self._by_value.add(id(value))
        self.add(name, value)
        return Change(name, into=token if need.in_place else None)

    def persistent_id(self, value: Any) -> int | None:
        address = id(value)
        names = self._named.get(address)
        if names is None and not issubclass(type(value), _PARTS):
            return None
        if names and (not is_definition(value) or value.__module__ == "__main__"):
            self.variables_met.update(names)
        elif is_definition(value):
            return None
        if address not in self.introduced and (token := self._usable_token(value)) is not None:
            # A dataset that has a name takes its changes under that name.
            is_followed = names and isinstance(value, torch.utils.data.Dataset)
            if is_followed or self._sender.as_entered.get(token) == _fingerprints.of_part(value):
                self.referred[address] = token
                return token
            if _is_updated_in_place(value):
                self.referred[address] = self._to_update[address] = token
        if isinstance(value, torch.nn.Module) and address not in self.referred:
            # Only an optimizer means the ranks' weights by those of a pulled model.
            own = value.parameters(recurse=False)
            self._by_value |= {id(p) for p in own if self.shared.token(p) in self._sender.pulled}
        self.introduce(value)
        return None

    def _usable_token(self, value: Any) -> int | None:
        token = self.shared.token(value)
        if token is None or token in self._lacking or id(value) in self._by_value:
            return None
        # A model is replaced whole. Anything else goes on sharing the variables in it.
        is_inside = isinstance(self._afresh, torch.nn.Module) or id(value) not in self._named
        if self._afresh is not None and is_inside and not is_definition(value):
            return None
        return token

    def reduce_instance(self, value: Any) -> Any:
        """A model that has changed stays the object that the ranks' optimizer and DDP point at."""
        if (token := self._to_update.get(id(value))) is None:
            return super().reduce_instance(value)
        if isinstance(value, torch.Tensor):
            is_same = _fingerprints.same_contents(self._sender.as_entered.get(token), value)
            data = None if is_same or id(value) in self._stale else value.detach()
            return update_tensor, (token, data, value.requires_grad)
        state = {
            name: part
            for name, part in vars(value).items()
            if name in _LAYER_PARTS or _fingerprints.is_setting(name, part)
        }
        return unpacking.held, (token,), state, None, None, update_layer

    def globals_to_pack(self, used: dict[str, Any]) -> dict[str, Any]:
        self.globals_used.update(used)
        # Variables are bound once all have arrived, but a `__setstate__` runs before that.
        return {
            name: value
            for name, value in used.items()
            if (is_definition(value) or isinstance(value, _CONSTANTS)) and self._is_lacking(name)
        }

    def finish_task(self, changes: list[Change]) -> Receive:
        self.current, self._afresh = "", None
        payload = self.finish()
        for value in self.introduced.values():
            if (token := self.shared.token(value)) is not None:
                self._sender.as_entered[token] = _fingerprints.of_part(value)
                if id(value) in self._by_value:
                    self._sender.pulled.discard(token)
        return Receive(payload, tuple(changes), frozenset(self.referred.values()))
