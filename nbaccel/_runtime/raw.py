"""Tensors as bytes, for files and for back ends that know only some dtypes."""

import ctypes
import mmap

import torch
from torch import Tensor

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}

_HUGE_PAGE = 1 << 21
_LIBC = ctypes.CDLL(None)


def on_huge_pages(empty: Tensor) -> Tensor:
    """Ask Linux for fewer page faults when a new host tensor is filled, as NumPy does."""
    start = empty.data_ptr() + -empty.data_ptr() % _HUGE_PAGE
    size = (empty.data_ptr() + empty.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0 and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
    return empty


def memory_of(dense: Tensor) -> Tensor:
    """A view of the bytes of a tensor without gaps, in the order in which they lie."""
    # `view(-1)` would keep the stride of a lone element, which a view as bytes refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of the elements in row-major order; a view, if that is how they lie."""
    return memory_of(tensor.detach().resolve_conj().resolve_neg().contiguous())
