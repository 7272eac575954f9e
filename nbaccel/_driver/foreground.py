"""Drives jobs from the running cell: shows their events, and passes the keyboard on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from nbaccel._display.backlog import Backlog
from nbaccel._display.record import Records
from nbaccel._display.view import View
from nbaccel._driver import keyboard
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job.diagnosis import Place
from nbaccel._job.events import FromRank, JobEvent, Question, Waiting
from nbaccel._job.group import Steps
from nbaccel._job.job import Job
from nbaccel._job.reports import DebuggerQuit
from nbaccel._protocol.messages import Task
from nbaccel._runtime import logs
from nbaccel._runtime.events import Event
from nbaccel._runtime.topology import naming
from nbaccel._timing import report

T = TypeVar("T")

_records: WeakKeyDictionary[WorkerGroup, Records] = WeakKeyDictionary()


class Viewer(Protocol):
    """A `View`, or what takes the events for one that comes later."""

    def handle(self, rank: int, event: Event) -> None: ...
    def status(self, text: str | None) -> None: ...
    def note(self, text: str) -> None: ...
    def tick(self) -> None: ...


def records_of(group: WorkerGroup) -> Records:
    return _records.setdefault(group, {})


@contextmanager
def attend(
    group: WorkerGroup,
    ranks: Collection[int] | None = None,
    show: Collection[int] | None = None,
    prefix_template: str | None = None,
) -> Iterator["Foreground"]:
    """Give the cell over to `group` for the block."""
    logs.configure()
    records = records_of(group)
    view = View(
        sorted(ranks or group.ranks), show=show, prefix_template=prefix_template, records=records
    )
    group.interrupts, failed, interrupted = 0, True, False
    # Interrupts are counted, so that none lands in the middle of a message.
    with keyboard.on_interrupt(lambda *_: group.interrupt()), naming(group.machines):
        try:
            yield Foreground(group, view)
            failed = False
        except KeyboardInterrupt as ending:
            interrupted = True
            if isinstance(ending, DebuggerQuit) and str(ending):
                view.note(str(ending))
            raise
        finally:
            view.close(failed, interrupted)


class Foreground:
    grace = 0.0
    """How long a failed launch waits for `finally` blocks. A cell leaves them to a thread."""

    def __init__(self, group: WorkerGroup, view: Viewer) -> None:
        self.group, self.view = group, view
        self.backlog: Backlog | None = None
        """If there is one, it also gets what is shown."""
        self.places: dict[int, Place] = {}
        """Where each rank was when a job went wrong."""
        self.intervened = False
        """Whether one has gone wrong, so that the ranks may have stopped at different points."""
        self.cut_short = False
        """Whether any rank had not finished by itself."""

    def run(self, tasks: Mapping[int, Task]) -> dict[int, Any]:
        """Each rank's value. Raises when a rank fails, when none can proceed, or on interrupt."""
        return self.follow(Job(self.group, tasks))

    def run_with_other_machines(
        self, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> dict[int, Any]:
        """`run`, for the user's code, which every machine of the job runs."""
        return self.follow(self.start(tasks, timeout))

    def start(self, tasks: Mapping[int, Task], timeout: float | None = None) -> Job:
        peers, patience = self.group.peers, self.group.plan.settings.rdzv_timeout
        if peers:
            peers.begin()
        number = next(self.group.job_numbers)
        report.latest = self.group.timings = {}
        return Job(self.group, tasks, timeout, peers, patience, in_step=True, number=number)

    def follow(self, job: Job) -> dict[int, Any]:
        while not job.done:
            self.show(job.poll())
        if job.places is not None:
            self.places, self.intervened = job.places, True
            self.cut_short |= job.cut_short
        return job.result()

    def drive(self, steps: Steps[T]) -> T:
        """Take work on the group to its end, showing what the ranks say meanwhile."""
        while True:
            try:
                pause = next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            self.catch_up(pause)

    def catch_up(self, seconds: float = 0) -> None:
        self.group.receive(seconds)
        self.show(self.group.take_events())

    def show(self, events: Iterable[JobEvent]) -> None:
        for each in events:
            match each:
                case FromRank(rank, event):
                    self.view.handle(rank, event)
                    if self.backlog is not None:
                        self.backlog.add(rank, event)
                case Waiting(note):
                    self.view.status(note)
                case Question():
                    self.ask(each)
        self.view.tick()

    def ask(self, question: Question) -> None:
        assert isinstance(self.view, View)
        self.view.flush()
        text = None
        try:
            with keyboard.interruptible():
                if not self.group.interrupts:  # One may have come since the question was taken.
                    text = prompt(question, self.view, self.group.world_size)
        except KeyboardInterrupt:
            self.group.interrupt()
        self.group.answer(question.rank, text)


def prompt(question: Question, view: View, world_size: int) -> str | None:
    """What the user types below the output so far; `None` if nobody can."""
    view.flush()
    try:
        return keyboard.answer(question.ask, f"[rank {question.rank}] " * (world_size > 1))
    finally:
        view.bypassed()
