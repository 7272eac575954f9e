"""Writes a safetensors file one tensor at a time, with no copy of what is already in memory."""

import json
import struct
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from nbaccel._bigmodel.installing import is_composite
from nbaccel._runtime.raw import SAFETENSORS_DTYPES, as_bytes
from nbaccel.errors import CheckpointError

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
# Only later safetensors releases read these, so they are fit for an export but not for our format.
_LATER = ("U16", "U32", "U64", "C64")

# Small enough to be in the processor's cache still when it has been hashed and is written.
_CHUNK = 1 << 20


def is_exportable(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def chunks(tensors: Mapping[str, Tensor], *, portable: bool = True) -> Iterator[memoryview]:
    """The bytes of a file that holds `tensors`. If `portable`, a rare dtype is stored as `U8`."""
    if packed := next((name for name in tensors if is_composite(tensors[name])), None):
        raise CheckpointError(
            f"safetensors cannot hold {packed}, which is quantised. Save a LoRA adapter with its "
            "save_pretrained, or the whole run with save_state, or pass safe_serialization=False."
        )
    codes = {dtype: code for dtype, code in _CODES.items() if not (portable and code in _LATER)}
    # Widest first, so that each tensor is aligned when the file is mapped.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": codes.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if tensor.dtype in codes else [end - start],
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    yield memoryview(struct.pack("<Q", len(text)) + text)
    for name in names:
        data = bytes_of(tensors[name])
        for start in range(0, len(data), _CHUNK):
            yield data[start : start + _CHUNK]


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order; a view, if that is how they lie in host memory."""
    if not tensor.numel():
        return memoryview(b"")
    return as_bytes(tensor.detach().to("cpu")).numpy().data


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies in host memory, in one block: NumPy asks for huge pages, which fault less often."""
    sizes = [tensor.nbytes + -tensor.nbytes % 64 for tensor in tensors.values()]
    places = torch.from_numpy(np.empty(sum(sizes) + 64, np.uint8)).split([*sizes, 64])
    return {
        key: place[: each.nbytes].copy_(as_bytes(each)).view(each.dtype).view(each.shape)
        if each.numel()
        else torch.empty_like(each, device="cpu")
        for (key, each), place in zip(tensors.items(), places, strict=False)
    }


def from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).view(shape)


def split(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """The names in order, in runs of at most `limit` bytes. A larger tensor has a run to itself."""
    runs: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= size
    return runs
