"""Judges from the ranks' snapshots whether they are deadlocked, and says why, as pure functions."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nbaccel._display.merge import name_ranks
from nbaccel._launch.protocol import Snapshot
from nbaccel._runtime import sources
from nbaccel._runtime.sources import Frame

PATIENCE = 1.4
"""For how many seconds every rank must have stood still."""
_JOINING = 120.0
_IDLE_SHARE = 0.1
"""Of one core. gloo's own threads wake a hundred times a second with nothing to do."""
_STEP_FUNCTIONS = frozenset({"backward", "_pre_forward"})


@dataclass(frozen=True)
class Gone:
    """A rank that will make no more calls."""

    how: str
    """As in `rank 1  has returned`."""


Place = tuple[Frame, ...] | Gone


def waited(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """The latest run of snapshots that show one and the same wait."""
    run = list(snapshots[-1:]) if snapshots and snapshots[-1].in_collective else []
    for later, earlier in pairwise(reversed(snapshots)):
        if not (run and earlier.in_collective and _stands_still(earlier, later)):
            break
        run.insert(0, earlier)
    return run


def _stands_still(earlier: Snapshot, later: Snapshot) -> bool:
    # Waiting for a GPU spins, so there the operations themselves must tell.
    share = (later.cpu_time - earlier.cpu_time) / max(later.time - earlier.time, 1e-9)
    return (
        (earlier.stack, earlier.progress) == (later.stack, later.progress)
        and earlier.on_device == later.on_device
        and (bool(later.on_device) or share < _IDLE_SHARE)
    )


def is_deadlock(running: Mapping[int, Sequence[Snapshot]], world_size: int, seconds: float) -> bool:
    """Whether none of the ranks that still run can proceed, after waiting for `seconds`."""
    waits = {rank: waited(snapshots) for rank, snapshots in running.items()}
    if not waits or not all(waits.values()):
        return False
    if (
        min(run[-1].time for run in waits.values()) - max(r[0].time for r in waits.values())
        < PATIENCE
    ):
        return False
    latest = {rank: run[-1] for rank, run in waits.items()}
    if len(latest) == world_size and all(_is_joining(each.stack) for each in latest.values()):
        return seconds > _JOINING  # they agree, so something else may be slow: a name lookup, say
    return not any(
        all(
            member in latest and operation in latest[member].on_device
            for member in operation.members
        )
        for snapshot in latest.values()
        for operation in snapshot.on_device
    )


def _is_joining(stack: Iterable[Frame]) -> bool:
    return any(frame.function == "init_process_group" for frame in stack)


def _is_in(place: Place, functions: Container[str]) -> bool:
    return not isinstance(place, Gone) and any(
        frame.function in functions and sources.is_library(frame.filename) for frame in place
    )


def explain(places: Mapping[int, Place]) -> str:
    """The message of a deadlock."""
    gone = [rank for rank, place in places.items() if isinstance(place, Gone)]
    waiting = [rank for rank in places if rank not in gone]
    stepping = [rank for rank in waiting if _is_in(places[rank], _STEP_FUNCTIONS)]
    if gone:
        headline = f"{name_ranks(waiting)} cannot go on without {name_ranks(gone)}."
    else:
        headline = "the ranks are waiting for different things."
    advice = "Every rank must make the same collective calls in the same order.\n"
    saving = [rank for rank in waiting if _is_in(places[rank], {"save_state", "load_state"})]
    if 0 < len(saving) < len(places):
        advice = (
            "Every rank must call `save_state` and `load_state`, since each has its own random "
            "state and place in the data.\nIs this call under `if accelerator.is_main_process:`? "
            "Move it out: the files that the ranks share are still written once."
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
    return "\n".join([headline, table(places), advice])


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
                ["", f"  rank {rank}", call.name.ljust(width), call.where, _code(places[rank])],
            )
        ).rstrip()
        for rank, call in sorted(calls.items())
    )


def _code(place: Place) -> str:
    own = (
        [] if isinstance(place, Gone) else [f for f in place if not sources.is_library(f.filename)]
    )
    return own[-1].code[:100] if own else ""


def who_waits(waiting: Iterable[int], working: Mapping[int, Place], seconds: float) -> str:
    """The note about a rank that is only slow."""
    first = working[min(working)]
    where = "" if isinstance(first, Gone) else sources.call_in(first).where
    duration = f"{seconds // 60:.0f} min" if seconds >= 120 else f"{seconds // 10 * 10:.0f} s"
    at = f", which is at {where}" if where and len(working) == 1 else ""
    return f"{name_ranks(waiting)} waiting for {name_ranks(working)}{at} ({duration} so far)"
