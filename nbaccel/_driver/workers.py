"""This machine's workers as a group, from their start to their end."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from signal import SIGKILL
from typing import Any

from nbaccel._display import surface
from nbaccel._host import gpus
from nbaccel._host.base import WorkerHost
from nbaccel._host.local import LocalHost
from nbaccel._host.plan import Plan
from nbaccel._job.eviction import Eviction
from nbaccel._job.group import RankGroup, Steps
from nbaccel._job.peers import Peers
from nbaccel._protocol.messages import Stop, Task
from nbaccel._rendezvous import nodes
from nbaccel._rendezvous.store import Address, open_meeting
from nbaccel._runs import claims, files
from nbaccel._runtime import logs
from nbaccel._serialization import process_state
from nbaccel._serialization.overrides import Overrides
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import NbaccelError, RunError

_IDLE_SECONDS = 5.0
"""How long a rank that is asked to stop may do nothing at all before it is killed."""
_GRACE_SECONDS = 10.0
"""How long the `finally` blocks of a failed launch may go on behind the user's back."""
_MOST_UNSEEN_EVENTS = 1000

_lingering: list[threading.Thread] = []


class WorkerGroup(RankGroup):
    """The launcher uses one for a call, and the magic keeps one."""

    host: WorkerHost
    peers: Peers | None = None
    lingers = False
    """Whether a background thread has taken the group over, to close it."""
    is_lent = False
    """Whether a background cell has it, so that nothing else may receive from the ranks."""

    def __init__(
        self, plan: Plan, shared: SharedObjects, run_id: str = "", elect: bool = False
    ) -> None:
        logs.configure()
        while _lingering and plan.devices.type != "cpu":
            _lingering.pop().join()  # they hold the devices
        if plan.devices.type != "cpu" and plan.origin is None:
            _mention_runs_on(plan)
        self.plan, self.meeting = plan, nodes.meet(plan.settings, plan.ranks, run_id, elect)
        self.job_numbers = itertools.count(1)
        """For the jobs that run the user's code."""
        # Long, since a kernel is also silent while a cell of its own holds the GIL.
        patience, status = max(5, plan.settings.rdzv_timeout), self.meeting.status
        self.peers = Peers(status, patience) if status else None
        try:
            self.host = host = LocalHost(plan, self.meeting)
            super().__init__([self.host], world_size=self.meeting.world_size, shared=shared)
            if not plan.ranks_are_known:
                self._ask_for_ranks(host)
        except BaseException:
            self.meeting.close()  # a dropped host ends its processes
            raise

    def _ask_for_ranks(self, host: LocalHost) -> None:
        self.begin(dict.fromkeys(self.ranks, _GetRank()))
        while self.busy and all(state.alive for state in self.states):
            self.receive(0.1)
        if len(numbers := self.values(self.ranks)) == len(self.states):
            host.renumber(numbers)
            for state in self.states:
                state.rank = numbers[state.rank]
            self.states.sort(key=lambda state: state.rank)

    def ask_quietly(self, task: Task, seconds: float) -> dict[int, Any]:
        """The answers of those ranks that are free and quick. It needs no cell to show in."""
        if self.is_lent:
            return {}
        self.receive(0)
        asked = self.free_ranks
        self.begin(dict.fromkeys(asked, task))
        self._wait_unseen(seconds, lambda: not any(self[rank].busy for rank in asked))
        return self.values(asked)

    def _wait_unseen(self, seconds: float, until: Callable[[], bool]) -> None:
        for pause in self.wait(seconds, until):
            self.receive(pause)
            del self.events[:-_MOST_UNSEEN_EVENTS]

    def release(self) -> None:
        super().release()
        self.close_store()

    @property
    def way_back(self) -> str:
        """What to tell the user, if ranks that seem dead are only out of reach."""
        return ""

    def in_foreground(self) -> AbstractContextManager[None]:
        """For a block in which the kernel does nothing but follow these ranks."""
        return nullcontext()

    def eviction(self) -> Eviction | None:
        """If a scheduler is why the ranks were interrupted, or have died."""
        return None

    @contextmanager
    def naming_eviction(self) -> Iterator[None]:
        """An error of the block that a scheduler has caused gets that scheduler's reason."""
        try:
            yield
        except (NbaccelError, KeyboardInterrupt) as error:
            if eviction := self.eviction():
                raise eviction.explain(self, error) from None
            raise

    def close_store(self) -> None:
        self.meeting.release()

    def kernel_state(self, known: Overrides | None = None) -> process_state.ProcessState:
        """The kernel's environment, search path and settings, as these ranks are to have them."""
        return process_state.capture(known)

    def renew_meeting(self) -> Address:
        """A new store, for process groups in place of broken ones."""
        self.meeting.close()
        self.meeting = open_meeting(len(self.ranks))
        return self.meeting.address

    def stop(self) -> Steps[list[int]]:
        """Let the ranks end as programs do. Returns those that had to be killed instead."""
        try:
            self.signal(self.busy, SIGKILL)
            for state in self.states:
                self.send(state, Stop())
            activity = None
            while not (self._has_ended() or self.interrupts):
                yield from self.wait(_IDLE_SECONDS if activity else 0.5, self._has_ended)
                if not self._has_ended() and activity == (activity := self.host.activity()):
                    break
            return [state.rank for state in self.states if state.alive]
        finally:
            self.close()

    def abandon(self, grace: float = 0) -> Steps[None]:
        """End the ranks after a failure.

        Those that are cleaning up have `grace` seconds, or without any finish in the background.
        """
        self.close_store()
        self.meeting.close()
        for state in self.states:
            if state.busy and not (state.snapshots and state.snapshots[-1].interrupted):
                self.signal([state], SIGKILL)
            self.send(state, Stop())
        yield from self.wait(grace or 0.3, self._has_ended)
        if not (grace or self._has_ended()):
            self.lingers = True
            thread = threading.Thread(target=self._linger, name="nbaccel cleanup", daemon=True)
            _lingering[:] = [*filter(threading.Thread.is_alive, _lingering), thread]
            thread.start()

    def _has_ended(self) -> bool:
        return not any(state.alive for state in self.states)

    def _linger(self) -> None:
        try:
            self._wait_unseen(_GRACE_SECONDS, self._has_ended)
        finally:
            self.close()

    def close(self) -> None:
        super().close()
        self.meeting.close()


def _mention_runs_on(plan: Plan) -> None:
    """A cell's ranks never queue, and they take the first GPUs."""
    used = gpus.identities(plan.devices, {**os.environ, **plan.environment})[: plan.ranks]
    with suppress(OSError, RunError):
        if not plan.devices.shared and (names := claims.holders(used, files.machine_folder())):
            surface.current().note(
                f"These ranks share their GPUs with {', '.join(map(repr, names))} in the "
                "background. `gpu_ids` chooses others, and `background=True` waits for free ones."
            )


@dataclass(frozen=True)
class _GetRank:
    def run(self, rank: Any, /) -> int:
        return int(rank.topology.rank)
