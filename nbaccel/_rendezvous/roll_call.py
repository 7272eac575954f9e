"""Waits for every machine of a job, and says who is missing or what they disagree on."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from nbaccel._config.settings import Settings
from nbaccel._rendezvous.node_status import NodeStatus
from nbaccel.errors import ConfigError, LaunchTimeoutError

_log = logging.getLogger("nbaccel.rendezvous")

# Machines that differed in one of these would hang, or train different things.
_SHARED = (
    *("num_machines", "num_processes", "max_restarts"),
    *("strategy", "mixed_precision", "gradient_accumulation_steps", "debug"),
)


class RollCall:
    """Announces this machine, with the settings and `terms` that all must share."""

    def __init__(self, status: NodeStatus, settings: Settings, **terms: Any) -> None:
        self._status, self._seconds = status, settings.rdzv_timeout
        self._deadline = time.monotonic() + self._seconds
        self._terms = {**terms, **{name: getattr(settings, name) for name in _SHARED}}
        status.post(terms=self._terms)

    def is_complete(self) -> bool:
        """Whether every machine has arrived. Raises once it is clear that they will not."""
        status = self._status
        error = status.error
        if isinstance(error, ConfigError):
            raise error
        here = {number: record for number, record in status.records.items() if "terms" in record}
        for number, record in here.items():
            self._compare(number, record["terms"])
        gone = [n for n, record in here.items() if record["left"] and "complete" not in record]
        if len(here) == status.machines and not gone:
            _log.debug("machine %d has met the others at port %d", status.number, status.port)
            status.post(complete=True)
            return True
        if gone or error or time.monotonic() > self._deadline:
            raise LaunchTimeoutError(self._absence(list(here), gone or [0] * bool(error)))
        return False

    def _compare(self, number: int, theirs: Mapping[str, Any]) -> None:
        for name, mine in self._terms.items():
            if theirs.get(name) != mine:
                raise ConfigError(
                    f"{name} is {_spoken(mine)} here, but {_spoken(theirs.get(name))} on "
                    f"{self._status.name(number)}. Give every machine the same."
                )

    def _absence(self, here: list[int], gone: list[int]) -> str:
        status = self._status
        place = f"{status.main}, port {status.port}"
        if not here:
            return (
                f"No answer from {status.name(0)} at {place}. Check that it has started, "
                "and the address and the firewall."
            )
        missing = [status.name(number) for number in range(status.machines) if number not in here]
        why = (
            f"The wait was given up by {status.name(gone[0])}"
            if gone
            else f"Waited {self._seconds} s"
        )
        return (
            f"{why} at {place}. "
            + (f"Missing: {', '.join(missing)}. " if missing else "")
            + f"Arrived: {', '.join(map(status.name, here))}."
        )


def _spoken(value: Any) -> str:
    return "not set" if value is None else str(value)
