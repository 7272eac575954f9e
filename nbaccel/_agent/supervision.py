"""The agent of a function: waits for devices, supervises the launch, and stores its outcome."""

import logging
import os
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from nbaccel._agent import devices
from nbaccel._agent.attempt import GRACE, Attempt, Requests, Visitor
from nbaccel._agent.audience import Audience
from nbaccel._driver import calls
from nbaccel._driver.far import FarPlan
from nbaccel._driver.far_launch import FarLaunch
from nbaccel._driver.launch import Launch
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job import diagnosis, reports
from nbaccel._job.group import RankGroup, Steps
from nbaccel._remote.links import Callbacks, Watcher
from nbaccel._runs import claims, files, outcome
from nbaccel._runs.clients import Client, Listener
from nbaccel._runs.journal import Restart
from nbaccel._runs.outcome import Error, Outcome
from nbaccel._runs.requests import Answer, Assignment, Collect, Follow, Halt, Stacks, Visit
from nbaccel._runtime.topology import name_ranks, naming
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.call import Returned
from nbaccel.errors import NbaccelError

_log = logging.getLogger("nbaccel.agent")

_QUEUE_SECONDS = 0.2
_RETRY_SECONDS = 2.0


class _Ended(Exception):
    """Gets past the restarts."""

    def __init__(self, ending: Outcome) -> None:
        self.outcome = ending


class Supervisor:
    def __init__(self, assignment: Assignment, listener: Listener, claim: claims.Claim) -> None:
        self._assignment, self._listener, self._claim = assignment, listener, claim
        self._folder = assignment.folder
        self._audience, self._requests = Audience(self._folder), Requests()
        self._attempt: Attempt | None = None
        self._chores: list[Steps[None]] = []
        self._outcome: Outcome | None = None

    def halt(self, seconds: float = GRACE) -> None:
        deadline = time.monotonic() + seconds
        self._requests.halt_by = min(self._requests.halt_by or deadline, deadline)

    def run(self) -> None:
        try:
            self._outcome = self._launch() if self._await_devices() else _never_started()
        except Exception:
            self._outcome = Outcome.refusal(f"The run's agent failed:\n{traceback.format_exc()}")
        self._attempt, self._chores = None, []
        self._claim.release()
        self._store(self._outcome)

    def _await_devices(self) -> bool:
        while not self._claim.is_granted():
            if self._requests.halt_by or not self._folder.path.exists():
                return False
            self._listen(_QUEUE_SECONDS)
            if self._audience.has_followers or self._requests.visits:
                text = claims.describe_wait(self._assignment.demand, files.machine_folder())
                self._audience.status(text)
                for visitor in self._requests.visits:
                    visitor.tell(text)
            self._audience.tick()
        self._audience.status(None)
        self._folder.mark("queued" if self._assignment.plan.is_scheduled else "running")
        return True

    def _launch(self) -> Outcome:
        assignment, call = self._assignment, self._assignment.call
        assert call is not None
        plan = devices.granted(assignment.plan, self._claim)
        launch = Launch(plan, self._folder.description.all_results, assignment.timeout)
        if isinstance(plan, FarPlan):
            launch = FarLaunch(plan, launch.all_results, launch.timeout, watch=self._await_machines)
        try:
            returned = launch.supervise(call, SharedObjects(), self._attend, self._audience.note)
        except _Ended as ended:
            return ended.outcome
        except NbaccelError as error:
            states = self._attempt.group.states if self._attempt else ()
            return Outcome("failed", error=Error.of(error, states))
        assert self._attempt is not None
        was_stopped = any(state.returned_on_interrupt for state in self._attempt.group.states)
        notes = [*filter(None, [self._attempt.trouble]), *notes_on(returned)]
        for note in notes:
            self._audience.note(note)
        values = {rank: each.payload for rank, each in returned.items()}
        return Outcome("stopped" if was_stopped else "finished", values, notes=notes)

    @contextmanager
    def _await_machines(self) -> Iterator[Watcher]:
        def tick() -> None:
            self._listen()
            self._audience.tick()
            if self._requests.halt_by or not self._folder.path.exists():
                raise _Ended(_never_started())

        self._folder.mark("queued" if self._assignment.plan.is_scheduled else "running")
        yield Callbacks(self._audience.handle, self._audience.status, self._audience.note, tick)
        self._folder.mark("running")

    @contextmanager
    def _attend(self, group: WorkerGroup) -> Iterator[Attempt]:
        if self._attempt is not None:
            self._audience.journal.add(0, Restart())
        self._mention_edits()
        self._attempt = attempt = Attempt(group, self._audience, self._requests, self._listen)
        with naming(group.machines):
            try:
                yield attempt
            except (NbaccelError, KeyboardInterrupt) as error:
                if self._requests.halt_by or isinstance(error, KeyboardInterrupt):
                    raise _Ended(_stopped(attempt)) from None
                if attempt.trouble:
                    raise _Ended(Outcome.refusal(attempt.trouble)) from None
                raise
            finally:
                self._audience.withdraw_question()
                self._audience.status(None)
                self._chores = []

    def _mention_edits(self) -> None:
        for path, edited in (self._assignment.sources or {}).items():
            with suppress(OSError):
                if os.stat(path).st_mtime_ns != edited:
                    self._audience.note(
                        f"{path} has been edited since this run was launched. Its ranks start "
                        "only now, and import the file as it is."
                    )

    def _listen(self, seconds: float = 0) -> None:
        for client, request in self._listener.receive(seconds):
            _log.debug("request: %s", type(request).__name__)
            self._take(client, request)
        self._chores = [chore for chore in self._chores if next(chore, None) is not None]

    def _take(self, client: Client, request: object) -> None:
        match request:
            case Follow():
                self._audience.add_follower(client)
            case Answer(text):
                if (question := self._audience.answered(client, text)) and self._attempt:
                    self._attempt.group.answer(question.rank, text)
            case Halt(seconds):
                self.halt(seconds)
            case Collect() if self._outcome:
                client.send(self._outcome)
            case Stacks() if self._attempt:
                self._chores.append(_send_stacks(self._attempt.group, client))
            case Visit() if not self._outcome:
                self._requests.visits.append(Visitor(client, request))
            case _:
                client.send(Outcome.refusal(f"The run is {self._folder.status()}, with no ranks."))

    def _store(self, ending: Outcome) -> None:
        """On a full disk the outcome stays here, for those who ask, until there is room."""
        while self._folder.path.exists():
            is_written = self._audience.journal.flush(everything=True)
            try:
                if not self._folder.outcome.exists():
                    outcome.save(ending, self._folder)
                if is_written:
                    return
            except OSError as error:
                _log.debug("the outcome cannot be stored: %s", error)
                self._folder.mark(ending.status)
            retry = time.monotonic() + _RETRY_SECONDS
            while time.monotonic() < retry and self._folder.path.exists():
                self._listen(_QUEUE_SECONDS)


def _send_stacks(group: RankGroup, client: Client) -> Steps[None]:
    places = yield from group.locate(group.states)
    client.send(Outcome("finished", notes=[reports.stacks(places)]))


def _never_started() -> Outcome:
    return Outcome.refusal("The run was stopped before it had started.", "stopped")


def _stopped(attempt: Attempt) -> Outcome:
    states = attempt.group.states
    interrupted = {s.rank: s.place for s in states if s.failure and s.failure.interrupted}
    lines = ["The run was stopped before its function had returned."]
    if places := {**attempt.places, **interrupted}:
        lines += ["The ranks were at:", diagnosis.table(places)]
    notes = [
        f"While it was being stopped, {name_ranks([s.rank])} raised {s.failure.headline}"
        for s in states
        if s.failure and not (s.failure.interrupted or s.failure.echo)
    ]
    if attempt.was_killed:
        notes.append("The ranks had not ended in time, and were killed.")
    notes += filter(None, [reports.damage({s.rank: s.device for s in states if not s.death})])
    return replace(Outcome.refusal("\n".join(lines + notes), "stopped"), notes=notes)


def notes_on(returned: Mapping[int, Returned]) -> Iterator[str]:
    if any(r.trained for r in returned.values()) and not any(r.payload for r in returned.values()):
        yield calls.LOST_TRAINING.format(".result()")
    if names := calls.lost_writes(returned):
        yield calls.describe_lost_writes(names)
