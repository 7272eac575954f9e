"""Gathers a value from each rank into what one process would have had: each sample once."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbaccel._data import loops, rows
from nbaccel._data.loops import Step
from nbaccel._data.origins import Layout, Origins, Verdict
from nbaccel._display.columns import listed
from nbaccel._runtime import collectives, nested
from nbaccel._runtime.communicator import Communicator

_CALL = "gather_for_metrics()"
_IN_LOOP = (
    "gather_for_metrics() cannot remove the padding of a loader's last batch from {}, which does "
    "not have one entry for each sample, so some samples may count twice in it. Gather a value for "
    "each sample, and take means afterwards."
)
_AFTER_LOOP = (
    "gather_for_metrics() cannot tell which entries of {} come from the padding of a loader's last "
    "batch, so samples may be missing or count twice. Call it inside a loop that does not read "
    "ahead, or after the loop with one entry for each of its samples. For a value that comes from "
    "no loader, use gather()."
)
_WHICH_LOADER = (
    "gather_for_metrics() cannot tell which loader {} comes from, and their padding differs, so "
    "samples may be missing or count twice. Say which with `loader=`. If a prefetcher reads it "
    "ahead, gather once after the loop."
)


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


def gather_for_metrics(
    communicator: Communicator, value: Any, as_objects: bool = False, loader: object = None
) -> Any:
    origins = Origins(loops.here(), loader)
    step = origins.loop.steps[-1] if origins.loop else Step()

    def is_leaf(part: Any) -> bool:
        is_list = isinstance(part, list) and (as_objects or id(part) in proven)
        return is_list or rows.lists_samples(part, step.size)

    def described() -> dict[str, tuple[Any, Verdict]]:
        # Tensors go by the device's own route, which needs every rank.
        return {
            path: (
                collectives.spec_of(leaf, communicator.device)
                if isinstance(leaf, Tensor) and step.ranks is None
                else nested.on_host(leaf),
                judge(rows.length(leaf)),
            )
            for path, leaf in nested.by_path(value, is_leaf).items()
        }

    judge = cache(origins.judge)
    proven: set[int] = set()
    exchange = partial(communicator.exchange, _CALL)
    if step.ranks is not None:
        exchange = partial(communicator.exchange_among, step.ranks)
    told = exchange(described())
    if any(each.keys() != told[0].keys() for each in told):
        # A list of samples can look like a batch's fields by chance, and another rank's shows it.
        lists = nested.by_path(value, lambda part: isinstance(part, list))
        proven.update(id(part) for path, part in lists.items() if any(path in t for t in told))
        told = exchange(described())
    collectives.require_same_paths(_CALL, told)
    origins.record()
    leaves = nested.by_path(value, is_leaf)
    done, doubts = {}, defaultdict(list)
    for path in told[0]:
        parts, verdicts = zip(*(each[path] for each in told), strict=True)
        done[path], counts = _joined(communicator, path, leaves[path], list(parts))
        if done[path] is None or len(told) == 1:
            continue
        layouts = [verdict.layout for verdict in verdicts if verdict.layout is not None]
        if len(layouts) == len(told):
            done[path] = _trimmed(done[path], counts, layouts)
            if any(verdict.has_rival for verdict in verdicts):
                doubts[_WHICH_LOADER].append(path)
        elif any(verdict.is_near_padding for verdict in verdicts):
            doubts[_IN_LOOP if origins.loop else _AFTER_LOOP].append(path)
    for message, paths in doubts.items():
        warnings.warn(message.format(listed(paths, most=3)), stacklevel=3)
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


def _trimmed(joined: Any, counts: list[int | None], layouts: Sequence[Layout]) -> Any:
    """`joined` in the loader's order, and free of padding."""
    is_plain = all(len(each.steps) < 2 and not each.interleaved for each in layouts)
    if is_plain and not any(padding for each in layouts for _, padding in each.steps):
        return joined
    kept = kept_rows(layouts, counts)
    assert kept is not None  # Each rank has chosen its layout by its count.
    if kept == list(range(len(kept))):
        return joined[: len(kept)]
    if isinstance(joined, list | tuple):
        return type(joined)(joined[row] for row in kept)
    return joined[kept]
