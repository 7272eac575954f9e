"""The agent of kept ranks: carries messages for one kernel at a time, and remembers their state."""

import copy
import time
from dataclasses import replace

from nbaccel._agent import devices
from nbaccel._display.backlog import Backlog
from nbaccel._driver.far import FarPlan
from nbaccel._driver.far_group import FarGroup, lasting_group
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host.local import LocalHost
from nbaccel._job.events import FromRank, Waiting
from nbaccel._job.rank_state import RankState
from nbaccel._protocol.messages import Drawn, Failed, Interrupt, Reply, Request, Response, RunTask
from nbaccel._remote.links import Callbacks
from nbaccel._remote.machines import Machines
from nbaccel._runs.claims import Claim
from nbaccel._runs.clients import Client, Listener
from nbaccel._runs.requests import (
    Assignment,
    Attach,
    Attached,
    Halt,
    OnHost,
    ReleaseStore,
    RenewStore,
    Returned,
    WhyEnded,
)
from nbaccel._runtime.events import ClearOutput, Display, Event, Note
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import NbaccelError, RunError

_TICK = 0.05
_EARLY_SECONDS = 60.0
"""How long the reason that no ranks could be started waits for a kernel."""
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
            if not isinstance(self._plan, FarPlan):
                self._relay(WorkerGroup(self._plan, SharedObjects()))
            elif group := self._await_machines(self._plan):
                self._relay(group)
        finally:
            if self._folder.path.exists():
                self._folder.remove()

    def _await_machines(self, plan: FarPlan) -> FarGroup | None:
        """The kernel that comes meanwhile is told what is waited for, or what went wrong."""
        early: list[tuple[Client, Attach]] = []
        news: dict[object, object] = {}

        def tick() -> None:
            for client, request in self._listener.receive():
                self._is_halted |= isinstance(request, Halt)
                if isinstance(request, Attach):
                    early.append((client, request))
            if self._is_halted or not self._folder.path.exists():
                raise RunError("The ranks were stopped before they had started.")
            while early and news:
                early[-1][0].send(news.pop(next(iter(news))))

        watcher = Callbacks(
            status=lambda text: news.update(status=Waiting(text)),
            note=lambda text: news.update({text: FromRank(0, Note(text))}),
            tick=tick,
        )
        try:
            group = lasting_group(plan, watcher, in_kernel=False)
        except NbaccelError as error:
            deadline = time.monotonic() + _EARLY_SECONDS
            while not (early or self._is_halted) and time.monotonic() < deadline:
                early += [(c, r) for c, r in self._listener.receive(_TICK) if isinstance(r, Attach)]
            for client, _ in () if self._is_halted else early:
                client.send(Returned(error))
                client.close()
                client.sender.join(_EARLY_SECONDS)
                client.channel.ready(_EARLY_SECONDS)  # It has read that when it hangs up.
            return None
        self._folder.mark("running")
        for client, request in early:
            for each in news.values():
                client.send(each)
            self._attach(group, client, request.pid)
        return group

    def _heed_notice(self, group: FarGroup) -> None:
        if group.heed_notice():
            for rank in self._in_cell:
                group.host.send(rank, Interrupt())
        notes = [each for each in group.take_events() if isinstance(each, FromRank)]
        self._pass_up(group, [(each.rank, each.event) for each in notes])

    def _relay(self, group: WorkerGroup) -> None:
        assert isinstance(group.host, LocalHost | Machines)
        while not self._is_halted and self._folder.path.exists():
            is_clogged = self._kernel is not None and self._kernel[0].unsent > _MOST_UNSENT
            if self._kernel and not self._kernel[0].is_open:
                self._kernel = None
            elif not is_clogged:
                group.host.also_wakes = self._listener.descriptors
                self._pass_up(group, group.host.receive(_TICK))
            if isinstance(group, FarGroup):
                self._heed_notice(group)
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
                if isinstance(message, RunTask) and isinstance(group, FarGroup):
                    group.note_job(self._in_cell)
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
            case WhyEnded():
                client.send(Returned(group.eviction()))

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
        plan = group.plan
        if isinstance(plan, FarPlan):
            plan = replace(plan, stand_in=None, code={}, modules=())
        client.send(
            Returned(Attached(plan, group.meeting.address, pids, states, *cell, group.machines))
        )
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
