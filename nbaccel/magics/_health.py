"""Knows whether a session's ranks can take another cell, and what to say or do if not."""

from collections.abc import Sequence

from nbaccel._host.local import WorkerGroup
from nbaccel._job import blame
from nbaccel._job.job import Supervisor
from nbaccel._protocol.messages import Failed
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import NbaccelError, RankDiedError
from nbaccel.magics import _repair
from nbaccel.magics._sharing.tracking import Sharing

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
        return [handle.rank for handle in self._group.handles if not handle.alive]

    @property
    def busy(self) -> list[int]:
        return [handle.rank for handle in self._group.handles if handle.busy]

    @property
    def damaged(self) -> list[int]:
        """The ranks that have stepped on an aborted collective, until they are repaired."""
        return [h.rank for h in self._group.handles if h.alive and h.device.damaged]

    def best_source(self) -> int:
        """The lowest rank that can answer and is whole, as far as there is one."""
        faulted = [handle.rank for handle in self._group.handles if handle.device.faulted]
        return min(
            self._group.ranks,
            key=lambda r: (r in self.dead, r in self.busy, r in faulted, r in self.damaged, r),
        )

    def damage(self) -> str:
        return blame.damage({h.rank: h.device for h in self._group.handles if h.alive})

    def note_outcomes(self, ranks: Sequence[int]) -> None:
        failed = {r: o for r in ranks if isinstance(o := self._group[r].outcome, Failed)}
        self.failed_ranks = sorted(
            failed, key=lambda r: (failed[r].interrupted or failed[r].echo, failed[r].time)
        )

    def after_failure(self, cell: Supervisor) -> str:
        """Take stock, and say what state the ranks are in. Repairs wait for the next cell."""
        state = self._take_stock(cell)
        return "\n".join(filter(None, [self.damage(), state]))

    def _take_stock(self, cell: Supervisor) -> str:
        self._needs_repair, self._unheard = True, set(self._group.ranks)
        interrupted, cell.keyboard.interrupts = cell.cut_short, 0
        self._hear(cell)
        if self.dead:
            return self._after_death()
        if self.busy:
            return (
                f"Still busy: {name_ranks(self.busy)}. The next cell will wait for it, "
                "and interrupting that cell kills it."
            )
        conditions = _repair.examine(cell)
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

    def _judge(self, conditions: dict[int, _repair.Condition], interrupted: bool) -> None:
        strategies = sorted({name for each in conditions.values() for name in each.strategies})
        if any(handle.device.faulted for handle in self._group.handles):
            self.beyond_repair = (
                f"A GPU fault lasts as long as its process, so training needs {_RESTART}. "
                "Values that are on the CPU can still be pulled."
            )
        elif strategies and (interrupted or _repair.needs_new_groups(conditions)):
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

    def _hear(self, cell: Supervisor) -> None:
        free = self._unheard - {*self.dead, *self.busy}
        for rank, names in cell.run(dict.fromkeys(free, _repair.TakeAssigned())).items():
            self._sharing.assigned_in_rank(rank, names)
        self._unheard -= free

    def _after_death(self) -> str:
        survivors = [rank for rank in self._group.ranks if rank not in self.dead]
        if not survivors:
            return f"No rank is left. {_RESTART} starts new ones."
        source = min(survivors, key=lambda rank: (rank in self.damaged, rank))
        return (
            f"Training needs {_RESTART}, since {name_ranks(self.dead)} died. Before that, "
            f"`%nbaccel pull NAME --rank {source}` saves what {name_ranks(survivors)} held."
        )

    def make_ready(self, cell: Supervisor, ranks: Sequence[int], collective: bool) -> None:
        """Wait for `ranks` if they are busy. For a cell, also repair what the last one left."""
        known_dead = self.dead
        cell.pump(0)
        self._wait_for(cell, ranks)
        if dead := [rank for rank in self.dead if rank in ranks]:
            death = self._group[dead[0]].death
            if dead[0] in known_dead or death is None:
                raise RankDiedError(self._after_death(), dead[0])
            error = blame.died(dead[0], death, cell.view.last_output(dead[0]), {})
            raise blame.extend(error, self._after_death())
        self._hear(cell)
        if not (collective and self._needs_repair) or self.dead or self.busy:
            return
        conditions = _repair.examine(cell)
        self._judge(conditions, interrupted=False)
        if self.beyond_repair:
            cell.view.note(self.beyond_repair)
        elif self._group.meeting.machines == 1:
            try:
                _repair.repair(cell, conditions)
            except NbaccelError as error:
                self.beyond_repair = (
                    f"The ranks could not be joined up again, so training needs {_RESTART}. "
                    "Until then, every variable can still be pulled."
                )
                raise blame.extend(error, self.beyond_repair) from None
            self._needs_repair = False

    def _wait_for(self, cell: Supervisor, ranks: Sequence[int]) -> None:
        def waiting() -> list[int]:
            return [rank for rank in self.busy if rank in ranks]

        cell.wait(0.3, lambda: not waiting())
        if not waiting():
            return
        cell.view.note(
            f"Waiting for {name_ranks(waiting())}, still busy with an earlier cell. "
            "Interrupt to kill it."
        )
        cell.finish_earlier_task(waiting())
        if cell.keyboard.interrupts:
            killed = cell.kill_busy_ranks()
            error = blame.interruption(f"killed {name_ranks(killed)}." if killed else "")
            raise blame.extend(error, self._after_death() if killed else "")
