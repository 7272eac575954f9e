"""Finds replicas that a failure has left a step apart or damaged, and makes them equal again."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbaccel._runtime import device_queue, nested, optimizer_steps, recovery, wrappers

_DENSE = torch.contiguous_format

Key = tuple[tuple[int, ...], int, int]
"""Names a model on all its ranks: those ranks, its shapes, and its place among lookalikes."""
Models = Sequence[tuple[torch.nn.Module, dist.ProcessGroup]]
"""Replicated models, oldest first, each with the group of its replicas."""


@dataclass(frozen=True)
class ReplicaState:
    """How far one replica has come."""

    steps: int
    scheduler_steps: int
    checksum: str
    was_aborted: bool = False
    """Whether its device had a collective cut short, which may have been filling its buffers."""
    is_whole: bool = True
    """Whether the collectives of all its steps are known to have completed."""


@dataclass(frozen=True)
class Sources:
    """The ranks whose replica the others take."""

    weights: int
    """And the optimizers' and schedulers' states."""
    buffers: int


@dataclass(frozen=True)
class _Replica:
    module: torch.nn.Module
    group: dist.ProcessGroup
    optimizers: list[Optimizer]
    schedulers: list[LRScheduler]

    def stateful(self) -> list[recovery.Stateful]:
        companions = [each for o in self.optimizers for each in recovery.companions(o)]
        return [*self.optimizers, *self.schedulers, *companions]


def _replicas(models: Models) -> Iterator[tuple[Key, _Replica]]:
    if not models:
        return
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer | LRScheduler)]
    plain = [each for each in found if not wrappers.is_prepared(each)]
    lookalikes: Counter[tuple[tuple[int, ...], int]] = Counter()
    for module, group in reversed(models):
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
            and wrappers.plain(getattr(scheduler, "optimizer", None)) is optimizer
        ]
        members = tuple(dist.get_process_group_ranks(group))
        kind = (members, hash(tuple(tuple(each.shape) for each in module.parameters())))
        lookalikes[kind] += 1
        yield (*kind, lookalikes[kind]), _Replica(module, group, optimizers, schedulers)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def replica_states(models: Models) -> dict[Key, ReplicaState]:
    was_aborted = device_queue.aborted_since() is not None
    return {
        key: ReplicaState(
            sum(optimizer_steps.taken.get(optimizer, 0) for optimizer in replica.optimizers),
            sum(getattr(scheduler, "last_epoch", 0) for scheduler in replica.schedulers),
            _checksum(replica.module),
            was_aborted,
            # Without an optimizer, there is no telling when the weights were last changed.
            not any(map(optimizer_steps.is_damaged, replica.optimizers))
            if replica.optimizers
            else not was_aborted,
        )
        for key, replica in _replicas(models)
    }


@torch.no_grad()
def _checksum(module: torch.nn.Module) -> str:
    """Of a sample of each trained parameter: an update moves nearly all of them."""
    flat = [p.flatten() for p in module.parameters() if p.requires_grad]
    samples = [each[:: 1 + len(each) // 4096].cpu().clone(memory_format=_DENSE) for each in flat]
    return xxhash.xxh3_64_hexdigest(
        b"".join(s.view(torch.uint8).numpy().tobytes() for s in samples)
    )


def choose(by_rank: Mapping[int, Mapping[Key, ReplicaState]]) -> dict[Key, Sources | None]:
    """For each model that needs it, the whole replica that has come furthest, if there is one."""
    found: dict[Key, Sources | None] = {}
    for key in sorted({key for states in by_rank.values() for key in states}):
        each = {rank: by_rank[rank][key] for rank in key[0] if key in by_rank.get(rank, {})}
        is_sound = len(set(each.values())) == 1 and not each[min(each)].was_aborted
        if len(each) == len(key[0]) and not is_sound:
            found[key] = _sources(each)
    return found


def _sources(replicas: Mapping[int, ReplicaState]) -> Sources | None:
    def lead(rank: int) -> tuple[int, ...]:
        each = replicas[rank]
        return each.steps, each.scheduler_steps, not each.was_aborted, -rank

    if not (whole := [rank for rank, each in replicas.items() if each.is_whole]):
        return None
    untouched = [rank for rank, each in replicas.items() if not each.was_aborted]
    # DDP broadcasts the buffers of the group's first rank, so an abort leaves those as they were.
    return Sources(max(whole, key=lead), max(untouched, key=lead, default=min(replicas)))


def copy(models: Models, chosen: Mapping[Key, Sources | None]) -> None:
    """Every rank calls this, with what `choose` gave."""
    replicas = dict(_replicas(models))
    for key, sources in chosen.items():
        if key in replicas and sources is not None:
            _copy_from(sources, replicas[key])
        elif key in replicas:
            replicas[key].module.zero_grad()


@torch.no_grad()
def _copy_from(sources: Sources, replica: _Replica) -> None:
    module, leader, taken = replica.module, sources.weights, optimizer_steps.taken
    for tensors, source in ((module.parameters(), leader), (module.buffers(), sources.buffers)):
        for tensor in tensors:
            dist.broadcast(data := tensor.contiguous(), source, replica.group)
            tensor.copy_(data)
    # A rank that was behind still holds the gradient of the update that it has just been given.
    module.zero_grad()
    message: list[Any] = [None, None]
    if dist.get_rank() == leader:
        states = [(type(each).__name__, each.state_dict()) for each in replica.stateful()]
        message = [
            nested.send_to_device(states, "cpu"),
            [taken.get(o, 0) for o in replica.optimizers],
        ]
    dist.broadcast_object_list(message, leader, replica.group)
    states, counts = message
    kinds = [type(each).__name__ for each in replica.stateful()]
    if dist.get_rank() != leader and kinds == [kind for kind, _ in states]:
        for each, (_, state) in zip(replica.stateful(), states, strict=True):
            each.load_state_dict(state)
        taken.update(zip(replica.optimizers, counts, strict=True))
