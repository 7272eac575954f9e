"""Ranks that an agent keeps, as the kernel that drives them sees them."""

import itertools
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbaccel._driver import far
from nbaccel._driver.background import agents, mirrors
from nbaccel._driver.background.run import Run
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host.plan import Plan
from nbaccel._ipc.channel import Channel
from nbaccel._job.events import FromRank, Waiting
from nbaccel._job.eviction import Eviction
from nbaccel._job.group import RankGroup
from nbaccel._protocol.messages import Exited, Stopped
from nbaccel._remote import code
from nbaccel._remote.links import TICK
from nbaccel._rendezvous.store import Address, Meeting
from nbaccel._runs import folder, sockets
from nbaccel._runs.folder import Description, RunFolder
from nbaccel._runs.outcome import Error, Outcome
from nbaccel._runs.requests import (
    Attach,
    Attached,
    OnHost,
    ReleaseStore,
    RenewStore,
    Returned,
    WhyEnded,
)
from nbaccel._runtime import logs, sources
from nbaccel._serialization.overrides import Overrides
from nbaccel._serialization.process_state import ProcessState
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import ConfigError, NbaccelError, RunError

_MOST_LISTS = 200
"""Read at a time, so that a flood does not keep a job from its other work."""


class RemoteHost:
    """A `WorkerHost` that is a line to an agent's. If that breaks, the ranks have died with it."""

    def __init__(self, agent: Channel, pids: Mapping[int, int], kept: RunFolder) -> None:
        self._agent, self._pids, self._kept = agent, pids, kept
        self.is_cut_off = False
        """Whether only the link to their machine has broken."""
        self.ranks = sorted(pids)
        self._alive, self._is_open = set(pids), True
        self._news: list[tuple[int, object]] = []

    def tell(self, request: object) -> None:
        with suppress(OSError):
            self._agent.send(request)

    def ask(self, request: object) -> Any:
        """`None` if the agent has ended."""
        self.tell(request)
        while self._is_open:
            if answer := self._read():
                return answer.value
        return None

    def _read(self) -> Returned | None:
        try:
            message = self._agent.receive()
        except (EOFError, OSError):
            with suppress(RunError):
                self.is_cut_off = self._kept.state() == "disconnected"
            lost = Exited(None, cause="the link from this kernel has broken." * self.is_cut_off)
            message, self._is_open = [(rank, lost) for rank in sorted(self._alive)], False
        if isinstance(message, Returned):
            return message
        self._alive -= {rank for rank, each in message if isinstance(each, Exited | Stopped)}
        self._news += message
        return None

    def pid(self, rank: int) -> int:
        return self._pids[rank]

    def send(self, rank: int, message: object) -> None:
        self.tell(OnHost("send", (rank, message)))

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        for _ in range(_MOST_LISTS):
            if not (self._is_open and self._agent.ready(0 if self._news else seconds)):
                break
            self._read()
        news, self._news = self._news, []
        return news

    def request_stack(self, rank: int) -> None:
        self.tell(OnHost("request_stack", (rank,)))

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        self.tell(OnHost("signal", (rank, number, children)))

    def activity(self) -> list[int]:
        return self.ask(OnHost("activity")) or [0]

    def close(self) -> None:
        self.ask(OnHost("close"))  # The agent ends without an answer, once its name is free.
        self.leave()
        if self.is_cut_off:
            self.is_cut_off = False
            Run(self._kept).stop()

    def leave(self) -> None:
        """The ranks live on."""
        self._agent.close()
        self._is_open = False


class KeptGroup(WorkerGroup):
    """Dropping it leaves the ranks running. Only `stop` and `close` end them."""

    host: RemoteHost

    def __init__(self, kept: RunFolder) -> None:
        logs.configure()
        self.name, (agent, found) = kept.name, _connect(kept)
        self.found, self.plan = found, found.plan
        self.meeting = Meeting(found.address, found.plan.ranks)
        self.job_numbers = itertools.count(found.jobs + 1)
        self.host = RemoteHost(agent, found.pids, kept)
        RankGroup.__init__(self, [self.host], shared=SharedObjects(not self.plan.is_remote))
        self.machines = found.machines
        self._code: code.Code | None = None
        self.states = list(found.states)
        for state in self.states:
            sources.remember(state.failure.cells if state.failure else {})

    @property
    def way_back(self) -> str:
        attach = f"`%nbaccel attach {shlex.quote(self.name)}`"
        return f"The ranks go on, and {attach} finds them again." * self.host.is_cut_off

    def kernel_state(self, known: Overrides | None = None) -> ProcessState:
        state = super().kernel_state(known)
        if not isinstance(self.plan, far.FarPlan):
            return state
        if (files := code.collect(self.plan.settings)) != self._code:
            self._code = files
            self.host.tell(OnHost("update", (files,)))
        return state.for_another_machine(self.plan.variables_now())

    def eviction(self) -> Eviction | None:
        may_be = self.plan.is_scheduled and not self.interrupts
        return self.host.ask(WhyEnded()) if may_be else None

    def close_store(self) -> None:
        self.host.tell(ReleaseStore())

    def renew_meeting(self) -> Address:
        self.meeting.address = self.host.ask(RenewStore()) or self.meeting.address
        return self.meeting.address


def _connect(kept: RunFolder) -> tuple[Channel, Attached]:
    try:
        mirrors.require_connected(kept)
        if not kept.path.exists():  # Its mirror has found the ranks gone.
            raise EOFError
        agent = sockets.connect(kept)
        agent.send(Attach(os.getpid()))
        found = _await_answer(agent)
    except (EOFError, ConnectionError):
        if kept.way.exists():
            mirrors.require_connected(kept)
        raise RunError(
            f"The ranks kept as {kept.name!r} are lost: their agent was killed, or their machine "
            "restarted. `%nbaccel start --keep` starts new ones under that name."
        ) from None
    if isinstance(found, NbaccelError):
        agent.close()
        raise found
    if not isinstance(found, Attached):
        raise RunError(
            f"The ranks kept as {kept.name!r} are driven by another kernel, process {found}. "
            "Restart that kernel or shut it down, and attach again."
        )
    return agent, found


def _await_answer(agent: Channel) -> object:
    with far.watched() as watcher:
        while True:
            match agent.receive() if agent.ready(TICK) else None:
                case Returned(value):
                    return value
                case Outcome(error=Error(message=message)):
                    return RunError(message)
                case Waiting(text):
                    watcher.status(text)
                case FromRank(rank, event):
                    watcher.handle(rank, event)
            watcher.tick()


def attach(name: str) -> KeptGroup:
    if not (found := folder.find(name)).description.kept:
        raise ConfigError(f"{name!r} is a function's run. Use `nbaccel.attach({name!r})`.")
    return KeptGroup(found)


def require_free(name: str) -> None:
    """Kept ranks that are lost have left nothing, so their name can be had."""
    if not os.path.lexists(folder.path_of(name)):
        return
    if not (found := folder.find(name)).description.kept:
        raise folder.taken(name)
    if not found.is_over():
        raise ConfigError(
            f"Ranks are kept as {name!r} already. `%nbaccel attach {shlex.quote(name)}` finds "
            "them with their variables."
        )
    found.remove()


def start(plan: Plan, name: str) -> KeptGroup:
    require_free(name)
    plan = agents.detached(plan)
    description = Description("", plan.ranks, plan.where, kept=True)
    made = agents.start(description, [name], plan, agents.demand(plan))
    try:
        return KeptGroup(made)
    except (KeyboardInterrupt, NbaccelError):
        with suppress(NbaccelError):  # They may be waiting in a cluster's queue.
            Run(made).stop()
        raise
