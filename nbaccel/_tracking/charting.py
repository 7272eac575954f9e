"""Batches logged scalars for the live chart."""

import math
import os
import re
import sys
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbaccel._display import outlet, record
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.reports import Metrics, Points
from nbaccel._tracking.base import flatten

_STALLED_SECONDS = 0.3
_FURTHEST = sys.float_info.max


class ChartFeed:
    def __init__(self, undrawn: re.Pattern[str] | None = None) -> None:
        """Names that match `undrawn` reach `history()`, and get no chart."""
        self._undrawn = undrawn
        self._source = os.urandom(8).hex()
        self._points: deque[tuple[str, float, float]] = deque()
        self._added = 0.0
        self._names: list[str] = []
        self._regular = TokenBucket(per_second=4, burst=10)
        self._unusual = TokenBucket(per_second=2, burst=10)
        self._next_step = 0.0
        self._numbered_in: outlet.Call | None = None
        """The call in which a step was last given. Until one is, a call's steps are counted."""
        weakref.finalize(self, record.own.pop, self._source, None)

    def add(self, values: Mapping[str, Any], step: float | None) -> None:
        """A `step` of `None` is one more than the last."""
        if step is not None and self._is_counting:
            self.send()
            self._numbered_in = outlet.call()
        step = self._next_step if step is None else max(-_FURTHEST, min(step, _FURTHEST))
        self._next_step = step + 1
        flat = flatten(values)
        self._added = time.monotonic()
        for name, value in flat.items():
            if isinstance(value, float | int):
                self._points.append((name, step, _as_float(value)))
        # An epoch's result often comes just after a quick loop and just before a long silence.
        names, self._names = self._names, list(flat)
        if self._regular.take() or (names != self._names and self._unusual.take()):
            self.send()
        else:
            outlet.call().overdue[self._send_if_stalled] = None

    @property
    def _is_counting(self) -> bool:
        return self._numbered_in is None or self._numbered_in.over

    def _send_if_stalled(self) -> None:
        # While the rank logs, it sends for itself, and two senders could swap their batches.
        if time.monotonic() - self._added > _STALLED_SECONDS:
            self.send()

    def send(self) -> None:
        series: dict[str, Points] = {}
        with suppress(IndexError):
            while True:
                name, step, value = self._points.popleft()
                steps, numbers = series.get(name) or series.setdefault(name, ([], []))
                steps.append(step)
                numbers.append(value)
        if series:
            undrawn = frozenset(filter(self._undrawn.fullmatch, series) if self._undrawn else ())
            outlet.send(Metrics(self._source, series, undrawn, self._is_counting))


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
