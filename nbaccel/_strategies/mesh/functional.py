"""Collectives through which gradients pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

Group = dist.ProcessGroup
_Map = Callable[[Tensor], Tensor]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Map, backward: _Map) -> Tensor:
        ctx.undo = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.undo(gradient), None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _paired(tensor: Tensor, forward: _Map, backward: _Map) -> Tensor:
    return _Pair.apply(tensor, forward, backward)  # type: ignore[no-untyped-call,no-any-return]


def _same(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def span(size: int, group: Group) -> tuple[int, int]:
    """The start and length of this rank's part, as a `DTensor` is cut: the last ones are short."""
    each = -(-size // group.size())
    start = min(each * group.rank(), size)
    return start, min(each, size - start)


def _own(tensor: Tensor, group: Group) -> Tensor:
    return tensor.narrow(-1, *span(tensor.shape[-1], group)).contiguous()


def joined(tensor: Tensor, size: int, group: Group) -> Tensor:
    """The ranks' parts of a last dimension of that `size`. No gradient passes."""
    if missing := -(-size // group.size()) - tensor.shape[-1]:
        tensor = functional.pad(tensor, (0, missing))
    parts = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(parts), tensor.contiguous(), group=group)
    return torch.cat(list(parts), -1)[..., :size].contiguous()


def enter(tensor: Tensor, group: Group) -> Tensor:
    """A tensor that all ranks have, for each to use in its own way: their gradients add up."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return _paired(tensor, _same, lambda gradient: _sum(gradient, group))  # type: ignore[no-any-return]


def add_up(tensor: Tensor, group: Group) -> Tensor:
    """The ranks' sum, with which all go on alike."""
    return _paired(tensor, lambda part: _sum(part, group), _same)  # type: ignore[no-any-return]


def mean(tensor: Tensor, group: Group) -> Tensor:
    """The ranks' mean, with which each goes on in its own way."""
    return enter(add_up(tensor, group), group) / group.size()


def gather(tensor: Tensor, size: int, group: Group) -> Tensor:
    return _paired(tensor, lambda x: joined(x, size, group), lambda x: _own(x, group))  # type: ignore[no-any-return]


def split(tensor: Tensor, group: Group) -> Tensor:
    size = tensor.shape[-1]
    return _paired(tensor, lambda x: _own(x, group), lambda x: joined(x, size, group))  # type: ignore[no-any-return]


def all_to_all(tensor: Tensor, cut: int, join: int, group: Group) -> Tensor:
    """Trade parts, so that the dimension `cut` is divided among the ranks and `join` is whole."""

    def trade(value: Tensor, cut: int, join: int) -> Tensor:
        mine = torch.stack(value.chunk(group.size(), cut)).contiguous()
        dist.all_to_all_single(theirs := torch.empty_like(mine), mine, group=group)
        return torch.cat(list(theirs), join)

    return _paired(tensor, lambda x: trade(x, cut, join), lambda x: trade(x, join, cut))  # type: ignore[no-any-return]
