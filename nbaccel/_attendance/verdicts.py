"""Judges from what a rank has posted whether it will come to a save, as pure functions."""

import enum
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

Counts = Mapping[str, int]
"""How many collective calls a rank has begun on each of its groups, by the group's name."""


@dataclass(frozen=True)
class Save:
    """One rank's call of `save_state`."""

    number: int
    """Its place among that rank's calls."""
    task: int
    """The number of the cell. A launch or a script is one task."""
    counts: Counts
    """On the groups that training uses, as the call began."""
    folder: str
    lines: list[int]
    """Those of the frames that led to the call."""
    was_alone: bool = False
    """Whether the main rank has already saved from those lines without the others."""

    def is_with(self, other: "Save") -> bool:
        """Whether two ranks' calls are one save.

        From the same lines they are, and different folders are then an error. From different ones
        they may be the branches of an `if`, unless one is known to be the main rank's own.
        """
        if self.task != other.task or self.counts != other.counts:
            return False
        may_be_branches = self.folder == other.folder and not (self.was_alone or other.was_alone)
        return self.lines == other.lines or may_be_branches


@dataclass
class Status:
    """What a rank's own thread has posted."""

    save: Save | None = None
    """The one in which it waits."""
    ended: int = -1
    """The last task that it has left."""
    failed: bool = False
    """Whether it left that by an exception."""
    admitted: list[int] = field(default_factory=list)
    """The main rank's: each rank's number for the last save to which all came."""
    alone: list[tuple[Save, str]] = field(default_factory=list)
    """The main rank's: its latest saves without the others, and the folders that they wrote."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "Status":
        status = cls(**(fields := json.loads(text)))
        status.save = fields["save"] and Save(**fields["save"])
        status.alone = [(Save(**save), folder) for save, folder in fields["alone"]]
        return status


class Verdict(enum.Enum):
    HERE = enum.auto()
    UNKNOWN = enum.auto()
    """It may yet come, however long that takes."""
    ABSENT = enum.auto()
    FAILED = enum.auto()


def judge(mine: Save, my_counts: Counts, other: Status, counts: Counts, is_main: bool) -> Verdict:
    """Whether another rank, which has posted `other` and `counts`, takes part in `mine`."""
    if (theirs := other.save) is not None and theirs.task == mine.task:
        if theirs.is_with(mine):
            return Verdict.HERE
        # Of two saves with no collective between, only the main rank's can do without the other.
        if _is_ahead(theirs.counts, mine.counts) or (is_main and theirs.counts == mine.counts):
            return Verdict.ABSENT
    if other.ended >= mine.task:
        return Verdict.FAILED if other.failed else Verdict.ABSENT
    return Verdict.ABSENT if _is_ahead(counts, my_counts) else Verdict.UNKNOWN


def _is_ahead(theirs: Counts, mine: Counts) -> bool:
    return any(theirs[name] > mine[name] for name in theirs.keys() & mine.keys())
