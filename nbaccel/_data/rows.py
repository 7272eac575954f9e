"""Finds the parts of a nested value that have one entry per sample, and cuts and joins them."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbaccel._data.sharding import Batch, IndivisibleError
from nbaccel._runtime import nested


def length(value: Any) -> int | None:
    """The first dimension of a tensor, an array or a sequence."""
    if isinstance(value, Tensor | np.ndarray):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


def lists_samples(value: Any, size: int | None) -> bool:
    """Whether `value` is a sequence of samples, such as texts, and not of a batch's fields."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    if any(isinstance(leaf, Tensor | np.ndarray) for leaf in nested.leaves(value)):
        is_fields = isinstance(value, tuple) or all(_is_field(item, size) for item in value)
        return len(value) == size and not is_fields
    if not value or any(nested.children(item) is None for item in value):
        return True
    if isinstance(value, tuple) or size not in (None, len(value)):
        return size is not None and not all(_is_field(item, size) for item in value)
    return True


def _is_field(value: Any, size: int | None) -> bool:
    if value is None or length(value) == size:
        return True
    inside = nested.children(value)
    return inside is not None and all(_is_field(child, size) for _, child in inside)


def size_of(data: Any) -> int | None:
    """How many samples a batch holds, going by its first field."""
    first = data  # The usual batch is spared the walk, since every step asks.
    while type(first) in (list, tuple, dict) and first:
        first = next(iter(first.values() if type(first) is dict else first))
    if isinstance(first, Tensor) and first.ndim:
        return len(first)
    sizes = map(length, nested.leaves(data, partial(lists_samples, size=None)))
    return next((size for size in sizes if size is not None), None)


def copied(data: Any) -> Any:
    """`data` with tensors, arrays, lists and dicts of its own."""

    def own(value: Any) -> Any:
        if type(value) is list:
            return [copied(item) for item in value]
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        if isinstance(value, Tensor):
            return value.clone()
        return copy.copy(value) if isinstance(value, np.ndarray | bytearray) else value

    return nested.apply(own, data, lambda value: type(value) in (list, dict))


def _fields(batch: Batch) -> dict[str, Any]:
    fields = nested.by_path(batch.data, partial(lists_samples, size=batch.size))
    for path, field in fields.items():
        if field is not None and length(field) != batch.size:
            raise IndivisibleError(f"batch{path.removeprefix('value')} has no entry per sample")
    return fields


def _rebuilt(like: Batch, fields: list[Any], size: int) -> Batch:
    is_leaf = partial(lists_samples, size=like.size)
    return Batch(nested.with_leaves(like.data, fields, is_leaf), size)


def cut(batch: Batch, start: int, stop: int) -> Batch:
    fields = [None if field is None else field[start:stop] for field in _fields(batch).values()]
    return _rebuilt(batch, fields, stop - start)


def join(batches: Sequence[Batch]) -> Batch:
    each = [_fields(batch) for batch in batches]
    try:
        fields = [concatenate([fields[path] for fields in each]) for path in each[0]]
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise IndivisibleError(str(error)) from error
    return _rebuilt(batches[0], fields, sum(batch.size or 0 for batch in batches))


def concatenate(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return type(parts[0])(item for part in parts for item in part)
