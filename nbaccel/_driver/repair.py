"""Puts the ranks back in working order after a failed cell, keeping their variables."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbaccel._driver.foreground import Foreground
from nbaccel._job import reports
from nbaccel._rendezvous.store import Address
from nbaccel._runtime import device_queue, realign, recovery, store_barrier
from nbaccel._runtime.topology import name_ranks
from nbaccel._worker import regrouping
from nbaccel._worker.patches import group_creation
from nbaccel._worker.rank import Rank
from nbaccel._worker.regrouping import Group


@dataclass(frozen=True)
class Condition:
    """The state of one rank's process groups and DDP modules, after a failure."""

    groups: tuple[Group, ...]
    groups_begun: tuple[int, int]
    was_released: bool
    is_in_a_step: bool
    """Whether DDP has reduced only some of a backward pass's gradients."""
    strategies: frozenset[str]
    """Those in use that cannot move to new groups."""
    has_replicas: bool
    has_stepped: bool


@dataclass(frozen=True)
class Examine:
    """Reads a rank's `Condition`, without a collective call."""

    def run(self, rank: Rank, /) -> Condition:
        modules = regrouping.replicated_modules(collect=False)
        return Condition(
            tuple(regrouping.describe()),
            group_creation.groups_begun(),
            rank.released or store_barrier.given_up.is_set(),
            any(map(regrouping.has_unfinished_step, modules)),
            frozenset(recovery.strategies_that_cannot_regroup()),
            bool(modules),
            recovery.has_stepped(),
        )


@dataclass(frozen=True)
class Tidy:
    in_a_step: bool

    def run(self, rank: Rank, /) -> None:
        recovery.reset_after_failure(self.in_a_step)
        recovery.note_step(False)


def examine(cell: Foreground) -> dict[int, Condition]:
    """Also has the ranks drop what the failure left half finished."""
    conditions: dict[int, Condition] = cell.run(dict.fromkeys(cell.group.ranks, Examine()))
    in_a_step = any(each.has_stepped or each.is_in_a_step for each in conditions.values())
    cell.run(dict.fromkeys(cell.group.ranks, Tidy(in_a_step)))
    return conditions


def needs_new_groups(conditions: Mapping[int, Condition]) -> bool:
    """Whether a group is broken, or ranks disagree on its calls, or on the next group's name."""
    if len({each.groups_begun for each in conditions.values()}) > 1:
        return True
    calls = {rank: {g.name: g.calls for g in each.groups} for rank, each in conditions.items()}
    return any(each.was_released or each.is_in_a_step for each in conditions.values()) or any(
        calls[member].get(group.name) != group.calls
        for each in conditions.values()
        for group in each.groups
        for member in group.ranks
        if member in calls
    )


def groups_to_rebuild(conditions: Mapping[int, Condition]) -> list[Group]:
    """Those that all their members have, oldest first."""
    known = {rank: {(g.name, g.ranks) for g in each.groups} for rank, each in conditions.items()}
    whole = {
        (group.name, group.ranks): group
        for each in conditions.values()
        for group in each.groups
        if all((group.name, group.ranks) in known.get(member, ()) for member in group.ranks)
    }
    # torch numbers groups as they are made, unless it was asked to hash their names.
    return sorted(
        whole.values(), key=lambda group: (not group.is_default, len(group.name), group.name)
    )


@dataclass(frozen=True)
class Regroup:
    plan: tuple[Group, ...]
    address: Address

    def run(self, rank: Rank, /) -> None:
        group_creation.meet_at(self.address, rank.device)
        regrouping.rebuild(self.plan, rank.device, rank.namespace)
        rank.released = False
        store_barrier.given_up.clear()


@dataclass(frozen=True)
class Measure:
    def run(self, rank: Rank, /) -> dict[realign.Key, realign.ReplicaState]:
        return realign.replica_states(_replicated())


@dataclass(frozen=True)
class Realign:
    chosen: Mapping[realign.Key, realign.Sources | None]

    def run(self, rank: Rank, /) -> None:
        if self.chosen:
            realign.copy(_replicated(), self.chosen)
        device_queue.forget_abort()


def _replicated() -> realign.Models:
    return [(module, module.process_group) for module in regrouping.replicated_modules()]


def regroup(cell: Foreground, conditions: Mapping[int, Condition]) -> None:
    task = Regroup(tuple(groups_to_rebuild(conditions)), cell.group.renew_meeting())
    cell.run(dict.fromkeys(cell.group.ranks, task))


def repair(cell: Foreground, conditions: Mapping[int, Condition]) -> None:
    group = cell.group
    if needs_new_groups(conditions):
        regroup(cell, conditions)
    chosen = {}
    if any(each.has_replicas for each in conditions.values()):
        chosen = realign.choose(cell.run(dict.fromkeys(group.ranks, Measure())))
    cell.run(dict.fromkeys(group.ranks, Realign(chosen)))
    if leaders := {sources.weights for sources in chosen.values() if sources}:
        cell.view.note(
            "The replicas had drifted apart when the last cell stopped. All ranks now have the "
            f"weights and the optimizer state of {name_ranks(leaders)}, and no gradients."
        )
    if None in chosen.values():
        cell.view.note(reports.no_whole_replica(group.states[0].device.checkpoint))
