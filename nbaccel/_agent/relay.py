"""The agent of kept ranks: carries messages for one kernel at a time, and remembers their state."""

import copy
import time

from nbaccel._agent import devices
from nbaccel._agent.clients import Client, Listener
from nbaccel._display.backlog import Backlog
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host.local import LocalHost
from nbaccel._job.rank_state import RankState
from nbaccel._protocol.messages import Drawn, Failed, Interrupt, Reply, Request, Response, RunTask
from nbaccel._runs.claims import Claim
from nbaccel._runs.requests import (
    Assignment,
    Attach,
    Attached,
    Halt,
    OnHost,
    ReleaseStore,
    RenewStore,
    Returned,
)
from nbaccel._runtime.events import ClearOutput, Display, Event
from nbaccel._serialization.shared_objects import SharedObjects

_TICK = 0.05
_MOST_UNSENT = 200
"""Lists of messages. A kernel reads none between cells, and then ranks that print must wait."""


class Relay:
    def __init__(self, assignment: Assignment, listener: Listener, claim: Claim) -> None:
        self._folder, self._listener = assignment.folder, listener
        self._plan = devices.granted(assignment.plan, claim)
        self._kernel: tuple[Client, int] | None = None
        self._is_halted = self._has_failed = False
        self._jobs, self._in_cell = 0, list[int]()
        self._backlog = Backlog(assignment.plan.ranks)
        self._requests: dict[tuple[int, int], Request] = {}
        """Those that no kernel has answered."""

    def halt(self) -> None:
        self._is_halted = True

    def run(self) -> None:
        """Leaves no folder: it would hold nothing, and its name would stay taken."""
        try:
            self._relay(WorkerGroup(self._plan, SharedObjects()))
        finally:
            if self._folder.path.exists():
                self._folder.remove()

    def _relay(self, group: WorkerGroup) -> None:
        assert isinstance(group.host, LocalHost)
        while not self._is_halted and self._folder.path.exists():
            is_clogged = self._kernel is not None and self._kernel[0].unsent > _MOST_UNSENT
            if self._kernel and not self._kernel[0].is_open:
                self._kernel = None
            elif not is_clogged:
                group.host.also_wakes = self._listener.descriptors
                self._pass_up(group, group.host.receive(_TICK))
            for client, request in self._listener.receive(_TICK * is_clogged):
                self._take(group, client, request)
        if self._is_halted:
            for pause in group.stop():
                group.receive(pause)
        group.close()

    def _pass_up(self, group: WorkerGroup, news: list[tuple[int, object]]) -> None:
        for rank, message in news:
            group[rank].take(message, time.monotonic())
            if isinstance(message, Display | ClearOutput):
                group.host.send(rank, Drawn())
            if isinstance(message, Event):
                self._backlog.add(rank, message)
            elif isinstance(message, Request):
                self._requests[rank, message.number] = message
            self._has_failed |= isinstance(message, Failed) and rank in self._in_cell
        if news and self._kernel:
            self._kernel[0].send(news)

    def _take(self, group: WorkerGroup, client: Client, request: object) -> None:
        match request:
            case Halt():
                self.halt()
            case Attach(pid):
                self._attach(group, client, pid)
            case OnHost("send", (int(rank), message)):
                self._note(group[rank], message)
                if not isinstance(message, Drawn):
                    group.host.send(rank, message)
            case OnHost("close"):
                group.close()
                self.halt()
            case OnHost("activity"):
                client.send(Returned(group.host.activity()))
            case OnHost(method, arguments):
                getattr(group.host, method)(*arguments)
            case ReleaseStore():
                group.close_store()
            case RenewStore():
                client.send(Returned(group.renew_meeting()))

    def _attach(self, group: WorkerGroup, client: Client, pid: int) -> None:
        if self._kernel and self._kernel[0].is_open:
            client.send(Returned(self._kernel[1]))
            return
        self._kernel = client, pid
        states = [copy.copy(state) for state in group.states]
        for state in states:
            state.snapshots = copy.copy(state.snapshots)
        pids = {rank: group.host.pid(rank) for rank in group.ranks}
        cell = self._jobs, list(self._in_cell), self._backlog.events(), self._has_failed
        client.send(Returned(Attached(group.plan, group.meeting.address, pids, states, *cell)))
        client.send([(rank, request) for (rank, _), request in self._requests.items()])

    def _note(self, state: RankState, message: object) -> None:
        match message:
            case RunTask(number=number):
                state.begin()
                if number > self._jobs:
                    self._jobs, self._in_cell, self._has_failed = number, [], False
                    self._backlog = Backlog(self._folder.description.ranks)
                self._in_cell = [*self._in_cell, state.rank] if number else []
            case Reply() | Interrupt():
                state.question = None
            case Response(number):
                self._requests.pop((state.rank, number), None)
