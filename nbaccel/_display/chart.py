"""Reduces logged values to what a chart can show, at a constant cost for each point."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from nbaccel._display import chart_markup, record
from nbaccel._display.chart_markup import Column, Summary
from nbaccel._display.reports import Metrics, Points
from nbaccel._display.surface import Rendering
from nbaccel._runtime.topology import number_ranks

_COLUMNS = 160
MOST_CHARTS = 24
_MANY_POINTS = 2000
_LARGEST = 1e290
"""Points are drawn no further out than this, so that their sums and differences stay finite."""


class Curve:
    """One name's points from every rank, gathered in columns that widen as the run goes on."""

    def __init__(self) -> None:
        self._width = 2.0**-20
        # For each column: count, sum of steps, sum of values, least value, greatest value.
        self._columns: dict[int, list[float]] = {}
        self._recent: dict[int, deque[Points]] = {}
        """Each rank's last batches, in which to find a step that all have reached."""
        self._not_finite: tuple[float, float] | None = None

    def add(self, rank: int, steps: list[float], values: list[float]) -> None:
        (self._add_many if len(steps) > _MANY_POINTS else self._add_each)(steps, values)
        self._recent.setdefault(rank, deque(maxlen=3)).append((steps, values))

    def _add_each(self, steps: Sequence[float], values: Sequence[float]) -> None:
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                self._not_finite = self._not_finite or (step, value)
                continue
            if abs(step) > _LARGEST or abs(value) > _LARGEST:
                step, value = (max(-_LARGEST, min(each, _LARGEST)) for each in (step, value))
            self._merge_column(int(step // self._width), [1, step, value, value, value])
            while len(self._columns) > _COLUMNS:
                self._widen()

    def _add_many(self, steps: Sequence[float], values: Sequence[float]) -> None:
        """The same, for a replay."""
        points = np.array([steps, values], np.float64)
        is_finite = np.isfinite(points[1])
        self._add_each(*points[:, ~is_finite][:, :1].tolist())
        x, y = points[:, is_finite].clip(-_LARGEST, _LARGEST)
        while len(np.unique(x[:: len(x) // _MANY_POINTS + 1] // self._width)) > _COLUMNS:
            self._widen()
        order = np.argsort(indices := x // self._width, kind="stable")
        indices, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
        parts = ((np.add, x), (np.add, y), (np.minimum, y), (np.maximum, y))
        columns = np.array([counts, *(how.reduceat(each[order], starts) for how, each in parts)])
        for index, column in zip(indices.tolist(), columns.T.tolist(), strict=True):
            self._merge_column(int(index), column)
        while len(self._columns) > _COLUMNS:
            self._widen()

    def _widen(self) -> None:
        narrow, self._columns = self._columns, {}
        self._width *= 2
        for index, column in narrow.items():
            self._merge_column(index // 2, column)

    def summary(self, name: str, is_final: bool) -> Summary:
        ends = [batches[-1][0][-1] for batches in self._recent.values()]
        step = max(ends) if is_final or len(self._at(min(ends))) < len(ends) else min(ends)
        last = self._at(step)
        columns = [
            Column(steps / count, total / count, low, high)
            for _, (count, steps, total, low, high) in sorted(self._columns.items())
        ]
        mean = sum(value / len(last) for value in last.values())
        whose = f"mean of {len(last)} ranks" if len(last) > 1 else number_ranks(last)
        whose = "" if self._recent.keys() == {0} else whose
        return Summary(name, columns, step, mean, whose, self._not_finite)

    def _at(self, step: float) -> dict[int, float]:
        """The last value at `step` of each rank that has lately had one."""
        return {
            rank: values[-1 - steps[::-1].index(step)]
            for rank, batches in self._recent.items()
            for steps, values in batches
            if step in steps
        }

    def _merge_column(self, index: int, new: list[float]) -> None:
        column = self._columns.setdefault(index, new)
        if column is not new:
            column[0] += new[0]
            column[1] += new[1]
            column[2] += new[2]
            column[3] = min(column[3], new[3])
            column[4] = max(column[4], new[4])


class Charts:
    """The charts of one view. The points themselves go to the kernel's `records`, if given."""

    def __init__(self, records: record.Records | None) -> None:
        self._recorder = record.Recorder({} if records is None else records, records is None)
        self._heard: set[int] = set()
        self._curves: dict[str, Curve] = {}
        self._drawn: dict[str, Rendering] = {}
        self._uncharted: set[str] = set()
        self._closed = False

    def update(self, rank: int, metrics: Metrics) -> bool:
        """Take `metrics`. Returns whether they are the first from `rank`."""
        is_first = rank not in self._heard
        self._heard.add(rank)
        self._add(self._recorder.take(rank, metrics))
        return is_first

    def close(self) -> list[str]:
        """Returns what the user should be warned of."""
        self._add(self._recorder.close())
        self._closed = True
        self._drawn.clear()
        names = self._recorder.misaligned()
        return [
            f"The ranks logged {name!r} equally often but at different steps, since some made "
            "more calls of log() than others. Its mean mixes steps: pass `step=` to log()."
            for name in names[:1]
        ]

    def _add(self, filed: list[record.Filed]) -> None:
        for run, rank, metrics in filed:
            for name, (steps, values) in metrics.series.items():
                if name in metrics.undrawn:
                    continue
                name += f" (run {run + 1})" if run else ""
                if name in self._curves or len(self._curves) < MOST_CHARTS:
                    self._curves.setdefault(name, Curve()).add(rank, steps, values)
                    self._drawn.pop(name, None)
                else:
                    self._uncharted.add(name)

    def render(self) -> Rendering:
        for name, curve in self._curves.items():
            if name not in self._drawn:
                self._drawn[name] = chart_markup.draw(curve.summary(name, self._closed))
        return chart_markup.gallery([self._drawn[n] for n in self._curves], len(self._uncharted))
