"""Sends one bar's state from a rank, under a name that the other ranks' copies share."""

import sys
import weakref
import zlib
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from nbaccel._display import endings, outlet
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.reports import BarKey, Progress

_FRAMES = 3


class Reporter:
    """Reports on `bar`, whose state `describe(bar, key)` reads."""

    def __init__(self, bar: Any, describe: Callable[[Any, BarKey], Progress]) -> None:
        # Many bars are closed only by being dropped.
        self._bar = weakref.ref(bar)
        self._describe = describe
        self._site = _site()
        self._budget = TokenBucket(per_second=15, burst=10)
        self._sent: float | None = None
        self._handled = endings.handled_now()
        self._join_call()

    def changed(self) -> None:
        if self._call.over:
            self._join_call()
        if self._budget.take():
            self._send()

    def closed(self, bar: Any, leave: bool) -> None:
        # A bar that is collected in some later cell has no business appearing there.
        self._sent = None
        self._call.overdue.pop(self._send_if_moved, None)
        if not self._call.over:
            self._call.unsent.pop(self._send, None)
            report = replace(self._report(bar), closed=True, leave=leave)
            if not report.ending and (place := endings.exit_now(self._handled)):
                report = replace(report, ending="stopped")
                if leave:
                    self._call.left_bars.append((place, report))
            outlet.send(report)

    def _report(self, bar: Any) -> Progress:
        report = self._describe(bar, self._key)
        if outlet.ranks_share_batches:
            report = replace(report, may_repeat=True)
        return replace(report, ending=self._call.ending) if self._call.ending else report

    def _join_call(self) -> None:
        self._call = outlet.call()
        self._key = self._site, self._call.bars_made[self._site]
        self._call.bars_made[self._site] += 1

    def _send(self) -> None:
        if (bar := self._bar()) is not None:
            outlet.send(report := self._report(bar))
            self._sent = report.n
            self._call.unsent[self._send] = self._call.overdue[self._send_if_moved] = None

    def _send_if_moved(self) -> None:
        if (bar := self._bar()) is not None:
            report = self._report(bar)
            if self._sent is not None and self._sent != report.n:
                outlet.send(report)
                self._sent = report.n


def _site() -> int:
    """A number for the lines that led here. File names are left out: cells have several."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(lines) < _FRAMES:
        if not str(frame.f_globals.get("__name__")).startswith(endings.LIBRARIES):
            lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return zlib.crc32(repr(lines).encode())
