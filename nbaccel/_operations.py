"""The collectives that need no `Accelerator` at hand. Every rank must make the same calls."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nbaccel._engine import seeding
from nbaccel._runtime import collectives, nested, wrappers
from nbaccel._strategies.registry import communicator
from nbaccel.errors import ConfigError


def gather(tensor: Any, *, with_grad: bool = False) -> Any:
    """See `Accelerator.gather`."""
    return collectives.gather(communicator(), tensor, with_grad)


def gather_object(object: Any) -> list[Any]:
    """The ranks' lists of anything that pickles, joined. Another object counts as a list of one."""
    return collectives.gather_object(communicator(), object)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """See `Accelerator.reduce`. As in Accelerate, this one takes the mean by default."""
    return collectives.reduce(communicator(), tensor, reduction, scale)


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
) -> Any:
    """See `Accelerator.pad_across_processes`."""
    return collectives.pad(communicator(), tensor, dim, pad_index, pad_first)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Fill the tensors in `tensor` with the values of rank `from_process`, and return them."""
    return collectives.broadcast(communicator(), tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Fill `object_list` with the items that rank `from_process` has in it, and return it."""
    line = communicator()
    collectives.require_rank(line, from_process)
    if line.topology.rank == from_process:
        line.share("broadcast_object_list()", nested.on_host(object_list), from_process)
    else:
        object_list[:] = line.share("broadcast_object_list()", [], from_process)
    return object_list


def wait_for_everyone() -> None:
    """Return once every rank has called this."""
    communicator().barrier()


def synchronize_rng_states(
    rng_types: Iterable[str], generator: torch.Generator | None = None
) -> None:
    """Give every rank the state that rank 0 has in each of `rng_types`, such as `"torch"`."""
    names = seeding.checked(rng_types)
    if "generator" in names and generator is None:
        raise ConfigError('rng_types has "generator", so pass the `generator` to synchronize.')
    seeding.synchronize(communicator(), names, generator)


def extract_model_from_parallel(
    model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
) -> Any:
    """See `Accelerator.unwrap_model`."""
    return wrappers.unwrap(model, keep_compiled=keep_torch_compile)
