"""Keeps track of which prepared loader's loop this thread is in, and where in it."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple


class Step(NamedTuple):
    """What this rank knows of one of its batches."""

    size: int | None = None
    padding: int = 0
    last: bool = False
    ranks: int | None = None
    """How many ranks have a batch at this step, if not all."""


@dataclass
class Uses:
    """At which of a loop's batches something was done. They are numbered from 1."""

    first: int = 0
    latest: int = 0
    batches: int = 0
    """At how many."""

    def note(self, batch: int) -> None:
        self.batches += batch != self.latest
        self.first, self.latest = self.first or batch, batch


@dataclass(eq=False)
class Loop:
    """One pass over a loader."""

    length: int | None
    """How many batches it is expected to give."""
    interleaved: bool = False
    """Whether the ranks take samples in turn, and not batches."""
    steps: list[Step] = field(default_factory=list)
    """The batches given so far."""
    running: bool = True
    time: int = 0
    """The value of `Loops.time` at its latest batch."""
    was_gathered: bool = False
    trained: Uses = field(default_factory=Uses)

    @property
    def remaining(self) -> int | None:
        """How many batches are left, counting the present one."""
        return None if self.length is None else self.length - len(self.steps) + 1


class Loops:
    def __init__(self) -> None:
        self._running: list[Loop] = []
        self.completed: Loop | None = None
        """The last loop that ran to its end, until another takes a step."""
        self.ungathered: dict[int, int] = {}
        """The padding of earlier such loops that no metric came from, by their number of rows."""
        self.training_calls = 0
        """How many backward passes and optimizer steps there have been."""
        self.time = 0
        """How many batches all loops have given."""

    @property
    def current(self) -> Loop | None:
        """Of the loops still running, the one that gave a batch last."""
        return self._running[-1] if self._running else None

    def since(self, time: int) -> list[Loop]:
        """The running loops that gave a batch after `time`, as two under `zip` do; or `current`."""
        return [loop for loop in self._running if loop.time > time] or self._running[-1:]

    def advance(self, loop: Loop, step: Step) -> None:
        # An endless loop then grows by one pointer a step.
        loop.steps.append(loop.steps[-1] if loop.steps[-1:] == [step] else step)
        if (done := self.completed) is not None and not done.was_gathered:
            rows = sum(each.size or 0 for each in done.steps)
            self.ungathered[rows] = sum(each.padding for each in done.steps)
        loop.running, self.completed = True, None
        loop.time = self.time = self.time + 1
        if self.current is not loop:
            self._running = [*(other for other in self._running if other is not loop), loop]

    def note_training(self) -> None:
        self.training_calls += 1
        for loop in self._running:
            loop.trained.note(len(loop.steps))

    def leave(self, loop: Loop) -> None:
        loop.running = False
        self._running = [other for other in self._running if other is not loop]

    def leave_all(self) -> None:
        for loop in self._running:
            self.leave(loop)


class _PerThread(threading.local):
    # On older TPUs, two ranks are threads of one process.
    def __init__(self) -> None:
        self.loops = Loops()


_thread = _PerThread()


def here() -> Loops:
    return _thread.loops
