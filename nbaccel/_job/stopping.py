"""The two ways to stop ranks: interrupt workers and keep them, or signal processes to end."""

import signal
from collections.abc import Sequence

from nbaccel._job import diagnosis
from nbaccel._job.group import RankGroup, Steps
from nbaccel._job.pairing import Queue
from nbaccel._job.rank_state import RankState
from nbaccel._protocol.messages import Interrupt

_GRACE = 30.0
"""Seconds between signalling processes to end and killing them."""
_UNWINDING = 1.2
"""How long after a failure or an interrupt the cell ends, whatever the ranks do."""
_ABORTING = 3.0
"""How much longer it may take, for a GPU to finish what it can and abort the rest."""


def interrupt(
    group: RankGroup, states: Sequence[RankState], since: float, interrupts: int
) -> Steps[list[int]]:
    """Interrupt the tasks, and free the ranks that are blocked. They keep their variables.

    More than `interrupts` from the user kills them. Returns the ranks that were killed.
    """
    deadline = max(since + _UNWINDING, group.clock() + 0.4)
    for state in _busy(states):
        state.snapshots.clear()
        group.send(state, Interrupt())
    released, grace = False, 0.0
    while any(each.ready for each in _busy(states)) and group.clock() < deadline + grace:
        if group.interrupts > interrupts:
            return (yield from group.kill_busy_ranks())
        busy = _busy(states)
        # Some C code looks for signals.
        group.signal((each for each in busy if group.silent_for(each) > 0.1), signal.SIGINT)
        if any(each.queue.pending or each.outcome for each in busy):
            grace = _ABORTING
        if not released and _should_release(group, busy, group.clock() > deadline - 0.3):
            released = True
            group.release()
        group.probe(busy, every=0.04)
        yield 0.01
    return []


def terminate(group: RankGroup, number: int, children: bool) -> Steps[None]:
    """Signal the processes, and kill those that outlast their grace or the user's patience."""
    group.signal(group.busy, number, children)
    if not group.interrupts:
        yield from group.wait(_GRACE, lambda: not group.busy)
    yield from group.kill_busy_ranks()


def await_stragglers(group: RankGroup, states: Sequence[RankState]) -> Steps[None]:
    """Wait, until an interrupt, for ranks that outlasted the job that they were running."""
    while (busy := _busy(states)) and not group.interrupts:
        # The ranks that they would meet in a collective have long left it.
        is_stuck = any(len(diagnosis.waited(list(each.snapshots))) > 1 for each in busy)
        if is_stuck and _should_release(group, busy, is_late=True):
            group.release()
            for state in busy:
                state.snapshots.clear()
        group.pass_question_on(busy)
        group.probe(busy, every=0.5)
        yield 0.05


def _busy(states: Sequence[RankState]) -> list[RankState]:
    return [state for state in states if state.busy]


def _should_release(group: RankGroup, busy: Sequence[RankState], is_late: bool) -> bool:
    queues = {state.rank: state.queue for state in group.states}
    if is_late:  # Other machines stop their ranks too.
        queues = dict.fromkeys(range(group.world_size), Queue()) | queues
    return diagnosis.should_release([list(each.snapshots) for each in busy], queues, is_late)
