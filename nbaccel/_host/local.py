"""A running set of ranks. The launcher uses one for a call, and the magic keeps one."""

import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from nbaccel._host import processes
from nbaccel._host.plan import Plan
from nbaccel._job.rank_state import Handle, Show
from nbaccel._protocol.messages import Done, Stop
from nbaccel._protocol.setup import Setup
from nbaccel._rendezvous.store import Meeting
from nbaccel._serialization import inventory, process_state
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.rank import Rank

_IDLE_SECONDS = 5.0
"""How long a rank that is asked to stop may do nothing at all before it is killed."""
_GRACE_SECONDS = 10.0
"""How long the `finally` blocks of a failed launch may go on behind the user's back."""

_lingering: list[threading.Thread] = []


def _ignore(_rank: int, _event: object) -> None:
    pass


class WorkerGroup:
    """Starts this machine's ranks. It does not wait for them: tasks queue until they are ready."""

    def __init__(self, plan: Plan, meeting: Meeting, shared: SharedObjects) -> None:
        self.plan, self.meeting, self.shared = plan, meeting, shared
        self.handles: list[Handle] = []
        self.lingers = False
        """Whether a background thread has taken the group over, to close it."""
        self._processes: list[processes.Process] = []
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        plan, meeting = self.plan, self.meeting
        while _lingering and plan.devices.type != "cpu":
            _lingering.pop().join()  # they hold the devices
        now, randomness = process_state.capture(), process_state.capture_randomness()
        own_modules = inventory.take().own
        variables = [plan.variables(index, meeting) for index in range(plan.processes)]
        environments = [{**now.environment, **each} for each in variables]
        self._processes = processes.start(environments, plan.ranks_each)
        for index, process in enumerate(self._processes):
            first = meeting.first_rank + len(self.handles)
            handles = [
                Handle(first + i, process, rank_lines) for i, rank_lines in enumerate(process.lines)
            ]
            self.handles += handles
            placement = plan.placement(index, meeting)
            own = variables[index]
            handles[0].send(
                Setup(placement, meeting.address, plan.threads, now, randomness, own, own_modules)
            )
        if not plan.ranks_are_known:
            self._ask_for_ranks()

    def _ask_for_ranks(self) -> None:
        for handle in self.handles:
            handle.begin(_WhoAreYou())
        while any(h.busy for h in self.handles) and all(h.alive for h in self.handles):
            self.pump(None, 0.1)
        if all(isinstance(handle.outcome, Done) for handle in self.handles):
            for handle in self.handles:
                assert isinstance(handle.outcome, Done)
                handle.rank = handle.outcome.value
            self.handles.sort(key=lambda handle: handle.rank)

    @property
    def ranks(self) -> list[int]:
        return [handle.rank for handle in self.handles]

    @property
    def free_ranks(self) -> list[int]:
        return [handle.rank for handle in self.handles if handle.alive and not handle.busy]

    def __getitem__(self, rank: int) -> Handle:
        return self.handles[rank - self.handles[0].rank]

    def pump(self, show: Show | None, seconds: float) -> None:
        """Wait up to `seconds` for news and take it in. Without `show`, output is kept back."""
        poller, owners = select.poll(), {}
        for handle in self.handles:
            for number in handle.descriptors()[: None if show else 1]:
                poller.register(number, select.POLLIN)
                owners[number] = handle
        for handle in dict.fromkeys(owners[number] for number, _ in poller.poll(seconds * 1000)):
            handle.read(show or handle.keep_back)

    def stop(self, show: Show, keep_waiting: Callable[[], bool]) -> list[int]:
        """Let the ranks end as programs do. Returns those that had to be killed instead."""
        try:
            for handle in self.handles:
                if handle.busy:
                    handle.process.kill()
                handle.send(Stop())
            activity, moved_at = None, time.monotonic()
            while not self._has_ended() and keep_waiting():
                self.pump(show, 0.05)
                if time.monotonic() - moved_at > (_IDLE_SECONDS if activity else 0.5):
                    if activity == (activity := self._activity()):
                        break
                    moved_at = time.monotonic()
            return [handle.rank for handle in self.handles if handle.alive]
        finally:
            self.close()

    def _activity(self) -> list[int]:
        """Numbers that move while the ranks compute or write, and not while they sleep."""
        numbers = [0]
        for process in self._processes:
            with suppress(psutil.Error, AttributeError):
                watched = psutil.Process(process.pid)
                numbers += [int(sum(watched.cpu_times())), watched.io_counters().write_chars >> 16]
        return numbers

    def abandon(self, show: Show) -> None:
        """End the ranks after a failure. Those that are cleaning up finish in the background."""
        self.meeting.close()
        for handle in self.handles:
            if handle.busy and not (handle.snapshots and handle.snapshots[-1].interrupted):
                handle.process.kill()
            handle.send(Stop())
        self.wait(show, 0.3, self._has_ended)
        if not self._has_ended():
            self.lingers = True
            thread = threading.Thread(target=self._linger, name="nbaccel cleanup", daemon=True)
            _lingering[:] = [*filter(threading.Thread.is_alive, _lingering), thread]
            thread.start()

    def wait(self, show: Show | None, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            self.pump(show, 0.05)

    def _has_ended(self) -> bool:
        return not any(handle.alive for handle in self.handles)

    def _linger(self) -> None:
        try:
            self.wait(_ignore, _GRACE_SECONDS, self._has_ended)
        finally:
            self.close()

    def close(self) -> None:
        """Kill whatever is left, at once."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            # The next launch needs the device's memory, but need not wait for the CPU's.
            process.close(wait=self.plan.devices.type != "cpu")
        for handle in self.handles:
            handle.stopped, handle.busy = True, False
        self._processes = []
        self.meeting.close()


@dataclass(frozen=True)
class _WhoAreYou:
    def run(self, rank: Rank, /) -> int:
        return rank.topology.rank
