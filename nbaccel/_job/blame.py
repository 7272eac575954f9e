"""Tells the cause of a failure from its effects, as pure functions of the ranks' states."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbaccel._job import diagnosis, reports
from nbaccel._job.diagnosis import Gone, Place
from nbaccel._job.group import RankGroup
from nbaccel._job.peers import Failure, Peers
from nbaccel._job.rank_state import RankState
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import DeadlockError, NbaccelError, RankError


def causes(states: Sequence[RankState]) -> list[RankState]:
    """The ranks that failed or died for reasons of their own, the earliest first."""
    own = (s for s in states if s.has_crashed or (s.failure and not s.failure.echo))
    return sorted(own, key=_when)


def _when(state: RankState) -> float:
    return state.failure.time if state.failure else state.died_at


def verdict(group: RankGroup, places: Mapping[int, Place]) -> NbaccelError:
    """The error of a job in which a rank has failed or died. `places` has the job's ranks."""
    states = [group[rank] for rank in places]
    blamed = causes(states)
    others = {rank: place for rank, place in places.items() if group[rank] not in blamed}
    if not blamed:
        if cause := while_handling(group, others):
            return cause
        if any(isinstance(place, Gone) for place in others.values()):
            return DeadlockError(diagnosis.explain(others))  # it closed its group and left
        blamed, others = [state for state in states if state.failure], {}
    if (first := blamed[0]).death and not first.failure:
        return reports.died(first.rank, first.death, first.output, others)
    error = reports.raised({s.rank: s.failure for s in blamed if s.failure}, others, group.shared)
    dead = [state.rank for state in blamed if not state.failure]
    return reports.extend(error, f"Then {name_ranks(dead)} died.") if dead else error


def while_handling(group: RankGroup, places: Mapping[int, Place]) -> NbaccelError | None:
    """The error of ranks that have raised, but are held up in their `finally` blocks."""
    busy = (state for state in group.busy if state.rank in places and state.snapshots)
    failed = {state.rank: each for state in busy if (each := state.snapshots[-1].handling)}
    if not failed:
        return None
    others = {rank: place for rank, place in places.items() if rank not in failed}
    held_up = diagnosis.table({rank: places[rank] for rank in failed})
    error = reports.raised(failed, others, group.shared)
    return reports.extend(error, f"While handling it, it was held up at:\n{held_up}")


def backend_failed(states: Sequence[RankState]) -> NbaccelError | None:
    """torch would end such a rank, and its variables with it. We have told it not to."""
    for state in states:
        seen = [each.backend_error for each in state.snapshots][-2:]
        if state.busy and len(seen) == 2 and all(seen):  # by the second, a rank's death has shown
            return RankError(
                f"on {name_ranks([state.rank])}, {seen[-1]}: a connection to another rank broke, "
                "or a collective outlasted its group's `timeout`. NCCL_DEBUG=WARN shows more.",
                state.rank,
            )
    return None


def for_peers(
    error: BaseException, states: Sequence[RankState], peers: Peers, now: float
) -> Failure:
    """`error`, as the other machines are told of it."""
    text, blamed = f"{type(error).__name__}: {error}", causes(states)
    failure = Failure(text, f"on {peers.name}, {text}", now)
    echoes = [state for state in states if state.failure and state.failure.echo]
    if not blamed and type(error) is DeadlockError:  # not a RankError that is one too
        status = next((each.failure.status for each in echoes if each.failure), 1)
        return replace(failure, echo=True, deadlock=True, status=status)
    if (first := next(iter(blamed or echoes), None)) is None:
        return failure
    failure = replace(failure, time=_when(first), echo=not blamed)
    if first.failure:
        return replace(failure, summary=first.failure.summary or text, status=first.failure.status)
    code = (first.death and first.death.code) or 1
    ending = f"exited with status {code}"
    if code < 0:
        hint = " (often the sign of too little memory)" * (code == -signal.SIGKILL)
        ending = f"was killed by {reports.signal_name(-code)}{hint}"
    summary = f"rank {first.rank}{peers.where} failed first: it {ending}."
    return replace(failure, summary=summary, status=code if code > 0 else 128 - code)


def elsewhere(failure: Failure) -> NbaccelError:
    """The error for what another machine has reported."""
    if failure.deadlock:
        return DeadlockError(failure.summary.partition(": ")[2])
    return RankError(failure.detail or failure.summary)
