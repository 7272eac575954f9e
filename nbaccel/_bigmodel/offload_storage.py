"""Where an offloaded weight waits between uses: host memory, a checkpoint, or a file of ours."""

import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from nbaccel._bigmodel.shards import Shard, mappings_are_free
from nbaccel._runtime.raw import as_bytes


@dataclass(frozen=True)
class BackingStore:
    """Where one tensor's values are kept, and how to read them."""

    read: Callable[[], Tensor]
    """Gives the tensor as it is stored, without copying it."""
    on_disk: bool = False
    lasting: bool = True
    """Whether what `read` gives may be kept at no further cost in memory."""


def holding(tensor: Tensor) -> BackingStore:
    return BackingStore(lambda: tensor)


def in_checkpoint(shard: Shard, key: str) -> BackingStore:
    """A tensor of a lazy shard, where it already is."""
    if not mappings_are_free():
        return BackingStore(partial(shard.tensor, key), on_disk=True, lasting=False)
    tensor = shard.mapped(key)
    return BackingStore(lambda: tensor, on_disk=True)


def spill(tensor: Tensor, folder: str | os.PathLike[str]) -> BackingStore:
    """Write `tensor` to a new file in `folder`, which is removed once it is no longer needed."""
    if not tensor.numel():
        return BackingStore(partial(torch.empty, tensor.shape, dtype=tensor.dtype), on_disk=True)
    read = _File(tensor, Path(folder).expanduser().absolute()).read
    return BackingStore(read, on_disk=True, lasting=mappings_are_free())


class _File:
    def __init__(self, tensor: Tensor, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, self._path = tempfile.mkstemp(".dat", "nbaccel-", folder)
        weakref.finalize(self, _remove, self._path, os.getpid())
        self._shape, self._dtype = tensor.shape, tensor.dtype
        with open(descriptor, "wb") as file:
            file.write(as_bytes(tensor.detach().cpu()).numpy().data)

    def read(self) -> Tensor:
        count = self._shape.numel()
        flat = torch.from_file(self._path, False, count, dtype=self._dtype, device="cpu")
        return flat.view(self._shape)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's weights alone.
        Path(path).unlink(missing_ok=True)
