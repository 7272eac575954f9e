"""Waits for every machine of a job, and says who is missing or what they disagree on."""

import time
from collections.abc import Mapping
from typing import Any

from nbaccel._config.settings import Settings
from nbaccel._launch.board import Board
from nbaccel.errors import ConfigError, LaunchTimeoutError

# Machines that differed in one of these would hang, or train different things.
_SHARED = (
    *("num_machines", "num_processes", "max_restarts"),
    *("strategy", "mixed_precision", "gradient_accumulation_steps", "debug"),
)


class RollCall:
    """Puts this machine on `board`, with the settings and `terms` that all must share."""

    def __init__(self, board: Board, settings: Settings, **terms: Any) -> None:
        self._board, self._seconds = board, settings.rdzv_timeout
        self._deadline = time.monotonic() + self._seconds
        self._terms = {**terms, **{name: getattr(settings, name) for name in _SHARED}}
        board.post(terms=self._terms)

    def is_complete(self) -> bool:
        """Whether every machine has arrived. Raises once it is clear that they will not."""
        board = self._board
        error = board.error
        if isinstance(error, ConfigError):
            raise error
        here = {number: record for number, record in board.records.items() if "terms" in record}
        for number, record in here.items():
            self._compare(number, record["terms"])
        gone = [n for n, record in here.items() if record["left"] and "complete" not in record]
        if len(here) == board.machines and not gone:
            board.post(complete=True)
            return True
        if gone or error or time.monotonic() > self._deadline:
            raise LaunchTimeoutError(self._absence(list(here), gone or [0] * bool(error)))
        return False

    def _compare(self, number: int, theirs: Mapping[str, Any]) -> None:
        for name, mine in self._terms.items():
            if theirs.get(name) != mine:
                raise ConfigError(
                    f"{name} is {_spoken(mine)} here, but {_spoken(theirs.get(name))} on "
                    f"{self._board.name(number)}. Give every machine the same."
                )

    def _absence(self, here: list[int], gone: list[int]) -> str:
        board = self._board
        place = f"{board.main}, port {board.port}"
        if not here:
            return (
                f"No answer from {board.name(0)} at {place}. Check that it has started, "
                "and the address and the firewall."
            )
        missing = [board.name(number) for number in range(board.machines) if number not in here]
        why = (
            f"The wait was given up by {board.name(gone[0])}"
            if gone
            else f"Waited {self._seconds} s"
        )
        return (
            f"{why} at {place}. "
            + (f"Missing: {', '.join(missing)}. " if missing else "")
            + f"Arrived: {', '.join(map(board.name, here))}."
        )


def _spoken(value: Any) -> str:
    return "not set" if value is None else str(value)
