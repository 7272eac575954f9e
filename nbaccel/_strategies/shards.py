"""Describes the parts of a tensor that one rank holds, whatever library divided it."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from nbaccel._runtime import raw
from nbaccel._runtime.communicator import Communicator
from nbaccel._strategies.absent import Absent

Index = tuple[int, ...]

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Block:
    """A rectangular part of a larger tensor, with its first element at `offset`."""

    offset: Index
    values: Tensor


@dataclass(frozen=True, eq=False)
class Shards:
    """This rank's blocks of a tensor that no rank holds whole."""

    shape: Index
    dtype: torch.dtype
    blocks: tuple[Block, ...]
    is_replica: bool = False
    """A lower rank holds the same blocks, so this one need not save them."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A saved tensor, as blocks that map its files. A rank reads only the parts it asks for."""

    shape: Index
    dtype: torch.dtype
    blocks: tuple[Block, ...]
    strides: Sequence[int] | None = None
    device: torch.device = _CPU

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.dtype, (Block((0,) * tensor.ndim, tensor),))

    @torch.no_grad()
    def fill(self, target: Shards) -> None:
        """Copy into each block of `target` its part of this tensor."""
        for wanted in target.blocks:
            for saved in self.blocks:
                destination, source = _overlap(wanted, saved)
                if source.numel():
                    destination.copy_(source)

    def copy_to(self, target: Tensor) -> None:
        """Give a tensor of this shape, or this rank's part of a `DTensor`, these values."""
        if is_dtensor(target):
            self.fill(of_dtensor(target))
        elif not isinstance(target, Absent):
            self.fill(Shards(self.shape, self.dtype, Stored.of(target).blocks))

    def read(self, device: torch.device | None = None) -> Tensor:
        """The whole tensor in memory of its own, laid out as it was when saved."""
        whole = raw.on_huge_pages(torch.empty(self.shape, dtype=self.dtype, device=_CPU))
        if self.strides is not None:
            whole = whole.as_strided(self.shape, self.strides)
        self.copy_to(whole)
        return whole.to(device or self.device)

    def view(self) -> Tensor:
        """The whole tensor for one quick use: it may still map the file."""
        return self.blocks[0].values if len(self.blocks) == 1 else self.read(_CPU)

    def like(self, template: Any) -> Any:
        """This tensor, divided among the ranks as the `DTensor` `template` is."""
        result = torch.empty_like(template, dtype=self.dtype, requires_grad=False)
        self.copy_to(result)
        return result


def _overlap(a: Block, b: Block) -> tuple[Tensor, Tensor]:
    """The views of `a` and of `b` that cover the same elements; empty if there are none."""
    in_a, in_b = [], []
    for at_a, size_a, at_b, size_b in zip(
        a.offset, a.values.shape, b.offset, b.values.shape, strict=True
    ):
        start = max(at_a, at_b)
        stop = max(start, min(at_a + size_a, at_b + size_b))
        in_a.append(slice(start - at_a, stop - at_a))
        in_b.append(slice(start - at_b, stop - at_b))
    return a.values[tuple(in_a)], b.values[tuple(in_b)]


def of_flat_range(shape: Sequence[int], start: int, values: Tensor) -> Shards:
    """Views of `values`, which is `whole.flatten()[start:start + len(values)]`, as blocks."""
    blocks, used = [], 0
    for offset, size in _boxes(tuple(shape), start, start + values.numel()):
        blocks.append(Block(offset, values[used : used + math.prod(size)].view(size)))
        used += math.prod(size)
    return Shards(tuple(shape), values.dtype, tuple(blocks))


def _boxes(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """Cut a range in row-major order into the end of a row, whole rows, and the start of one."""
    if start < stop and not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        first, column = divmod(start, row)
        if column == 0 and (rows := (stop - start) // row):
            yield (first,) + (0,) * len(shape[1:]), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, column + stop - start)
            for offset, size in _boxes(shape[1:], column, end):
                yield (first, *offset), (1, *size)
            start += end - column


def is_dtensor(value: object) -> TypeGuard[Any]:
    # The module is slow to import, and nothing is a DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor` as a view, or any other tensor, detached."""
    detached: Tensor = tensor.detach()
    return detached.to_local() if is_dtensor(detached) else detached


def of_dtensor(tensor: Any) -> Shards:
    """The block of a `DTensor` that is here, as a view. Makes no collective call."""
    from torch.distributed.tensor import Shard

    mesh = tensor.device_mesh
    offset, size, is_replica = [0] * tensor.ndim, list(tensor.shape), False
    axes = enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True))
    # FSDP's cut is strided where it divides what tensor parallelism, a later axis, has cut first.
    for axis, (placement, place) in sorted(axes, key=lambda each: _is_strided(each[1][0])):
        if placement.is_replicate():
            is_replica |= place > 0
        elif type(placement) is Shard or _is_strided(placement):
            # As `torch.chunk` cuts: equal parts rounded up, so the last ones are short or empty.
            part = -(-size[placement.dim] // mesh.size(axis))
            start = min(part * place, size[placement.dim])
            offset[placement.dim] += start
            size[placement.dim] = min(part, size[placement.dim] - start)
        else:
            raise NotImplementedError(f"A DTensor placed as {placement!r} cannot be checkpointed.")
    local = tensor.detach().to_local()
    blocks = (Block(tuple(offset), local),) if local.numel() else ()
    return Shards(tuple(tensor.shape), tensor.dtype, blocks, is_replica)


def _is_strided(placement: object) -> bool:
    return hasattr(placement, "split_factor")


def is_sharded(value: object) -> bool:
    return isinstance(value, Shards) or is_dtensor(value)


@torch.no_grad()
def whole(value: Any, communicator: Communicator) -> Any:
    """A sharded `value` joined in host memory, with every rank's help; any other as it is."""
    if is_dtensor(value):
        joined = value.to(communicator.device).full_tensor()
        return joined.to(_CPU, copy=True)  # It may be a view of a padded buffer, or of `value`.
    if not isinstance(value, Shards):
        return value
    mine = torch.zeros(value.shape, dtype=value.dtype, device=communicator.device)
    Stored(value.shape, value.dtype, () if value.is_replica else value.blocks).copy_to(mine)
    # Each byte is zero on all ranks but one, so this sum is exact for every dtype.
    summed = communicator.all_reduce(mine.view(-1).view(torch.uint8))
    return summed.view(value.dtype).view(value.shape).to(_CPU)


def all_whole(state: dict[str, Any], join: Callable[[Any], Any]) -> dict[str, Any]:
    """A state dict with each value passed through `join`. Tied keys stay tied."""
    distinct = {id(value): value for value in state.values()}
    joined = {number: join(value) for number, value in distinct.items()}
    result = copy.copy(state)
    result.update({key: joined[id(value)] for key, value in state.items()})
    return result
