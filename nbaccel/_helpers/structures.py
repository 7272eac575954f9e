"""Works on every tensor in a nested list, tuple or dict."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbaccel._runtime import nested


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = torch.is_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    """Apply a function to each tensor in a nested structure.

    Args:
        func: Called as `func(tensor, *args, **kwargs)`.
        data: A tensor, or a nested list, tuple, dict or dataclass.
        *args: Passed to `func`.
        test_type: Says which values count as tensors.
        error_on_other_type: Raise `TypeError` for any other value, in place of keeping it.
        **kwargs: Passed to `func`.

    Returns:
        The same structure, with the results.
    """

    def visit(leaf: Any) -> Any:
        if test_type(leaf):
            return func(leaf, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(f"recursively_apply() met a {type(leaf).__name__}, and takes none.")
        return leaf

    def is_wanted_whole(value: Any) -> bool:
        return hasattr(value, "__dataclass_fields__") and test_type(value)

    return nested.apply(visit, data, is_wanted_whole)


def convert_to_fp32(tensor: Any) -> Any:
    """Convert the fp16 and bf16 tensors of a nested structure to fp32.

    Args:
        tensor: A tensor, or a nested list, tuple or dict.

    Returns:
        The same structure.
    """
    halves = torch.float16, torch.bfloat16
    return recursively_apply(lambda each: each.float() if each.dtype in halves else each, tensor)


def concatenate(data: Sequence[Any], dim: int = 0) -> Any:
    """Join batches that have the same structure.

    Args:
        data: The batches. Each is a tensor, or a nested list, tuple or dict of tensors.
        dim: The dimension to join them along.

    Returns:
        One batch with that structure.
    """
    if len(data) == 1:
        return data[0]
    batches = [nested.by_path(batch) for batch in data]
    if unlike := [path for each in batches for path in each.keys() ^ batches[0].keys()]:
        raise TypeError(f"concatenate() found {min(unlike)} in only some of the batches.")
    joined = (torch.cat([each[path] for each in batches], dim) for path in batches[0])
    return nested.with_leaves(data[0], joined)


def find_batch_size(data: Any) -> int:
    """Find how many samples a batch has.

    Args:
        data: A tensor, or a nested list, tuple or dict whose first value is one.

    Returns:
        The length of that tensor.
    """
    if not (leaves := nested.leaves(data)):
        raise ValueError("find_batch_size() was given an empty batch.")
    if not isinstance(leaves[0], Tensor):
        raise TypeError(f"find_batch_size() needs a tensor, not a {type(leaves[0]).__name__}.")
    return len(leaves[0])
