"""Collectives through which gradients pass, and which `torch.compile` can trace."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

Group = dist.ProcessGroup


def span(size: int, group: Group) -> tuple[int, int]:
    """The start and length of this rank's part, as a `DTensor` is cut: the last ones are short."""
    each = -(-size // dist.get_world_size(group))
    start = min(each * dist.get_rank(group), size)
    return start, min(each, size - start)


def joined(tensor: Tensor, size: int, group: Group) -> Tensor:
    """The ranks' parts of a last dimension of that `size`. No gradient passes."""
    ranks = dist.get_world_size(group)
    if missing := -(-size // ranks) - tensor.shape[-1]:
        tensor = functional.pad(tensor, (0, missing))
    parts = [tensor.new_empty(tensor.shape) for _ in range(ranks)]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.cat(parts, -1)[..., :size].contiguous()


def _run(name: str, tensor: Tensor, group: Group, size: int) -> Tensor:
    if name == "sum":
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=group)
        return tensor
    if name == "gather":
        return joined(tensor, size, group)
    if name == "split":
        return tensor.narrow(-1, *span(size, group)).contiguous()
    if name == "all_to_all":
        dist.all_to_all_single(
            theirs := tensor.new_empty(tensor.shape), tensor.contiguous(), group=group
        )
        return theirs
    return tensor.view_as(tensor)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: str, back: str, group: Group, size: int) -> Tensor:
        ctx.back, ctx.group, ctx.size = back, group, size
        return _run(there, tensor, group, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _run(ctx.back, gradient, ctx.group, ctx.size), None, None, None, None


def _paired(tensor: Tensor, there: str, back: str, group: Group, size: int = 0) -> Tensor:
    return _Pair.apply(tensor, there, back, group, size)  # type: ignore[no-untyped-call,no-any-return]


def enter(tensor: Tensor, group: Group) -> Tensor:
    """A tensor that all ranks have, for each to use in its own way: their gradients add up."""
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    return _paired(tensor, "keep", "sum", group) if is_trained else tensor


def add_up(tensor: Tensor, group: Group) -> Tensor:
    """The ranks' sum, with which all go on alike."""
    return _paired(tensor, "sum", "keep", group)


def mean(tensor: Tensor, group: Group) -> Tensor:
    """The ranks' mean, with which each goes on in its own way."""
    return _paired(tensor, "sum", "sum", group) / dist.get_world_size(group)


def gather(tensor: Tensor, size: int, group: Group) -> Tensor:
    return _paired(tensor, "gather", "split", group, size)


def split(tensor: Tensor, group: Group) -> Tensor:
    return _paired(tensor, "split", "gather", group, tensor.shape[-1])


def all_to_all(tensor: Tensor, cut: int, join: int, group: Group) -> Tensor:
    """Exchange parts, so that dimension `cut` is divided among the ranks and `join` is whole."""
    mine = torch.stack(tensor.chunk(dist.get_world_size(group), cut))
    return torch.cat(_paired(mine, "all_to_all", "all_to_all", group).unbind(), join)
