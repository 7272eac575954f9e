"""Knows whether a session's ranks can take another cell, and what to say or do if not."""

from collections.abc import Sequence

from nbaccel._driver import repair
from nbaccel._driver.foreground import Foreground
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job import reports, stopping
from nbaccel._protocol.messages import Failed
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import NbaccelError, RankDiedError
from nbaccel.magics._sharing.tracking import Sharing
from nbaccel.magics._tasks.cells import TakeAssigned

_RESTART = "`%nbaccel restart`"


class Health:
    def __init__(self, group: WorkerGroup, sharing: Sharing) -> None:
        self._group, self._sharing = group, sharing
        self.failed_ranks: list[int] = []
        """Those that raised in the last cell, the one to blame first."""
        self.beyond_repair: str | None = None
        """Why training needs a restart, though the ranks live."""
        self._needs_repair = False
        self._unheard: set[int] = set()
        """Ranks that have not yet said what the failed cell assigned."""

    @property
    def dead(self) -> list[int]:
        return [state.rank for state in self._group.states if not state.alive]

    @property
    def busy(self) -> list[int]:
        return [state.rank for state in self._group.states if state.busy]

    @property
    def damaged(self) -> list[int]:
        """The ranks that have stepped on an aborted collective, until they are repaired."""
        return [s.rank for s in self._group.states if s.alive and s.device.damaged]

    def best_source(self) -> int:
        """The lowest rank that can answer and is whole, as far as there is one."""
        faulted = [state.rank for state in self._group.states if state.device.faulted]
        return min(
            self._group.ranks,
            key=lambda r: (r in self.dead, r in self.busy, r in faulted, r in self.damaged, r),
        )

    def damage(self) -> str:
        return reports.damage({s.rank: s.device for s in self._group.states if s.alive})

    def note_outcomes(self, ranks: Sequence[int]) -> None:
        failed = {r: o for r in ranks if isinstance(o := self._group[r].outcome, Failed)}
        self.failed_ranks = sorted(
            failed, key=lambda r: (failed[r].interrupted or failed[r].echo, failed[r].time)
        )

    def assume_failure(self) -> None:
        """For a cell that has failed in another kernel."""
        self._needs_repair = True

    def after_failure(self, cell: Foreground) -> str:
        """Take stock, and say what state the ranks are in. Repairs wait for the next cell."""
        state = self._take_stock(cell)
        return "\n".join(filter(None, [self.damage(), state]))

    def _take_stock(self, cell: Foreground) -> str:
        self._needs_repair, self._unheard = True, set(self._group.ranks)
        interrupted, cell.group.interrupts = cell.cut_short, 0
        self._hear(cell)
        if self.dead:
            return self._after_death()
        if self.busy:
            return (
                f"Still busy: {name_ranks(self.busy)}. The next cell will wait for it, "
                "and interrupting that cell kills it."
            )
        conditions = repair.examine(cell)
        self._judge(conditions, interrupted)
        if self.beyond_repair:
            return self.beyond_repair
        if self.damaged == self._group.ranks:
            return "The ranks keep their variables."
        if any(c.has_replicas and (c.has_stepped or interrupted) for c in conditions.values()):
            return (
                "The ranks keep their variables. Their replicas may have drifted a step apart,\n"
                "and are brought back in line before the next cell."
            )
        return "The ranks keep their variables."

    def _judge(self, conditions: dict[int, repair.Condition], interrupted: bool) -> None:
        strategies = sorted({name for each in conditions.values() for name in each.strategies})
        if any(state.device.faulted for state in self._group.states):
            self.beyond_repair = (
                f"A GPU fault lasts as long as its process, so training needs {_RESTART}. "
                "Values that are on the CPU can still be pulled."
            )
        elif strategies and (interrupted or repair.needs_new_groups(conditions)):
            self.beyond_repair = (
                f"The ranks stopped at different points, from which {' and '.join(strategies)} "
                f"cannot go on: training needs {_RESTART}, and the last checkpoint. Until then, "
                "variables that are not sharded can still be pulled."
            )
        elif self._group.meeting.machines > 1 and interrupted:
            self.beyond_repair = (
                f"The machines stopped at different points, so training needs {_RESTART} on each. "
                "Until then, every variable can still be pulled."
            )

    def _hear(self, cell: Foreground) -> None:
        free = self._unheard - {*self.dead, *self.busy}
        for rank, names in cell.run(dict.fromkeys(free, TakeAssigned())).items():
            self._sharing.assigned_in_rank(rank, names)
        self._unheard -= free

    def _after_death(self) -> str:
        survivors = [rank for rank in self._group.ranks if rank not in self.dead]
        if not survivors:
            return self._group.way_back or f"No rank is left. {_RESTART} starts new ones."
        source = min(survivors, key=lambda rank: (rank in self.damaged, rank))
        return (
            f"Training needs {_RESTART}, since {name_ranks(self.dead)} died. Before that, "
            f"`%nbaccel pull NAME --rank {source}` saves what {name_ranks(survivors)} held."
        )

    def make_ready(self, cell: Foreground, ranks: Sequence[int], collective: bool) -> None:
        """Wait for `ranks` if they are busy. For a cell, also repair what the last one left."""
        known_dead = self.dead
        cell.catch_up()
        self._wait_for(cell, ranks)
        if dead := [rank for rank in self.dead if rank in ranks]:
            death = self._group[dead[0]].death
            if dead[0] in known_dead or death is None:
                raise RankDiedError(self._after_death(), dead[0])
            error: NbaccelError = reports.died(dead[0], death, self._group[dead[0]].output, {})
            if eviction := self._group.eviction():
                error = eviction.cause
            raise reports.extend(error, self._after_death())
        self._hear(cell)
        if not (collective and self._needs_repair) or self.dead or self.busy:
            return
        try:
            conditions = repair.examine(cell)
        except RankDiedError as error:
            raise reports.extend(error, self._after_death()) from None
        self._judge(conditions, interrupted=False)
        if self.beyond_repair:
            cell.view.note(self.beyond_repair)
        elif self._group.meeting.machines == 1:
            try:
                repair.repair(cell, conditions)
            except NbaccelError as error:
                self.beyond_repair = (
                    f"The ranks could not be joined up again, so training needs {_RESTART}. "
                    "Until then, every variable can still be pulled."
                )
                raise reports.extend(error, self.beyond_repair) from None
            self._needs_repair = False

    def _wait_for(self, cell: Foreground, ranks: Sequence[int]) -> None:
        def waiting() -> list[int]:
            return [rank for rank in self.busy if rank in ranks]

        cell.drive(self._group.wait(0.3, lambda: not waiting()))
        if not waiting():
            return
        cell.view.note(
            f"Waiting for {name_ranks(waiting())}, still busy with an earlier cell. "
            "Interrupt to kill it."
        )
        cell.drive(stopping.await_stragglers(self._group, [self._group[r] for r in waiting()]))
        if cell.group.interrupts:
            killed = cell.drive(self._group.kill_busy_ranks())
            error = reports.interruption(f"killed {name_ranks(killed)}." if killed else "")
            raise reports.extend(error, self._after_death() if killed else "")
