"""A run's events as lines of JSON, which its agent appends and any number of kernels read."""

import base64
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbaccel._display.reports import BarKey, Metrics, Progress
from nbaccel._runs import files
from nbaccel._runtime.events import ClearOutput, Display, Event, Note, Output
from nbaccel._timing.stopwatch import Timing


@dataclass(frozen=True)
class Restart(Event):
    """The events that follow are those of new ranks."""


_KINDS: dict[str, type[Event]] = {
    "output": Output,
    "display": Display,
    "clear": ClearOutput,
    "note": Note,
    "progress": Progress,
    "metrics": Metrics,
    "timing": Timing,
    "restart": Restart,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_WRITE_EVERY = 0.05
_MOST_UNWRITTEN = 1 << 26
_READ_BYTES = 1 << 14
"""So few that their objects are gone before a garbage collection would walk them."""

Entry = tuple[int, Event]
"""A rank and its event."""


class Writer:
    """It never raises: what a full disk refuses is kept, and written once there is room."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._file, self._clock = files.create(path), clock
        self._size = os.fstat(self._file.fileno()).st_size
        self._began = self._written = clock()
        self._records: list[dict[str, Any]] = []
        self._latest: dict[int, dict[str, Any]] = {}
        self._bars: dict[tuple[int, BarKey], tuple[float, Progress | None]] = {}
        """When each open bar was last recorded, and its state since."""
        self._points: dict[int, tuple[float, Metrics]] = {}
        """When each rank logged the first of its points that are not recorded yet, and those."""
        self._unwritten = bytearray()
        self._has_dropped = False

    def add(self, rank: int, event: Event) -> None:
        if isinstance(event, Metrics):
            self._collect(rank, event)
            return
        if isinstance(event, Restart):
            self._record_points(list(self._points))
        if isinstance(event, Progress):
            if (rank, event.key) in self._bars and not event.closed:
                self._bars[rank, event.key] = self._bars[rank, event.key][0], event
                return
            self._bars[rank, event.key] = self._clock(), None
            if event.closed:
                del self._bars[rank, event.key]
        self._record(rank, event)

    def _collect(self, rank: int, event: Metrics) -> None:
        empty = replace(event, series={})
        if rank in self._points and replace(self._points[rank][1], series={}) != empty:
            self._record_points([rank])
        series: Any = self._points.setdefault(rank, (self._clock(), empty))[1].series
        for name, (steps, values) in event.series.items():
            kept = series.setdefault(name, ([], []))
            kept[0].extend(steps)
            kept[1].extend(values)

    def _record_points(self, ranks: list[int]) -> None:
        for rank in ranks:
            self._record(rank, self._points.pop(rank)[1])

    def _record(self, rank: int, event: Event) -> None:
        if len(self._unwritten) > _MOST_UNWRITTEN and isinstance(
            event, Output | Display | Progress
        ):
            if not self._has_dropped:
                self._record(rank, Note("The disk was full, so some output is missing here."))
            self._has_dropped = True
        elif isinstance(event, Output) and self._latest.get(rank, {}).get("stream") == event.stream:
            self._latest[rank]["text"] += event.text
        else:
            self._latest[rank] = {"event": _NAMES[type(event)], "rank": rank, **vars(event)}
            self._records.append(self._latest[rank])

    def flush(self, everything: bool = False) -> bool:
        """Write what is due. Returns whether nothing had to be kept back for lack of room."""
        now = self._clock()
        if not everything and now - self._written < _WRITE_EVERY:
            return not self._unwritten
        # Several reports a second from each bar and chart would be most of a long run's journal.
        rest = 0 if everything else min(0.1 + (now - self._began) / 100, 2.0)
        for (rank, key), (recorded, report) in self._bars.items():
            if report and now - recorded >= rest:
                self._bars[rank, key] = now, None
                self._record(rank, report)
        self._record_points([r for r, (since, _) in self._points.items() if now - since >= rest])
        for record in self._records:
            self._unwritten += json.dumps(record, separators=(",", ":"), default=_plain).encode()
            self._unwritten += b"\n"
        self._records, self._latest, self._written = [], {}, now
        with suppress(OSError):
            while self._unwritten:
                count = os.pwrite(self._file.fileno(), self._unwritten, self._size)
                self._size += count
                del self._unwritten[:count]
            self._has_dropped = False
        return not self._unwritten


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()  # as in a notebook's file
    return sorted(value) if isinstance(value, frozenset) else str(value)


class Reader:
    """Reads up to the first line that is not whole, and goes on from there the next time."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def read(self) -> Iterator[Entry]:
        with open(self._path, "rb") as file:
            file.seek(self._position)
            while lines := file.readlines(_READ_BYTES):
                entries = _parse(lines)
                self._position += sum(map(len, lines[: len(entries)]))
                yield from entries
                if len(entries) < len(lines):
                    return


def _parse(lines: list[bytes]) -> list[Entry]:
    whole = lines if lines[-1].endswith(b"\n") else lines[:-1]
    entries: list[Entry] = []
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        try:
            records = json.loads(b"[%b]" % b",".join(whole))  # several times as fast as one by one
        except ValueError:
            records = map(json.loads, whole)
        for record in records:
            kind, rank = _KINDS[record.pop("event")], record.pop("rank")
            if kind is Progress:
                record["key"] = tuple(record["key"])
            elif kind is Metrics:
                record["undrawn"] = frozenset(record["undrawn"])
            entries.append((rank, kind(**record)))
    return entries
