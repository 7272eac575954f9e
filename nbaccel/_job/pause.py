"""Has a running job's ranks agree on an update at which all of them pause.

Each at its next update would deadlock, since another may be in the next all-reduce already. So each
promises not to pass its next one, and all go on to the highest of those.
"""

import itertools
from collections.abc import Iterable

from nbaccel._job import diagnosis
from nbaccel._job.group import RankGroup
from nbaccel._protocol.messages import Hold, PauseAt, Resume
from nbaccel._runtime.topology import name_ranks

_numbers = itertools.count(1)


class Pause:
    """A state machine: call `advance` whenever the group has received, and at last `end`."""

    def __init__(self, group: RankGroup, ranks: Iterable[int] = ()) -> None:
        """`ranks` are those that run the job, if not all do."""
        self._group, self._number = group, next(_numbers)
        self._states = [group[rank] for rank in ranks] or group.states
        self.update: int | None = None
        """Where the ranks will pause, once all have promised."""
        self.began = self._last_arrival = group.clock()
        self._arrived: list[int] = []
        self._tell(Hold(self._number))

    @property
    def is_reached(self) -> bool:
        return len(self._arrived) == len(self._states)

    def advance(self) -> None:
        states = self._states
        promised = [
            s.promise.update for s in states if s.promise and s.promise.pause == self._number
        ]
        if self.update is None and len(promised) == len(states):
            self.update = max(promised)
            self._tell(PauseAt(self.update))
        if (arrived := [s.rank for s in states if s.paused_in == self._number]) != self._arrived:
            self._arrived, self._last_arrival = arrived, self._group.clock()

    def obstacle(self) -> str:
        """Why the others can never come, if they only wait for those that have paused."""
        late = {
            state.rank: [each for each in state.snapshots if each.time > self._last_arrival]
            for state in self._states
            if state.rank not in self._arrived
        }
        if not (self._arrived and late and diagnosis.surely_waiting(late)):
            return ""
        return (
            f"{name_ranks(late)} cannot get to update {self.update} while "
            f"{name_ranks(self._arrived)} waits there: the ranks have not made the same number of "
            f"optimizer steps. The run goes on.\n{self._places()}"
        )

    def describe(self) -> str:
        """What is being waited for."""
        which = "the first" if self.update == 1 else "the next"
        return f"Waiting for {which} optimizer step. The ranks are at:\n{self._places()}"

    def end(self, interrupt: bool = False) -> None:
        """Let the ranks go on with the task that they were in."""
        if self.is_reached:  # They may have run others meanwhile.
            for state in self._states:
                if state.alive:
                    state.begin()
        self._tell(Resume(interrupt))

    def _places(self) -> str:
        late = (state for state in self._states if state.rank not in self._arrived)
        return diagnosis.table({state.rank: state.place for state in late})

    def _tell(self, message: object) -> None:
        for state in self._states:
            self._group.send(state, message)
