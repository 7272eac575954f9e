"""Runs one task on a group's ranks, shows their output, and ends it whatever happens."""

import signal
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nbaccel._display.view import View
from nbaccel._driver.keyboard import Keyboard
from nbaccel._host.local import WorkerGroup
from nbaccel._ipc.wiring import DUMP_STACK
from nbaccel._job import blame, diagnosis, pairing
from nbaccel._job.diagnosis import Gone, Place
from nbaccel._job.rank_state import Handle
from nbaccel._protocol.messages import Done, Failed, Interrupt, Release, Reply, Task
from nbaccel._runtime.flight_recorder import Operation
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import DeadlockError, LaunchTimeoutError, RankError

_TICK = 0.05
_PROBE_EVERY = 0.5
_SLOW_AFTER = 10.0
_COMPANY = 0.5
"""How long the first failure waits for the same one on other ranks."""
_CAUSE = 1.0
"""How long a broken connection waits for its cause to show."""
_CAUSE_ELSEWHERE = 5.0
_UNWINDING = 1.2
"""How long after a failure or an interrupt the cell ends, whatever the ranks do."""
_ABORTING = 3.0
"""How much longer it may take, for a GPU to finish what it can and abort the rest."""


@contextmanager
def attend(
    group: WorkerGroup,
    ranks: Collection[int] | None = None,
    show: Collection[int] | None = None,
    prefix_template: str | None = None,
) -> Iterator["Supervisor"]:
    """Give the cell over to `group` for the block."""
    view = View(sorted(ranks or group.ranks), show=show, prefix_template=prefix_template)
    keyboard, failed = Keyboard(), True
    with keyboard.listening():
        try:
            yield Supervisor(group, view, keyboard)
            failed = False
        finally:
            view.close(failed)


class Supervisor:
    def __init__(self, group: WorkerGroup, view: View, keyboard: Keyboard) -> None:
        self.group, self.view, self.keyboard = group, view, keyboard
        self.places: dict[int, Place] = {}
        """Where each rank was when the task went wrong."""
        self.intervened = False
        """Whether a task has gone wrong, so that the ranks may have stopped at different points."""
        self.cut_short = False
        """Whether any rank had not finished by itself."""
        self._handles: list[Handle] = []
        self._waiting_since: dict[int, tuple[object, float]] = {}
        self._probed = 0.0
        self._last_asker: tuple[Handle | None, float] = (None, 0.0)

    def run(self, tasks: Mapping[int, Task], timeout: float | None = None) -> dict[int, Any]:
        """Each rank's value. Raises when a rank fails, when none can proceed, or on interrupt."""
        self._handles = [self.group[rank] for rank in tasks]
        self._probed = time.monotonic()
        for handle in self._handles:
            if handle.alive:
                handle.begin(tasks[handle.rank])
        self._watch(timeout)
        return {h.rank: h.outcome.value for h in self._handles if isinstance(h.outcome, Done)}

    def run_with_other_machines(
        self, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> dict[int, Any]:
        """`run`, for what every machine of the job runs: it fails on all if it fails on one."""
        meeting = self.group.meeting
        meeting.begin()
        was_even = not self._uneven_calls()
        try:
            values = self.run(tasks, timeout)
            # A small broadcast ends on its source without waiting for the others.
            if was_even and not self.intervened and (counts := self._uneven_calls()):
                error = DeadlockError(diagnosis.explain_uneven(counts))
                raise self._end(error, self.locate(self._handles))
        except BaseException as error:
            meeting.finish(f"{type(error).__name__}: {error}")
            raise
        meeting.finish(None)
        deadline = time.monotonic() + self.group.plan.settings.rdzv_timeout
        while meeting.unfinished() and time.monotonic() < deadline and not self.keyboard.interrupts:
            self.pump(_TICK)
        if trouble := meeting.trouble_elsewhere():
            raise RankError(trouble)
        return values

    def _uneven_calls(self) -> dict[int, int]:
        calls = {handle.rank: handle.device.calls for handle in self.group.handles}
        return next((counts for _, counts in pairing.uneven(calls)), {})

    def finish_earlier_task(self, ranks: Collection[int]) -> None:
        """Wait, until an interrupt, for ranks that outlasted the cell that they were running."""
        self._handles = [self.group[rank] for rank in ranks]
        while self._busy and not self.keyboard.interrupts:
            # The ranks that they would meet in a collective have long left it.
            is_stuck = any(len(diagnosis.waited(list(h.snapshots))) > 1 for h in self._busy)
            if is_stuck and self._should_release(is_late=True):
                self.release()
                for handle in self._busy:
                    handle.snapshots.clear()
            self._answer_question()
            self._probe(every=_PROBE_EVERY)
            self.pump(_TICK)

    def stop(self) -> list[int]:
        """Let the ranks end as programs do. Returns those that had to be killed instead."""

        def keep_waiting() -> bool:
            self.view.tick()
            return not self.keyboard.interrupts

        return self.group.stop(self.view.handle, keep_waiting)

    def pump(self, seconds: float) -> None:
        self.group.pump(self.view.handle, seconds)
        self.view.tick()

    def wait(self, seconds: float, until: Callable[[], object], probing: bool = False) -> None:
        """Go on taking news. An interrupt cuts it short."""
        deadline, interrupts = time.monotonic() + seconds, self.keyboard.interrupts
        while not until() and self.keyboard.interrupts == interrupts:
            if (left := deadline - time.monotonic()) <= 0:
                return
            if probing:
                self._probe(every=0.04)
            self.pump(min(left, 0.02))

    def locate(self, handles: Collection[Handle]) -> dict[int, Place]:
        """Where each of `handles` is now, even one whose C code lets no thread answer."""
        asked: dict[Handle, float] = {}

        def unheard() -> list[Handle]:
            fresh = {h for h in asked if h.snapshots and h.snapshots[-1].time >= asked[h]}
            return [h for h in handles if h.busy and h.ready and h not in fresh]

        def ask() -> bool:
            for handle in unheard():
                if handle.probed_at is None:
                    asked[handle] = time.monotonic()
                    handle.probe(thorough=True)
            return not unheard()

        self.wait(0.2, ask)
        silent = unheard()
        for handle in silent:
            handle.process.forget_stack()
            handle.process.signal(DUMP_STACK)
        self.wait(0.1, lambda: all(handle.process.dumped_stack() for handle in silent))
        self.wait(0.02 * bool(silent), lambda: False)  # the dump is written line by line
        return {h.rank: h.process.dumped_stack() if h in silent else _place(h) for h in handles}

    @property
    def _busy(self) -> list[Handle]:
        return [handle for handle in self._handles if handle.busy]

    @property
    def _running(self) -> list[Handle]:
        """The busy ranks, less those that have failed and only wait for their devices."""
        return [handle for handle in self._busy if handle.outcome is None]

    def _watch(self, timeout: float | None) -> None:
        started = None
        while True:
            if started is None and all(handle.ready for handle in self._handles):
                started = time.monotonic()
            if self.keyboard.interrupts:
                return self._on_interrupt()
            if self._casualties():
                raise self._on_failure()
            if not self._busy:
                return None
            if trouble := self.group.meeting.trouble_elsewhere():
                raise self._end(RankError(trouble), self.locate(self._handles))
            if timeout is not None and started and time.monotonic() - started > timeout:
                places = self.locate(self._handles)
                message = f"the launch did not end within {timeout:g} s.\n{blame.stacks(places)}"
                raise self._end(LaunchTimeoutError(message), places)
            if self._is_deadlock():
                places = self._with_bystanders(self.locate(self._handles))
                message = diagnosis.explain(places, self._stuck_calls())
                raise self._end(self._unfinished_cause(places) or DeadlockError(message), places)
            if error := self._backend_error():
                raise self._end(error, self.locate(self._handles))
            self._answer_question()
            if self._probe(every=_PROBE_EVERY):
                self._mention_slow_ranks()
            self.pump(_TICK)

    def _casualties(self) -> list[Handle]:
        return [h for h in self._handles if h.death or isinstance(h.outcome, Failed)]

    def _probe(self, every: float) -> bool:
        due = time.monotonic() - self._probed >= every
        if due:
            self._probed = time.monotonic()
            for handle in self._busy:
                handle.probe()
        return due

    def _is_deadlock(self) -> bool:
        busy = [handle for handle in self.group.handles if handle.busy]
        # Another machine's ranks may be working, and so may one that does not answer.
        if self.group.meeting.machines > 1 or any(h.silent_for() > _PROBE_EVERY for h in busy):
            return False
        # A rank that has just finished may have freed the others with its last call.
        since = max(handle.finished_at for handle in self.group.handles)
        running = {h.rank: [each for each in h.snapshots if each.time > since] for h in busy}
        finished = {h.rank: h.queue.calls for h in self.group.handles if not h.busy}
        return diagnosis.is_deadlock(running, finished, self._longest_wait())

    def _stuck_calls(self) -> dict[int, Operation]:
        return {h.rank: pending[0] for h in self._busy if (pending := h.queue.pending)}

    def _backend_error(self) -> RankError | None:
        """torch would end such a rank, and its variables with it. We have told it not to."""
        for handle in self._busy:
            seen = [each.backend_error for each in handle.snapshots][-2:]
            if len(seen) == 2 and all(seen):  # by the second, a rank's death has shown
                return blame.backend_failed(handle.rank, str(seen[-1]))
        return None

    def _with_bystanders(self, places: Mapping[int, Place]) -> dict[int, Place]:
        return {**dict.fromkeys(self.group.ranks, Gone("is not running this cell")), **places}

    def _longest_wait(self) -> float:
        now = time.monotonic()
        return now - min((since for _, since in self._waiting_since.values()), default=now)

    def _mention_slow_ranks(self) -> None:
        now, before, self._waiting_since = time.monotonic(), self._waiting_since, {}
        waiting = {
            handle.rank: last
            for handle in self._busy
            if handle.snapshots
            if diagnosis.waits(last := handle.snapshots[-1]) or last.connecting
        }
        for rank, last in waiting.items():
            progress, since = before.get(rank, (None, now))
            self._waiting_since[rank] = (last.progress, since if progress == last.progress else now)
        seconds = self._longest_wait()
        working = {h.rank: _place(h) for h in self._busy if h.rank not in waiting}
        if not working:
            everyone = range(self.group.meeting.world_size)
            working = {rank: () for rank in everyone if rank not in self.group.ranks}
        is_slow = seconds >= _SLOW_AFTER
        self.view.status(diagnosis.who_waits(waiting, working, seconds) if is_slow else None)

    def _answer_question(self) -> None:
        # A debugger asks again at once, and two that took turns would be unusable.
        asker, answered = self._last_asker
        if not (asker and asker.busy and (asker.question or time.monotonic() - answered < 0.5)):
            asker = next((handle for handle in self._busy if handle.question), None)
        if asker is None or asker.question is None:
            return
        question, asker.question = asker.question, None
        self.view.flush()
        label = f"[rank {asker.rank}] " if self.group.meeting.world_size > 1 else ""
        text = self.keyboard.answer(question, label)
        self.view.bypassed()
        if not self.keyboard.interrupts:
            asker.send(Reply(text))
        self._last_asker = (asker, time.monotonic())

    def _on_interrupt(self) -> None:
        since = time.monotonic()
        places = self.locate(self._handles)
        error = self._end(blame.interrupted(places), places, since)
        outcomes = [handle.outcome for handle in self._handles]
        if not all(isinstance(each, Done) and each.interrupted for each in outcomes):
            raise error
        # The user's code caught it on every rank and finished, so the results are theirs.
        self.keyboard.interrupts = 0

    def _on_failure(self) -> BaseException:
        since = time.monotonic()

        def causes() -> list[Handle]:
            return [h for h in self._casualties() if h.death or not _is_echo(h)]

        def is_settled() -> bool:
            return all(len(diagnosis.waited(list(h.snapshots))) > 1 for h in self._running)

        self.wait(_CAUSE, lambda: causes() or not self._running, probing=True)
        self.wait(since + _COMPANY - time.monotonic(), is_settled, probing=True)
        if not causes() and self.group.meeting.machines > 1:
            self.wait(_CAUSE_ELSEWHERE, self.group.meeting.trouble_elsewhere)
        places = self.locate(self._handles)
        blamed = causes()
        others = {rank: place for rank, place in places.items() if self.group[rank] not in blamed}
        return self._end(self._verdict(blamed, others), places, since)

    def _verdict(self, blamed: list[Handle], others: dict[int, Place]) -> BaseException:
        if not blamed:
            if trouble := self.group.meeting.trouble_elsewhere():
                return RankError(trouble)
            if cause := self._unfinished_cause(others):
                return cause
            if any(isinstance(place, Gone) for place in others.values()):
                return DeadlockError(diagnosis.explain(others))  # it closed its group and left
            blamed, others = self._casualties(), {}
        failed = {h.rank: h.outcome for h in blamed if isinstance(h.outcome, Failed)}
        deaths = {h.rank: h.death for h in blamed if h.death and h.rank not in failed}
        if deaths:
            rank = min(deaths, key=lambda rank: deaths[rank].time)
            if all(deaths[rank].time < failure.time for failure in failed.values()):
                return blame.died(rank, deaths[rank], self.view.last_output(rank), others)
        error = blame.raised(failed, others, self.group.shared)
        return blame.extend(error, f"Then {name_ranks(deaths)} died.") if deaths else error

    def _unfinished_cause(self, places: dict[int, Place]) -> BaseException | None:
        """The error of ranks that have raised, but are held up in their `finally` blocks."""
        failed = {h.rank: f for h in self._busy if h.snapshots and (f := h.snapshots[-1].handling)}
        if not failed:
            return None
        others = {rank: place for rank, place in places.items() if rank not in failed}
        held_up = diagnosis.table({rank: places[rank] for rank in failed})
        error = blame.raised(failed, others, self.group.shared)
        return blame.extend(error, f"While handling it, it was held up at:\n{held_up}")

    def _end(
        self, error: BaseException, places: dict[int, Place], since: float | None = None
    ) -> BaseException:
        """Interrupt the ranks that still run, free those that are blocked, and return `error`."""
        self.places, self.intervened = places, True
        self.view.status(None)
        deadline = max((since or time.monotonic()) + _UNWINDING, time.monotonic() + 0.4)
        allowed = 1 if isinstance(error, KeyboardInterrupt) else self.keyboard.interrupts
        for handle in self._busy:
            self.cut_short |= handle.outcome is None
            handle.snapshots.clear()
            handle.send(Interrupt())
        released, grace = False, 0.0
        while any(h.ready for h in self._busy) and time.monotonic() < deadline + grace:
            if self.keyboard.interrupts > allowed:
                return blame.extend(error, f"Killed {name_ranks(self.kill_busy_ranks())}.")
            for handle in self._busy:
                if handle.silent_for() > 0.1:
                    handle.process.signal(signal.SIGINT)  # some C code looks for signals
            if any(handle.queue.pending or handle.outcome for handle in self._busy):
                grace = _ABORTING
            if not released and self._should_release(time.monotonic() > deadline - 0.3):
                released = True
                self.release()
            self._probe(every=0.04)
            self.pump(0.01)
        return error

    def _should_release(self, is_late: bool) -> bool:
        queues = {handle.rank: handle.queue for handle in self.group.handles}
        if is_late:  # Other machines stop their ranks too.
            everyone = range(self.group.meeting.world_size)
            queues = dict.fromkeys(everyone, pairing.Queue()) | queues
        return diagnosis.should_release([list(h.snapshots) for h in self._busy], queues, is_late)

    def release(self) -> None:
        for handle in self.group.handles:
            handle.send(Release())
        self.group.meeting.release()

    def kill_busy_ranks(self) -> list[int]:
        busy = [handle for handle in self.group.handles if handle.busy]
        for handle in busy:
            handle.process.kill()
        self.wait(2.0, lambda: not any(handle.alive for handle in busy))
        return [handle.rank for handle in busy]


def _is_echo(handle: Handle) -> bool:
    return isinstance(handle.outcome, Failed) and handle.outcome.echo


def _place(handle: Handle) -> Place:
    if handle.death:
        return Gone("has died")
    if isinstance(handle.outcome, Failed):
        return handle.outcome.stack
    if isinstance(handle.outcome, Done):
        return Gone("has called sys.exit(0)" if handle.outcome.exited else "has finished")
    if not handle.ready:
        return Gone("is still starting")
    if not handle.snapshots:
        return ()
    last = handle.snapshots[-1]
    # A rank whose code has ended is where it made the call that its device is in.
    return last.stack or (last.on_device[0].stack if last.on_device else ())
