"""Wraps the methods of torch's process groups, to record what the flight recorder does not.

A thread that blocks in one of them has a frame of this file on top of its stack, which is how a
wait is told from other C code. The functions of `torch.distributed` stay as they are, since
`torch.compile` knows them by identity.
"""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from nbaccel._attendance import collective_counts
from nbaccel._runtime import device_queue, groups, store_barrier, torch_compat
from nbaccel._runtime.flight_recorder import Channel
from nbaccel._timing import stopwatch
from nbaccel._worker import threads

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "alltoall_base", "monitored_barrier", "recv_anysource"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
    *torch_compat.FLAT_COLLECTIVES,
)
_MOST_UNAWAITED = 4096


@dataclass(frozen=True)
class _Issued:
    time_ns: int
    is_p2p: bool


callers: set[int] = set()
"""The threads that have made a distributed call."""
awaiting_p2p: set[int] = set()
"""The threads that now wait for a send or a receive."""
awaiting_with_timeout: set[int] = set()
calls_of_ended_groups: dict[Channel, int] = {}
graph_capture = threading.Lock()
"""No capture begins while it is held."""

_unawaited: dict[int, _Issued] = {}
"""By the `id` of its `Work`, which would keep the call's tensors alive."""
_stream, _overlap_ns = 0, 0
"""The stream of the latest call, and when one was last made that need not wait for those before."""
_batching: WeakSet[dist.ProcessGroup] = WeakSet()
_peers: WeakKeyDictionary[dist.ProcessGroup, set[int]] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    for name in _COLLECTIVES:
        _wrap(dist.ProcessGroup, name, _launch)
    _wrap(dist.ProcessGroup, "send", _transfer)
    _wrap(dist.ProcessGroup, "recv", _transfer)
    start, end = torch_compat.coalescing_methods()
    _wrap(dist.ProcessGroup, start, _start_batch)
    _wrap(dist.ProcessGroup, end, _end_batch)
    _wrap(dist.ProcessGroup, "shutdown", _shut_down)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
    _wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)
    _wrap(dist.Work, "wait", _await_work)
    _wrap(torch.Future, "wait", _await_future)
    collective_counts.install()  # Last, so that a blocked thread's top frame is still this file's.


def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    if (method := getattr(owner, name, None)) is None:
        return

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # as a deadlock's message shows it
    setattr(owner, name, functools.update_wrapper(wrapper, method))


def _launch(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _overlap_ns, _stream
    with stopwatch.Spending(stopwatch.WAITING):
        work = method(*args, **kwargs)
    callers.add(threading.get_ident())
    in_backward = torch_compat.graph_task_id() != -1
    if torch.cuda.is_initialized():
        before, _stream = _stream, torch.accelerator.current_stream().stream_id
        if _unawaited or in_backward or before != _stream:
            _overlap_ns = time.time_ns()
    # A backward pass waits for the calls of DDP's hooks before it ends.
    if work is not None and not in_backward:
        _unawaited[id(work)] = _Issued(time.time_ns(), method.__name__.startswith(("send", "recv")))
        if len(_unawaited) > _MOST_UNAWAITED:
            _unawaited.pop(next(iter(_unawaited)), None)
    return work


def _transfer(method: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(_launch, method, group, *args, **kwargs)
    tensors, peer = [*args, *kwargs.values()][:2]
    if not (isinstance(peer, int) and tensors[0].device.type != "cpu"):
        return call()
    if groups.device_backend(group) is None:
        return call()
    pair = (group.rank(), peer) if method.__name__ == "send" else (peer, group.rank())

    def counted() -> Any:
        work = call()
        device_queue.count_transfer(group, *pair)
        return work

    known = _peers.setdefault(group, set())
    if peer in known or peer == group.rank() or group in _batching or group.bound_device_id:
        return counted()
    # Their first call starts a communicator for these two.
    work = store_barrier.together(groups.store_of(group, f"pair {sorted(pair)}"), 2, counted)
    known.add(peer)
    return work


def _start_batch(method: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    _batching.add(group)
    return method(group, *args, **kwargs)


def _end_batch(method: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    _batching.discard(group)
    return _launch(method, group, *args, **kwargs)


def _shut_down(method: Any, /, *args: Any) -> Any:
    calls_of_ended_groups.update(device_queue.calls())
    threads.await_idle_gloo_threads()
    return method(*args)


def _begin_capture(method: Any, graph: object, /, *args: Any, **kwargs: Any) -> None:
    with graph_capture:
        method(graph, *args, **kwargs)
        stopwatch.graph_captures.add(id(graph))


def _end_capture(method: Any, graph: object, /) -> None:
    try:
        method(graph)
    finally:
        stopwatch.graph_captures.discard(id(graph))


def _await_work(method: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
    if (issued := _unawaited.pop(id(work), None)) and issued.is_p2p:
        awaiting_p2p.add(threading.get_ident())
    if any((*args, *kwargs.values())):
        awaiting_with_timeout.add(threading.get_ident())
    try:
        with stopwatch.Spending(stopwatch.WAITING):
            return method(work, *args, **kwargs)
    finally:
        awaiting_with_timeout.discard(threading.get_ident())
        awaiting_p2p.discard(threading.get_ident())


def _await_future(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only this frame is wanted. A future may stand for anything, so it is no sure wait."""
    return method(*args, **kwargs)


def is_sure_wait(function: str) -> bool:
    """Whether a thread whose top frame is this file's `function` waits for other ranks."""
    return function in (_launch.__name__, _await_work.__name__)


def is_launch(function: str) -> bool:
    return function == _launch.__name__


def runs_in_order(since_ns: int) -> bool:
    """Whether each call made since then is known to be queued behind those before it."""
    return torch.cuda.is_initialized() and _overlap_ns < since_ns


def has_unawaited_call(since_ns: int) -> bool:
    """Whether an `async_op=True` call made since then has not been waited for."""
    functional = torch_compat.unawaited_functional_calls()
    return bool(functional) or any(each.time_ns >= since_ns for each in [*_unawaited.values()])
