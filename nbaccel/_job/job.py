"""Runs one task on each of a set of ranks to its outcome, whatever happens to them."""

import logging
import math
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from nbaccel._job import blame, diagnosis, pairing, reports, stopping
from nbaccel._job.diagnosis import Place
from nbaccel._job.events import JobEvent, Waiting
from nbaccel._job.group import RankGroup, Steps
from nbaccel._job.peers import Failure, Peers, cause
from nbaccel._job.rank_state import RankState
from nbaccel._job.waits import WaitWatcher
from nbaccel._protocol.messages import Task
from nbaccel._runtime.topology import name_ranks, naming
from nbaccel.errors import DeadlockError, LaunchTimeoutError

_log = logging.getLogger("nbaccel.job")

_TICK = 0.05
_OTHER_FAILURES_SECONDS = 0.5
"""How long the first failure waits for the same one on other ranks."""
_CAUSE_SECONDS = 1.0
"""How long a broken connection waits for its cause to show."""
_REMOTE_CAUSE_SECONDS = 5.0


class Job:
    """A state machine, driven by `poll`. It reads no clock but its group's, and draws nothing.

    Args:
        tasks: Each rank's task, or `None` for each where the ranks are whole programs. Those are
            stopped by signals, and workers by an interrupt that they survive.
        timeout: Seconds, from when every rank is ready.
        peers: The other machines, if they run this too. It then fails on all if it fails on one.
        peer_patience: How many seconds to wait for them, once this machine's ranks have finished.
        in_step: Whether the ranks must end having made the same number of collective calls.
        number: If the tasks run the user's code, the job's place among such jobs, from 1.
        has_begun: Whether these are workers that another kernel has given their tasks.
    """

    def __init__(
        self,
        group: RankGroup,
        tasks: Mapping[int, Task | None],
        timeout: float | None = None,
        peers: Peers | None = None,
        peer_patience: float = math.inf,
        in_step: bool = False,
        number: int = 0,
        has_begun: bool = False,
    ) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.places: dict[int, Place] | None = None
        """Where each rank was, if the job went wrong and they had to be stopped."""
        self.cut_short = False
        """Whether any rank had not finished by itself."""
        self._group, self._peers = group, peers
        self._states = [group[rank] for rank in tasks]
        self._are_programs = None in tasks.values() and not has_begun
        self._waits = WaitWatcher(group, self._states, peers)
        self._steps = self._run(timeout, peer_patience, in_step and not self._uneven_calls())
        self._pause = 0.0
        group.begin({} if has_begun else tasks, number)

    def poll(self) -> list[JobEvent]:
        """Take the next step, after waiting a twentieth of a second at most for news."""
        self._group.receive(self._pause)
        with naming(self._group.machines):
            self._pause = next(self._steps, 0.0)
        return self._group.take_events()

    def result(self) -> dict[int, Any]:
        """Each rank's value, once it is `done`. Raises if it failed, or was interrupted."""
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # or it and its traceback would keep each other alive
        return self._group.values(state.rank for state in self._states)

    def _run(self, timeout: float | None, peer_patience: float, in_step: bool) -> Steps[None]:
        self.error = yield from self._watch(timeout)
        # A small broadcast ends on its source without waiting for the others.
        if in_step and self.places is None and (counts := self._uneven_calls()):
            error = DeadlockError(diagnosis.explain_uneven(counts))
            self.error = yield from self._end(error, (yield from self._locate()))
        if self._peers:
            yield 0  # the driver may have a signal to report, which the ranks got too
            self._peers.finish()
            if self.error is None:
                self.error = yield from self._await_peers(self._peers, peer_patience)
        _log.debug("the job has ended: %s", type(self.error).__name__ if self.error else "done")
        self.done = True

    def _watch(self, timeout: float | None) -> Steps[BaseException | None]:
        group, deadline = self._group, math.inf
        while True:
            if timeout is not None and all(state.ready for state in self._states):
                deadline = min(deadline, group.clock() + timeout)
            elsewhere = self._failure_elsewhere()
            if (group.interrupts and not self._are_programs) or _has_quit(self._states):
                return (yield from self._on_interrupt())
            if any(_has_failed(state, bool(elsewhere)) for state in self._states):
                return (yield from self._on_failure())
            if not any(state.busy for state in self._states):
                return None
            if elsewhere:
                places = yield from self._locate(is_cause_known=not elsewhere.deadlock)
                error = blame.while_handling(group, places) if elsewhere.deadlock else None
                return (yield from self._end(error or elsewhere, places))
            if group.clock() > deadline:
                places = yield from self._locate()
                message = f"the launch did not end within {timeout:g} s.\n{reports.stacks(places)}"
                return (yield from self._end(LaunchTimeoutError(message), places))
            if self._waits.is_deadlock():
                places = yield from self._locate()
                error = blame.while_handling(group, self._waits.everyone(places))
                error = error or DeadlockError(self._waits.explain(places))
                return (yield from self._end(error, places))
            if error := blame.backend_failed(self._states):
                return (yield from self._end(error, (yield from self._locate())))
            group.pass_question_on(self._states)
            self._waits.look()
            yield _TICK

    def _failure_elsewhere(self) -> Failure | None:
        return cause(self._peers.failures()) if self._peers else None

    def _uneven_calls(self) -> dict[int, int]:
        calls = {state.rank: state.device.calls for state in self._group.states}
        return next((counts for _, counts in pairing.uneven(calls)), {})

    def _locate(self, is_cause_known: bool = False) -> Steps[dict[int, Place]]:
        if not self._are_programs:
            return (yield from self._group.locate(self._states))
        if is_cause_known:
            return {state.rank: state.place for state in self._states}
        # To give the stack of a device's call, torch first imports its compiler.
        return (yield from self._group.locate(self._states, seconds=20))

    def _on_interrupt(self) -> Steps[BaseException | None]:
        since = self._group.clock()
        places = yield from self._locate()
        where = str(error := reports.interrupted(places))
        yield from self._stop(error, places, since)
        if all(s.returned_on_interrupt for s in self._states):
            # The user's code caught it on every rank and finished, so the results are theirs.
            self._group.interrupts = 0
            return None
        self._report(error)
        if any(state.left_debugger for state in self._states):
            return reports.DebuggerQuit(str(error).removeprefix(where).strip())
        return error

    def _on_failure(self) -> Steps[BaseException]:
        group, states, peers, since = self._group, self._states, self._peers, self._group.clock()

        def running() -> list[RankState]:
            """The busy ranks, less those that have failed and only wait for their devices."""
            return [state for state in states if state.busy and state.outcome is None]

        def is_settled() -> bool:
            return all(len(diagnosis.waited(list(each.snapshots))) > 1 for each in running())

        yield from group.wait(_CAUSE_SECONDS, lambda: blame.causes(states) or not running(), states)
        if not self._are_programs:  # each of those prints its own traceback
            yield from group.wait(
                since + _OTHER_FAILURES_SECONDS - group.clock(), is_settled, states
            )
        if peers and not blame.causes(states):
            yield from group.wait(
                _REMOTE_CAUSE_SECONDS, lambda: peers.failures() or peers.is_settled()
            )
        places = yield from self._locate(bool(blame.causes(states) or self._failure_elsewhere()))
        elsewhere = None if blame.causes(states) else self._failure_elsewhere()
        return (yield from self._end(elsewhere or blame.verdict(group, places), places, since))

    def _end(
        self, reason: BaseException | Failure, places: dict[int, Place], since: float | None = None
    ) -> Steps[BaseException]:
        """Tell the other machines, stop the ranks, and return the error."""
        if isinstance(reason, Failure):
            error: BaseException = blame.elsewhere(reason)
            if self._peers and reason.final:
                self._peers.report(reason)  # a silent machine may speak again
        else:
            self._report(error := reason)
        yield from self._stop(error, places, since)
        return error

    def _report(self, error: BaseException) -> None:
        if self._peers:
            now = self._group.clock()
            self._peers.report(blame.for_peers(error, self._states, self._peers, now))

    def _stop(
        self, error: BaseException, places: dict[int, Place], since: float | None
    ) -> Steps[None]:
        _log.debug("stopping the ranks: %s", type(error).__name__)
        group, self.places = self._group, places
        group.events.append(Waiting(None))
        self.cut_short = any(state.busy and state.outcome is None for state in self._states)
        if self._are_programs:
            # Data workers are spared unless a rank here has died, so that a handler can save.
            number = (self._failure_elsewhere() or Failure("")).signal
            children = not number and any(state.death for state in self._states)
            yield from stopping.terminate(group, number or signal.SIGTERM, children)
            return
        since = group.clock() if since is None else since
        allowed = 1 if isinstance(error, KeyboardInterrupt) else group.interrupts
        if killed := (yield from stopping.interrupt(group, self._states, since, allowed)):
            reports.extend(error, f"Killed {name_ranks(killed)}.")

    def _await_peers(self, peers: Peers, seconds: float) -> Steps[BaseException | None]:
        group, deadline = self._group, self._group.clock() + seconds
        while not (peers.failures() or peers.is_settled() or group.interrupts):
            if group.clock() > deadline:
                break
            self._waits.look()  # their ranks may be waiting for ours
            yield _TICK
        failure = self._failure_elsewhere()
        return blame.elsewhere(failure) if failure else None


def _has_quit(states: Sequence[RankState]) -> bool:
    """Whether the user has left a debugger, and no rank has failed meanwhile."""
    return any(s.left_debugger for s in states) and all(
        s.left_debugger for s in blame.causes(states)
    )


def _has_failed(state: RankState, is_ending: bool) -> bool:
    # A program's threads and exit handlers may be saving, which a signal would cut short.
    return bool(state.death or (state.failure and (is_ending or not state.failure.exiting)))
