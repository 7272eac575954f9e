"""Walks the containers that batches and outputs are made of, keeping their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, cast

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
        return with_entries(value, entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = value
        for step, old in children(value) or ():
            if (new := apply(function, old, is_leaf)) is not old:
                result = copy.copy(value) if result is value else result
                object.__setattr__(result, step[1:], new)
        return result
    return function(value)


def with_entries(mapping: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    """A mapping like `mapping`, which is not changed, with `entries` for the same keys."""
    if all(entries[key] is item for key, item in mapping.items()):
        return mapping
    if type(mapping) is dict:
        return entries
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(entries)  # type: ignore[call-arg]
    before, result = dict(mapping), _separate_copy(mapping)
    for key, item in entries.items():
        result[key] = item
    if any(item is not before[key] and item is mapping[key] for key, item in entries.items()):
        mapping.update(before)  # The copy keeps its entries where the original does.
        return type(mapping)(entries)  # type: ignore[call-arg]
    return result


def _separate_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A copy keeps what a constructor would lose: a default factory, a tokenizer's encodings."""
    result, attributes = copy.copy(mapping), getattr(mapping, "__dict__", {})
    if attributes is mapping:  # After `self.__dict__ = self`, `copy` leaves the old values there.
        object.__setattr__(result, "__dict__", result)
    elif not isinstance(mapping, dict) and not hasattr(type(mapping), "__copy__"):
        for name, held in attributes.items():
            if isinstance(held, dict):  # Or both would keep their entries in this one.
                vars(result)[name] = copy.copy(held)
    return result


def leaves(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """What `apply` would visit, in its order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    apply(note, value, is_leaf)
    return found


def by_path(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """`leaves`, each under the path that leads to it, such as `value['logits'][0]`."""
    return dict(_walk("value", value, is_leaf))


def _walk(
    path: str, value: Any, is_leaf: Callable[[Any], bool] | None
) -> Iterator[tuple[str, Any]]:
    inside = None if is_leaf is not None and is_leaf(value) else children(value)
    if inside is None:
        yield path, value
    for step, child in inside or ():
        yield from _walk(path + step, child, is_leaf)


def children(value: Any) -> list[tuple[str, Any]] | None:
    """What a container holds, each with its subscript. `None` for anything else."""
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Tensor):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return [(f".{name}", getattr(value, name)) for name in names]
    return None


def with_leaves(
    value: Any, new: Iterable[Any], is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """`value` with `new` in place of its `leaves`."""
    remaining = iter(new)
    return apply(lambda _: next(remaining), value, is_leaf)


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | list[str] | None = None,
) -> Any:
    """Move everything in a nested structure that has a `to` method. A rank may call it alone.

    Args:
        tensor: A tensor, or a nested list, tuple or dict.
        device: Where to move it.
        non_blocking: Whether to return before the copies have ended.
        skip_keys: Keys of dicts whose values stay where they are.

    Returns:
        The same structure.
    """
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or []

    def is_whole(value: Any) -> bool:
        if isinstance(value, Mapping):
            return any(key in value for key in skipped)
        return isinstance(value, PackedSequence) or hasattr(value, "to")

    def move(value: Any) -> Any:
        if isinstance(value, Tensor | PackedSequence):
            return cast(Tensor, value).to(torch.device(device), non_blocking=non_blocking)
        if isinstance(value, Mapping):
            entries = {
                key: item if key in skipped else apply(move, item, is_whole)
                for key, item in value.items()
            }
            return with_entries(value, entries)
        return value.to(device) if callable(getattr(value, "to", None)) else value

    return apply(move, tensor, is_whole)


def on_host(value: Any) -> Any:
    """`value` with its tensors fit to pickle: on the CPU, and each in a storage of its own size."""

    def move(leaf: Any) -> Any:
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf

    return apply(move, value)
