"""Brings offloaded blocks to their device, each while the one before it runs."""

import mmap
import os
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from nbaccel._runtime.raw import memory_of

_HAVE_STREAMS = ("cuda", "xpu")


class Fetcher:
    """Holds two blocks of a model at most: the one in use, and the one expected next.

    It expects the order in which blocks were added, until it has seen another. What follows a block
    is remembered along with what preceded it, so a backward pass is foreseen too.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._loaders: dict[str, list[Callable[[], Tensor]]] = {}
        self._follower: dict[tuple[str | None, str | None], str] = {}
        self._recent: tuple[str | None, str | None] = (None, None)
        self._stream = torch.Stream(device) if device.type in _HAVE_STREAMS else None
        self._start()

    def add(self, block: str, load: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Make `load` a part of `block`. Returns the function that gives its result."""
        loaders = self._loaders.setdefault(block, [])
        loaders.append(load)
        position = len(loaders) - 1
        return lambda: self._hand_out(self.enter(block).result()[position])

    def _hand_out(self, tensor: Tensor) -> Tensor:
        if tensor.device.type in _HAVE_STREAMS:
            # Its memory belongs to our stream, where a fetch that is under way could take it as
            # soon as it is released, while kernels that read it are still queued.
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))
        return tensor

    def expect(self, order: list[str]) -> None:
        """Set the order that is expected at first."""
        self._loaders = {block: self._loaders[block] for block in order if block in self._loaders}

    def enter(self, block: str) -> Future[list[Tensor]]:
        """Note that `block` is in use, and start on the next."""
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._start()
        with self._lock:
            if block != self._recent[1] or block not in self._held:
                self._advance(block)
            return self._held[block]

    def _start(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="nbaccel-fetch")
        self._held: dict[str, Future[list[Tensor]]] = {}

    def _advance(self, block: str) -> None:
        self._follower[self._recent] = block
        self._recent = (self._recent[1], block)
        order = list(self._loaders)
        expected = self._follower.get(self._recent, order[(order.index(block) + 1) % len(order)])
        for stale in self._held.keys() - {block, expected}:
            self._held.pop(stale)
        # A GPU runs behind Python. Until it is done with what was released, that is still taken.
        released = self._stream and torch.accelerator.current_stream(self.device).record_event()
        for wanted in (block, expected):
            if wanted not in self._held:
                self._held[wanted] = self._worker.submit(self._fetch, wanted, released)

    def _fetch(self, block: str, released: Any) -> list[Tensor]:
        if released is not None:
            released.synchronize()
        with self._stream or nullcontext():
            tensors = [load() for load in self._loaders[block]]
        if self._stream is not None:
            self._stream.synchronize()
        return tensors


class Announce:
    """A forward pre-hook that tells a fetcher of a block whose weights are used in place.

    While the process reads nothing from a disk, they are all in memory, and it says nothing.
    """

    def __init__(self, fetcher: Fetcher | None = None, block: str = "") -> None:
        self._fetcher, self._block = fetcher, block
        self._reads: int | None = None

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        if self._fetcher is not None and not torch.compiler.is_compiling():
            before, self._reads = self._reads, _disk_reads()
            if before is None or before != self._reads:
                self._fetcher.enter(self._block)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model has its weights in memory, and nothing to fetch.
        return Announce, ()


def _disk_reads() -> int | None:
    """A count that grows with them. `None` in a sandbox that counts no faults at all."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock if usage.ru_minflt else None


def page_in(tensor: Tensor) -> Tensor:
    """Have the system read a mapped, dense tensor from its file now."""
    # `madvise` stops after one readahead window. NumPy releases the GIL, and starts no threads.
    memory_of(tensor).numpy()[:: mmap.PAGESIZE].max(initial=0)
    return tensor
