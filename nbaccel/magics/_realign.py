"""Finds DDP replicas that a failure has left a step apart, and makes them equal again."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import xxhash
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbaccel._launch import regrouping
from nbaccel._launch.rank import Rank
from nbaccel._runtime import handoff, nested, recovery

_DENSE = torch.contiguous_format

Key = tuple[tuple[int, ...], int, int]
"""Names a model on all its ranks: those ranks, its shapes, and its place among lookalikes."""


@dataclass(frozen=True, order=True)
class Standing:
    """How far one replica has come."""

    steps: int
    scheduler_steps: int
    checksum: str


class Steps:
    """Counts each optimizer's updates."""

    def __init__(self, _rank: Rank) -> None:
        self.taken: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        register_optimizer_step_post_hook(self._count)

    def _count(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.taken[optimizer] = self.taken.get(optimizer, 0) + 1


@dataclass(frozen=True)
class _Replica:
    module: DistributedDataParallel
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]

    def stateful(self) -> list[recovery.Stateful]:
        companions = [each for o in self.optimizers for each in recovery.companions(o)]
        return [*self.optimizers, *self.schedulers, *companions]


def _replicas() -> Iterator[tuple[Key, _Replica]]:
    if not (modules := regrouping.replicated_modules()):
        return
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer | LRScheduler)]
    plain = [each for each in found if not handoff.is_prepared(each)]
    lookalikes: Counter[tuple[tuple[int, ...], int]] = Counter()
    for module in reversed(modules):
        position = {id(parameter): i for i, parameter in enumerate(module.parameters())}
        first = {
            optimizer: min(owned)
            for optimizer in plain
            if isinstance(optimizer, Optimizer)
            if (owned := [position[id(p)] for p in _parameters(optimizer) if id(p) in position])
        }
        optimizers = sorted(first, key=lambda each: (first[each], type(each).__name__))
        schedulers = [
            scheduler
            for optimizer in optimizers
            for scheduler in sorted(plain, key=lambda each: type(each).__name__)
            if isinstance(scheduler, LRScheduler)
            and handoff.plain(getattr(scheduler, "optimizer", None)) is optimizer
        ]
        members = tuple(dist.get_process_group_ranks(module.process_group))
        kind = (members, hash(tuple(tuple(each.shape) for each in module.parameters())))
        lookalikes[kind] += 1
        yield (*kind, lookalikes[kind]), _Replica(module, optimizers, schedulers)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def standings(rank: Rank) -> dict[Key, Standing]:
    taken = rank.own(Steps).taken
    return {
        key: Standing(
            sum(taken.get(optimizer, 0) for optimizer in replica.optimizers),
            sum(getattr(scheduler, "last_epoch", 0) for scheduler in replica.schedulers),
            _checksum(replica.module),
        )
        for key, replica in _replicas()
    }


@torch.no_grad()
def _checksum(module: torch.nn.Module) -> str:
    """Of a sample of each trained parameter: an update moves nearly all of them."""
    flat = [p.flatten() for p in module.parameters() if p.requires_grad]
    samples = [each[:: 1 + len(each) // 4096].cpu().clone(memory_format=_DENSE) for each in flat]
    return xxhash.xxh3_64_hexdigest(
        b"".join(s.view(torch.uint8).numpy().tobytes() for s in samples)
    )


def leaders(by_rank: Mapping[int, Mapping[Key, Standing]]) -> dict[Key, int]:
    """For each model whose replicas differ, the rank that has come furthest."""
    found = {}
    for key in sorted({key for standings in by_rank.values() for key in standings}):
        each = {rank: by_rank[rank][key] for rank in key[0] if key in by_rank.get(rank, {})}
        if len(each) == len(key[0]) and len(set(each.values())) > 1:
            found[key] = max(each, key=lambda r: (each[r].steps, each[r].scheduler_steps, -r))
    return found


@dataclass(frozen=True)
class Realign:
    leaders: Mapping[Key, int]

    def run(self, rank: Rank, /) -> None:
        replicas = dict(_replicas())
        for key, leader in self.leaders.items():
            if key in replicas:
                _copy_from(leader, replicas[key], rank)


@torch.no_grad()
def _copy_from(leader: int, replica: _Replica, rank: Rank) -> None:
    module, taken = replica.module, rank.own(Steps).taken
    for tensor in (*module.parameters(), *module.buffers()):
        dist.broadcast(data := tensor.contiguous(), leader, module.process_group)
        tensor.copy_(data)
    # A rank that was behind still holds the gradient of the update that it has just been given.
    module.zero_grad()
    message: list[Any] = [None, None]
    if rank.topology.rank == leader:
        states = [(type(each).__name__, each.state_dict()) for each in replica.stateful()]
        message = [
            nested.send_to_device(states, "cpu"),
            [taken.get(o, 0) for o in replica.optimizers],
        ]
    dist.broadcast_object_list(message, leader, module.process_group)
    states, counts = message
    kinds = [type(each).__name__ for each in replica.stateful()]
    if rank.topology.rank != leader and kinds == [kind for kind, _ in states]:
        for each, (_, state) in zip(replica.stateful(), states, strict=True):
            each.load_state_dict(state)
        taken.update(zip(replica.optimizers, counts, strict=True))
