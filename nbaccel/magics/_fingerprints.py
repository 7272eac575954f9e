"""Notices that a kernel's value was changed in place, at a cost that does not grow with it."""

import pickle
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from nbaccel._runtime import torch_compat
from nbaccel._serialization.shared_objects import is_definition

SMALL = 1 << 22
"""Bytes. A change inside a larger value is seen only if torch counts it, or the length changes."""
_SMALL_WEIGHT = 1 << 12
_PLAIN = frozenset({bool, int, float, str, type(None)})
_MOST_KEYS = 500
_WHOLE = object()
_KEPT_WHOLE = (torch.Tensor, torch.nn.Module, np.ndarray, ModuleType)
# They change as a side effect of use, and the ranks' own state is the one that matters.
STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.Generator)


@dataclass(frozen=True)
class _Large:
    address: int
    length: int | None


Fingerprint = Mapping[Any, Hashable]
"""A digest for each key or attribute, or a single one for a value that has no such parts."""


def fields(value: Any) -> Mapping[Any, Any] | None:
    """The keys of a dict, or the attributes of a plain object or a cell's class."""
    found: Any = None
    if isinstance(value, dict):
        found = value
    elif isinstance(value, type):
        if value.__module__ == "__main__":
            found = {
                name: part
                for name, part in vars(value).items()
                if type(part) is FunctionType or not name.startswith(("__", "_abc_"))
            }
    elif _is_plain(value):
        found = vars(value)
    plain_keys = found is not None and len(found) <= _MOST_KEYS
    return found if plain_keys and all(type(key) in (str, int) for key in found) else None


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (*_KEPT_WHOLE, *STATEFUL, list, set)) or is_definition(value):
        return False
    own_reduce = any("__reduce_ex__" in vars(base) for base in kind.__mro__[:-1])
    return hasattr(value, "__dict__") and not has_own_state(kind) and not own_reduce


def has_own_state(kind: type) -> bool:
    return getattr(kind, "__getstate__", None) is not getattr(object, "__getstate__", None)


def take(value: Any, named: Container[int], before: Fingerprint | None = None) -> Fingerprint:
    """Parts whose address is in `named` are variables, and have fingerprints of their own."""
    parts, before, allowance = fields(value), before or {}, _Allowance()
    return {
        key: _digest(part, part is value, named, before.get(key), allowance)
        for key, part in list(({_WHOLE: value} if parts is None else parts).items())
    }


def changed_keys(before: Fingerprint, now: Fingerprint) -> list[Any] | None:
    """The keys that were set or removed; `None` if the value has changed as a whole."""
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return None if _WHOLE in keys else keys


def of_part(value: Any) -> Hashable:
    """What changes when a value that variables share does."""
    is_dataset = isinstance(value, torch.utils.data.Dataset)
    return tuple(take(value, ()).items()) if is_dataset else of_tensors(value)


def of_tensors(value: Any, by_content: bool = True) -> Hashable:
    """What changes when a tensor, an array or a model does; `None` for any other value."""
    if isinstance(value, torch.nn.Module):
        tensors = (*value.parameters(), *value.buffers())
        layers = ((id(each), _settings(each)) for each in value.modules())
        return hash((*layers, *((id(each), of_tensors(each, by_content)) for each in tensors)))
    if isinstance(value, torch.Tensor):
        # Writes through `.data` or NumPy are not counted. A model has too many weights to read all.
        limit = {torch.Tensor: SMALL, torch.nn.Parameter: _SMALL_WEIGHT}.get(type(value), 0)
        is_plain = by_content and value.is_cpu and value.layout is torch.strided and limit
        if is_plain and not (value.is_nested or value.is_quantized) and 0 < value.nbytes <= limit:
            data = value.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            content = of_tensors(data.view(-1).view(torch.uint8).numpy())
            return _version(value), content, value.requires_grad
        return _version(value), None, value.requires_grad
    if isinstance(value, np.ndarray):
        is_small = by_content and value.nbytes <= SMALL
        return value.shape, value.dtype.str, is_small and xxhash.xxh3_64_intdigest(value.tobytes())
    return None


def same_contents(before: Any, tensor: torch.Tensor) -> bool:
    """Whether only the device or `requires_grad` differs from when `of_tensors` gave `before`."""
    now: Any = of_tensors(tensor)
    return bool(before and before[0] == now[0] and len({before[1], now[1]} - {None}) < 2)


def is_setting(name: str, value: Any) -> bool:
    return type(value) in _PLAIN or name.endswith("_hooks")


def _settings(layer: Any) -> Hashable:
    """Its mode, plain attributes, hooks, and a `transformers` model's configuration."""
    config = getattr(vars(layer).get("config"), "__dict__", {})
    return tuple(
        (key, repr(value) if type(value) in _PLAIN else len(value))
        for key, value in (*vars(layer).items(), *config.items())
        if is_setting(key, value)
    )


def _version(tensor: torch.Tensor) -> Hashable:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    return 0 if tensor.is_inference() else torch_compat.version(tensor), tensor.dtype


@dataclass
class _Allowance:
    """How many more bytes of one variable's tensors and arrays may be read."""

    left: int = SMALL

    def take(self, value: Any) -> bool:
        self.left -= _SMALL_WEIGHT if isinstance(value, torch.nn.Module) else value.nbytes
        return self.left >= 0


def _digest(
    value: Any, is_root: bool, named: Container[int], before: Hashable, allowance: _Allowance
) -> Hashable:
    if not (isinstance(before, _Large) and before.address == id(value)):
        try:
            _Hasher(sink := _Sink(), is_root, named, allowance).dump(value)
            return sink.hash.intdigest()
        except Exception:  # too large, or it cannot be pickled, which sending it will report
            pass
    try:
        return _Large(id(value), len(value))
    except Exception:
        return _Large(id(value), None)


class _Sink:
    def __init__(self) -> None:
        self.hash, self._room = xxhash.xxh3_64(), SMALL

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise OverflowError
        self.hash.update(data)


class _Hasher(pickle.Pickler):
    _MOST_OBJECTS = 20_000

    def __init__(
        self, sink: _Sink, is_root: bool, named: Container[int], allowance: _Allowance
    ) -> None:
        super().__init__(sink, protocol=5)
        self._allowance = allowance
        self._named, self._at_root, self._count = named, is_root, 0

    def persistent_id(self, value: Any) -> str | None:
        at_root, self._at_root = self._at_root, False
        self._count += 1
        kind = type(value)
        if self._count > self._MOST_OBJECTS or (kind in (str, bytes) and len(value) > SMALL):
            raise OverflowError
        if kind is str:
            return None if value.startswith("\0") else f"\0{value}"  # equal, however it is interned
        if is_definition(value) or issubclass(kind, (ModuleType, *STATEFUL)):
            return f"\0{id(value)}"
        if id(value) in self._named and not at_root:
            return f"\0{id(value)}"
        if issubclass(kind, np.ndarray) and value.dtype.hasobject:
            return None
        if not issubclass(kind, _KEPT_WHOLE):
            return None
        return f"\0{of_tensors(value, self._allowance.take(value))}"
