"""Keeps every logged point in the kernel, at sixteen bytes each."""

from array import array
from dataclasses import dataclass, field, replace

from nbaccel._display.reports import Metrics


class Record:
    """What one run has logged: for each name and rank, its steps and its values."""

    def __init__(self) -> None:
        self.series: dict[str, dict[int, tuple[array[float], array[float]]]] = {}
        self.last_steps: dict[int, float] = {}
        """By rank."""

    def add(self, rank: int, metrics: Metrics) -> None:
        for name, (steps, values) in metrics.series.items():
            kept = self.series.setdefault(name, {}).setdefault(rank, (array("d"), array("d")))
            kept[0].extend(steps)
            kept[1].extend(values)
        self.last_steps[rank] = max(steps[-1] for steps, _ in metrics.series.values())


Records = dict[str, Record]
"""By `Metrics.source`, for one set of ranks and as long as they live."""

Filed = tuple[int, int, Metrics]
"""The number of a run in its cell, a rank, and its points."""

own: Records = {}
"""Those of this process's own accelerators."""
latest = Record()


@dataclass
class _Run:
    """One cell's additions to a record."""

    record: Record
    first_step: float
    """Where counted steps go on, on every rank: an interrupt may have left their counts apart."""
    shifts: dict[int, float] = field(default_factory=dict)
    counted: dict[str, dict[int, tuple[int, float]]] = field(default_factory=dict)
    """For each name and rank, how many points had a counted step, and the last such step."""

    def add(self, rank: int, metrics: Metrics) -> Metrics:
        if metrics.counted:
            own_first = min(steps[0] for steps, _ in metrics.series.values())
            if shift := self.shifts.setdefault(rank, self.first_step - own_first):
                series = {n: ([s + shift for s in x], y) for n, (x, y) in metrics.series.items()}
                metrics = replace(metrics, series=series)
            for name, (steps, _) in metrics.series.items():
                by_rank = self.counted.setdefault(name, {})
                by_rank[rank] = by_rank.get(rank, (0, 0))[0] + len(steps), steps[-1]
        self.record.add(rank, metrics)
        return metrics


class Recorder:
    """Files one cell's points. The nth accelerators of all ranks make one run, as in a sweep."""

    def __init__(self, records: Records, is_replay: bool = False) -> None:
        """A replay does not become what `history` gives."""
        self._records, self._is_replay = records, is_replay
        self.latest = Record()
        self._earlier = set(records.values())
        self._sources: dict[int, list[str]] = {}
        self._runs: dict[int, _Run] = {}
        self._held: list[Filed] = []

    def take(self, rank: int, metrics: Metrics) -> list[Filed]:
        """Returns the points that could be filed, with their steps as they were recorded."""
        if metrics.source not in (sources := self._sources.setdefault(rank, [])):
            sources.append(metrics.source)
        number = sources.index(metrics.source)
        self._held.append((number, rank, metrics))
        if number not in self._runs:
            # A rank may be new to a run that others began alone. Only they can tell.
            known = self._records.get(metrics.source)
            if known or all(rank in each.last_steps for each in self._earlier):
                self._begin(number, known or Record())
        return self._file()

    def close(self) -> list[Filed]:
        for number in sorted({number for number, _, _ in self._held}):
            self._begin(number, Record())
        return self._file()

    def misaligned(self) -> list[str]:
        """The names that two ranks have logged equally often, but at different counted steps."""
        return [
            name
            for run in self._runs.values()
            for name, by_rank in run.counted.items()
            if len(set(by_rank.values())) > len({count for count, _ in by_rank.values()})
        ]

    def _begin(self, number: int, record: Record) -> None:
        global latest
        self._runs[number] = _Run(record, max(record.last_steps.values(), default=-1) + 1)
        self.latest = self._runs[max(self._runs)].record
        if not self._is_replay:
            latest = self.latest

    def _file(self) -> list[Filed]:
        held, self._held, filed = self._held, [], []
        for number, rank, metrics in held:
            if run := self._runs.get(number):
                self._records[metrics.source] = run.record
                filed.append((number, rank, run.add(rank, metrics)))
            else:
                self._held.append((number, rank, metrics))
        return filed
