"""Rebuilds nested Python state from JSON, leaving each tensor on disk until it is needed."""

import base64
import io
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from nbaccel._checkpoint import tensorfile
from nbaccel._checkpoint.encode import FACTORIES, MAPPINGS, SEQUENCES
from nbaccel._runtime import torch_compat
from nbaccel._strategies.shards import Block, Stored
from nbaccel.errors import CheckpointError

_T = TypeVar("_T")

OPT_IN = (
    "Unpickling runs code from the file. If you trust whoever wrote it, "
    'call load_state(..., load_kwargs={"weights_only": False}).'
)


class TensorFiles:
    """Maps the safetensors files of a checkpoint into memory as they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, Any] = {}

    def get(self, file: str, key: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        if file not in self._open:
            self._open[file] = safe_open(str(self._folder / file), "pt", device="cpu")
        stored: Tensor = self._open[file].get_tensor(key)
        return stored.view(dtype).view(tuple(shape))


@dataclass
class Decoder:
    """Decodes one section of a checkpoint."""

    files: TensorFiles
    file_of: Mapping[str, str]
    """The file that each key is in."""
    blocks: Mapping[str, Sequence[Mapping[str, Any]]]
    device: torch.device
    """Where tensors go that were on an accelerator."""
    trusted: bool = False
    _read: dict[str, Tensor] = field(default_factory=dict)

    def decode(self, node: Any, lazy_at: int = -1) -> Any:
        """The value of `node`. A tensor that is `lazy_at` mappings deep is left as a `Stored`."""
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node["type"] in MAPPINGS:
            pairs = {self.decode(k): self.decode(v, lazy_at - 1) for k, v in node["items"]}
            mapping = MAPPINGS[node["type"]](pairs)
            if "metadata" in node:
                setattr(mapping, torch_compat.VERSIONS, self.decode(node["metadata"]))
            return mapping
        if node["type"] not in ("tensor", "sharded"):
            return self._other(node)
        if lazy_at == 0:
            return self._stored(node)
        if node["key"] not in self._read:
            self._read[node["key"]] = self._stored(node).read()
        return self._read[node["key"]]

    def _other(self, node: dict[str, Any]) -> Any:
        items = self.decode(node.get("items"))
        match tag := node["type"]:
            case _ if tag in SEQUENCES:
                return SEQUENCES[tag](items)
            case "default_dict":
                return defaultdict(FACTORIES[node["factory"]], items)
            case "deque":
                return deque(items, node["maxlen"])
            case "float":
                return float(node["value"])
            case "complex":
                return complex(*items)
            case "range":
                return range(*items)
            case "path":
                return Path(node["value"])
            case "dtype":
                return _constant(torch.dtype, node["value"])
            case "device":
                return torch.device(node["value"])
            case "bytes":
                return self._bytes(node)
            case "array" | "array_scalar":
                return _array(node, self._bytes(node))
            case "quantized":
                return torch_compat.quantized(*items)
            case "sparse":
                return _sparse(node, *items)
            case "pickle" if self.trusted:
                return torch.load(io.BytesIO(self._bytes(node)), "cpu", weights_only=False)
            case "pickle":
                raise CheckpointError(f"The checkpoint holds {node['of']} as a pickle. {OPT_IN}")
        raise ValueError(f"a value has the unknown type {tag!r}")

    def _stored(self, node: dict[str, Any]) -> Stored:
        dtype, shape = _constant(torch.dtype, node["dtype"]), tuple(node["shape"])
        origin = (0,) * len(shape)
        if "base64" in node:
            values = tensorfile.from_bytes(base64.b64decode(node["base64"]), dtype, shape)
            blocks = [Block(origin, values)]
        elif node["type"] == "tensor":
            values = self.files.get(self.file_of[node["key"]], node["key"], dtype, shape)
            blocks = [Block(origin, values)]
        else:
            blocks = [
                Block(
                    tuple(at["offset"]), self.files.get(at["file"], at["key"], dtype, at["shape"])
                )
                for at in self.blocks[node["key"]]
            ]
            if sum(block.values.numel() for block in blocks) != math.prod(shape):
                raise ValueError(f"the blocks of {node['key']} do not add up to {shape}")
        home = self.device if "device" in node else torch.device("cpu")
        return Stored(shape, dtype, tuple(blocks), node.get("strides"), home)

    def _bytes(self, node: dict[str, Any]) -> bytes:
        return bytes(tensorfile.bytes_of(self._stored(node["data"]).view()))


def _constant(kind: type[_T], name: str) -> _T:
    # Not `getattr`, which would import a submodule that the file names.
    if not isinstance(value := vars(torch).get(name), kind):
        raise ValueError(f"this torch has no {kind.__name__} called {name!r}")
    return value


def _array(node: dict[str, Any], data: bytes) -> Any:
    dtype = np.dtype(node["dtype"])
    is_empty = not (data and dtype.itemsize)  # An empty string's dtype has no size.
    flat = np.zeros(node["shape"], dtype) if is_empty else np.frombuffer(data, dtype).copy()
    array = flat.reshape(node["shape"])
    return array if node["type"] == "array" else array[()]


def _sparse(node: dict[str, Any], a: Tensor, b: Tensor, c: Any) -> Tensor:
    layout, shape = _constant(torch.layout, node["layout"]), node["shape"]
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(a, b, shape, is_coalesced=c, check_invariants=True)
    return torch.sparse_compressed_tensor(a, b, c, shape, layout=layout, check_invariants=True)
