"""Cuts a list, a tensor or a dict of them into one consecutive part for each rank."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from nbaccel._runtime import nested
from nbaccel.errors import ConfigError


def part_for(inputs: Any, rank: int, ranks: int, pad: bool = False) -> Any:
    """The first ranks get one item more. With `pad`, the others make it up with the last item."""
    if isinstance(inputs, Mapping):
        fields = nested.by_path(inputs, lambda value: not isinstance(value, Mapping))
        lengths = {path: len(_sliceable(field)) for path, field in fields.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"split_between_processes() needs values of one length: {lengths}.")
        parts = (part_for(field, rank, ranks, pad) for field in fields.values())
        return nested.with_leaves(inputs, parts, lambda value: not isinstance(value, Mapping))
    each, extra = divmod(len(_sliceable(inputs)), ranks)
    start = rank * each + min(rank, extra)
    stop = start + each + (rank < extra)
    repeats = [len(inputs) - 1] if pad and extra and rank >= extra else []
    chosen = [*range(start, stop), *repeats]
    if hasattr(inputs, "select") and hasattr(inputs, "features"):  # A Hugging Face dataset.
        return inputs.select(chosen)
    if hasattr(inputs, "iloc"):  # A DataFrame's or a Series' own index means labels.
        return inputs.iloc[chosen]
    if isinstance(inputs, Dataset):
        return Subset(inputs, chosen)
    if not repeats:
        try:
            return inputs[start:stop]
        except (TypeError, KeyError, AttributeError):  # A dataset that takes one index at a time.
            return Subset(inputs, chosen)
    if isinstance(inputs, Tensor | np.ndarray):
        return inputs[chosen]
    items = [inputs[index] for index in chosen]
    return tuple(items) if isinstance(inputs, tuple) else items


def _sliceable(value: Any) -> Any:
    if (
        not hasattr(value, "__getitem__")
        or isinstance(value, str | IterableDataset)
        or getattr(value, "ndim", 1) == 0
    ):
        raise TypeError(
            "split_between_processes() takes a list, a tuple, a tensor, an array, a map-style "
            f"dataset or a dict of them, not a {type(value).__name__}."
        )
    return value
