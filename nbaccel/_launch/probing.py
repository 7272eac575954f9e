"""Looks at a rank from its side thread: where it is, and whether it waits for other ranks."""

import os
import pickle
import re
import resource
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from nbaccel._launch import regrouping
from nbaccel._launch.protocol import Operation, Snapshot
from nbaccel._runtime import groups, sources
from nbaccel._runtime.sources import Frame

_TORCH = os.path.dirname(torch.__file__) + os.sep
_C10D = dist.distributed_c10d.__file__
_WAITS = re.compile(r"\b(wait|wait_all|synchronize)\(")
_WAITS_IN_C = re.compile(r"(?<!\bos)\.wait\(")
_READS_DEVICE = re.compile(r"\b(item|cpu|tolist|numpy|float|int|print)\(")


def snapshot(thread: threading.Thread, interrupted: bool) -> Snapshot:
    stack = sources.stack(sys._current_frames().get(thread.ident or 0))[1:]  # less the bootstrap
    started, finished = collective_counts()
    on_device = _device_operations()
    waits = bool(stack) and _waits(stack[-1], started > finished, bool(on_device))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return Snapshot(
        stack,
        sources.collect(frame.filename for frame in stack),
        waits and (bool(on_device) or not _wants_processor(thread)),
        (started, finished, regrouping.calls_made(), usage.ru_majflt, usage.ru_inblock),
        time.monotonic(),
        time.process_time() - _cpu_time_of_others(thread),
        on_device,
        interrupted,
    )


def _wants_processor(thread: threading.Thread) -> bool:
    """On a crowded machine a thread that computes may get too little time to look busy."""
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] in "RD"
    except (OSError, IndexError):
        return False


def _waits(frame: Frame, pending: bool, on_device: bool) -> bool:
    if frame.filename in (_C10D, groups.__file__) or frame.function == "await_everyone":
        return True
    # Sends and receives are not counted. Python's own `wait` methods would have frames of theirs.
    if dist.is_initialized() and _WAITS_IN_C.search(frame.code):
        return True
    # DDP waits inside `backward`, which is told from computing only by a pending collective.
    in_library = frame.filename.startswith(_TORCH) or sources.is_ours(frame.filename)
    if (pending or on_device) and (in_library or _WAITS.search(frame.code)):
        return True
    return on_device and bool(_READS_DEVICE.search(frame.code))


def _cpu_time_of_others(thread: threading.Thread) -> float:
    """What Python threads other than `thread` have used: a busy one must not hide a deadlock."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.thread_time()
    total = 0.0
    for other in threading.enumerate():
        if other is not thread and other.native_id:
            # The id of a thread's clock, made so that one which has just ended is an error
            # rather than a dangling pointer.
            with suppress(OSError):
                total += time.clock_gettime((~other.native_id << 3) | 6)
    return total


def _flight_record(dump: str, entries: bool) -> dict[str, Any]:
    """torch's private record of collectives; empty where this torch has none."""
    try:
        data = getattr(torch._C._distributed_c10d, dump)(entries, False, True)
    except (AttributeError, TypeError, RuntimeError):
        return {}
    record: dict[str, Any] = pickle.loads(data)
    return record


def collective_counts() -> tuple[int, int]:
    """How many collectives gloo has started and finished, over all groups."""
    groups = _flight_record("_dump_fr_trace", entries=False).get("pg_status", {}).values()
    return (
        sum(max(0, int(group["last_enqueued_collective"])) for group in groups),
        sum(max(0, int(group["last_completed_collective"])) for group in groups),
    )


def _device_operations() -> tuple[Operation, ...]:
    if not torch.cuda.is_initialized():
        return ()
    members = {group.name: group.ranks for group in regrouping.describe()}
    return tuple(
        Operation(name, members[name], entry["collective_seq_id"], entry["profiling_name"])
        for entry in _flight_record("_dump_nccl_trace", entries=True).get("entries", ())
        if (name := entry["process_group"][0]) in members
        and not entry.get("is_p2p")
        and entry.get("state") != "completed"
    )
