"""One file of weights, opened without reading its tensors or running code from it."""

import json
import math
import mmap
import os
import pickle
import resource
import sys
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbaccel._runtime.raw import SAFETENSORS_DTYPES
from nbaccel.errors import ConfigError

_LARGEST_HEADER = 100_000_000  # The format's own limit.
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13.
_DOWNLOAD_AGAIN = "Was its download or its save interrupted?"


@dataclass(frozen=True)
class TensorInfo:
    """What a checkpoint says of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_alias: bool = False
    """Whether it is an earlier tensor of its file under another name, as a tied weight is."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shard(ABC):
    """A file of named tensors. Writing to a tensor that it gave never changes the file."""

    path: Path
    infos: dict[str, TensorInfo]
    lazy: bool
    """Whether a tensor can be fetched again and again without holding the file in memory."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """One tensor, for brief use."""

    def mapped(self, name: str) -> Tensor:
        """One tensor, to be kept: all of them share one mapping of the file."""
        return self.tensor(name)

    def release(self) -> None:  # noqa: B027
        """Drop whatever reading has left in memory: nothing, if each tensor owns its mapping."""


def open_shard(path: Path) -> Shard:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return SafetensorsShard(path) if path.suffix == ".safetensors" else PickleShard(path)


def mappings_are_free() -> bool:
    """Whether a mapped file is charged only for its pages in use: not so under `ulimit -v`/`-d`."""
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return all(resource.getrlimit(limit)[0] == resource.RLIM_INFINITY for limit in limits)


class SafetensorsShard(Shard):
    """A safetensors file.

    The library's reader maps a whole file and reserves memory for all of it, which fails for
    exactly the files that this package is for. So the header is read here.
    """

    lazy = True

    def __init__(self, path: Path) -> None:
        self.path = path
        # Held open, so that a file saved over this one by rename does not change the model.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _LARGEST_HEADER:
                raise ConfigError(f"{path} is not a safetensors file, whatever its name says.")
            self._require(size, 8 + length)
            self.infos, offsets = _parse_header(path, file.read(length))
        self._starts = {name: 8 + length + offset for name, offset in offsets.items()}
        self._end = max(
            (self._starts[n] + info.nbytes for n, info in self.infos.items()), default=0
        )
        self._require(size, self._end)

    def tensor(self, name: str) -> Tensor:
        page, skip = divmod(self._starts[name], mmap.ALLOCATIONGRANULARITY)
        info = self.infos[name]
        if not info.nbytes:
            return torch.empty(info.shape, dtype=info.dtype, device="cpu")
        return _view(self._map(page * mmap.ALLOCATIONGRANULARITY, skip + info.nbytes), skip, info)

    def mapped(self, name: str) -> Tensor:
        info = self.infos[name]
        return _view(self._whole, self._starts[name], info) if info.nbytes else self.tensor(name)

    @cached_property
    def _whole(self) -> mmap.mmap:
        return self._map(0, self._end)

    def _map(self, offset: int, length: int) -> mmap.mmap:
        self._require(os.fstat(self._descriptor).st_size, self._end)
        flags = mmap.MAP_PRIVATE | MAP_NORESERVE
        return mmap.mmap(self._descriptor, length, flags=flags, offset=offset)

    def _require(self, size: int, needed: int) -> None:
        if size < needed:
            raise ConfigError(
                f"{self.path} is truncated: it has {size:,} bytes and needs at least "
                f"{needed:,}. {_DOWNLOAD_AGAIN}"
            )


def _view(mapping: mmap.mmap, offset: int, info: TensorInfo) -> Tensor:
    count = math.prod(info.shape)
    return torch.frombuffer(mapping, dtype=info.dtype, count=count, offset=offset).view(info.shape)


def _parse_header(path: Path, text: bytes) -> tuple[dict[str, TensorInfo], dict[str, int]]:
    infos, offsets = {}, {}
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in SAFETENSORS_DTYPES:
                raise ValueError(f"{name} has the unknown type {entry['dtype']}")
            start, end = entry["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (start, end, *entry["shape"])):
                raise ValueError(f"{name} has an impossible shape or position")
            infos[name] = TensorInfo(tuple(entry["shape"]), SAFETENSORS_DTYPES[entry["dtype"]])
            if end - start != infos[name].nbytes:
                raise ValueError(f"the size of {name} does not match its shape")
            offsets[name] = start
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} has a damaged safetensors header: {error}.") from error
    return infos, offsets


class PickleShard(Shard):
    """A state dict written by `torch.save`. Files from before torch 1.6 cannot be mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zipped = zipfile.is_zipfile(path)
        self.lazy = self._zipped and mappings_are_free()
        self.infos: dict[str, TensorInfo] = {}
        first: dict[object, str] = {}
        for name, t in self._tensors.items():
            view = (t.data_ptr(), t.shape, t.stride()) if t.layout is torch.strided else name
            self.infos[name] = TensorInfo(
                tuple(t.shape), t.dtype, first.setdefault(view, name) != name
            )
        self.release()

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def release(self) -> None:
        vars(self).pop("_tensors", None)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._check(self._load())

    def _load(self) -> Any:
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._zipped)
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise ConfigError(
                    f"{self.path} holds Python objects, and opening them could run code. If you "
                    "trust it, load it yourself and save the model's `state_dict()` alone."
                ) from error
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            raise ConfigError(
                f"{self.path} is truncated, or was not written by `torch.save`. {_DOWNLOAD_AGAIN}"
            ) from error

    def _check(self, content: Any) -> dict[str, Tensor]:
        if not isinstance(content, Mapping):
            raise ConfigError(f"{self.path} holds a {type(content).__name__}, not a state dict.")
        for name, value in content.items():
            if not isinstance(name, str) or not isinstance(value, Tensor):
                raise ConfigError(
                    f"{self.path} is not a state dict: its entry {name!r} is a "
                    f"{type(value).__name__}, not a tensor. If it is a training checkpoint, "
                    "save the part that holds the model's weights to a file of its own."
                )
            if value.is_meta:
                raise ConfigError(f"{self.path} has no values for {name}: it was saved empty.")
        return {name: tensor.detach() for name, tensor in content.items()}
