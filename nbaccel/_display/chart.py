"""Reduces logged values to what a chart can show, at a constant cost for each point."""

import math

from nbaccel._display import chart_markup, record
from nbaccel._display.chart_markup import Column, Summary
from nbaccel._display.reports import Metrics
from nbaccel._display.surface import Rendering

_COLUMNS = 160
_MOST_CHARTS = 24


class Curve:
    """One name's points from every rank, gathered in columns that widen as the run goes on."""

    def __init__(self) -> None:
        self._width = 2.0**-20
        # For each column: count, sum of steps, sum of values, least value, greatest value.
        self._columns: dict[int, list[float]] = {}
        self._latest: dict[int, tuple[float, float]] = {}
        self._not_finite: tuple[float, float] | None = None

    def add(self, rank: int, steps: list[float], values: list[float]) -> None:
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                self._not_finite = self._not_finite or (step, value)
                continue
            self._merge_column(int(step // self._width), [1, step, value, value, value])
            while len(self._columns) > _COLUMNS:
                narrow, self._columns = self._columns, {}
                self._width *= 2
                for index, column in narrow.items():
                    self._merge_column(index // 2, column)
        self._latest[rank] = steps[-1], values[-1]

    def summary(self, name: str) -> Summary:
        step = max(step for step, _ in self._latest.values())
        last = [value for at, value in self._latest.values() if at == step]
        columns = [
            Column(steps / count, total / count, low, high)
            for _, (count, steps, total, low, high) in sorted(self._columns.items())
        ]
        mean = sum(last) / len(last)
        return Summary(name, columns, step, mean, len(self._latest), self._not_finite)

    def _merge_column(self, index: int, new: list[float]) -> None:
        column = self._columns.setdefault(index, new)
        if column is not new:
            column[0] += new[0]
            column[1] += new[1]
            column[2] += new[2]
            column[3] = min(column[3], new[3])
            column[4] = max(column[4], new[4])


class Charts:
    """The charts of one view. The points themselves go to the kernel's record."""

    def __init__(self) -> None:
        self._records: list[record.Record] = []
        self._sources: dict[int, list[str]] = {}
        """Each rank's accelerators. The nth of every rank make one run, as in a sweep."""
        self._curves: dict[str, Curve] = {}
        self._drawn: dict[str, Rendering] = {}
        self._uncharted: set[str] = set()

    def update(self, rank: int, metrics: Metrics) -> bool:
        """Take `metrics`. Returns whether they are the first from `rank`."""
        is_first = rank not in self._sources
        if metrics.source not in (sources := self._sources.setdefault(rank, [])):
            sources.append(metrics.source)
        if (run := sources.index(metrics.source)) == len(self._records):
            self._records.append(record.for_source(metrics.source))
        self._records[run].add(rank, metrics)
        for name, (steps, values) in metrics.series.items():
            if name in metrics.undrawn:
                continue
            name += f" (run {run + 1})" if run else ""
            if name in self._curves or len(self._curves) < _MOST_CHARTS:
                self._curves.setdefault(name, Curve()).add(rank, steps, values)
                self._drawn.pop(name, None)
            else:
                self._uncharted.add(name)
        return is_first

    def render(self) -> Rendering:
        for name, curve in self._curves.items():
            if name not in self._drawn:
                self._drawn[name] = chart_markup.draw(curve.summary(name))
        return chart_markup.gallery([self._drawn[n] for n in self._curves], len(self._uncharted))
