"""The events that carry progress and logged values from a rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nbaccel._runtime.events import Event

BarKey = tuple[int, int]
"""Where in the code a bar was made, and how many were made there before: alike on every rank."""

Ending = Literal["stopped", "interrupted", "failed"]
"""Why a bar did not reach its end: its loop was left, the user pressed stop, or it raised."""

Points = tuple[list[float], list[float]]
"""Steps, and the value at each."""


@dataclass(frozen=True)
class Progress(Event):
    """The whole state of one rank's bar, so that any report but the last can be skipped."""

    key: BarKey
    n: float
    total: float | None
    elapsed: float
    rate: float | None = None
    description: str = ""
    postfix: str = ""
    unit: str = "it"
    unit_divisor: int | None = None
    """1000 or 1024 where counts are to be shortened with k, M, G."""
    colour: str | None = None
    leave: bool = True
    closed: bool = False
    initial: float = 0.0
    """Where the count began."""
    ending: Ending | None = None
    may_repeat: bool = False
    """Whether other ranks work on this one's batches, so that their rates cannot be added up."""


@dataclass(frozen=True)
class Metrics(Event):
    """Scalars given to `Accelerator.log` since the last such event."""

    source: str
    """Names the `Accelerator`, so that its history can go on from cell to cell."""
    series: Mapping[str, Points]
    undrawn: frozenset[str] = frozenset()
    """Names that are recorded, and get no chart."""
    counted: bool = False
    """Whether the steps only count the calls of `log`, and so go on from the earlier cells'."""
