"""Batches logged scalars for the live chart."""

import os
from collections.abc import Mapping
from typing import Any

from nbaccel._display import outlet
from nbaccel._display.budget import Budget
from nbaccel._display.reports import Metrics, Points
from nbaccel._tracking.base import flatten


class ChartFeed:
    def __init__(self) -> None:
        self._source = os.urandom(8).hex()
        self._series: dict[str, Points] = {}
        self._names: list[str] = []
        self._regular = Budget(per_second=10, burst=10)
        self._unusual = Budget(per_second=2, burst=10)

    def add(self, values: Mapping[str, Any], step: float) -> None:
        flat = flatten(values)
        for name, value in flat.items():
            if isinstance(value, float | int):
                steps, numbers = self._series.get(name) or self._series.setdefault(name, ([], []))
                steps.append(step)
                numbers.append(float(value))
        # An epoch's result often comes just after a quick loop and just before a long silence.
        names, self._names = self._names, list(flat)
        if self._regular.take() or (names != self._names and self._unusual.take()):
            self.send()

    def send(self) -> None:
        if self._series:
            series, self._series = self._series, {}
            outlet.send(Metrics(self._source, series))
