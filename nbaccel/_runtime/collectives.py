"""Gathers, reduces, pads and broadcasts nested values, once the ranks agree that they can."""

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbaccel._runtime import nested
from nbaccel._runtime.communicator import Communicator, ReduceOp
from nbaccel._runtime.topology import on_machine
from nbaccel.errors import ConfigError


class TensorSpec(NamedTuple):
    """What the other ranks are told of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    requires_grad: bool
    is_number: bool

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1


def spec_of(value: Any, device: torch.device) -> TensorSpec:
    tensor = _as_tensor(value)
    is_number = not isinstance(value, Tensor | np.ndarray | np.generic)
    place = tensor.device if isinstance(value, Tensor) else device
    return TensorSpec(
        tuple(tensor.shape), tensor.dtype, place.type, tensor.requires_grad, is_number
    )


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")


def refuse(call: str, path: str, problem: str, rows: Iterable[object]) -> ConfigError:
    lines = [f"  rank {rank}{on_machine(rank)}  {row}" for rank, row in enumerate(rows)]
    subject = "the ranks' values" if path == "value" else path
    return ConfigError("\n".join([f"{call} cannot combine {subject}: {problem}", *lines]))


def require_same_paths(call: str, told: Sequence[dict[str, Any]]) -> None:
    if any(paths.keys() != told[0].keys() for paths in told):
        listed = (", ".join(paths) or "nothing" for paths in told)
        raise refuse(call, "value", "they are nested differently.", listed)


def _combine(
    communicator: Communicator,
    call: str,
    value: Any,
    combine: Callable[[str, Any, list[TensorSpec]], Tensor],
) -> Any:
    """`value`, with `combine(path, leaf, each rank's spec)` in place of each leaf but `None`."""
    leaves = nested.by_path(value)
    mine = {path: leaf for path, leaf in leaves.items() if leaf is not None}
    for path, leaf in mine.items():
        if not isinstance(leaf, Tensor | np.ndarray | np.bool_ | numbers.Complex):
            raise TypeError(
                f"{call} takes tensors and numbers, and {path} is a {type(leaf).__name__}. "
                "gather_object() and broadcast_object_list() take anything that pickles."
            )
    told = communicator.exchange(
        call, {path: spec_of(leaf, communicator.device) for path, leaf in mine.items()}
    )
    require_same_paths(call, told)
    # In rank 0's order, since dicts may have been filled in different ones.
    done = {path: combine(path, mine[path], [each[path] for each in told]) for path in told[0]}
    return nested.with_leaves(value, map(done.get, leaves))


def _agreed(
    call: str, path: str, specs: Sequence[TensorSpec], shapes: set[tuple[int, ...]], rule: str
) -> torch.dtype:
    """The dtype of the result. Only Python's numbers are converted, as torch would."""
    dtypes = {spec.dtype for spec in specs if not spec.is_number}
    if len(shapes) > 1 or len(dtypes) > 1:
        problem = rule if len(shapes) > 1 else "their dtypes differ."
        raise refuse(call, path, problem, (f"shape {s.shape}, {s.dtype}" for s in specs))
    return functools.reduce(torch.promote_types, dict.fromkeys(spec.dtype for spec in specs))


def _placed(communicator: Communicator, leaf: Any, specs: Sequence[TensorSpec]) -> Tensor:
    """`leaf` as a tensor on the same kind of device as the other ranks'."""
    if isinstance(leaf, Tensor) and len({spec.device_type for spec in specs}) == 1:
        return leaf
    return _as_tensor(leaf).to(communicator.device)


def gather(communicator: Communicator, value: Any, differentiable: bool = False) -> Any:
    def combine(path: str, leaf: Any, specs: list[TensorSpec]) -> Tensor:
        return gather_rows(communicator, "gather()", path, leaf, specs, differentiable)

    return _combine(communicator, "gather()", value, combine)


def row_type(
    call: str, path: str, specs: Sequence[TensorSpec]
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of one row of the ranks' tensors. Empty ones have no say."""
    filled = [spec for spec in specs if spec.rows] or [max(specs, key=lambda s: len(s.shape))]
    rule = "their shapes may differ only in the first dimension. See pad_across_processes()."
    try:
        dtype = _agreed(call, path, filled, {spec.shape[1:] for spec in filled}, rule)
    except ConfigError:
        _agreed(call, path, specs, {spec.shape[1:] for spec in filled}, rule)  # Lists every rank.
        raise
    return filled[0].shape[1:], dtype


def gather_rows(
    communicator: Communicator,
    call: str,
    path: str,
    leaf: Any,
    specs: Sequence[TensorSpec],
    differentiable: bool = False,
) -> Tensor:
    """Every rank's `leaf`, joined along the first dimension."""
    row, dtype = row_type(call, path, specs)
    counts = [spec.rows for spec in specs]
    mine = _placed(communicator, leaf, specs).to(dtype)
    mine = mine.reshape(counts[communicator.topology.rank], *row)
    if not (differentiable and any(spec.requires_grad for spec in specs)):
        return _concatenated(communicator, mine.detach(), counts)
    # Every rank has to take part in the backward pass.
    mine = mine if mine.requires_grad else mine.detach().requires_grad_()
    gathered: Tensor = _Gather.apply(mine, communicator, counts)  # type: ignore[no-untyped-call]
    return gathered


def _concatenated(communicator: Communicator, mine: Tensor, counts: Sequence[int]) -> Tensor:
    if missing := max(counts) - len(mine):
        mine = torch.cat([mine, mine.new_zeros(missing, *mine.shape[1:])])
    stacked = communicator.all_gather(mine)
    if len(set(counts)) == 1:
        return stacked.flatten(0, 1)
    return torch.cat([rows[:count] for rows, count in zip(stacked, counts, strict=True)])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, communicator: Communicator, counts: list[int]) -> Tensor:
        ctx.communicator, ctx.counts = communicator, counts
        return _concatenated(communicator, mine, counts).clone()  # A view could not be edited.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A sum over the ranks' losses, which the average of their gradients then makes a mean.
        total = ctx.communicator.all_reduce(gradient)
        return total.split(ctx.counts)[ctx.communicator.topology.rank], None, None


_REDUCTIONS: dict[str, ReduceOp] = {"sum": "sum", "mean": "sum", "max": "max", "min": "min"}


def reduce(communicator: Communicator, value: Any, reduction: str, scale: float = 1.0) -> Any:
    if reduction == "none":
        return nested.apply(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, value)
    if reduction not in _REDUCTIONS:
        raise ConfigError(f"reduction={reduction!r} is not one of {', '.join(_REDUCTIONS)}, none.")
    call = f"reduce({reduction!r})"

    def combine(path: str, leaf: Any, specs: list[TensorSpec]) -> Tensor:
        dtype = _agreed(call, path, specs, {s.shape for s in specs}, "their shapes differ.")
        op = _REDUCTIONS[reduction]
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        # Narrow integers would wrap around, and halves overflow before they are divided.
        wide = torch.int64 if is_whole else torch.promote_types(dtype, torch.float32)
        result = communicator.all_reduce(_placed(communicator, leaf, specs).to(wide), op)
        if reduction == "mean":
            result = result / len(specs)
        if not is_whole or op != "sum":
            result = result.to(dtype)
        return result if scale == 1 else result * scale

    return _combine(communicator, call, value, combine)


def broadcast(communicator: Communicator, value: Any, source: int = 0) -> Any:
    """The tensors of rank `source`, also copied into those of `value`."""
    require_rank(communicator, source)
    call = f"broadcast(from_process={source})"

    def combine(path: str, leaf: Any, specs: list[TensorSpec]) -> Tensor:
        dtype = _agreed(call, path, specs, {s.shape for s in specs}, "their shapes differ.")
        result = communicator.broadcast(_placed(communicator, leaf, specs).to(dtype), source)
        if not isinstance(leaf, Tensor):
            return result
        if communicator.topology.rank != source:
            leaf.detach().copy_(result)
        return leaf

    return _combine(communicator, call, value, combine)


def require_rank(communicator: Communicator, rank: int) -> None:
    if rank not in range(size := communicator.topology.world_size):
        raise ConfigError(f"from_process={rank!r} is not a rank: they run from 0 to {size - 1}.")


def pad(communicator: Communicator, value: Any, dim: int, fill: float, first: bool) -> Any:
    call = "pad_across_processes()"

    def combine(path: str, leaf: Any, specs: list[TensorSpec]) -> Any:
        if len({len(spec.shape) for spec in specs}) > 1:
            problem = "they have different numbers of dimensions."
            raise refuse(call, path, problem, (f"shape {spec.shape}" for spec in specs))
        if not -len(specs[0].shape) <= dim < len(specs[0].shape):
            return leaf
        tensor = _as_tensor(leaf)
        shape = list(tensor.shape)
        shape[dim] = max(spec.shape[dim] for spec in specs) - shape[dim]
        filler = tensor.new_full(shape, fill)
        return torch.cat([filler, tensor] if first else [tensor, filler], dim)

    return _combine(communicator, call, value, combine)


def gather_object(communicator: Communicator, value: Any) -> list[Any]:
    """The ranks' lists joined into one. Anything else counts as a list of one."""
    told = communicator.exchange("gather_object()", nested.on_host(value))
    return [item for each in told for item in (each if type(each) in (list, tuple) else [each])]
