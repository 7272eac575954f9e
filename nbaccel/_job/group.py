"""A set of ranks on their hosts. It outlives a job: the magic runs every cell on one."""

import logging
import signal
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from nbaccel._host.base import Host
from nbaccel._job.diagnosis import Place
from nbaccel._job.events import FromRank, JobEvent, Question
from nbaccel._job.rank_state import RankState
from nbaccel._libraries import remote
from nbaccel._protocol.messages import (
    Done,
    Drawn,
    Probe,
    Release,
    Reply,
    Request,
    Response,
    RunTask,
    Snapshot,
    Task,
)
from nbaccel._runtime.events import ClearOutput, Display, Event
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._timing.stopwatch import Timing

T = TypeVar("T")
Steps = Generator[float, None, T]
"""Work that never blocks. It yields how long its driver may wait for news before it goes on."""

_log = logging.getLogger("nbaccel.job")


class RankGroup:
    def __init__(
        self,
        hosts: Sequence[Host],
        clock: Callable[[], float] = time.monotonic,
        world_size: int | None = None,
        shared: SharedObjects | None = None,
    ) -> None:
        """`world_size` also counts the ranks that other machines supervise."""
        self.hosts, self.clock = hosts, clock
        self.shared = SharedObjects() if shared is None else shared
        self._host_of = {rank: host for host in hosts for rank in host.ranks}
        self.states = [RankState(rank) for rank in sorted(self._host_of)]
        self.world_size = world_size or len(self.states)
        self.machines: Mapping[int, str] = {}
        """For ranks that are elsewhere, the name of each one's machine."""
        self.interrupts = 0
        """How often the user has asked to stop."""
        self.events: list[JobEvent] = []
        """Those that nobody has taken yet."""
        self.timings: dict[int, Timing] = {}
        self._probed = 0.0
        self._last_asker: tuple[RankState | None, float] = (None, 0.0)

    def __getitem__(self, rank: int) -> RankState:
        return self.states[rank - self.states[0].rank]

    @property
    def ranks(self) -> list[int]:
        return [state.rank for state in self.states]

    @property
    def busy(self) -> list[RankState]:
        return [state for state in self.states if state.busy]

    @property
    def free_ranks(self) -> list[int]:
        return [state.rank for state in self.states if state.alive and not state.busy]

    def values(self, ranks: Iterable[int]) -> dict[int, Any]:
        """What those of `ranks` that have finished their tasks returned."""
        return {r: done.value for r in ranks if isinstance(done := self[r].outcome, Done)}

    def interrupt(self) -> None:
        self.interrupts += 1

    def receive(self, seconds: float) -> None:
        """Take in what the ranks have sent, after waiting up to `seconds` for it."""
        for host in self.hosts:
            for rank, message in host.receive(seconds / len(self.hosts)):
                self[rank].take(message, self.clock())
                if isinstance(message, Display | ClearOutput):
                    self.send(self[rank], Drawn())
                if isinstance(message, Request):
                    self.send(self[rank], Response(message.number, remote.respond(message.data)))
                if isinstance(message, Timing):
                    self.timings[rank] = message
                if isinstance(message, Event):
                    self.events.append(FromRank(rank, message))
                elif not isinstance(message, Snapshot):
                    _log.debug("from rank %d: %s", rank, type(message).__name__)

    def take_events(self) -> list[JobEvent]:
        events, self.events = self.events, []
        return events

    def send(self, state: RankState, message: object) -> None:
        if state.alive:
            self._host_of[state.rank].send(state.rank, message)

    def signal(self, states: Iterable[RankState], number: int, children: bool = False) -> None:
        for state in states:
            _log.debug("signal %d to rank %d", number, state.rank)
            self._host_of[state.rank].signal(state.rank, number, children)

    def begin(self, tasks: Mapping[int, Task | None], number: int = 0) -> None:
        """A task of `None` is for a rank that was started with its work, as a script's is."""
        self._probed = self.clock()
        for rank, task in tasks.items():
            if self[rank].alive:
                self[rank].begin()
                if task is not None:
                    _log.debug("to rank %d: %s", rank, type(task).__name__)
                    self.send(self[rank], RunTask(task, number, len(tasks) == len(self.states)))

    def probe(self, states: Iterable[RankState], every: float, thorough: bool = False) -> bool:
        """Ask the busy ones where they are, if it is time to."""
        if is_due := self.clock() - self._probed >= every:
            self._probed = self.clock()
            for state in states:
                # One at a time, since C code that holds the GIL keeps a rank from reading them.
                if state.probed_at is None and state.busy and state.ready:
                    state.probed_at = self._probed
                    self.send(state, Probe(thorough))
        return is_due

    def silent_for(self, state: RankState) -> float:
        return 0.0 if state.probed_at is None else self.clock() - state.probed_at

    def pass_question_on(self, states: Collection[RankState]) -> None:
        # A debugger asks again at once, and two that took turns would be unusable.
        asker, answered = self._last_asker
        if not (asker and asker.busy and (asker.question or self.clock() - answered < 0.5)):
            asker = next((state for state in states if state.question), None)
        if asker and asker.question:
            self.events.append(Question(asker.rank, asker.question))
            asker.question = None

    def answer(self, rank: int, text: str | None) -> None:
        if not self.interrupts:
            self.send(self[rank], Reply(text))
        self._last_asker = (self[rank], self.clock())

    def release(self) -> None:
        """Break the process groups, to free the ranks that are blocked in them."""
        _log.debug("releasing the process groups")
        for state in self.states:
            self.send(state, Release())

    def wait(
        self, seconds: float, until: Callable[[], object], probing: Collection[RankState] = ()
    ) -> Steps[None]:
        """An interrupt cuts it short."""
        deadline, interrupts = self.clock() + seconds, self.interrupts
        while not until() and self.interrupts == interrupts:
            if (left := deadline - self.clock()) <= 0:
                return
            self.probe(probing, every=0.04)
            yield min(left, 0.02)

    def locate(
        self, states: Collection[RankState], seconds: float = 0.2
    ) -> Steps[dict[int, Place]]:
        """Where each of `states` is now, even one whose C code lets no thread answer."""
        unasked = {state for state in states if state.busy and state.ready}

        def unheard() -> list[RankState]:
            return [s for s in states if s.busy and (s in unasked or s.probed_at is not None)]

        def ask() -> bool:
            free = [state for state in states if state in unasked and state.probed_at is None]
            unasked.difference_update(free)
            self.probe(free, every=0, thorough=True)
            return not unheard()

        yield from self.wait(seconds, ask)
        silent = unheard()
        for state in silent:
            state.dumped = ()
            self._host_of[state.rank].request_stack(state.rank)
        yield from self.wait(0.15, lambda: all(state.dumped for state in silent))
        return {state.rank: state.dumped if state in silent else state.place for state in states}

    def kill_busy_ranks(self) -> Steps[list[int]]:
        busy = self.busy
        self.signal(busy, signal.SIGKILL, children=True)
        yield from self.wait(2.0, lambda: not any(state.alive for state in busy))
        return [state.rank for state in busy]

    def close(self) -> None:
        """Kill whatever is left, at once."""
        for host in self.hosts:
            host.close()
        for state in self.states:
            state.stopped, state.busy = True, False
