"""One attempt's ranks as the agent drives them: between polls it pauses them, or halts them."""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbaccel._agent import visits
from nbaccel._agent.audience import Audience
from nbaccel._driver.foreground import Foreground
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job.events import JobEvent, Question, Waiting
from nbaccel._job.job import Job
from nbaccel._job.pause import Pause
from nbaccel._protocol.messages import Task
from nbaccel._runs.clients import Client
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Visit
from nbaccel._runtime.topology import name_ranks

GRACE = 30.0
"""Seconds for the `finally` blocks of ranks that have failed or been interrupted."""
_BOUNDARY_SECONDS = 3.0
"""How long a halt waits for an update, after which it interrupts the ranks where they are."""
_QUIET_SECONDS = 2.0


@dataclass
class Visitor:
    client: Client
    visit: Visit
    since: float = field(default_factory=time.monotonic)
    told: str = ""

    def tell(self, text: str) -> None:
        """What it waits for, once it has waited long enough to wonder."""
        if text != self.told and time.monotonic() - self.since > _QUIET_SECONDS:
            self.told = text
            self.client.send(Waiting(text))


@dataclass
class Requests:
    """What the clients have asked for. It outlasts an attempt."""

    visits: deque[Visitor] = field(default_factory=deque)
    halt_by: float | None = None
    """When the ranks are to be killed."""


class Attempt(Foreground):
    """`listen` takes the clients' requests. It is called however deep in a job the agent is."""

    grace = GRACE

    def __init__(
        self, group: WorkerGroup, audience: Audience, requests: Requests, listen: Callable[[], None]
    ) -> None:
        super().__init__(group, audience)
        self.trouble = ""
        """Why it had to be interrupted, though nobody asked."""
        self.was_killed = False
        self._audience, self._requests, self._listen = audience, requests, listen
        self._pause: Pause | None = None
        self._has_interrupted = self._has_called_off = False

    def ask(self, question: Question) -> None:
        self._audience.ask(question)

    def show(self, events: Iterable[JobEvent]) -> None:
        super().show(events)
        self._listen()
        group, halt_by, caller = self.group, self._requests.halt_by, self._audience.caller
        question = self._audience.question
        if question and (group.interrupts or not group[question.rank].busy):
            self._audience.withdraw_question()
        if caller and (halt_by or not caller.is_open) and not self._has_called_off:
            self._has_called_off = True
            group.interrupt()
        if halt_by is not None:
            self.grace = max(GRACE, halt_by - group.clock())
            if group.clock() > halt_by and (alive := [s for s in group.states if s.alive]):
                self.was_killed = True
                group.signal(alive, signal.SIGKILL)

    def run_with_other_machines(
        self, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> dict[int, Any]:
        job = self.start(tasks, timeout)
        while not job.done:
            self.show(job.poll())
            self._steer(job)
        return self.follow(job)

    def _steer(self, job: Job) -> None:
        waiting, is_halting = self._requests.visits, self._requests.halt_by is not None
        while waiting and not waiting[0].client.is_open:
            waiting.popleft()
        is_ending = job.places is not None or any(
            not s.busy or s.outcome for s in self.group.states
        )
        if self._has_interrupted:
            return
        if is_ending or not (waiting or is_halting):
            # An interrupt cannot reach a rank that has paused.
            self._end_pause(interrupt=job.places is not None)
            if is_halting and job.places is None:
                self._interrupt()
            elif ended := [state.rank for state in self.group.states if state.outcome]:
                self._say(f"No update can come, since {name_ranks(ended)} has ended.")
            return
        pause = self._pause = self._pause or Pause(self.group)
        pause.advance()
        if is_halting:
            self._halt(pause)
        elif pause.is_reached:
            self._visit(waiting.popleft())
        elif obstacle := pause.obstacle():
            waiting.popleft().client.send(Outcome.refusal(obstacle))
            self._end_pause()
        else:
            self._say(pause.describe())

    def _say(self, text: str) -> None:
        for visitor in self._requests.visits:
            visitor.tell(text)

    def _halt(self, pause: Pause) -> None:
        """At one update if it can be, so that `finally` blocks find whole and equal replicas."""
        assert self._requests.halt_by is not None
        patience = min(_BOUNDARY_SECONDS, (self._requests.halt_by - pause.began) / 3)
        is_late = self.group.clock() - pause.began > patience
        is_starting = not all(state.ready for state in self.group.states)
        if pause.is_reached:
            self._has_interrupted = True
            self._end_pause(interrupt=True)
        elif is_late or is_starting or pause.update == 1 or self._audience.question:
            self._end_pause(interrupt=True)
            self._interrupt()

    def _interrupt(self) -> None:
        self._has_interrupted = True
        self.group.interrupt()

    def _visit(self, visitor: Visitor) -> None:
        client, visit = visitor.client, visitor.visit
        client.send(Waiting(None))
        self._audience.caller, self._has_called_off = client, False
        outcome, self.trouble = visits.perform(self, visit)
        self._audience.caller, self.group.interrupts = None, 0
        self._audience.journal.flush(everything=True)
        client.send(outcome)
        self._has_interrupted = bool(self.trouble or self._requests.halt_by)
        self._end_pause(interrupt=self._has_interrupted)

    def _end_pause(self, interrupt: bool = False) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            pause.end(interrupt)
