"""The collectives that need no `Accelerator` at hand. Every rank must make the same calls."""

import os
from collections.abc import Iterable
from typing import Any, BinaryIO

import torch
from torch import nn

from nbaccel._engine import seeding
from nbaccel._runtime import collectives, nested, topology, torch_compat, wrappers
from nbaccel._strategies.registry import communicator
from nbaccel.errors import ConfigError


def gather(tensor: Any, *, with_grad: bool = False) -> Any:
    """Join the ranks' tensors along the first dimension. Every rank must call it.

    Args:
        tensor: A tensor, array or number, or a nested list, tuple or dict of them. The first
            dimension may differ between ranks, and a scalar counts as one row.
        with_grad: Let gradients flow back to each rank's part.

    Returns:
        The same structure on every rank, each tensor holding the ranks' rows in rank order.
    """
    return collectives.gather(communicator(), tensor, with_grad)


def gather_object(object: Any) -> list[Any]:
    """Join the ranks' lists of anything that pickles. Every rank must call it.

    Args:
        object: A list or a tuple. Anything else counts as a list of one.

    Returns:
        One list with all ranks' items in rank order. Tensors among them are on the CPU.

    Example:
        >>> gather_object([f"from rank {accelerator.process_index}"])
        ['from rank 0', 'from rank 1']
    """
    return collectives.gather_object(communicator(), object)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Combine tensors across the ranks, element by element. Every rank must call it.

    Args:
        tensor: A tensor, array or number, or a nested list, tuple or dict of them, with the same
            shapes on every rank. It is not changed.
        reduction: `"mean"`, `"sum"`, `"max"`, `"min"` or `"none"`. As in Accelerate, the default
            differs from that of `Accelerator.reduce`.
        scale: A factor for the combined values.

    Returns:
        The same structure, with the same tensors on every rank.
    """
    return collectives.reduce(communicator(), tensor, reduction, scale)


def pad_across_processes(
    tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
) -> Any:
    """Pad tensors to the largest size that any rank has. Every rank must call it.

    Args:
        tensor: A tensor, or a nested list, tuple or dict of tensors.
        dim: The dimension to pad. A tensor that lacks it is left as it is.
        pad_index: The value to pad with.
        pad_first: Pad at the start, not at the end.

    Returns:
        The same structure, with this rank's padded tensors.
    """
    return collectives.pad(communicator(), tensor, dim, pad_index, pad_first)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Fill tensors, in place, with one rank's values. Every rank must call it.

    Args:
        tensor: A tensor, or a nested list, tuple or dict of them, with the same shapes on every
            rank. Numbers and arrays are not changed, and come back as tensors.
        from_process: The rank whose values all get.

    Returns:
        The same structure, with the values of `from_process`.
    """
    return collectives.broadcast(communicator(), tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Fill a list, in place, with one rank's items. Every rank must call it.

    Args:
        object_list: On `from_process`, anything that pickles. Elsewhere a list of any length.
        from_process: The rank whose items all get. Its tensors arrive on the CPU.

    Returns:
        `object_list`.

    Example:
        >>> (run_name,) = broadcast_object_list([time.strftime("%H%M%S")])
    """
    ranks = communicator()
    collectives.require_rank(ranks, from_process)
    if ranks.topology.rank == from_process:
        ranks.share("broadcast_object_list()", nested.on_host(object_list), from_process)
    else:
        object_list[:] = ranks.share("broadcast_object_list()", [], from_process)
    return object_list


def wait_for_everyone() -> None:
    """Wait until all ranks have come this far. Every rank must call it."""
    communicator().barrier()


def synchronize_rng_states(
    rng_types: Iterable[str], generator: torch.Generator | None = None
) -> None:
    """Give all ranks the state of rank 0's random generators. Every rank must call it.

    Args:
        rng_types: Which ones: `"torch"`, `"python"`, `"numpy"`, a device type such as `"cuda"`, or
            `"generator"`.
        generator: The one that `"generator"` stands for.
    """
    names = seeding.checked(rng_types)
    if "generator" in names and generator is None:
        raise ConfigError('rng_types has "generator", so pass the `generator` to synchronize.')
    seeding.synchronize(communicator(), names, generator)


def synchronize_rng_state(rng_type: str, generator: torch.Generator | None = None) -> None:
    """`synchronize_rng_states` for one generator. Every rank must call it.

    Args:
        rng_type: Which one, such as `"torch"`.
        generator: The one that `"generator"` stands for.
    """
    synchronize_rng_states([rng_type], generator)


def save(
    obj: Any,
    f: str | os.PathLike[str] | BinaryIO,
    save_on_each_node: bool = False,
    safe_serialization: bool = False,
) -> None:
    """Write an object to a file on rank 0, as `Accelerator.save` does. No rank waits.

    Args:
        obj: What `torch.save` takes.
        f: A path or an open binary file.
        save_on_each_node: Write on the first rank of each machine.
        safe_serialization: Write safetensors, for which `obj` must be a dict of tensors.
    """
    from nbaccel._checkpoint import export

    me = topology.current()
    if (me.local_rank if save_on_each_node else me.rank) == 0:
        export.save(obj, f, safe=safe_serialization)


def is_compiled_module(module: nn.Module) -> bool:
    """Tell whether a model is the wrapper that `torch.compile` returns.

    Args:
        module: A model. `prepare` compiles in place, and makes no such wrapper.

    Returns:
        Whether the model itself is inside it.
    """
    return torch_compat.uncompiled(module) is not module


def extract_model_from_parallel(
    model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
) -> Any:
    """A model without the wrappers of `prepare` and of DDP. Any rank may call it alone.

    Args:
        model: One that has no wrapper comes back as it is.
        keep_fp32_wrapper: Has no effect: the result never has mixed precision of its own.
        keep_torch_compile: Keep the wrapper that your own `torch.compile` put around it.

    Returns:
        The model inside, which shares its parameters with `model`.
    """
    return wrappers.unwrap(model, keep_compiled=keep_torch_compile)
