"""What a job tells whoever watches it."""

from dataclasses import dataclass

from nbaccel._protocol.messages import Ask
from nbaccel._runtime.events import Event


@dataclass(frozen=True)
class FromRank:
    """Something to show: text, a display, a bar's state."""

    rank: int
    event: Event


@dataclass(frozen=True)
class Waiting:
    """Who has waited long for whom, in place of the last such note. `None` if nobody has."""

    note: str | None
    seconds: float = 0.0


@dataclass(frozen=True)
class Question:
    """To be answered through `RankGroup.answer`."""

    rank: int
    ask: Ask


JobEvent = FromRank | Waiting | Question
