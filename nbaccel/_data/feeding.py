"""Moves batches to the device; on CUDA, from pinned memory and one step ahead."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from nbaccel._runtime import nested

Feed = Callable[[Iterator[Any]], Iterator[Any]]
"""Moves batches to the device, one for one. It may read ahead."""


def to_device(batches: Iterator[Any], device: torch.device, non_blocking: bool) -> Iterator[Any]:
    if device.type == "cuda":
        return _copied_ahead(batches, device)
    # A copy to the host that is not waited for could be read before it has arrived.
    non_blocking = non_blocking and device.type != "cpu"
    return (nested.send_to_device(batch, device, non_blocking) for batch in batches)


def one_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """`items`, each given only once the one after it has been made."""
    return (present for present, _ in pairwise(chain(items, [None])))


def _copied_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    stream = torch.cuda.Stream(device)
    for copy in one_ahead(_Copy(batch, device, stream) for batch in batches):
        yield copy.claim()


class _Copy:
    """A batch on its way to the device, on a stream beside the one that computes."""

    def __init__(self, batch: Any, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device = device
        self._copied: list[Tensor] = []
        with torch.cuda.stream(stream):
            self._batch = nested.apply(self._start, batch, lambda v: hasattr(v, "batch_sizes"))
        self._arrived = stream.record_event()

    def _start(self, leaf: Any) -> Any:
        if type(leaf) is not Tensor or not leaf.is_cpu or leaf.layout is not torch.strided:
            return leaf
        if not leaf.is_pinned():
            leaf = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        self._copied.append(leaf.to(self._device, non_blocking=True))
        return self._copied[-1]

    def claim(self) -> Any:
        computing = torch.cuda.current_stream(self._device)
        computing.wait_event(self._arrived)
        for tensor in self._copied:
            tensor.record_stream(computing)  # Or its memory could be reused while it is read.
        # What is left are objects with a `to` of their own, whose tensors cannot be seen.
        return nested.send_to_device(self._batch, self._device)
