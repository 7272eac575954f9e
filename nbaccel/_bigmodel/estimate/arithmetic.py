"""Adds up the bytes on one device for one way of running a model, as pure functions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import Literal

from nbaccel._bigmodel import quantizing
from nbaccel._bigmodel.estimate.inventory import Entry
from nbaccel._bigmodel.estimate.tracing import Trace

Task = Literal["inference", "full", "lora"]
Precision = Literal["fp32", "mixed", "bf16", "int8", "int4"]
Strategy = Literal["single", "split", "ddp", "zero1", "zero2", "zero3", "fsdp"]
Optimizer = Literal["adam", "momentum", "sgd"]

_STATES = {"adam": 2, "momentum": 1, "sgd": 0}
_FULL, _HALF = 4, 2


@dataclass(frozen=True)
class Setup:
    """What all the rows of one estimate have in common."""

    num_devices: int
    capacity: int
    """The bytes of one device."""
    on_gpu: bool
    optimizer: Optimizer
    lora_rank: int


@dataclass(frozen=True)
class Usage:
    """The bytes on each device for one task, precision and strategy."""

    task: Task
    precision: Precision
    strategy: Strategy
    weights: int
    gradients: int
    optimizer: int
    activations: int
    """At their most, or 0 without a sample batch."""
    peak: int
    """The most held at once, with working buffers. Activations are freed as gradients are made."""
    fits: bool


@dataclass(frozen=True)
class _Held:
    """The bytes of one tensor, and of what training adds to it, before any sharding."""

    layer: str
    weight: int
    gradient: int = 0
    can_shard: bool = True


def computes_in_half(precision: Precision, strategy: Strategy) -> bool:
    """Whether the weights that a forward pass sees have 16 bits, as opposed to under autocast."""
    return precision != "fp32" and not (precision == "mixed" and strategy in ("single", "ddp"))


def inference(
    entries: Sequence[Entry], trace: Trace, setup: Setup, precision: Precision, strategy: Strategy
) -> Usage:
    held = _held(entries, setup, "inference", precision, _FULL if precision == "fp32" else _HALF)
    weights = sum(item.weight for item in held)
    if strategy == "split":
        # Whole layers go to each device, so the fullest may have one more than its share.
        layers = _by_layer([(item.layer, item.weight) for item in held])
        rest = max((item.weight for item in held if not item.layer), default=0)
        layer = max((size for name, size in layers.items() if name), default=rest)
        weights = min(weights, max(rest, _share(weights, setup.num_devices) + layer))
    peak = weights + trace.peak() + _dequantized(entries, precision)
    return Usage(
        "inference", precision, strategy, weights, 0, 0, trace.peak(), peak, peak <= setup.capacity
    )


def training(
    entries: Sequence[Entry],
    trace: Trace,
    setup: Setup,
    task: Task,
    precision: Precision,
    strategy: Strategy,
) -> Usage:
    is_zero = strategy.startswith("zero")
    is_half = precision not in ("fp32", "mixed") or (is_zero and precision == "mixed")
    itemsize = _HALF if is_half else _FULL
    held = _held(entries, setup, task, precision, itemsize)
    ranks = setup.num_devices
    weight_parts = ranks if strategy in ("zero3", "fsdp") else 1
    gradient_parts = ranks if strategy in ("zero2", "zero3", "fsdp") else 1
    state_parts = ranks if is_zero or strategy == "fsdp" else 1

    weights = sum(_share(item.weight, weight_parts if item.can_shard else 1) for item in held)
    all_gradients = sum(item.gradient for item in held)
    gradients = _share(all_gradients, gradient_parts)
    updated = _share(all_gradients, state_parts)
    # ZeRO updates an fp32 copy of 16-bit weights.
    has_master = is_zero and is_half and task == "full"
    updated *= _FULL // _HALF if has_master else 1
    optimizer = updated * (_STATES[setup.optimizer] + has_master)

    # DDP keeps its gradients in buckets that last. Otherwise they appear as activations are freed.
    is_gradual = bool(trace.moments) and strategy != "ddp"
    # FSDP gathers weights in 16 bits, as they were traced, but reduces their gradients in fp32.
    widening = _FULL / _HALF if (precision, strategy) == ("mixed", "fsdp") else 1
    share = (widening if task == "full" else 1) / gradient_parts
    passes = trace.peak(share) if is_gradual else gradients + trace.peak()
    passes += _dequantized(entries, precision)
    if weight_parts > 1:
        passes += _gathered(held, 1 / widening)
    step = gradients + (updated if has_master else 0)
    if setup.optimizer == "adam":
        # It takes the root of all second moments at once on a GPU, and of one at a time on a CPU.
        largest = _share(max(item.gradient for item in held), state_parts)
        step += updated if setup.on_gpu or is_zero else 2 * largest
    peak = weights + optimizer + max(passes, step)
    fits = peak <= setup.capacity
    return Usage(task, precision, strategy, weights, gradients, optimizer, trace.peak(), peak, fits)


def _held(
    entries: Sequence[Entry], setup: Setup, task: Task, precision: Precision, itemsize: int
) -> list[_Held]:
    held = []
    for entry in entries:
        size, matrix = entry.count * (entry.fixed_itemsize or itemsize), entry.matrix
        if matrix and (precision == "int8" or precision == "int4") and matrix.can_take(precision):
            size = quantizing.size(matrix, precision, itemsize, setup.on_gpu)
        gradient = size if task == "full" and entry.is_trained else 0
        held.append(_Held(entry.layer, size, gradient, entry.is_parameter))
        if matrix and task == "lora":
            adapters = (setup.lora_rank * side * _FULL for side in matrix)
            held += [_Held(entry.layer, size, size) for size in adapters]
    return held


def _gathered(held: Sequence[_Held], scale: float) -> int:
    """What lies outside the layers, the layer in use and the next, and one layer's gradients."""
    weights = _by_layer([(item.layer, item.weight) for item in held if item.can_shard])
    gradients = _by_layer([(item.layer, item.gradient) for item in held])
    outside = weights.pop("", 0)
    return int(scale * (outside + sum(nlargest(2, weights.values())))) + max(gradients.values())


def _dequantized(entries: Sequence[Entry], precision: Precision) -> int:
    """One quantised layer at a time is expanded to be used."""
    counts = (entry.count for entry in entries if entry.matrix and precision in ("int8", "int4"))
    return max(counts, default=0) * _HALF


def _by_layer(sizes: Sequence[tuple[str, int]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for layer, size in sizes:
        totals[layer] += size
    return totals


def _share(size: int, parts: int) -> int:
    return -(-size // parts)
