"""Looks at a rank from its side thread: where it is, and whether it waits for other ranks."""

import inspect
import os
import sys
import threading
import time
from collections.abc import Iterator
from weakref import WeakSet

import torch
import torch.distributed as dist

from nbaccel._protocol.messages import Snapshot
from nbaccel._runtime import debug, device_queue, groups, sources, store_barrier, torch_compat
from nbaccel._runtime.flight_recorder import Calls, Operation
from nbaccel._runtime.sources import Frame
from nbaccel._timing import stopwatch
from nbaccel._worker import regrouping, threads
from nbaccel._worker.patches import call_tracking

_TORCH = os.path.dirname(torch.__file__) + os.sep
_C10D = dist.distributed_c10d.__file__
_WAITS = {
    (inspect.unwrap(each).__code__.co_filename, each.__name__)
    for each in (groups.wait, store_barrier.wait_for_keys, store_barrier.wait_for_change)
}
_MAY_WAIT = tuple(
    os.path.join(_TORCH, name) for name in ("distributed", "nn/parallel", "autograd", "_ops.py")
)

_rank_threads: WeakSet[threading.Thread] = WeakSet()


_Stacks = dict[int, tuple[tuple[Frame, ...], int]]


def _stacks() -> _Stacks:
    """Each thread's stack and instruction. A frame that was kept would keep its tensors alive."""
    return {i: (sources.stack(top), top.f_lasti) for i, top in sys._current_frames().items()}


class Prober:
    def __init__(
        self, thread: threading.Thread, native_id: int, trusts_daemons: bool = False
    ) -> None:
        """With `trusts_daemons`, any thread in the user's code may yet make a distributed call."""
        self._trusts_daemons = trusts_daemons
        # A `Thread` keeps its parent's native id after a fork.
        self._thread, self._native_id = thread, native_id
        self._calls: Calls = {}
        self._finished: Calls = {}
        _rank_threads.add(self._thread)

    def snapshot(
        self, device: torch.device, interrupted: bool, draining: bool, thorough: bool
    ) -> Snapshot:
        stacks_now = _stacks()
        stack, instruction = stacks_now.get(self._thread.ident or 0, ((), 0))
        stack = () if draining else stack[1:]  # less the bootstrap
        computes = threads.wants_processor(self._native_id)
        started, finished = collective_counts()
        calls = device_queue.calls()
        with call_tracking.graph_capture:
            on_device = (
                None if stopwatch.graph_captures else self._pending(device, calls, stack, thorough)
            )
        connecting = self._thread.ident in store_barrier.connecting
        is_pending = started > finished or debug.is_checking()
        waits = bool(stack) and not connecting and _waits(stack[-1], is_pending)
        held = bool(on_device) and not connecting and _is_held(stack, on_device or (), computes)
        transferred, is_resending = threads.network_use() if waits else (0, False)
        stacks = [stack, *(each.stack for each in on_device or ())]
        return Snapshot(
            stack,
            sources.collect(frame.filename for each in stacks for frame in each),
            in_collective=waits and not computes,
            progress=(started, finished, regrouping.calls_made(), instruction if stack else 0),
            disk_reads=threads.disk_reads(),
            network_bytes=transferred,
            unsure=is_resending or self._thread.ident in call_tracking.awaiting_with_timeout,
            time=time.monotonic(),
            cpu_time=time.process_time() - threads.cpu_time_of_others(self._thread),
            calls=calls,
            on_device=on_device,
            held_by_device=held,
            in_order=on_device is not None
            and all(call_tracking.runs_in_order(each.created_ns) for each in on_device[:1]),
            connecting=connecting,
            has_helpers=any(self._helpers(stacks_now)),
            backend_error=device_queue.backend_error(),
            interrupted=interrupted,
        )

    def _pending(
        self, device: torch.device, calls: Calls, stack: tuple[Frame, ...], thorough: bool
    ) -> tuple[Operation, ...] | None:
        # Reading the record takes milliseconds, which a rank that is training should not pay.
        before, self._calls = self._calls, calls
        if calls in ({}, self._finished):
            return ()
        if calls != before and not thorough:
            return None
        in_call = bool(stack) and stack[-1].filename == call_tracking.__file__
        launching = in_call and call_tracking.is_launch(stack[-1].function)
        found = device_queue.pending(device, launching and calls == before, thorough)
        if not found and calls == before and not launching:
            self._finished = calls
        return found

    def _helpers(self, stacks: _Stacks) -> Iterator[threading.Thread]:
        """The user's other threads that may yet make the call which the ranks wait for."""
        awaits_p2p = self._thread.ident in call_tracking.awaiting_p2p
        for thread in threading.enumerate():
            stack, _ = stacks.get(thread.ident or 0, ((), 0))
            # Where the ranks are threads, the main thread only waits for them.
            is_ours = thread in _rank_threads or thread is threading.main_thread()
            if is_ours or not stack or _waits(stack[-1], False):
                continue
            is_users = not all(sources.is_library(frame.filename) for frame in stack)
            is_users |= isinstance(thread, threading.Timer) and not thread.daemon
            # A daemon that has never communicated is most likely a monitor or a logger.
            if thread.ident in call_tracking.callers or (
                is_users and (awaits_p2p or self._trusts_daemons or not thread.daemon)
            ):
                yield thread


def _waits(frame: Frame, is_pending: bool) -> bool:
    """Whether a thread in `frame` waits on the host. `is_pending` is for gloo's collectives."""
    if frame.filename == call_tracking.__file__:
        return is_pending or call_tracking.is_sure_wait(frame.function)
    # DDP waits inside `backward`, which is told from computing only by a pending collective.
    may_wait = frame.filename.startswith(_MAY_WAIT) or sources.is_ours(frame.filename)
    is_wait = frame.filename == _C10D or (frame.filename, frame.function) in _WAITS
    return is_wait or (is_pending and may_wait)


def _is_held(stack: tuple[Frame, ...], pending: tuple[Operation, ...], computes: bool) -> bool:
    """Whether a rank that stays where it is does so because of its device."""
    if not stack:
        return True  # its code has ended
    # The host spins while it waits for a GPU. One that sleeps in the user's code will wake.
    inside = stack[-1].filename.startswith(_TORCH) or sources.is_ours(stack[-1].filename)
    return (computes or inside) and not call_tracking.has_unawaited_call(pending[0].created_ns)


def collective_counts() -> tuple[int, int]:
    """How many collectives gloo has started and finished, over all groups."""
    status = torch_compat.flight_record("fr", entries=False).get("pg_status", {}).values()
    return (
        sum(max(0, int(group["last_enqueued_collective"])) for group in status),
        sum(max(0, int(group["last_completed_collective"])) for group in status),
    )
