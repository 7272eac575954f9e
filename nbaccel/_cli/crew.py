"""The launchers of one job: they wait for each other, and agree on how each attempt ended."""

from collections.abc import Iterable
from dataclasses import asdict

from nbaccel._cli import failures
from nbaccel._cli.failures import Failure
from nbaccel._config.settings import Settings
from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus, Record, locate_store
from nbaccel._rendezvous.roll_call import RollCall


class Crew:
    """This launcher's line to those of the other machines, of which there may be none."""

    def __init__(self, settings: Settings) -> None:
        self.attempt = 0
        self._patience = min(60, max(5, settings.rdzv_timeout))
        self._outcomes: list[list[Record]] = []
        self._status = status = NodeStatus(
            locate_store(settings, by_arrival=settings.rdzv_backend == "c10d"),
            outcomes=[],
            meeting=None,
            signal=None,
        )
        self.main, self.port, self.machines = status.main, status.port, status.machines
        self.roll_call = RollCall(status, settings, rdzv_backend=settings.rdzv_backend)

    @property
    def machine(self) -> int:
        return self._status.number

    @property
    def interfaces(self) -> dict[str, str]:
        return network.interfaces(self._status.main_address)

    @property
    def where(self) -> str:
        """Words to follow the name of something that happened on this machine."""
        return f" on {self._status.name(self.machine)}" if self.machines > 1 else ""

    def announce_port(self, port: int) -> None:
        """Say, as machine 0, where the ranks of this attempt meet."""
        self._status.post(meeting=[self.attempt, port])

    def announced_port(self) -> int | None:
        attempt, port = self._status.records[0]["meeting"] or (None, None)
        return port if attempt == self.attempt else None

    def announce_signal(self, number: int) -> None:
        """Ask every machine to stop its ranks with this signal."""
        self._status.post(signal=number)

    def announced_signal(self) -> int | None:
        posts = (record["signal"] for record in self._status.records.values())
        return next((int(post) for post in posts if post), None)

    def report(self, found: Iterable[Failure]) -> None:
        """Say how this attempt ended here."""
        self._outcomes = [*self._outcomes, [asdict(failure) for failure in found]]
        self._status.post(outcomes=self._outcomes)

    def trouble(self) -> list[Failure]:
        """All that is known to have gone wrong in this attempt, on any machine."""
        found: list[Failure] = []
        for number, record in self._status.records.items():
            if self._has_reported(record):
                found += (Failure(**failure) for failure in record["outcomes"][self.attempt])
            if sent := record["signal"]:
                launcher = f"the launcher on {self._status.name(number)}"
                who = launcher if self.machines > 1 else "the job"
                message = f"{who} was stopped by {failures.signal_name(sent)}."
                # Whatever the ranks do on a signal, the signal is the cause.
                found.append(Failure(message, -1, failures.exit_status(-sent), final=True))
        lost = (f"{self._status.name(number)} stopped answering." for number in self._lost())
        return [*found, *(Failure(message, 0, final=True) for message in lost)]

    def is_settled(self) -> bool:
        """Whether there is no more to hear of this attempt."""
        return not self._awaited() or bool(self._lost())

    def leave(self) -> None:
        self._status.leave()

    def _has_reported(self, record: Record) -> bool:
        return len(record["outcomes"]) > self.attempt

    def _awaited(self) -> list[int]:
        return [n for n, record in self._status.records.items() if not self._has_reported(record)]

    def _lost(self) -> list[int]:
        records, awaited = self._status.records, self._awaited()
        if self.machines == 1 or not awaited:
            return []
        # Without machine 0 no more can be heard, even if it has reported.
        gone = [n for n, record in records.items() if record["left"] and n in (0, *awaited)]
        return gone or self._status.silent(self._patience)
