"""Estimates each way of running a model, against the devices of this machine."""

import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import nn

from nbaccel._bigmodel.estimate import arithmetic, inventory, meshes, sources
from nbaccel._bigmodel.estimate.arithmetic import Optimizer, Precision, Setup, Strategy, Task, Usage
from nbaccel._bigmodel.estimate.inventory import Entry
from nbaccel._bigmodel.estimate.report import MemoryEstimate
from nbaccel._bigmodel.estimate.tracing import Trace, trace
from nbaccel._bigmodel.sizes import parse_size
from nbaccel._config.mesh_shape import MeshShape
from nbaccel._runtime import devices, nested
from nbaccel._runtime.capacity import available_memory
from nbaccel.errors import ConfigError

_PRECISIONS: dict[Task, tuple[Precision, ...]] = {
    "inference": ("fp32", "bf16", "int8", "int4"),
    "full": ("fp32", "mixed", "bf16"),
    "lora": ("fp32", "mixed", "bf16", "int8", "int4"),
}


def estimate_memory(
    model: nn.Module | str | os.PathLike[str],
    batch: Any = None,
    *,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    num_devices: int | None = None,
    device_memory: int | str | None = None,
    optimizer: Optimizer = "adam",
    lora_rank: int = 8,
    parallelism_config: Any = None,
) -> MemoryEstimate:
    """The memory that `model` needs on each device, to run and to train. It loads no weights.

    Example:
        >>> estimate_memory("openai-community/gpt2", batch_size=8, sequence_length=512)

    Args:
        model: A model, which may be empty; or a hub name, a folder or a safetensors file.
        batch: One device's batch, for counting activations: a tensor, a tuple of arguments or a
            dict of keyword arguments. Only its shapes and types are used.
        batch_size: With `sequence_length`, stands for the `batch` of a model that reads text.
        sequence_length: The tokens in each sample.
        num_devices: By default, the number of GPUs found, or 1.
        device_memory: The size of each, such as `"16GiB"`. By default that of the smallest GPU
            found; without one, the free memory of the machine, divided among the devices.
        optimizer: `"adam"` (also for AdamW), `"momentum"` (SGD with it) or `"sgd"`.
        lora_rank: The rank of the adapters on each linear layer.
        parallelism_config: A mesh to estimate, in place of the simplest one that fits.

    Returns:
        The bytes for each task, precision and strategy, which display as tables.
    """
    _require_counts(
        batch_size=batch_size,
        sequence_length=sequence_length,
        num_devices=num_devices,
        lora_rank=lora_rank,
    )
    if optimizer not in get_args(Optimizer):
        raise ConfigError(f"optimizer is {optimizer!r}. It must be 'adam', 'momentum' or 'sgd'.")
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise ConfigError(f"Expected a model, a hub name or a path, not a {type(model).__name__}.")
    found = model if isinstance(model, nn.Module) else sources.find(model)
    batches = batch, batch
    if sequence_length is not None and batch is None:
        batches = sources.token_batches(found, batch_size or 1, sequence_length)
    elif sequence_length is not None or batch_size is not None:
        raise ConfigError("Give either a sample batch, or a batch size with a sequence length.")

    name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    if isinstance(found, nn.Module):
        entries = inventory.of_model(found)
    elif batch is None:
        entries = inventory.of_checkpoint(found)
    else:
        raise ConfigError(f"{name} has weights but no code to run a batch. Pass the model itself.")
    parameters = sum(entry.count for entry in entries if entry.is_parameter)
    if not parameters:
        raise ConfigError(f"{name} has no parameters.")
    shape = None
    if parallelism_config is not None:
        shape = MeshShape(*(getattr(parallelism_config, f"{n}_size") for n in MeshShape._fields))
        num_devices = num_devices or (math.prod(shape) if min(shape) > 0 else None)
    device, count, capacity = _devices(num_devices, device_memory)
    setup = Setup(count, capacity, device != "CPU", optimizer, lora_rank)
    traces = _traces(found, batches, setup)
    rows = (*_rows(traces, entries, setup),)
    work = _workload(found, batches[1], entries)
    on_meshes = (*_meshes(work, traces, rows, setup, shape and shape.fitted(count)),)
    return MemoryEstimate(name, parameters, device, setup, rows, on_meshes)


_Traces = Callable[[Task, Precision, Strategy], Trace]


def _workload(model: Any, batch: Any, entries: list[Entry]) -> meshes.Workload:
    config = getattr(model, "config", None)
    counts = (getattr(config, f"num_{kind}_heads", None) for kind in ("attention", "key_value"))
    first = next((tensor for tensor in nested.tensors(batch) if tensor.ndim), torch.empty(1))
    is_text = first.ndim == 2 and not first.is_floating_point()
    heads = [count for count in counts if isinstance(count, int)]
    return meshes.Workload(entries, heads, len(first), first.shape[1] if is_text else 0)


def _meshes(
    work: meshes.Workload,
    traces: _Traces,
    rows: tuple[Usage, ...],
    setup: Setup,
    shape: MeshShape | None,
) -> Iterator[meshes.MeshUsage]:
    if shape is not None and not work.allows(shape, "fp32"):
        raise ConfigError(
            f"A mesh with {shape} does not suit this model and batch. tp_size needs a plan that "
            "the model declares, cp_size a sequence_length, and pp_size as many layers."
        )
    for row in (row for row in rows if row.strategy == "ddp"):
        given = work, partial(traces, row.task, row.precision), setup, row.task, row.precision
        if shape is None:
            yield meshes.simplest(*given)
        elif work.allows(shape, row.precision):
            yield meshes.usage(*given, shape)


def _traces(model: Any, batches: tuple[Any, Any], setup: Setup) -> _Traces:
    @cache
    def traced(task: Task, half: bool, autocast: bool) -> Trace:
        train = task != "inference"
        if (batch := batches[train]) is None:
            return Trace()
        dtype = torch.bfloat16 if half else torch.float32
        rank = setup.lora_rank if task == "lora" else None
        return trace(model, batch, dtype, train=train, autocast=autocast, lora_rank=rank)

    def of(task: Task, precision: Precision, strategy: Strategy) -> Trace:
        half = arithmetic.computes_in_half(precision, strategy)
        return traced(task, half, precision == "mixed" and not half)

    return of


def _rows(traces: _Traces, entries: list[Entry], setup: Setup) -> Iterator[Usage]:
    matrices = [entry.matrix for entry in entries if entry.matrix]
    for task, precisions in _PRECISIONS.items():
        for precision in precisions:
            is_quantized = precision in ("int8", "int4")
            if (task == "lora" or is_quantized) and not matrices:
                continue
            if precision == "int4" and not any(matrix.can_take("int4") for matrix in matrices):
                continue
            for strategy in _strategies(task, is_quantized, setup.num_devices):
                memory = traces(task, precision, strategy)
                if task == "inference":
                    yield arithmetic.inference(entries, memory, setup, precision, strategy)
                else:
                    yield arithmetic.training(entries, memory, setup, task, precision, strategy)


def _strategies(task: Task, is_quantized: bool, num_devices: int) -> tuple[Strategy, ...]:
    if num_devices == 1:
        return ("single",)
    if task == "inference":
        return ("single", "split")
    if is_quantized:
        return ("single", "ddp", "fsdp")
    return ("single", "ddp", "zero1", "zero2", "zero3", "fsdp")


def _devices(count: int | None, memory: int | str | None) -> tuple[str, int, int]:
    """The name, the number and the size of the devices to compare with."""
    found = devices.detect()
    count = count or len(found.indices) or 1
    if memory is not None:
        return "GPU", count, parse_size(memory, "device_memory")
    if found.type in ("cpu", "mps"):
        return found.type.upper(), count, available_memory() // count
    gpus = map(torch.get_device_module(found.type).get_device_properties, found.indices)
    smallest = min(gpus, key=lambda gpu: gpu.total_memory)
    return smallest.name, count, smallest.total_memory


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise ConfigError(f"{name} is {count!r}. It must be a whole number, 1 or more.")
