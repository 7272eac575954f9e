"""Writes a safetensors file one tensor at a time, with no copy of what is already in memory."""

import json
import struct
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

# What every safetensors release that we admit can read.
_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
# Read by later releases, so fit for an export but not for our own format.
_LATER_CODES = {
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.complex64: "C64",
}

# Small enough to be in the processor's cache still when it has been hashed and is written.
_CHUNK = 1 << 20


def is_exportable(dtype: torch.dtype) -> bool:
    return dtype in _CODES or dtype in _LATER_CODES


def chunks(tensors: Mapping[str, Tensor], *, portable: bool = True) -> Iterator[memoryview]:
    """The bytes of a file that holds `tensors`. If `portable`, a rare dtype is stored as `U8`."""
    codes = _CODES if portable else _CODES | _LATER_CODES
    # Widest first, so that each tensor is aligned when the file is mapped.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + size_of(tensor)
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


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order; a view, if that is how they lie in host memory."""
    if not tensor.numel():
        return memoryview(b"")
    dense = tensor.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
    # `view(-1)` would keep the stride of a lone element, which a view as bytes refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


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
