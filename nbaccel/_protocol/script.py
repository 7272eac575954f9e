"""The first message to a rank of `nbaccel launch`."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["script", "module", "program"]


@dataclass(frozen=True)
class Command:
    """What each rank runs."""

    kind: Kind
    target: str
    arguments: tuple[str, ...]
    where: str = ""
    """Words that name this machine, to follow a rank's name."""
    tpu_cores_each: int = 0
    """On a TPU a process has a chip, and runs a rank on each of its cores."""
