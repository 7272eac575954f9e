"""Keeps short-lived tensors from growing the process.

glibc seldom reuses the hole that an aligned block leaves between longer-lived ones. So making and
freeing one tensor for each layer can take as much memory as keeping them all.
"""

import ctypes
import mmap
import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbaccel._bigmodel.shards import MAP_NORESERVE

LARGE = 1 << 20


def trim() -> None:
    """Give the heap's holes back to the system."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))


class OffTheHeap(TorchFunctionMode):
    """Gives each large `torch.empty` a mapping of its own.

    A layer allocates its weight before anything says that it is a parameter. A mapping costs
    nothing until it is written to, however large it is.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and sys.platform == "linux" and kwargs.keys() <= {"dtype", "device"}:
            outline = func(*args, dtype=kwargs.get("dtype"), device="meta")
            if outline.nbytes >= LARGE and func(0, **kwargs).is_cpu:
                mapping = mmap.mmap(-1, outline.nbytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
                return torch.frombuffer(mapping, dtype=outline.dtype).view(outline.shape).detach()
        return func(*args, **kwargs)
