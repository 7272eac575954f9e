"""Keeps every logged point in the kernel, at sixteen bytes each."""

from array import array

from nbaccel._display.reports import Metrics


class Record:
    """What one run has logged: for each name and rank, its steps and its values."""

    def __init__(self) -> None:
        self.sources: set[str] = set()
        self.series: dict[str, dict[int, tuple[array[float], array[float]]]] = {}

    def add(self, rank: int, metrics: Metrics) -> None:
        self.sources.add(metrics.source)
        for name, (steps, values) in metrics.series.items():
            kept = self.series.setdefault(name, {}).setdefault(rank, (array("d"), array("d")))
            kept[0].extend(steps)
            kept[1].extend(values)


latest = Record()


def for_source(source: str) -> Record:
    """The latest record if the `Accelerator` named `source` has written to it, else a new one."""
    global latest
    if source not in latest.sources:
        latest = Record()
    return latest
