"""Drives `nbaccel launch`: meets the other machines, and runs the job until it succeeds."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import click

from nbaccel._config.settings import Settings
from nbaccel._host.base import Host
from nbaccel._job import reports
from nbaccel._job.events import Waiting
from nbaccel._job.group import RankGroup
from nbaccel._job.job import Job
from nbaccel._job.peers import Failure, Peers, cause
from nbaccel._job.restarts import with_restarts
from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus, locate_store
from nbaccel._rendezvous.roll_call import RollCall
from nbaccel._rendezvous.store import Address, Meeting
from nbaccel.errors import RankError

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_POLL = 0.05
_MENTION_AFTER = 120
"""Seconds. A log keeps every line, and ranks often wait a while for one that saves."""

OpenPort = Callable[[NodeStatus, int], AbstractContextManager[int]]


@contextmanager
def _open_store(status: NodeStatus, restarts: int) -> Iterator[int]:
    # In a used store, new ranks would find the addresses of dead ones.
    store = network.serve(status.main, 0) if restarts else None
    yield store.port if store else status.port


@dataclass(frozen=True)
class Program:
    """What this machine runs."""

    start: Callable[[Meeting, int, str], Host]
    """Given the meeting, the restarts so far, and words that name this machine."""
    processes: int
    open_port: OpenPort = _open_store
    """On machine 0, provides the port at which the ranks of an attempt meet."""


def run(program: Program, settings: Settings) -> int:
    """The job's exit status, which is the same on every machine."""
    launcher = _Launcher(program, settings)
    allowed = settings.max_restarts

    def announce(restart: int, _error: Exception) -> None:
        _say(f"starting again (restart {restart} of {allowed}).")

    try:
        with suppress(RankError):
            if launcher.meet():
                with_restarts(launcher.attempt, allowed, announce)
        return launcher.exit_status
    finally:
        launcher.status.leave()


def _say(message: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        click.echo(f"nbaccel: {message}", err=True)


class _Launcher:
    def __init__(self, program: Program, settings: Settings) -> None:
        self._program, self._settings = program, settings
        self._signals: list[int] = []
        self._is_stopping, self.exit_status = False, 0
        for number in (*_STOPPING, *_PASSED_ON):
            # Under nohup, a hang-up is meant to change nothing.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        location = locate_store(settings, by_arrival=settings.rdzv_backend == "c10d")
        self.status = NodeStatus(location, processes=program.processes)
        self._peers = Peers(self.status, patience=min(60, max(5, settings.rdzv_timeout)))

    def meet(self) -> bool:
        """Wait for the other machines. False if a signal came first."""
        roll_call = RollCall(self.status, self._settings, rdzv_backend=self._settings.rdzv_backend)
        while not roll_call.is_complete():
            if stopping := [number for number in self._signals if number in _STOPPING]:
                self.exit_status = 128 + stopping[0]
                return False
            self._signals.clear()
            time.sleep(_POLL)
        return True

    def attempt(self, restarts: int) -> None:
        """Raises `RankError` if it failed, and another attempt may do better."""
        status, peers = self.status, self._peers
        peers.begin()
        is_main = status.number == 0
        with self._program.open_port(status, restarts) if is_main else nullcontext() as port:
            status.post(ports={str(restarts): port})
            self._until(
                lambda: str(restarts) in status.records[0].get("ports", ()) or peers.failures()
            )
            if not peers.failures():
                self._run(status.records[0]["ports"][str(restarts)], restarts)
            self._take_signals(RankGroup([]))
            peers.finish()
            self._until(peers.is_settled)
        failures = peers.failures()
        first = cause(failures)
        self.exit_status = first.status if first else 0
        if first:
            _say(first.summary)
            if not any(each.final for each in failures):
                raise RankError(first.summary)

    def _run(self, port: int, restarts: int) -> None:
        status, peers = self.status, self._peers
        counts = [status.records[number]["processes"] for number in range(status.machines)]
        first = sum(counts[: status.number])
        meeting = Meeting(Address(status.main, port), sum(counts), first, status=status)
        try:
            host = self._program.start(meeting, restarts, peers.where)
        except OSError as error:
            message = f"the launcher{peers.where} could not start its processes: {error}"
            peers.report(Failure(message, final=True))
            return
        with closing(RankGroup([host], world_size=meeting.world_size)) as group:
            job, noted = Job(group, dict.fromkeys(group.ranks), peers=peers), False
            while not job.done:
                self._take_signals(group)
                for event in job.poll():
                    if isinstance(event, Waiting):
                        was_noted, noted = noted, event.seconds >= _MENTION_AFTER
                        if noted and not was_noted:
                            _say(str(event.note))

    def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._take_signals(RankGroup([]))
            time.sleep(_POLL)

    def _take_signals(self, group: RankGroup) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in _PASSED_ON:
                group.signal(group.busy, number)
            elif not self._is_stopping:
                self._is_stopping = True
                who = f"the launcher{self._peers.where}" if self._peers.where else "the job"
                message = f"{who} was stopped by {reports.signal_name(number)}."
                self._peers.report(Failure(message, status=128 + number, final=True, signal=number))
            elif number == signal.SIGINT:
                group.interrupt()  # a second Ctrl-C
