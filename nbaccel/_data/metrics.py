"""Gathers a value from each rank into what one process would have had: each sample once."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbaccel._data import loops, rows
from nbaccel._data.loops import Step
from nbaccel._runtime import collectives, nested
from nbaccel._runtime.communicator import Communicator

_CALL = "gather_for_metrics()"
_IN_LOOP = (
    "gather_for_metrics() cannot remove the padding of this last batch from {}, which does not "
    "have one entry for each sample, so some samples count twice in it. Gather a value for each "
    "sample, and take means afterwards."
)
_AFTER_LOOP = (
    "gather_for_metrics() cannot tell which entries of {} come from the padding of a loader's last "
    "batch, so some samples may count twice. Call it inside the loop, or straight after it with "
    "one entry for each sample. For a value that comes from no loader, use gather()."
)


class Layout(NamedTuple):
    """The batches that one rank's value is expected to cover."""

    steps: list[tuple[int | None, int]]
    """The size and the padding of each."""
    interleaved: bool = False

    @property
    def size(self) -> int | None:
        sizes = [size for size, _ in self.steps if size is not None]
        return sum(sizes) if len(sizes) == len(self.steps) else None


def kept_rows(layouts: Sequence[Layout], counts: Sequence[int | None]) -> list[int] | None:
    """Which of the ranks' joined rows are real samples, in the loader's order.

    `None` if the ranks' `counts` of rows are not one for each sample.
    """
    keyed: list[tuple[int, int]] = []
    row = 0
    for layout, count in zip(layouts, counts, strict=True):
        steps = layout.steps
        if len(steps) == 1 and layout.size is None and count is not None:
            steps = [(count, count * steps[0][1])]
        elif count is None or layout.size != count:
            return None
        first = row
        for number, (size, padding) in enumerate(steps):
            real = range(row, row + (size or 0) - padding)
            keyed.extend((r - first if layout.interleaved else number, r) for r in real)
            row += size or 0
    return [row for _, row in sorted(keyed)]


def gather_for_metrics(communicator: Communicator, value: Any, as_objects: bool = False) -> Any:
    here = loops.here()
    loop = here.current or here.completed
    # After a loop, a value may cover all of it.
    steps = [] if loop is None else loop.steps[-1:] if here.current else loop.steps
    layout = Layout([step[:2] for step in steps], bool(loop and loop.interleaved))
    ranks = (steps[-1] if here.current else Step()).ranks
    if loop is not None:
        loop.was_gathered = True

    def is_leaf(part: Any) -> bool:
        is_list = isinstance(part, list) and (as_objects or id(part) in proven)
        return is_list or rows.lists_samples(part, size)

    def described() -> dict[str, Any]:
        # Tensors go by the device's own route, which needs every rank.
        return {
            path: collectives.spec_of(leaf, communicator.device)
            if isinstance(leaf, Tensor) and ranks is None
            else nested.on_host(leaf)
            for path, leaf in nested.by_path(value, is_leaf).items()
        }

    size = layout.size if here.current else None
    proven: set[int] = set()
    exchange = partial(communicator.exchange, _CALL)
    if ranks is not None:
        exchange = partial(communicator.exchange_among, ranks)
    layouts, told = zip(*exchange((layout, described())), strict=True)
    if any(each.keys() != told[0].keys() for each in told):
        # A list of samples can look like a batch's fields by chance, and another rank's shows it.
        lists = nested.by_path(value, lambda part: isinstance(part, list))
        proven.update(id(part) for path, part in lists.items() if any(path in t for t in told))
        told = tuple(exchange(described()))
    collectives.require_same_paths(_CALL, told)
    leaves = nested.by_path(value, is_leaf)
    done, doubtful = {}, []
    for path in told[0]:
        parts = [each[path] for each in told]
        joined, counts = _joined(communicator, path, leaves[path], parts)
        done[path], is_exact = _trimmed(joined, counts, layouts, here.current is not None)
        if not here.current and len(layouts) > 1:
            # It may come from a loop before the last.
            own = counts[communicator.topology.rank]
            removed = sum(step.padding for step in steps) if own == layout.size else 0
            is_exact &= not own or here.ungathered.get(own, removed) == removed
        if not is_exact:
            doubtful.append(path)
    if doubtful:
        more = f" and {len(doubtful) - 3} more" if len(doubtful) > 3 else ""
        message = _IN_LOOP if here.current else _AFTER_LOOP
        warnings.warn(message.format(", ".join(doubtful[:3]) + more), stacklevel=3)
    return nested.with_leaves(value, map(done.get, leaves), is_leaf)


def _joined(
    communicator: Communicator, path: str, leaf: Any, parts: list[Any]
) -> tuple[Any, list[int | None]]:
    """The ranks' values end to end, and how many rows each had."""
    kinds = [_kind(part) for part in parts]
    if len(set(kinds)) > 1:
        raise collectives.refuse(_CALL, path, "they are of different kinds.", kinds)
    if isinstance(parts[0], collectives.TensorSpec):
        counts = [spec.rows if spec.shape else None for spec in parts]
        return collectives.gather_rows(communicator, _CALL, path, leaf, parts), counts
    counts = [rows.length(part) for part in parts]
    if isinstance(leaf, Tensor):
        specs = [collectives.spec_of(part, communicator.device) for part in parts]
        row, dtype = collectives.row_type(_CALL, path, specs)
        shaped = [p.to(dtype).reshape(s.rows, *row) for p, s in zip(parts, specs, strict=True)]
        return torch.cat(shaped).to(leaf.device), counts
    if None in counts:
        return None if all(part is None for part in parts) else parts, counts
    if isinstance(leaf, np.ndarray) and len({part.shape[1:] for part in parts}) > 1:
        shapes = (f"shape {part.shape}" for part in parts)
        raise collectives.refuse(_CALL, path, "they differ beyond the first dimension.", shapes)
    return rows.concatenate(parts), counts


def _kind(part: Any) -> str:
    if isinstance(part, collectives.TensorSpec | Tensor):
        return "a tensor"
    if rows.length(part) is None:
        return "a single object"
    return "an array" if isinstance(part, np.ndarray) else "a sequence"


def _trimmed(
    joined: Any, counts: list[int | None], layouts: Sequence[Layout], in_loop: bool
) -> tuple[Any, bool]:
    """`joined` in the loader's order, and whether it is free of padding."""
    is_padded = any(padding for layout in layouts for _, padding in layout.steps)
    is_in_order = in_loop and not layouts[0].interleaved
    if joined is None or len(layouts) == 1 or (is_in_order and not is_padded):
        return joined, True
    kept = kept_rows(layouts, counts)
    if kept is None:
        return joined, not is_padded
    if kept == list(range(len(kept))):
        return joined[: len(kept)], True
    if isinstance(joined, list | tuple):
        return type(joined)(joined[row] for row in kept), True
    return joined[kept], True
