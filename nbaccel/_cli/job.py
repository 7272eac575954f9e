"""Runs attempts at a job until one succeeds, passing on signals and other machines' failures."""

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from types import FrameType
from typing import Protocol

import click

from nbaccel._cli import failures
from nbaccel._cli.crew import Crew
from nbaccel._cli.failures import Failure
from nbaccel._config.settings import Settings

GRACE = 30
"""Seconds between asking processes to stop and killing them."""

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_POLL = 0.05


class Attempt(Protocol):
    """One run of this machine's part of the job."""

    def open_port(self) -> int:
        """On machine 0, provide the port at which the ranks will meet."""

    def run(self, port: int) -> list[Failure]:
        """Work until the end. Runs in a thread of its own."""

    def send(self, number: int) -> None:
        """Give a signal to the processes."""

    def stop(self, number: int) -> None:
        """Ask the processes to end, by this signal. What they then do is no failure of theirs."""

    def close(self) -> None:
        """Give up the port."""


Start = Callable[[Crew], Attempt]


def run(start: Start, settings: Settings) -> int:
    """The job's exit status, which is the same on every machine."""
    inbox = _catch_signals()
    crew = Crew(settings)
    try:
        while not crew.roll_call.is_complete():
            if stopping := [number for number in inbox if number in _STOPPING]:
                return failures.exit_status(-stopping[0])
            inbox.clear()
            time.sleep(_POLL)
        while True:
            with closing(start(crew)) as attempt:
                found = _Supervisor(attempt, crew, inbox).run()
            if not found:
                return 0
            cause = failures.cause(found)
            _say(cause.message)
            if crew.attempt == settings.max_restarts or any(each.final for each in found):
                return cause.status
            crew.attempt += 1
            _say(f"starting again (restart {crew.attempt} of {settings.max_restarts}).")
    finally:
        crew.leave()


def _say(message: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        click.echo(f"nbaccel: {message}", err=True)


def _catch_signals() -> list[int]:
    inbox: list[int] = []

    def catch(number: int, frame: FrameType | None) -> None:
        inbox.append(number)

    for number in (*_STOPPING, *_PASSED_ON):
        # Under nohup, a hang-up is meant to change nothing.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, catch)
    return inbox


class _Supervisor:
    """Sees one attempt through, until every machine has said how it ended."""

    def __init__(self, attempt: Attempt, crew: Crew, inbox: list[int]) -> None:
        self._attempt, self._crew, self._inbox = attempt, crew, inbox
        self._signalled = False
        self._reasons: list[Failure] = []
        """Why the attempt was stopped, kept in case a silent machine speaks again."""
        self._kill_at = math.inf

    def run(self) -> list[Failure]:
        crew = self._crew
        if crew.machine == 0:
            crew.announce_port(self._attempt.open_port())
        self._until(lambda: bool(crew.announced_port() or crew.trouble()))
        port = crew.announced_port()
        found = self._work(port) if port else crew.trouble()
        crew.report([*found, *self._reasons])
        self._until(crew.is_settled)
        return crew.trouble()

    def _work(self, port: int) -> list[Failure]:
        # Off the main thread, neither torch's agent nor nbclient takes over the signals.
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(self._attempt.run, port)
            while not wait([work], _POLL).done:
                self._attend()
        try:
            return work.result()
        except (OSError, RuntimeError) as error:
            message = f"the launcher{self._crew.where} could not start its processes: {error}"
            return [Failure(message, time.time(), final=True)]

    def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._attend()
            time.sleep(_POLL)

    def _attend(self) -> None:
        while self._inbox:
            self._receive(self._inbox.pop(0))
        if not self._reasons and (trouble := self._crew.trouble()):
            self._reasons = [failures.cause(trouble)]
            self._kill_at = time.monotonic() + GRACE
            self._attempt.stop(self._crew.announced_signal() or signal.SIGTERM)
        if time.monotonic() > self._kill_at:
            self._attempt.send(signal.SIGKILL)

    def _receive(self, number: int) -> None:
        if number in _PASSED_ON:
            self._attempt.send(number)
        elif not self._signalled:
            self._signalled = True
            self._crew.announce_signal(number)
        elif number == signal.SIGINT:
            self._kill_at = 0  # a second Ctrl-C
