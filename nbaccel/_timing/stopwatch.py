"""Divides a rank's time between loading data, computing and waiting for the other ranks.

On a GPU the host runs ahead, so there the time is the device's: each change of activity puts an
event on its stream, which is read once the device has passed it. Nothing waits for the device.
"""

import os
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nbaccel._runtime.events import Event

T = TypeVar("T")

LOADING, COMPUTING, WAITING, PAUSED = range(4)

graph_captures: set[int] = set()
"""The CUDA graphs being captured, which any look at the device would spoil."""


@dataclass(frozen=True)
class Timing(Event):
    """One rank's seconds in a launch or a cell so far."""

    loading: float
    computing: float
    waiting: float
    samples: int | None
    peak_memory: int
    device: str
    misses_waits: bool = False
    """Whether the device may have waited where that cannot be seen."""


class Stopwatch:
    """For the thread that makes it, or for one that works while that thread is blocked."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: deque[tuple[Any, int]] = deque()
        """Events on the device, each with the activity that it began."""
        self.restart()
        _own.stopwatch = self

    def restart(self) -> None:
        self.activity = COMPUTING
        self.samples: int | None = None
        self._seconds, self._since = [0.0] * 4, time.perf_counter()
        self._stream: Any = None
        self._misses_waits = self._has_loaded = False
        self._marks.clear()

    def switch(self, activity: int) -> int:
        """Returns the activity that it ends."""
        before = self.activity
        if activity == LOADING and not self._has_loaded:  # What sets a run up is not its loop.
            self.restart()
            self._has_loaded = True
        if self._device.type == "cuda" and torch.cuda.is_initialized():
            self._mark(activity)
        else:
            now = time.perf_counter()
            self._seconds[self.activity] += now - self._since
            self._since = now
        self.activity = activity
        return before

    def _mark(self, activity: int) -> None:
        if graph_captures:
            return
        with suppress(RuntimeError):  # The training will meet a device's fault by itself.
            stream, marks = torch.cuda.current_stream(self._device), self._marks
            if self._stream is None:
                self._stream = stream
                self._seconds[self.activity] += time.perf_counter() - self._since
            if activity == WAITING and stream != self._stream:
                self._misses_waits, activity = True, self.activity
            marks.append((self._stream.record_event(torch.cuda.Event(True)), activity))
            while len(marks) > 1 and marks[1][0].query():
                began, what = marks.popleft()
                self._seconds[what] += began.elapsed_time(marks[0][0]) / 1000

    def count(self, samples: int | None) -> None:
        if samples is not None:
            self.samples = (self.samples or 0) + samples

    def read(self) -> Timing:
        """For any thread. On a GPU it lacks what the device has not yet been seen to pass."""
        seconds = list(self._seconds)
        if self._stream is None:
            seconds[self.activity] += time.perf_counter() - self._since
        if self._stream is not None:
            memory = torch.cuda.max_memory_allocated(self._device)
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            memory *= 1 if sys.platform == "darwin" else 1024
        loading, computing, waiting, _ = seconds
        kind = self._device.type
        return Timing(loading, computing, waiting, self.samples, memory, kind, self._misses_waits)


class _Own(threading.local):
    stopwatch: Stopwatch | None = None


_own = _Own()
os.register_at_fork(after_in_child=lambda: vars(_own).clear())


def of_this_thread() -> Stopwatch | None:
    return _own.stopwatch


class Spending:
    """A block that counts as `activity`, in a rank's own thread."""

    __slots__ = ("_activity", "_before", "_stopwatch")

    def __init__(self, activity: int) -> None:
        self._activity, self._stopwatch = activity, _own.stopwatch

    def __enter__(self) -> None:
        if self._stopwatch is not None:
            self._before = self._stopwatch.switch(self._activity)

    def __exit__(self, *_: object) -> None:
        if self._stopwatch is not None:
            self._stopwatch.switch(self._before)


def next_batch(take: Callable[[Any], T], batches: Iterator[T], size: Callable[[T], Any]) -> T:
    """`take(batches)`, as loading. A loader inside another is not counted again."""
    stopwatch = _own.stopwatch
    if stopwatch is None or stopwatch.activity == LOADING:
        return take(batches)
    before = stopwatch.switch(LOADING)
    try:
        batch = take(batches)
    finally:
        stopwatch.switch(before)
    stopwatch.count(size(batch))
    return batch
