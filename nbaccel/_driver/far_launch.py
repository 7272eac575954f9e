"""A launch on other machines: it holds them through its restarts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from nbaccel._driver.far import FarPlan, watched
from nbaccel._driver.far_group import FarGroup
from nbaccel._driver.foreground import Foreground
from nbaccel._driver.launch import Attend, Launch
from nbaccel._driver.workers import WorkerGroup
from nbaccel._remote.links import Watcher
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets.base import Lease
from nbaccel._worker.call import Call, Returned
from nbaccel.errors import RankError

_GRACE_SECONDS = 10.0
"""For the `finally` blocks of a failed launch. The machines are given up after it."""


@dataclass(frozen=True)
class FarLaunch(Launch):
    plan: FarPlan
    watch: Callable[[], AbstractContextManager[Watcher]] = watched
    """Gives what is shown the wait for the machines."""
    _lease: list[Lease] = field(default_factory=list)

    def supervise(
        self, call: Call, shared: SharedObjects, attend: Attend, note: Callable[[str], None]
    ) -> dict[int, Returned]:
        with closing(self.plan.lease()) as lease:
            self._lease[:] = [lease]
            call = replace(call, in_background=call.in_background or self.plan.is_scheduled)
            return super().supervise(call, shared, partial(self._attend, attend), note)

    def _group(self, shared: SharedObjects, restarts: int) -> WorkerGroup:
        plan, patience = replace(self.plan, restarts=restarts), self.plan.target._link_timeout
        with self.watch() as watcher:
            return FarGroup(plan, shared, self._lease[0], watcher, patience)

    @contextmanager
    def _attend(self, attend: Attend, group: WorkerGroup) -> Iterator[Foreground]:
        assert isinstance(group, FarGroup)
        with attend(group) as cell:
            cell.grace = max(cell.grace, _GRACE_SECONDS)
            with group.naming_eviction():
                yield cell
            was_cut_short = any(s.returned_on_interrupt for s in group.states)
            if was_cut_short and (eviction := group.eviction()):
                ending = eviction.explain(group, None)
                is_last = group.plan.restarts == group.plan.settings.max_restarts
                if isinstance(ending, RankError) and not is_last:
                    raise ending
                headline = str(ending).splitlines()[0]
                cell.view.note(f"{headline} This is what the function returned on its interrupt.")
