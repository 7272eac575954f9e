"""What went wrong in a job, and which of several failures was the cause."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """The end of one rank, notebook or machine."""

    message: str
    time: float
    status: int = 1
    """What the command exits with, if this is the cause."""
    echo: bool = False
    """Whether it only says that a connection to another rank broke."""
    final: bool = False
    """Whether starting again is of no use."""


def cause(failures: Iterable[Failure]) -> Failure:
    """The first real failure. Echoes are known by their kind, since machines' clocks differ."""
    return min(failures, key=lambda failure: (failure.echo, failure.time))


def ending(code: int) -> str:
    """How a process with this return code ended."""
    if code >= 0:
        return f"exited with status {code}"
    hint = " (often the sign of too little memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {signal_name(-code)}{hint}"


def exit_status(code: int) -> int:
    """A return code as a shell reports it."""
    return code if code >= 0 else 128 - code


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
