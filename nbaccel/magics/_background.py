"""The last cell's output, kept for `%nbaccel show`, and a cell that a thread looks after."""

import queue
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nbaccel._display.backlog import Backlog
from nbaccel._display.record import Recorder
from nbaccel._display.reports import Metrics
from nbaccel._display.view import View
from nbaccel._driver import foreground
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job.diagnosis import Place
from nbaccel._job.events import FromRank, JobEvent, Question, Waiting
from nbaccel._job.job import Job
from nbaccel._runtime.events import Event

_TICK = 0.05


@dataclass
class LastCell:
    label: str
    ranks: Sequence[int]
    show: Collection[int] | None
    error: BaseException | None = None
    is_error_unseen: bool = False
    backlog: Backlog = field(init=False)

    def __post_init__(self) -> None:
        self.backlog = Backlog(len(self.ranks))

    def view(self) -> View:
        return View(self.ranks, show=self.show, is_replay=True)


def replay(view: View, events: Iterable[tuple[int, Event]]) -> None:
    for rank, event in events:
        # A view of this cell alone would count its steps from 0.
        view.handle(rank, replace(event, counted=False) if isinstance(event, Metrics) else event)


class BackgroundCell:
    """Polls `job` to its end. The group is lent to it until `give_back`.

    Args:
        stamps: How the kernel's variables stood when the cell began.
        earlier: What it has shown in another kernel.
    """

    def __init__(
        self,
        group: WorkerGroup,
        job: Job,
        last: LastCell,
        stamps: Mapping[str, int],
        earlier: Iterable[tuple[int, Event]] = (),
    ) -> None:
        self.job, self.last, self.stamps, self._group = job, last, stamps, group
        self.question: Question | None = None
        self.has_mentioned_question = False
        self._recorder = Recorder(foreground.records_of(group))
        self._lock = threading.Lock()
        self._follower: queue.SimpleQueue[list[JobEvent]] | None = None
        self._take([FromRank(*each) for each in earlier])
        self._borrow()

    def _borrow(self) -> None:
        self._group.is_lent, self._giving_back = True, False
        self._thread = threading.Thread(target=self._poll, name="nbaccel cell", daemon=True)
        self._thread.start()

    def has_ended(self, seconds: float | None = 0) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def give_back(self) -> None:
        self._giving_back = True
        self._thread.join()
        self._group.is_lent = False

    def locate(self) -> dict[int, Place]:
        self.give_back()
        try:
            steps = self._group.locate(self._group.states)
            while True:
                self._group.receive(next(steps))
        except StopIteration as end:
            places: dict[int, Place] = end.value
            return places
        finally:
            self._borrow()

    def _poll(self) -> None:
        while not (self.job.done or self._giving_back):
            self._take(self.job.poll())
        if self.job.done:
            self._take(self._group.take_events())
            self._recorder.close()

    def _take(self, events: list[JobEvent]) -> None:
        with self._lock:
            for each in events:
                if isinstance(each, Question):
                    self.question, self.has_mentioned_question = each, False
                elif isinstance(each, FromRank):
                    self.last.backlog.add(each.rank, each.event)
                    if isinstance(each.event, Metrics):
                        self._recorder.take(each.rank, each.event)
            if self._follower is not None:
                self._follower.put(events)

    def follow(self, view: View, with_output: bool) -> None:
        """Until it ends, passing the keyboard on. An interrupt is raised, and changes nothing."""
        with self._lock:
            self._follower = news = queue.SimpleQueue[list[JobEvent]]()
            earlier = self.last.backlog.events() if with_output else []
        try:
            replay(view, earlier)
            while not (self.has_ended() and news.empty()):
                with suppress(queue.Empty):
                    for each in news.get(timeout=_TICK):
                        if isinstance(each, FromRank) and with_output:
                            replay(view, [(each.rank, each.event)])
                        elif isinstance(each, Waiting):
                            view.status(each.note)
                view.tick()
                if (question := self.question) and news.empty() and not self._group.interrupts:
                    text = foreground.prompt(question, view, self._group.world_size)
                    self.question = None
                    self._group.answer(question.rank, text)
        finally:
            self._follower = None
