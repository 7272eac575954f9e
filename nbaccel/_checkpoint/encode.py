"""Turns nested Python state into JSON, with its large tensors set aside for safetensors files."""

import base64
import io
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable
from pathlib import PosixPath
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from nbaccel._bigmodel.installing import is_composite
from nbaccel._checkpoint import tensorfile
from nbaccel._runtime import torch_compat
from nbaccel._runtime.devices import ADDRESSED
from nbaccel._strategies import shards
from nbaccel._strategies.shards import Shards
from nbaccel.errors import CheckpointError

SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float)}

_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}


class Encoder:
    """Encodes one section of a checkpoint. With `inline`, whole tensors go into the JSON.

    Attributes:
        tensors: The whole tensors that files must hold, by key. Nothing is copied.
        block_tensors: Likewise, this rank's parts of sharded tensors.
        blocks: For each sharded tensor, by key, where those parts lie in it.
        pickled: The paths of the values that only pickle could store.
    """

    def __init__(self, *, inline: bool = False) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.block_tensors: dict[str, Tensor] = {}
        self.blocks: dict[str, list[dict[str, Any]]] = {}
        self.pickled: list[str] = []
        self._inline = inline
        # Each entry keeps its tensor alive, or another could take its address.
        self._seen: dict[Hashable, tuple[object, dict[str, Any]]] = {}
        self._keys: set[str] = set()

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"type": "float", "value": repr(value)}
        if kind is list:
            return self._items(value, path)
        if kind in SEQUENCES.values():
            return {"type": _TAGS[kind], "items": self._items(value, path)}
        if kind in MAPPINGS.values():
            node = {"type": _TAGS[kind], "items": self._pairs(value, path)}
            if (versions := getattr(value, torch_compat.VERSIONS, None)) is not None:
                node["metadata"] = self.encode(versions, f"{path}/_metadata")
            return node
        if kind is Shards or shards.is_dtensor(value):
            return self._sharded(value, path)
        if kind in (Tensor, torch.nn.Parameter) and not value.is_nested:
            return self._tensor(value, path)
        return self._rare(value, path) or self._pickle(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [self.encode(value, f"{path}/{index}") for index, value in enumerate(values)]

    def _pairs(self, mapping: Any, path: str) -> list[Any]:
        return [
            [self.encode(key, path), self.encode(value, f"{path}/{key}")]
            for key, value in mapping.items()
        ]

    def _rare(self, value: Any, path: str) -> dict[str, Any] | None:
        kind = type(value)
        if kind is bytes:
            return {"type": "bytes", "data": self._bytes(value, path)}
        if kind is complex:
            return {"type": "complex", "items": self._items((value.real, value.imag), path)}
        if kind is range:
            return {"type": "range", "items": [value.start, value.stop, value.step]}
        if kind is deque:
            return {"type": "deque", "items": self._items(value, path), "maxlen": value.maxlen}
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            factory = value.default_factory.__name__
            return {"type": "default_dict", "factory": factory, "items": self._pairs(value, path)}
        if kind is PosixPath:
            return {"type": "path", "value": str(value)}
        if kind is torch.dtype:
            return {"type": "dtype", "value": _name(value)}
        if kind is torch.device:
            return {"type": "device", "value": str(value)}
        if (
            kind is np.ndarray or isinstance(value, np.generic)
        ) and value.dtype.kind in "biufcmMSU":
            return {
                "type": "array" if kind is np.ndarray else "array_scalar",
                "dtype": value.dtype.str,
                "shape": list(value.shape),
                "data": self._bytes(value.tobytes(), path),
            }
        return None

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        if tensor.is_meta:
            raise CheckpointError(
                f"{path} is on the meta device, so it has no values to save. "
                "Load or initialise the model's weights first."
            )
        if tensor.is_quantized:
            return self._quantized(tensor, path)
        if tensor.layout is not torch.strided:
            return self._sparse(tensor, path)
        if (known := self._seen.get(identity(tensor))) is not None:
            return known[1]
        node = {"type": "tensor", "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}
        node["key"] = key = self._new_key(path)
        if self._inline or not tensor.numel():
            node["base64"] = base64.b64encode(tensorfile.bytes_of(tensor)).decode()
        else:
            self.tensors[key] = tensor
        if not tensor.is_contiguous():
            node["strides"] = list(torch.empty_like(tensor, device="meta").stride())
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        self._seen[identity(tensor)] = tensor, node
        return node

    def _sharded(self, value: Any, path: str) -> dict[str, Any]:
        # By object, since an empty shard has no address, and every rank must choose the same key.
        if (known := self._seen.get(id(value))) is not None:
            return known[1]
        mine = value if isinstance(value, Shards) else shards.of_dtensor(value)
        key = self._new_key(path)
        self.blocks[key] = []
        for block in () if mine.is_replica else mine.blocks:
            name = self._new_key(f"{key}@{','.join(map(str, block.offset))}")
            self.block_tensors[name] = block.values
            self.blocks[key].append(
                {"key": name, "offset": list(block.offset), "shape": list(block.values.shape)}
            )
        node = {"type": "sharded", "dtype": _name(mine.dtype), "shape": [*mine.shape], "key": key}
        self._seen[id(value)] = value, node
        return node

    def _quantized(self, tensor: Tensor, path: str) -> dict[str, Any]:
        scheme: tuple[Any, ...]
        if tensor.qscheme() == torch.per_tensor_affine:
            scheme = tensor.q_scale(), tensor.q_zero_point()
        else:
            scheme = (
                tensor.q_per_channel_scales(),
                tensor.q_per_channel_zero_points(),
                tensor.q_per_channel_axis(),
            )
        if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            return self._pickle(tensor, path)
        return {"type": "quantized", "items": self._items((tensor.int_repr(), *scheme), path)}

    def _sparse(self, tensor: Tensor, path: str) -> dict[str, Any]:
        tensor = tensor.detach()
        parts: tuple[Any, ...]
        if tensor.layout is torch.sparse_coo:
            # Coalescing would add duplicates up, and change later sums in their last bit.
            indices = torch_compat.uncoalesced_indices(tensor)
            parts = indices, torch_compat.uncoalesced_values(tensor), tensor.is_coalesced()
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
        else:
            return self._pickle(tensor, path)
        items = self._items(parts, path)
        layout = _name(tensor.layout)
        return {"type": "sparse", "layout": layout, "shape": list(tensor.shape), "items": items}

    def _pickle(self, value: Any, path: str) -> dict[str, Any]:
        # By name where that works, so that it comes back as an instance of the loader's own class.
        for module in (pickle, cloudpickle):
            buffer = io.BytesIO()
            try:
                torch.save(value, buffer, pickle_module=module)
                break
            except Exception as error:
                if module is cloudpickle:
                    raise CheckpointError(
                        f"{path} is a {type(value).__qualname__}, which cannot be saved: {error}"
                    ) from error
        self.pickled.append(f"{path} (a {type(value).__qualname__})")
        return {
            "type": "pickle",
            "of": self.pickled[-1],
            "data": self._bytes(buffer.getvalue(), path),
        }

    def _bytes(self, data: bytes, path: str) -> dict[str, Any]:
        return self._tensor(tensorfile.from_bytes(data, torch.uint8, (len(data),)), path)

    def _new_key(self, path: str) -> str:
        key = path.encode(errors="replace").decode()
        while key in self._keys:
            key += "'"
        self._keys.add(key)
        return key


def identity(tensor: Any) -> Hashable:
    """Equal for two tensors that are the same view of the same memory, as tied weights are."""
    if shards.is_sharded(tensor) or is_composite(tensor):
        return id(tensor)
    if tensor.device.type not in ADDRESSED or not tensor.numel():
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def _name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")
