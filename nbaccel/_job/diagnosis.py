"""Judges from the ranks' snapshots whether they are deadlocked, and says why, as pure functions."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from nbaccel._job import pairing
from nbaccel._job.pairing import Queue
from nbaccel._protocol.messages import Snapshot
from nbaccel._runtime import sources
from nbaccel._runtime.flight_recorder import Calls, Operation
from nbaccel._runtime.sources import Frame
from nbaccel._runtime.topology import name_ranks

PATIENCE = 1.4
"""For how many seconds every rank must have stood still."""
_JOINING = 120.0
_IDLE_SHARE = 0.1
"""Of one core. gloo's own threads wake a hundred times a second with nothing to do."""
_IDLE_BYTES = 8_000
"""A second. Polling the store takes less, and a transfer over a slow link more."""
_STEP_FUNCTIONS = frozenset({"backward", "_pre_forward"})


@dataclass(frozen=True)
class Gone:
    """A rank that will make no more calls."""

    how: str
    """As in `rank 1  has returned`."""


Place = tuple[Frame, ...] | Gone


@dataclass(frozen=True)
class Standstill:
    """One machine's ranks, while each of them surely waits or has finished."""

    waiting: Mapping[int, Snapshot]
    finished: Mapping[int, Calls]
    """The calls that the others gave their devices. One that is left out may have made any."""
    places: Mapping[int, Place] = field(default_factory=dict)


def waits(snapshot: Snapshot) -> bool:
    """Whether the rank may be waiting for others, on its host or on its device."""
    return snapshot.in_collective or bool(snapshot.on_device)


def waited(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """The latest run of snapshots that show what may be one and the same wait."""
    return _latest_run(snapshots, _may_wait)


def _latest_run(
    snapshots: Sequence[Snapshot], belong: Callable[[Snapshot, Snapshot], bool]
) -> list[Snapshot]:
    run = [each for each in snapshots[-1:] if waits(each)]
    for later, earlier in pairwise(reversed(snapshots)):
        if not (run and _stands_still(earlier, later) and belong(earlier, later)):
            break
        run.insert(0, earlier)
    return run


def _stands_still(earlier: Snapshot, later: Snapshot) -> bool:
    return all(
        getattr(earlier, name) == getattr(later, name)
        for name in ("stack", "progress", "calls", "on_device")
    )


def _may_wait(earlier: Snapshot, later: Snapshot) -> bool:
    return bool(later.on_device) or _waits_on_host(earlier, later)


def _waits_on_host(earlier: Snapshot, later: Snapshot) -> bool:
    seconds = max(later.time - earlier.time, 1e-9)
    is_idle = (
        later.cpu_time - earlier.cpu_time < _IDLE_SHARE * seconds
        and later.network_bytes - earlier.network_bytes < _IDLE_BYTES * seconds
        and earlier.disk_reads == later.disk_reads
    )
    return earlier.in_collective and later.in_collective and is_idle


def _surely_waits(earlier: Snapshot, later: Snapshot) -> bool:
    # Waiting for a GPU spins, so there the use of the processor says nothing.
    is_held = earlier.held_by_device and later.held_by_device
    is_unsure = any(each.has_helpers or each.unsure for each in (earlier, later))
    return not is_unsure and (is_held or _waits_on_host(earlier, later))


def surely_waiting(running: Mapping[int, Sequence[Snapshot]]) -> dict[int, Snapshot] | None:
    """The latest snapshot of each rank, if it is sure that all have long waited together."""
    runs = {rank: _latest_run(snapshots, _surely_waits) for rank, snapshots in running.items()}
    if not all(runs.values()):
        return None
    start = max((run[0].time for run in runs.values()), default=0)
    if any(run[-1].time - start < PATIENCE for run in runs.values()):
        return None
    return {rank: run[-1] for rank, run in runs.items()}


def is_deadlock(machines: Sequence[Standstill], seconds: float) -> bool:
    """Whether none of the waiting ranks can proceed, after `seconds` of waiting."""
    waiting = {rank: seen for each in machines for rank, seen in each.waiting.items()}
    queues = {rank: Queue(calls) for each in machines for rank, calls in each.finished.items()}
    if not queues and all(_is_joining(each.stack) for each in waiting.values()):
        return seconds > _JOINING  # they agree, so something else may be slow: a name lookup, say
    queues |= {rank: Queue(s.calls, s.on_device, s.in_order) for rank, s in waiting.items()}
    return bool(waiting) and not pairing.can_progress(queues)


def should_release(
    running: Sequence[Sequence[Snapshot]], queues: Mapping[int, Queue], is_late: bool
) -> bool:
    """Whether to break the groups of ranks that are being stopped, to free those that wait."""
    # A step whose collectives can still complete is worth waiting for: aborted, it is garbage.
    if any(queue.pending for queue in queues.values()):
        known = {rank: each for rank, each in queues.items() if each.pending is not None}
        # Waiting for ever would cost the ranks their variables, so no call is taken to overtake.
        judged = {r: replace(q, in_order=True) for r, q in (known if is_late else queues).items()}
        if pairing.can_progress(judged):
            return False
    if is_late:
        return any(waits(snapshots[-1]) for snapshots in running if snapshots)
    # Ranks that all reach a collective in their `finally` blocks should get through it.
    return all(len(waited(snapshots)) > 1 for snapshots in running)


def _is_joining(stack: Iterable[Frame]) -> bool:
    return any(frame.function == "init_process_group" for frame in stack)


def _is_in(place: Place, functions: Container[str]) -> bool:
    return not isinstance(place, Gone) and any(
        frame.function in functions and sources.is_library(frame.filename) for frame in place
    )


def explain(places: Mapping[int, Place], stuck: Mapping[int, Operation] | None = None) -> str:
    """The message of a deadlock. `stuck` has the oldest call that each device has not finished."""
    stuck = stuck or {}
    gone = [rank for rank, place in places.items() if isinstance(place, Gone)]
    waiting = [rank for rank in places if rank not in gone]
    stepping = [
        rank
        for rank in waiting
        if _is_in(places[rank], _STEP_FUNCTIONS) or (rank in stuck and _is_of_a_step(stuck[rank]))
    ]
    if gone:
        headline = f"{name_ranks(waiting)} cannot go on without {name_ranks(gone)}."
    else:
        headline = "the ranks are waiting for different things."
    advice = "Every rank must make the same collective calls in the same order.\n"
    saving, loading = (
        sum(_is_in(places[rank], {call}) for rank in waiting)
        for call in ("save_state", "load_state")
    )
    if 0 < loading < len(places):
        advice = (
            "Every rank must call `load_state`, since each has its own copy of the model.\n"
            "Is this call under `if accelerator.is_main_process:`? Move it out."
        )
    elif 0 < saving < len(places):
        advice = (
            "Every rank must call `save_state`, unless the main process can see that the others "
            "have gone on.\nCall it on every rank, or have all call "
            "`accelerator.wait_for_everyone()` after it. A hook of a save by the main process "
            "alone must make no collective call."
        )
    elif stepping and (short := [rank for rank in places if rank not in stepping]):
        advice = (
            f"{name_ranks(short)} took fewer steps than {name_ranks(stepping)}, and probably ran "
            "out of data.\nEvery rank must take the same number of steps. Pass the DataLoader "
            "through `accelerator.prepare`, which evens them out, or put the loop under "
            "`with accelerator.join_uneven_inputs([model]):`. To leave a loop early on all ranks, "
            "use `accelerator.set_trigger()` and `check_trigger()`."
        )
        if any(_is_in(places[rank], {"_pre_forward"}) for rank in stepping):
            advice += "\nTo run the model on one rank alone, use `accelerator.unwrap_model(model)`."
    elif gone:
        advice += (
            "Is this call under `if accelerator.is_main_process:`? "
            f"Or did {name_ranks(gone)} stop early, or run out of data?"
        )
    else:
        advice += "Is one of these under `if accelerator.is_main_process:`?"
    return "\n".join([headline, table(places), *_on_devices(stuck), advice])


def _is_of_a_step(call: Operation) -> bool:
    return call.in_backward or _is_in(call.stack, _STEP_FUNCTIONS)


def _on_devices(stuck: Mapping[int, Operation]) -> list[str]:
    lines = []
    for rank, call in sorted(stuck.items()):
        where = "backward()" if call.in_backward else sources.call_in(call.stack).where
        what = (call.name or "a collective") + (f" of {call.size:,} bytes" if call.size else "")
        lines.append(f"  {name_ranks([rank])}  {what}" + f", from {where}" * bool(where))
    return ["A GPU runs behind its rank's code. These wait in:", *lines] if lines else []


def explain_uneven(counts: Mapping[int, int]) -> str:
    """The message for ranks that have finished with different `counts` of calls on one group."""
    ahead = [rank for rank, count in counts.items() if count == max(counts.values())]
    behind = [rank for rank in counts if rank not in ahead]
    return (
        f"{name_ranks(ahead)} made a collective call that {name_ranks(behind)} did not. Its GPU "
        "did not have to wait, but their next calls would pair wrongly.\n"
        "Every rank must make the same collective calls in the same order.\n"
        "Is one under `if accelerator.is_main_process:`?"
    )


def table(places: Mapping[int, Place]) -> str:
    """A line for each rank, with the last call that the user's code made."""
    calls = {
        rank: sources.Call(place.how, "") if isinstance(place, Gone) else sources.call_in(place)
        for rank, place in places.items()
    }
    width = max((len(call.name) for call in calls.values() if call.where), default=0)
    return "\n".join(
        "  ".join(
            filter(
                None,
                [
                    "",
                    f"  {name_ranks([rank])}",
                    call.name.ljust(width),
                    call.where,
                    _code(places[rank]),
                ],
            )
        ).rstrip()
        for rank, call in sorted(calls.items())
    )


def _code(place: Place) -> str:
    own = (
        [] if isinstance(place, Gone) else [f for f in place if not sources.is_library(f.filename)]
    )
    return own[-1].code[:100] if own else ""


def who_waits(waiting: Mapping[int, Snapshot], working: Mapping[int, Place], seconds: float) -> str:
    """The note about a long wait that is not known to be a deadlock."""
    duration = f"{seconds // 60:.0f} min" if seconds >= 120 else f"{seconds // 10 * 10:.0f} s"
    if working:
        first = working[min(working)]
        where = "" if isinstance(first, Gone) else sources.call_in(first).where
        what = name_ranks(working) + (
            f", which is at {where}" if where and len(working) == 1 else ""
        )
    elif connecting := [rank for rank, each in waiting.items() if each.connecting]:
        what = f"the GPUs of {name_ranks(connecting)} to connect"
    elif helped := [rank for rank, each in waiting.items() if each.has_helpers]:
        what = f"another thread of {name_ranks(helped)}, or else deadlocked"
    else:
        places = (
            f"{name_ranks([r])} at {sources.call_in(s.stack).where}"
            for r, s in waiting.items()
            if s.stack
        )
        what = ", ".join(["a collective to finish", *places])
    return f"{name_ranks(waiting)} waiting for {what} ({duration} so far)"
