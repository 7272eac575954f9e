"""Records which prepared loaders' loops this thread is in, where in them, and what was done there.

It decides nothing. Accumulation, schedulers and metrics each read it for their own question.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_ENDED_KEPT = 32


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
    previous: int = 0
    latest: int = 0
    batches: int = 0
    """At how many."""

    def note(self, batch: int) -> None:
        if batch != self.latest:
            self.first, self.previous, self.latest = self.first or batch, self.latest, batch
            self.batches += 1


@dataclass(eq=False)
class Loop:
    """One pass over a loader. Its times are values of `Loops.time`."""

    loader: object
    """What all passes over one loader have in common."""
    length: int | None
    """How many batches it is expected to give."""
    interleaved: bool
    """Whether the ranks take samples in turn, and not batches."""
    opened: int
    """When `iter` was called."""
    began: int = 0
    """When it gave its first batch."""
    previous_time: int = 0
    """When it gave the batch before its latest, or else when it was opened."""
    time: int = 0
    """When it gave its latest batch."""
    ended: int = 0
    steps: list[Step] = field(default_factory=list)
    """The batches given so far."""
    rows: int = 0
    running: bool = True
    is_exhausted: bool = False
    """Whether it was asked for a batch after its last."""
    trained: Uses = field(default_factory=Uses)
    gathered: Uses = field(default_factory=Uses)
    """Where a metric was taken to be of its batches, while it ran."""
    collected_at: int = 0
    """The last batch at which a metric was of several batches."""
    was_gathered: bool = False
    """Whether any metric was put down to it, be it a mean or of the whole pass."""
    afterwards: dict[object, Callable[[], None]] = field(default_factory=dict)
    """Called once, at its next batch or its end. That is when a guess can be checked."""

    @property
    def remaining(self) -> int | None:
        """How many batches are left, counting the present one."""
        return None if self.length is None else self.length - len(self.steps) + 1

    @property
    def at_end(self) -> bool:
        return bool(self.steps) and self.steps[-1].last

    @property
    def only_evaluates(self) -> bool:
        """Whether its batches have gone by for metrics, with no training between them."""
        return (
            self.was_gathered and self.trained.first in (0, len(self.steps)) and len(self.steps) > 1
        )

    def move_on(self) -> None:
        if self.afterwards:
            waiting, self.afterwards = self.afterwards, {}
            for call in waiting.values():
                call()


class Loops:
    """One thread's passes over prepared loaders, running and lately ended."""

    def __init__(self) -> None:
        self.running: list[Loop] = []
        """In the order of their latest batches. One that `break` left stays while it is held."""
        self.ended: list[Loop] = []
        """Each loader's last whole pass and its last partial one, in the order of their ends."""
        self.elsewhere: Loop | None = None
        """The last pass that another thread began, over a loader that was prepared in this one."""
        self.elsewhere_time = 0
        self.training_calls = 0
        """How many backward passes and optimizer steps there have been."""
        self.time = 0
        """It goes up whenever a loop is opened or gives a batch."""

    @property
    def current(self) -> Loop | None:
        """Of the loops still running, the one that gave a batch last."""
        return self.running[-1] if self.running else None

    def since(self, time: int) -> list[Loop]:
        """The running loops that gave a batch to train on after `time`, as two under `zip` do."""
        return [loop for loop in self.running if loop.time > time and not loop.only_evaluates]

    def tick(self) -> int:
        self.time += 1
        return self.time

    def advance(self, loop: Loop, step: Step) -> None:
        # An endless loop then grows by one pointer a step.
        loop.steps.append(loop.steps[-1] if loop.steps[-1:] == [step] else step)
        loop.previous_time = loop.time or self._restarted(loop) or loop.opened
        loop.time, loop.running = self.tick(), True
        loop.began, loop.rows = loop.began or loop.time, loop.rows + (step.size or 0)
        if self.current is not loop:
            self.running = [*(other for other in self.running if other is not loop), loop]
        loop.move_on()

    def _restarted(self, loop: Loop) -> int | None:
        """The time of the loader's last batch, if it ran out just now and was opened again."""
        last = self.ended[-1] if self.ended else None
        is_again = last and last.loader is loop.loader and last.ended + 1 == loop.opened
        return last.time if last and is_again and last.is_exhausted else None

    def note_training(self) -> None:
        self.training_calls += 1
        for loop in self.running:
            loop.trained.note(len(loop.steps))

    def leave(self, loop: Loop) -> None:
        if not loop.running:
            return
        loop.running, loop.ended = False, self.time
        self.running = [other for other in self.running if other is not loop]
        kind = loop.loader, loop.at_end
        others = [other for other in self.ended if (other.loader, other.at_end) != kind]
        self.ended = [*others[-_ENDED_KEPT:], loop]
        loop.move_on()

    def leave_all(self) -> None:
        """After a failure, which shows nothing of the loops' shapes."""
        for loop in self.running:
            loop.afterwards.clear()
            self.leave(loop)
        self.elsewhere = None


class _PerThread(threading.local):
    # On older TPUs, two ranks are threads of one process.
    def __init__(self) -> None:
        self.loops = Loops()


_thread = _PerThread()


def here() -> Loops:
    """The calling thread's record of its loops."""
    return _thread.loops
