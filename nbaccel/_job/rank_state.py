"""What is known of one rank, kept up to date from its messages."""

from collections import deque
from dataclasses import dataclass, field

from nbaccel._job.diagnosis import Gone, Place
from nbaccel._job.pairing import Queue
from nbaccel._protocol import messages
from nbaccel._protocol.messages import Ask, Done, Drained, Exited, Failed, Snapshot
from nbaccel._runtime import sources
from nbaccel._runtime.events import Output
from nbaccel._runtime.sources import Frame

_OUTPUT_KEPT = 4_000


@dataclass(eq=False)
class RankState:
    rank: int
    ready: bool = False
    busy: bool = False
    stopped: bool = False
    outcome: Done | Failed | None = None
    finished_at: float = 0.0
    device: Drained = field(default_factory=Drained)
    """The state of its device when the last task had ended."""
    death: Exited | None = None
    died_at: float = 0.0
    question: Ask | None = None
    left_debugger: bool = False
    promise: messages.Promised | None = None
    paused_in: int = 0
    """The number of the last pause that it has reached."""
    snapshots: deque[Snapshot] = field(default_factory=lambda: deque(maxlen=8))
    """Of the present task, oldest first."""
    probed_at: float | None = None
    """When the probe that has not been answered was sent."""
    dumped: tuple[Frame, ...] = ()
    output: str = ""
    """The end of what it has printed in the present task."""
    _probe_is_stale: bool = False

    @property
    def alive(self) -> bool:
        return self.death is None and not self.stopped

    @property
    def failure(self) -> Failed | None:
        return self.outcome if isinstance(self.outcome, Failed) else None

    @property
    def has_crashed(self) -> bool:
        """Whether it has died, other than as a program that exits on its own error."""
        return self.death is not None and not (self.failure and self.failure.exiting)

    @property
    def queue(self) -> Queue:
        """What its device has been given, as far as the other ranks can count on it."""
        if not self.busy:
            return Queue({} if self.death else self.device.calls)
        if not self.snapshots:
            return Queue(pending=None)
        return Queue(self.snapshots[-1].calls, self.snapshots[-1].on_device)

    @property
    def place(self) -> Place:
        """Where it was last seen."""
        if self.has_crashed:
            return Gone("has died")
        if isinstance(self.outcome, Failed):
            return self.outcome.stack
        if isinstance(self.outcome, Done):
            return Gone("has called sys.exit(0)" if self.outcome.exited else "has finished")
        if not self.busy:
            return Gone("is not running this cell")
        if not self.ready:
            return Gone("is still starting")
        if not self.snapshots:
            return ()
        last = self.snapshots[-1]
        # A rank whose code has ended is where it made the call that its device is in.
        return last.stack or (last.on_device[0].stack if last.on_device else ())

    def begin(self) -> None:
        self.busy, self.outcome, self.question, self.output = True, None, None, ""
        self.left_debugger = False
        self.snapshots.clear()
        self._probe_is_stale = self.probed_at is not None

    @property
    def returned_on_interrupt(self) -> bool:
        return isinstance(self.outcome, Done) and self.outcome.interrupted

    def take(self, message: object, now: float) -> None:
        match message:
            case Output():
                self.output = (self.output + message.text[-_OUTPUT_KEPT:])[-_OUTPUT_KEPT:]
            case messages.Ready():
                self.ready = True
            case Done():
                self.outcome, self.question, self.busy, self.finished_at = message, None, False, now
            case Failed() if not self.failure:  # threads that are ranks may share a process
                self.outcome, self.question, self.finished_at = message, None, now
                self.busy = message.draining or message.exiting
                sources.remember(message.cells)
            case Drained():
                self.device, self.finished_at = message, now
                self.busy = self.outcome is None or bool(self.failure and self.failure.exiting)
            case Snapshot():
                sources.remember({**message.cells, **getattr(message.handling, "cells", {})})
                if not self._probe_is_stale:
                    self.snapshots.append(message)
                self.probed_at, self._probe_is_stale = None, False
            case messages.StackDump():
                self.dumped = message.stack
            case Ask():
                self.question = message
            case messages.LeftDebugger():
                self.left_debugger = True
            case messages.Promised():
                self.promise = message
            case messages.Paused(pause):
                self.paused_in = pause
            case messages.Stopped():
                self.stopped, self.busy = True, False
            case Exited():
                self.death, self.died_at, self.busy, self.question = message, now, False, None
