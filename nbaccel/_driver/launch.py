"""One launch: new ranks call a function, again after a failure if that is allowed, and end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from nbaccel._display import surface
from nbaccel._driver import calls, foreground
from nbaccel._driver.foreground import Foreground
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host.plan import Plan
from nbaccel._job import reports
from nbaccel._job.restarts import with_restarts
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import unpacking
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.call import Call, Returned
from nbaccel.errors import DeadlockError, NbaccelError, RankError

Attend = Callable[[WorkerGroup], AbstractContextManager[Foreground]]

_warned_about: WeakSet[torch.nn.Module] = WeakSet()
_warned_about_writes: set[tuple[str, int]] = set()


@dataclass(frozen=True)
class Launch:
    plan: Plan
    all_results: bool = False
    timeout: float | None = None
    prefix_template: str | None = None
    run_id: str = "none"
    elect: bool = False

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """In the running cell."""
        shared = SharedObjects(shares_files=not self.plan.is_remote)
        packed = calls.pack(function, args, kwargs, shared, self.plan.settings.num_processes or 1)
        attend = partial(foreground.attend, prefix_template=self.prefix_template)
        returned = self.supervise(Call(packed.payload), shared, attend, surface.current().note)
        values = [
            unpacking.result(each.payload, rank, shared, surface.current().note)
            for rank, each in returned.items()
        ]
        if all(value is None for value in values):
            _mention_lost_training(returned, shared)
        _mention_lost_writes(returned, packed.watched)
        return values if self.all_results else values[0]

    def supervise(
        self, call: Call, shared: SharedObjects, attend: Attend, note: Callable[[str], None]
    ) -> dict[int, Returned]:
        """What each rank returned, the launch's result first."""
        allowed = self.plan.settings.max_restarts

        def announce(restart: int, error: Exception) -> None:
            note(f"Restart {restart} of {allowed}, after: {str(error).splitlines()[0]}")

        try:
            return with_restarts(partial(self._attempt, call, shared, attend), allowed, announce)
        except (RankError, DeadlockError) as error:
            if allowed:
                reports.extend(error, f"All {allowed + 1} attempts failed; this was the last.")
            raise

    def _group(self, shared: SharedObjects, restarts: int) -> WorkerGroup:
        return WorkerGroup(replace(self.plan, restarts=restarts), shared, self.run_id, self.elect)

    def _attempt(
        self, call: Call, shared: SharedObjects, attend: Attend, restarts: int
    ) -> dict[int, Returned]:
        group = self._group(shared, restarts)
        try:
            with attend(group) as cell:
                wanted = group.ranks if self.all_results else group.ranks[:1]
                tasks = {rank: replace(call, wanted=rank in wanted) for rank in group.ranks}
                try:
                    values = cell.run_with_other_machines(tasks, self.timeout)
                    returned = self._wanted_results(cell, values)
                except (NbaccelError, KeyboardInterrupt) as error:
                    if damage := _damage(group):
                        reports.extend(error, damage)
                    if not cell.grace and (busy := [s.rank for s in group.busy if s.ready]):
                        reports.extend(error, f"Still busy, and being ended: {name_ranks(busy)}.")
                    cell.drive(group.abandon(cell.grace))
                    raise
                if killed := cell.drive(group.stop()):
                    cell.view.note(
                        f"Ended {name_ranks(killed)}, which had returned but was kept from "
                        "exiting by a thread or an exit handler."
                    )
        finally:
            if not group.lingers:
                group.close()
        return returned

    def _wanted_results(
        self, cell: Foreground, values: Mapping[int, Returned | None]
    ) -> dict[int, Returned]:
        """The first is the launch's result. After a caught interrupt it may not be rank 0's."""
        group = cell.group
        returned = {rank: values[rank] or Returned(None, ()) for rank in group.ranks}
        first, note = group.ranks[0], _damage(group)
        if not self.all_results:
            if group[first].device.damaged and returned[first].payload:
                whole = (r for r in returned if returned[r].payload and not group[r].device.damaged)
                if (first := next(whole, -1)) < 0:
                    raise reports.interruption("no rank returned a result that can be trusted.")
                note += f" This is the result of {name_ranks([first])}."
            others = {r: replace(each, payload=None) for r, each in returned.items() if r != first}
            returned = {first: returned[first], **others}
        if note:
            cell.view.note(note)
        return returned


def _damage(group: WorkerGroup) -> str:
    return reports.damage({s.rank: s.device for s in group.states if s.death is None})


def _mention_lost_training(returned: Mapping[int, Returned], shared: SharedObjects) -> None:
    tokens = {token for each in returned.values() for token in each.trained}
    models = [shared[token] for token in tokens if token in shared]
    if any(model not in _warned_about for model in models):
        _warned_about.update(models)
        surface.current().note(calls.LOST_TRAINING.format(""))


def _mention_lost_writes(returned: Mapping[int, Returned], watched: Mapping[str, Any]) -> None:
    lost = {(name, id(watched[name])) for name in calls.lost_writes(returned)}
    if new := lost - _warned_about_writes:
        _warned_about_writes.update(new)
        surface.current().note(calls.describe_lost_writes([name for name, _ in new]))
