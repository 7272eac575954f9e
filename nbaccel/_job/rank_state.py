"""What the kernel knows of one rank, kept up to date from the rank's lines."""

import codecs
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nbaccel._host.processes import Process, RankLines
from nbaccel._job.pairing import Queue
from nbaccel._protocol.messages import (
    Ask,
    Done,
    Drained,
    Drawn,
    Failed,
    Probe,
    Ready,
    RunTask,
    Snapshot,
    Stopped,
    Task,
)
from nbaccel._runtime import sources
from nbaccel._runtime.events import ClearOutput, Display, Event, Output
from nbaccel._runtime.sources import Frame

Show = Callable[[int, Event], None]

_MOST_MESSAGES = 200
"""Read from one rank at a time, so that a flood does not starve the others."""


@dataclass(frozen=True)
class Died:
    time: float
    code: int | None
    stack: tuple[Frame, ...]


class Handle:
    def __init__(self, rank: int, process: Process, rank_lines: RankLines) -> None:
        self.rank, self.process, self.channel = rank, process, rank_lines.channel
        self.ready = self.busy = self.stopped = False
        self.outcome: Done | Failed | None = None
        self.finished_at = 0.0
        self.device = Drained()
        """As it was when the last task had ended."""
        self.death: Died | None = None
        self.question: Ask | None = None
        self.snapshots: deque[Snapshot] = deque(maxlen=8)
        """Of the present task, oldest first."""
        self.probed_at: float | None = None
        """When the probe that has not been answered was sent."""
        self._probe_is_stale = False
        self._kept_back: deque[Event] = deque(maxlen=1000)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._pipes = {
            "stdout": (rank_lines.stdout, decoder("replace")),
            "stderr": (rank_lines.stderr, decoder("replace")),
        }

    @property
    def alive(self) -> bool:
        return self.death is None and not self.stopped

    @property
    def queue(self) -> Queue:
        """What its device has been given, as far as the other ranks can count on it."""
        if not self.busy:
            return Queue(self.device.calls if self.alive else {})
        if not self.snapshots:
            return Queue(pending=None)
        return Queue(self.snapshots[-1].calls, self.snapshots[-1].on_device)

    def descriptors(self) -> list[int]:
        """What to wait on for news."""
        pipes = [pipe.fileno() for pipe, _ in self._pipes.values()]
        return [self.channel.fileno(), *pipes] if self.alive else []

    def send(self, message: object) -> None:
        if self.alive:
            with suppress(OSError):  # reading will find that it has died
                self.channel.send(message)

    def begin(self, task: Task) -> None:
        self.busy, self.outcome, self.question = True, None, None
        self.snapshots.clear()
        self._probe_is_stale = self.probed_at is not None
        self.send(RunTask(task))

    def probe(self, thorough: bool = False) -> None:
        # One at a time, since C code that holds the GIL keeps a rank from reading them.
        if self.probed_at is None and self.alive and self.ready:
            self.probed_at = time.monotonic()
            self.send(Probe(thorough))

    def silent_for(self) -> float:
        return 0.0 if self.probed_at is None else time.monotonic() - self.probed_at

    def read(self, show: Show) -> None:
        """Take what has arrived, without waiting."""
        while self._kept_back and show != self.keep_back:
            show(self.rank, self._kept_back.popleft())
        self._read_output(show)
        for _ in range(_MOST_MESSAGES):
            if not (self.alive and self.channel.ready()):
                return
            try:
                message = self.channel.receive()
            except (EOFError, OSError):
                self._note_death()
                message = None
            # What it printed before the message comes before it.
            self._read_output(show)
            self._take(message, show)

    def keep_back(self, _rank: int, event: Event) -> None:
        """A `Show` for when there is no cell to show in."""
        self._kept_back.append(event)

    def _note_death(self) -> None:
        now = time.monotonic()
        self.death = Died(now, self.process.exit_code(1), self.process.dumped_stack())
        self.busy, self.question = False, None
        self.process.kill()  # its DataLoader workers

    def _read_output(self, show: Show) -> None:
        for stream, (pipe, decoder) in list(self._pipes.items()):
            with suppress(BlockingIOError):
                data = os.read(pipe.fileno(), 1 << 20)
                if text := decoder.decode(data, final=not data):
                    show(self.rank, Output("stderr" if stream == "stderr" else "stdout", text))
                if not data:
                    del self._pipes[stream]

    def _take(self, message: object, show: Show) -> None:
        match message:
            case Ready():
                self.ready = True
            case Done() | Failed():
                self.outcome, self.question = message, None
                self.busy = isinstance(message, Failed) and message.draining
                self.finished_at = time.monotonic()
                sources.remember(message.cells if isinstance(message, Failed) else {})
            case Drained():
                self.device, self.finished_at = message, time.monotonic()
                self.busy = self.outcome is None
            case Snapshot():
                sources.remember({**message.cells, **getattr(message.handling, "cells", {})})
                if not self._probe_is_stale:
                    self.snapshots.append(message)
                self.probed_at, self._probe_is_stale = None, False
            case Ask():
                self.question = message
            case Stopped():
                self.stopped, self.busy = True, False
            case Event():
                show(self.rank, message)
                if isinstance(message, Display | ClearOutput):
                    self.send(Drawn())
