"""The bytes on the fullest rank of a mesh, and the simplest mesh that fits, as pure functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nbaccel._bigmodel.estimate import arithmetic
from nbaccel._bigmodel.estimate.arithmetic import Precision, Setup, Task, Usage
from nbaccel._bigmodel.estimate.inventory import Entry
from nbaccel._bigmodel.estimate.tracing import Trace
from nbaccel._config.mesh_shape import MICROBATCHES_PER_STAGE, MeshShape, shapes_of


@dataclass(frozen=True)
class MeshUsage:
    """The most that any device of one mesh holds, for one task and precision."""

    task: Task
    precision: Precision
    sizes: dict[str, int]
    """The arguments of its `ParallelismConfig`."""
    peak: int
    fits: bool


@dataclass(frozen=True)
class Workload:
    """What a mesh has to divide."""

    entries: Sequence[Entry]
    heads: Sequence[int]
    """The numbers of query heads and of key heads, if they are known."""
    rows: int
    tokens: int
    """In each row, or 0 if the batch is not known to be one of sequences."""

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(entry.layer for entry in self.entries if entry.layer))

    def allows(self, shape: MeshShape, precision: Precision) -> bool:
        if precision in ("int8", "int4") and shape.tp * shape.pp > 1:
            return False
        has_plan = any(entry.is_divided for entry in self.entries)
        if shape.tp > 1 and (not has_plan or any(count % shape.tp for count in self.heads)):
            return False
        if shape.cp > 1 and not (self.heads and self.tokens):
            return False
        if shape.cp > 1 and (self.heads[0] % (shape.cp * shape.tp) or self.tokens % shape.cp):
            return False
        return shape.pp <= max(len(self.layers), 1)


Traces = Callable[[arithmetic.Strategy], Trace]


def usage(
    work: Workload, traces: Traces, setup: Setup, task: Task, precision: Precision, shape: MeshShape
) -> MeshUsage:
    """An upper bound: the first stage is counted with all that lies outside the layers, and
    tensor parallelism is taken to leave the activations as they are.
    """
    layers = work.layers
    kept = {"", *layers[: math.ceil(len(layers) / shape.pp)]}
    entries = [
        replace(entry, count=math.ceil(entry.count / shape.tp)) if entry.is_divided else entry
        for entry in work.entries
        if entry.layer in kept
    ]
    share = sum(entry.count for entry in entries) / sum(entry.count for entry in work.entries)
    shards = shape.dp_shard * shape.cp
    strategy: arithmetic.Strategy = "fsdp" if shape.dp * shape.cp > 1 else "single"
    strategy = "ddp" if shape.only_replicates else strategy
    moments, parts = traces(strategy).moments, shape.cp
    if shape.pp > 1 and moments:
        # Gradients stay from one microbatch to the next.
        moments = ((max(a for a, _ in moments), max(g for _, g in moments)),)
        parts *= min(work.rows, MICROBATCHES_PER_STAGE * shape.pp)
    trace = Trace(tuple((a // parts, int(g * share)) for a, g in moments))

    def among(ranks: int) -> Usage:
        shared = replace(setup, num_devices=ranks)
        return arithmetic.training(entries, trace, shared, task, precision, strategy)

    peak = among(shards).peak
    if shape.pp > 1 and strategy == "fsdp":  # A stage stays gathered through a step.
        peak += among(1).weights + among(1).gradients
    return MeshUsage(task, precision, shape.arguments(), peak, peak <= setup.capacity)


def simplest(
    work: Workload, traces: Traces, setup: Setup, task: Task, precision: Precision
) -> MeshUsage:
    """Or the smallest, if none fits. A pipeline comes last, since it changes the loop most."""

    def complexity(shape: MeshShape) -> tuple[int, ...]:
        kinds = sum(size > 1 for size in (shape.pp, shape.cp, shape.tp))
        is_hybrid = min(shape.dp_replicate, shape.dp_shard) > 1
        return kinds, shape.pp, shape.cp, shape.tp, is_hybrid, shape.dp_shard

    shapes = [shape for shape in shapes_of(setup.num_devices) if work.allows(shape, precision)]
    tried = []
    for shape in sorted(shapes, key=complexity):
        tried.append(usage(work, traces, setup, task, precision, shape))
        if tried[-1].fits:
            return tried[-1]
    return min(tried, key=lambda each: each.peak)
