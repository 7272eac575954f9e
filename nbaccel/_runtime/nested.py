"""Walks the containers that batches and outputs are made of, keeping their types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def apply(
    function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """`value` with `function` applied to everything that is not a container, or that `is_leaf`."""
    if isinstance(value, Tensor) or (is_leaf is not None and is_leaf(value)):
        return function(value)
    if isinstance(value, list | tuple):
        items = [apply(function, item, is_leaf) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: apply(function, item, is_leaf) for key, item in value.items()}
        return _with_entries(value, entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        result = copy.copy(value)
        for name in names:
            object.__setattr__(result, name, apply(function, getattr(value, name), is_leaf))
        return result
    return function(value)


def _with_entries(mapping: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    if type(mapping) is dict:
        return entries
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(entries)  # type: ignore[call-arg]
    # A copy keeps what a constructor would lose: a default factory, a tokenizer's encodings.
    result = copy.copy(mapping)
    for key, item in entries.items():
        result[key] = item
    return result


def leaves(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """What `apply` would visit, in its order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    apply(note, value, is_leaf)
    return found


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | list[str] | None = None,
) -> Any:
    """Move everything in a nested structure that has a `to` method, except under `skip_keys`."""
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or []

    def is_whole(value: Any) -> bool:
        if isinstance(value, Mapping):
            return any(key in value for key in skipped)
        return isinstance(value, PackedSequence) or hasattr(value, "to")

    def move(value: Any) -> Any:
        if isinstance(value, Tensor | PackedSequence):
            return value.to(torch.device(device), non_blocking=non_blocking)
        if isinstance(value, Mapping):
            entries = {
                key: item if key in skipped else apply(move, item, is_whole)
                for key, item in value.items()
            }
            return _with_entries(value, entries)
        return value.to(device) if callable(getattr(value, "to", None)) else value

    return apply(move, tensor, is_whole)
