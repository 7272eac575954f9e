"""Measures a model, and makes a device map for it."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import nn

from nbaccel._bigmodel import placement, quantizing
from nbaccel._bigmodel.budgets import MaxMemory, get_max_memory
from nbaccel._bigmodel.placement import Block, Place
from nbaccel._bigmodel.quantizing import Quantization
from nbaccel._bigmodel.sizes import format_size
from nbaccel._bigmodel.weights import DType, Weight, choose_dtypes, list_weights


def infer_auto_device_map(
    model: nn.Module,
    max_memory: MaxMemory | None = None,
    no_split_module_classes: Collection[str] | None = None,
    dtype: DType | None = None,
    special_dtypes: Mapping[str, DType] | None = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
    *,
    quantization: Quantization | None = None,
) -> dict[str, Place]:
    """A device map that fills the GPUs in order, then the CPU, then the disk.

    Given `max_memory` it touches no device, so it can plan for another machine.

    Example:
        >>> infer_auto_device_map(model, {0: "10GiB", 1: "10GiB", "cpu": "30GiB"})

    Args:
        model: Its weights may be empty.
        max_memory: The budget of each device. By default, what is free, less a margin.
        no_split_module_classes: Names of classes to keep on one device, such as a block with a
            residual connection. By default, those that a transformers model names.
        dtype: The type that the weights will be loaded in.
        special_dtypes: Exceptions to `dtype`, by the name of the weight.
        verbose: Print the size and place of each block.
        clean_result: Give one entry for a module that lies wholly in one place.
        offload_buffers: Whether buffers will be offloaded along with parameters.
        fallback_allocation: Has no effect: a block that fits is always placed.
        quantization: How the weights will be quantised.

    Returns:
        A GPU's index, `"cpu"` or `"disk"` for each module or weight, by name.
    """
    budgets = get_max_memory(max_memory)
    sizes = _sizes(model, no_split_module_classes, dtype, special_dtypes, quantization, budgets)
    placed = placement.place(_blocks(sizes, offload_buffers), budgets)
    if verbose:
        for block, where in placed.items():
            print(f"{', '.join(block.names)}: {format_size(block.size)} on {where}")
    places = {name: where for block, where in placed.items() for name in block.names}
    return placement.shorten(places) if clean_result else places


def get_balanced_memory(
    model: nn.Module,
    max_memory: MaxMemory | None = None,
    no_split_module_classes: Collection[str] | None = None,
    dtype: DType | None = None,
    special_dtypes: Mapping[str, DType] | None = None,
    low_zero: bool = False,
    *,
    quantization: Quantization | None = None,
) -> dict[Place, int]:
    """Budgets with which `infer_auto_device_map` spreads a model evenly over the GPUs.

    Args:
        model: Its weights may be empty.
        max_memory: The most for each device. By default, what is free, less a margin.
        no_split_module_classes: Names of classes to keep on one device.
        dtype: The type that the weights will be loaded in.
        special_dtypes: Exceptions to `dtype`, by the name of the weight.
        low_zero: Let the first GPU take only what the others cannot hold.
        quantization: How the weights will be quantised.

    Returns:
        Bytes by device, to pass as `max_memory`. They are not lowered if the model overflows the
        GPUs.
    """
    budgets = get_max_memory(max_memory)
    sizes = _sizes(model, no_split_module_classes, dtype, special_dtypes, quantization, budgets)
    return placement.balance(_blocks(sizes, False), budgets, spare_first=low_zero)


def compute_module_sizes(
    model: nn.Module,
    dtype: DType | None = None,
    special_dtypes: Mapping[str, DType] | None = None,
    buffers_only: bool = False,
) -> dict[str, int]:
    """Measure each module and weight of a model. A tied weight counts under its first name.

    Args:
        model: Its weights may be empty.
        dtype: The type that the weights will be loaded in. By default, the ones that they have.
        special_dtypes: Exceptions to `dtype`, by the name of the weight.
        buffers_only: Leave the parameters out.

    Returns:
        Bytes by name, where `""` is the whole model.
    """
    totals: Counter[str] = Counter()
    for weight, size in _sizes(model, None, dtype, special_dtypes, None, {}).items():
        if not (buffers_only and weight.is_parameter):
            totals.update(dict.fromkeys(placement.lineage(weight.name), size))
    return totals


def find_tied_parameters(model: nn.Module) -> list[list[str]]:
    """Find the parameters that a model uses in more than one place.

    Args:
        model: Its weights may be empty.

    Returns:
        For each such parameter, its names in sorted order.
    """
    return [sorted(w.names) for w in list_weights(model) if w.is_parameter and len(w.slots) > 1]


def _sizes(
    model: nn.Module,
    no_split: Collection[str] | None,
    dtype: DType | None,
    special: Mapping[str, DType] | None,
    quantization: Quantization | None,
    budgets: Mapping[Place, int],
) -> dict[Weight, int]:
    weights = list_weights(model, no_split)
    dtypes = choose_dtypes(model, weights, dtype, special)
    sizes = {weight: weight.tensor.numel() * dtypes[weight].itemsize for weight in weights}
    if quantization is not None:
        on_gpu = any(isinstance(where, int) for where in budgets)
        for weight, matrix in quantizing.choose(model, weights, quantization).items():
            sizes[weight] = quantizing.size(matrix, quantization, dtypes[weight].itemsize, on_gpu)
    return sizes


def _blocks(sizes: Mapping[Weight, int], offload_buffers: bool) -> list[Block]:
    joined = {slot.block: [slot.block] for weight in sizes for slot in weight.slots}
    for weight in sizes:
        group = joined[weight.slots[0].block]
        for slot in weight.slots[1:]:
            if (other := joined[slot.block]) is not group:
                group += other
                joined.update(dict.fromkeys(other, group))
    members: dict[tuple[str, ...], list[Weight]] = {}
    for weight in sizes:
        members.setdefault(tuple(joined[weight.slots[0].block]), []).append(weight)
    return [
        Block(
            names,
            size=sum(sizes[w] for w in weights),
            pinned=sum(sizes[w] for w in weights if not w.can_be_offloaded(offload_buffers)),
        )
        for names, weights in members.items()
    ]
