"""Keeps every logged point in the kernel, at sixteen bytes each."""

from array import array
from dataclasses import dataclass, field

from nbaccel._display.reports import Metrics


@dataclass
class Record:
    """What one run has logged: for each name and rank, its steps and its values."""

    sources: set[str] = field(default_factory=set)
    series: dict[str, dict[int, tuple["array[float]", "array[float]"]]] = field(
        default_factory=dict
    )

    def add(self, rank: int, metrics: Metrics) -> None:
        self.sources.add(metrics.source)
        for name, (steps, values) in metrics.series.items():
            kept = self.series.setdefault(name, {}).setdefault(rank, (array("d"), array("d")))
            kept[0].extend(steps)
            kept[1].extend(values)


_latest = Record()


def latest() -> Record:
    return _latest


def for_source(source: str) -> Record:
    """The latest record if the `Accelerator` named `source` has written to it, else a new one."""
    global _latest
    if source not in _latest.sources:
        _latest = Record()
    return _latest
