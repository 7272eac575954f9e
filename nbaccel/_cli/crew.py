"""The launchers of one job: they wait for each other, and agree on how each attempt ended."""

import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from nbaccel._cli import failures
from nbaccel._cli.board import Board
from nbaccel._cli.failures import Failure
from nbaccel._config.settings import Settings
from nbaccel._runtime import slurm
from nbaccel.errors import ConfigError, LaunchTimeoutError

# Machines that differed in one of these would hang, or train different things.
_SHARED = (
    *("num_machines", "num_processes", "max_restarts", "rdzv_backend"),
    *("strategy", "mixed_precision", "gradient_accumulation_steps", "debug"),
)


class Crew:
    """This launcher's line to those of the other machines, of which there may be none."""

    def __init__(self, settings: Settings) -> None:
        self.attempt = 0
        self.machines = settings.num_machines
        self._timeout = settings.rdzv_timeout
        self._deadline = time.monotonic() + self._timeout
        self._terms = {name: getattr(settings, name) for name in _SHARED}
        self._outcomes: list[list[dict[str, Any]]] = []
        self._board = Board(
            settings,
            host=slurm.node_name() or socket.gethostname(),
            terms=self._terms,
            outcomes=[],
            meeting=None,
            signal=None,
            left=False,
        )
        self.main, self.port = self._board.main, self._board.port

    @property
    def machine(self) -> int:
        return self._board.number

    @property
    def where(self) -> str:
        """Words to follow the name of something that happened on this machine."""
        return f" on {self._name(self.machine)}" if self.machines > 1 else ""

    def is_complete(self) -> bool:
        """Whether every machine has arrived. Raises once it is clear that they will not."""
        records, error = self._board.records, self._board.error
        if isinstance(error, ConfigError):
            raise error
        for number, record in records.items():
            self._check_terms(number, record["terms"])
        gone = [n for n, record in records.items() if record["left"] and not record["outcomes"]]
        if len(records) == self.machines and not gone:
            return True
        if gone or error or time.monotonic() > self._deadline:
            raise LaunchTimeoutError(self._absence(gone or ([0] if error and records else [])))
        return False

    def announce_port(self, port: int) -> None:
        """Say, as machine 0, where the ranks of this attempt meet."""
        self._board.post(meeting=[self.attempt, port])

    def announced_port(self) -> int | None:
        attempt, port = self._board.records[0]["meeting"] or (None, None)
        return port if attempt == self.attempt else None

    def announce_signal(self, number: int) -> None:
        """Ask every machine to stop its ranks with this signal."""
        self._board.post(signal=number)

    def announced_signal(self) -> int | None:
        posts = (record["signal"] for record in self._board.records.values())
        return next((int(post) for post in posts if post), None)

    def report(self, found: Iterable[Failure]) -> None:
        """Say how this attempt ended here."""
        self._outcomes = [*self._outcomes, [asdict(failure) for failure in found]]
        self._board.post(outcomes=self._outcomes)

    def trouble(self) -> list[Failure]:
        """All that is known to have gone wrong in this attempt, on any machine."""
        records = self._board.records
        found = [
            Failure(**failure)
            for record in records.values()
            for outcome in record["outcomes"][self.attempt : self.attempt + 1]
            for failure in outcome
        ]
        for number, record in records.items():
            if record["signal"]:
                who = f"the launcher on {self._name(number)}" if self.machines > 1 else "the job"
                sent = record["signal"]
                message = f"{who} was stopped by {failures.signal_name(sent)}."
                # Whatever the ranks do on a signal, the signal is the cause.
                found.append(Failure(message, -1, failures.exit_status(-sent), final=True))
        if not self._everyone(self._has_reported):
            lost = (f"{self._name(number)} stopped answering." for number in self._lost())
            found += (Failure(message, 0, final=True) for message in lost)
        return found

    def is_settled(self) -> bool:
        """Whether there is no more to hear of this attempt."""
        return self._everyone(self._has_reported) or bool(self._lost())

    def leave(self) -> None:
        """Machine 0 stays a moment, so that the others can read how the job ended."""
        self._board.post(left=True)
        deadline = time.monotonic() + 5
        while self.machine == 0 and self.machines > 1 and time.monotonic() < deadline:
            if self._everyone(lambda record: record["left"]) or self._board.silent():
                break
            time.sleep(0.02)
        self._board.close()

    def _has_reported(self, record: dict[str, Any]) -> bool:
        return len(record["outcomes"]) > self.attempt

    def _everyone(self, condition: Callable[[dict[str, Any]], bool]) -> bool:
        return all(map(condition, self._board.records.values()))

    def _lost(self) -> list[int]:
        records = self._board.records.items()
        early = [n for n, record in records if record["left"] and not self._has_reported(record)]
        return early or (self._board.silent() if self.machines > 1 else [])

    def _check_terms(self, number: int, theirs: dict[str, Any]) -> None:
        for name, mine in self._terms.items():
            if theirs.get(name) != mine:
                raise ConfigError(
                    f"{name} is {_spoken(mine)} here, but {_spoken(theirs.get(name))} on "
                    f"{self._name(number)}. Give every machine the same."
                )

    def _absence(self, gone: list[int]) -> str:
        records, place = self._board.records, f"{self.main}, port {self.port}"
        if not records:
            return (
                f"Machine 0 did not answer at {place}, within {self._timeout} s. "
                "Check that it has started, the address, and the firewall."
            )
        missing = [self._name(n) for n in range(self.machines) if n not in records]
        why = f"{self._name(gone[0])} stopped waiting" if gone else f"Waited {self._timeout} s"
        return (
            f"{why[0].upper()}{why[1:]} at {place}. "
            + (f"Missing: {', '.join(missing)}. " if missing else "")
            + f"Arrived: {', '.join(map(self._name, records))}."
        )

    def _name(self, number: int) -> str:
        record = self._board.records.get(number)
        host = record["host"] if record else slurm.node_name(number)
        return f"machine {number} ({host})" if host else f"machine {number}"


def _spoken(value: Any) -> str:
    return "not set" if value is None else str(value)
