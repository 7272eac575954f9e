"""The collectives that this process has queued on its device: counts, awaits and aborts them.

A call on NCCL returns at once, and the rank runs ahead until something reads the device. An abort
lets whatever was queued behind the call run on undefined data.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from nbaccel._runtime import devices, flight_recorder, groups, torch_compat
from nbaccel._runtime.flight_recorder import Calls, Channel, Operation

_transfers: WeakKeyDictionary[dist.ProcessGroup, Counter[Channel]] = WeakKeyDictionary()
_aborted: WeakSet[dist.ProcessGroup] = WeakSet()
_aborts: list[threading.Thread] = []


@dataclass(frozen=True)
class _Group:
    group: dist.ProcessGroup
    backend: Any
    channel: Channel

    @property
    def calls(self) -> int:
        return int(torch_compat.sequence_number(self.backend))


@dataclass(frozen=True)
class _Abort:
    since_ns: int
    """When the oldest call that it cut short was made, or else when it began."""
    was_idle: bool
    calls: tuple[tuple[_Group, int], ...]


_abort: _Abort | None = None
_has_faulted = False


def _working_groups() -> Iterator[_Group]:
    for group in groups.live():
        # Another thread may be making or ending it.
        with suppress(KeyError, ValueError, RuntimeError):
            if group not in _aborted and (backend := groups.device_backend(group)):
                members = tuple(dist.get_process_group_ranks(group))
                yield _Group(group, backend, Channel(group.group_name, members))


def count_transfer(group: dist.ProcessGroup, source: int, destination: int) -> None:
    """Record a send or a receive, which torch does not count by peer. The ranks are the group's."""
    pair = (dist.get_global_rank(group, source), dist.get_global_rank(group, destination))
    _transfers.setdefault(group, Counter())[Channel(group.group_name, pair, is_p2p=True)] += 1


def calls() -> Calls:
    """Those that other ranks can count on: none on a group that is aborted, or after a fault."""
    found: dict[Channel, int] = {}
    for each in () if _has_faulted else _working_groups():
        found |= {each.channel: each.calls, **_transfers.get(each.group, {})}
    return found


def pending(
    device: torch.device, launching: bool = False, stacks: bool = False
) -> tuple[Operation, ...]:
    """The calls that the device has not finished, oldest first."""
    used = [each for each in _working_groups() if each.calls or each.group in _transfers]
    if not used or _has_faulted:
        return ()
    source = used[0].backend.name()
    try:
        is_busy = _is_busy(device)  # After a fault this raises, and the recorder would print pages.
    except RuntimeError:
        return ()  # the rank's own thread meets the fault too, and reports it
    status = torch_compat.flight_record(source, entries=False).get("pg_status")
    if not (status and hasattr(used[0].backend, "uid")):
        # With no record, all that is known is whether the device is busy.
        return tuple(Operation(each.channel, each.calls, "") for each in used if is_busy)
    if not (launching or torch_compat.flight_record(source, entries=True).get("entries")):
        return ()
    record = torch_compat.flight_record(source, True, only_active=False, stacks=stacks)
    channels = {each.backend.uid: each.channel for each in used}
    return flight_recorder.unfinished(record["entries"], channels, calls(), launching, is_busy)


def _is_busy(device: torch.device) -> bool:
    return device.type != "cpu" and not torch.accelerator.current_stream(device).query()


def is_asynchronous(device: torch.device) -> bool:
    """Whether this process may have work queued on `device`."""
    return device.type not in ("xla", "mps") and devices.is_initialized()


def drain(device: torch.device) -> None:
    """Wait until the device has done its work, and raise if that failed.

    Unlike `synchronize`, it can be interrupted.
    """
    global _has_faulted
    if _has_faulted or not is_asynchronous(device):
        return
    start = time.monotonic()
    try:
        while _is_busy(device) or _is_aborting() or pending(device):
            time.sleep(min(0.0001 + (time.monotonic() - start) / 10, 0.05))
    except RuntimeError:
        _has_faulted = True
        raise


def has_faulted() -> bool:
    """Whether the device has met an error that lasts as long as the process."""
    return _has_faulted


def backend_error() -> str | None:
    """What a back end has noticed by itself, such as a lost connection or a timeout."""
    for each in () if _has_faulted else _working_groups():
        with suppress(AttributeError, RuntimeError):
            if (error := each.backend.get_error().name) != "SUCCESS":
                return f"{each.backend.name().upper()} reported {error}"
    return None


def abort(device: torch.device) -> None:
    """Make every pending and later call fail. It returns before they have: see `drain`."""
    global _abort
    if not (working := list(_working_groups())):
        return
    counts = tuple((each, each.calls) for each in working)
    now, cut_short = time.time_ns(), pending(device)
    if aborted_since() is None:
        _abort = _Abort(min([now, *(op.created_ns for op in cut_short)]), not cut_short, counts)
    for each in working:
        _aborted.add(each.group)
        # Each waits for its group's queued calls, and those may be behind another group's.
        thread = threading.Thread(target=_end, args=[each], name="nbaccel abort", daemon=True)
        thread.start()
        _aborts.append(thread)


def _end(group: _Group) -> None:
    with suppress(RuntimeError):
        group.backend.abort()


def _is_aborting() -> bool:
    _aborts[:] = filter(threading.Thread.is_alive, _aborts)
    return bool(_aborts)


def aborted_since() -> int | None:
    """The `time_ns` from which the device's work may have run on the output of an aborted call."""
    if _abort is None or (_abort.was_idle and all(g.calls == n for g, n in _abort.calls)):
        return None
    return _abort.since_ns


def forget_abort() -> None:
    """Say that what the abort damaged has been mended, or reported."""
    global _abort
    _abort = None
