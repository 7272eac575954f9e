"""Lays tensors and arrays out in a file, each byte once, and builds them again from it."""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbaccel._ipc.descriptors import Descriptor

_MAP_FROM = 1 << 20
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Block:
    """Bytes in a file that become one storage."""

    position: int
    size: int
    device_type: str
    file: int = 0
    """The payload's own, or from 1 on one of its `attachments`."""


@dataclass(frozen=True)
class Window:
    """A tensor or array, as a view of a block. Its offset is in bytes."""

    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


@dataclass
class _Extent:
    """Overlapping views. `space` tells apart the memories that addresses belong to."""

    space: tuple[str, int]
    low: int
    high: int
    members: list[int] = field(default_factory=list)


class Layout:
    """Where each of `views` (dense, not empty) goes. Views that overlap still will.

    `choose_files` gets each block's size, or 0 for one that must go to file 0, from `start` on.
    """

    def __init__(
        self,
        views: Sequence[Any],
        start: int,
        choose_files: Callable[[Sequence[int]], list[int]] | None = None,
    ) -> None:
        self._given, self._views = views, list(views)
        for extent in _extents(self._views):
            # A column of a large table spans all of it.
            first = extent.members[0]
            if len(extent.members) == 1 and 2 * views[first].nbytes <= extent.high - extent.low:
                self._views[first] = _compact(views[first])
            origin = _origin(extent, views)
            for index in extent.members:
                # Tensors that overlap by part of an element cannot share a storage.
                view = self._views[index]
                if view is views[index] and (_address(view) - origin) % _alignment(view):
                    self._views[index] = _compact(view)
        self._extents = _extents(self._views)
        self.blocks: list[Block] = []
        sizes = [(each.high - each.low) * (each.space[0] == "cpu") for each in self._extents]
        sizes = [size * (size >= _MAP_FROM) for size in sizes]
        files = choose_files(sizes) if choose_files else [0] * len(sizes)
        self.ends = [start] + [0] * max(files, default=0)
        windows = {}
        for extent, file in zip(self._extents, files, strict=True):
            origin = _origin(extent, self._views)
            start = self.ends[file] + -self.ends[file] % 64
            for index in extent.members:
                windows[index] = _window(self._views[index], len(self.blocks), origin)
            self.blocks.append(Block(start, extent.high - origin, extent.space[0], file))
            self.ends[file] = start + self.blocks[-1].size
        self.windows = [windows[index] for index in range(len(views))]

    def views_in(self, file: int) -> list[Any]:
        pairs = zip(self._given, self.windows, strict=True)
        return [view for view, window in pairs if self.blocks[window.block].file == file]

    def contents(self, file: int = 0) -> Iterator[tuple[int, memoryview]]:
        """Each block's bytes and their position. A device's are fetched one block at a time."""
        for extent, block in zip(self._extents, self.blocks, strict=True):
            if block.file != file:
                continue
            size, address = extent.high - extent.low, extent.low
            if extent.space[0] != "cpu":
                storage = self._views[extent.members[0]].untyped_storage()
                fetched = as_bytes(storage)[address - storage.data_ptr() :][:size].cpu()
                address = fetched.data_ptr()
            yield block.position + block.size - size, _memory_at(address, size)


def _extents(views: Sequence[Any]) -> list[_Extent]:
    extents: list[_Extent] = []
    for space, low, high, index in sorted((*_span(v), i) for i, v in enumerate(views)):
        if not extents or extents[-1].space != space or extents[-1].high <= low:
            extents.append(_Extent(space, low, high))
        extents[-1].high = max(extents[-1].high, high)
        extents[-1].members.append(index)
    return extents


def _origin(extent: _Extent, views: Sequence[Any]) -> int:
    """The address from which each view's offset is a whole number of its elements.

    It need not be aligned: weights mapped from a safetensors file lie wherever its header ends.
    """
    widest = max((views[index] for index in extent.members), key=_alignment)
    return extent.low - (extent.low - _address(widest)) % _alignment(widest)


def _span(view: Any) -> tuple[tuple[str, int], int, int]:
    if isinstance(view, np.ndarray):
        space, strides = ("cpu", 0), view.strides
    else:
        space = (view.device.type, view.device.index or 0)
        strides = tuple(stride * view.itemsize for stride in view.stride())
    low = high = _address(view)
    for length, stride in zip(view.shape, strides, strict=True):
        low += min(0, (length - 1) * stride)
        high += max(0, (length - 1) * stride)
    return space, low, high + view.itemsize


def _address(view: Any) -> int:
    return int(view.ctypes.data if isinstance(view, np.ndarray) else view.data_ptr())


def _alignment(view: Any) -> int:
    return int(view.dtype.alignment if isinstance(view, np.ndarray) else view.itemsize)


def _compact(view: Any) -> Any:
    return view.copy() if isinstance(view, np.ndarray) else view.clone()


def _window(view: Any, block: int, origin: int) -> Window:
    strides = view.strides if isinstance(view, np.ndarray) else view.stride()
    return Window(block, _address(view) - origin, tuple(view.shape), tuple(strides), view.dtype)


def _memory_at(address: int, size: int) -> memoryview:
    view = ctypes.pythonapi.PyMemoryView_FromMemory
    view.restype, view.argtypes = (
        ctypes.py_object,
        (ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int),
    )
    memory: memoryview = view(address, size, 0x200)  # PyBUF_WRITE
    return memory


def unwritten_digest(view: Any) -> tuple[bytes, bytes] | None:
    """For a mapped tensor or array, a value that stays the same for as long as it is not written.

    Linux says which pages have been copied on write, so nothing has to be read but the two ends,
    which share their pages with other blocks. `None` if it has been written, or if that is unknown.
    """
    if view.nbytes < _MAP_FROM or not (isinstance(view, np.ndarray) or view.is_cpu):
        return None
    _, low, high = _span(view)
    first, last = -(-low // mmap.PAGESIZE), high // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            data = os.pread(file.fileno(), 8 * max(0, last - first), 8 * first)
    except OSError:
        return None
    # The bits say whether a page is present, swapped out, and still the file's.
    states = np.frombuffer(data, np.uint64) >> np.uint64(61)
    if not 0 < len(states) == last - first or ((states == 0b100) | (states == 0b010)).any():
        return None
    start, end = first * mmap.PAGESIZE, last * mmap.PAGESIZE
    return bytes(_memory_at(low, start - low)), bytes(_memory_at(end, high - end))


def as_bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Reader:
    """Builds the windows of a layout.

    With `share`, large blocks are mapped copy-on-write, so every rank reads the same pages.
    What was on a device goes to `device` if that is of the same kind, and else to the CPU.
    """

    def __init__(
        self,
        files: Sequence[Descriptor],
        blocks: Sequence[Block],
        share: bool,
        device: torch.device = _CPU,
    ) -> None:
        self._files, self._blocks, self._share, self._device = files, blocks, share, device
        self._built: dict[int, torch.Tensor] = {}
        self._mappings: dict[int, mmap.mmap] = {}

    def build(self, window: Window) -> Any:
        if window.block not in self._built:
            self._built[window.block] = self._block(self._blocks[window.block])
        block = self._built[window.block]
        if isinstance(window.dtype, np.dtype):
            # Through an address, because `numpy()` would forbid resizing the storage for good.
            owner = _Bytes(block)
            return np.ndarray(
                window.shape, window.dtype, np.asarray(owner), window.offset, window.strides
            )
        return torch.empty(0, dtype=window.dtype, device=block.device).set_(
            block.untyped_storage(),
            window.offset // window.dtype.itemsize,
            window.shape,
            window.strides,
        )

    def _block(self, block: Block) -> torch.Tensor:
        file = self._files[block.file]
        if self._share and block.size >= _MAP_FROM:
            if (mapping := self._mappings.get(block.file)) is None:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                self._mappings[block.file] = mapping
            data = torch.frombuffer(
                mapping, dtype=torch.uint8, count=block.size, offset=block.position
            )
        else:
            data = torch.empty(block.size, dtype=torch.uint8, device=_CPU)
            read_into(file, _memory_at(data.data_ptr(), block.size), block.position)
        return data.to(self.destination(block.device_type))

    def destination(self, device_type: str) -> torch.device:
        return self._device if device_type == self._device.type else _CPU


class _Bytes:
    def __init__(self, block: torch.Tensor) -> None:
        self._block = block
        self.__array_interface__ = {
            "shape": (block.numel(),),
            "typestr": "|u1",
            "data": (block.data_ptr(), False),
            "version": 3,
        }


def read_into(file: Descriptor, memory: memoryview, position: int) -> None:
    while memory:
        count = os.preadv(file.fileno(), [memory[: 1 << 30]], position)
        if not count:
            raise EOFError("the file ends early")
        memory, position = memory[count:], position + count


def write(file: Descriptor, memory: memoryview, position: int) -> None:
    while memory:
        count = os.pwrite(file.fileno(), memory[: 1 << 26], position)  # so that Ctrl-C is heard
        memory, position = memory[count:], position + count
