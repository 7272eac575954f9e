"""`nbaccel.history`: what was logged, read back in the kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbaccel._display import outlet, record
from nbaccel._runtime import events
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import ConfigError, NbaccelError


class Series(NamedTuple):
    """One name's points, in the order logged."""

    steps: NDArray[np.int64] | NDArray[np.float64]
    values: NDArray[np.float64]


def history(rank: int | None = None) -> dict[str, Series]:
    """Every scalar that the latest `Accelerator` to log has logged, by name.

    Example:
        >>> steps, values = history()["loss"]

    Args:
        rank: Whose values to give. By default each is the mean over the ranks that logged it.

    Returns:
        For each name, its `steps` and `values` as NumPy arrays.
    """
    if events.has_sink():
        raise NbaccelError("The history is kept in the kernel: call history() in an ordinary cell.")
    outlet.call().send_unsent()
    return series_of(record.latest, rank)


def series_of(logged: record.Record, rank: int | None = None) -> dict[str, Series]:
    kept = logged.series
    ranks = {logger for by_rank in kept.values() for logger in by_rank}
    if rank is not None and ranks and rank not in ranks:
        raise ConfigError(f"rank={rank!r} logged nothing; {name_ranks(ranks)} did.")
    return {
        name: _mean(
            [tuple(map(np.array, by_rank[r])) for r in sorted(by_rank) if rank in (None, r)]
        )
        for name, by_rank in kept.items()
        if rank is None or rank in by_rank
    }


def rows(logged: Mapping[str, Series]) -> list[dict[str, float]]:
    """One for each step, in order. A name that is logged twice at a step begins another."""
    found: dict[tuple[float, int], dict[str, float]] = {}
    for name, (steps, values) in logged.items():
        turns = _turns(steps.astype(np.float64)).tolist()
        for step, turn, value in zip(steps.tolist(), turns, values.tolist(), strict=True):
            found.setdefault((step, turn), {"step": step})[name] = value
    return [found[key] for key in sorted(found)]


def _mean(ranks: list[tuple[NDArray[np.float64], ...]]) -> Series:
    """Average the points that are the nth at one step on their ranks."""
    steps, values = (np.concatenate(arrays) for arrays in zip(*ranks, strict=True))
    if len(ranks) > 1:
        turns = np.concatenate([_turns(own_steps) for own_steps, _ in ranks])
        _, first, point = np.unique(turns + 1j * steps, return_index=True, return_inverse=True)
        # Averaging the differences keeps a value exact when every rank logged the same.
        base = np.where(np.isfinite(values[first]), values[first], 0.0)
        with np.errstate(invalid="ignore"):
            means = base + np.bincount(point, values - base[point]) / np.bincount(point)
        in_order = all(np.all(np.diff(own_steps) >= 0) for own_steps, _ in ranks)
        order = np.argsort(steps[first] if in_order else first, kind="stable")
        steps, values = steps[first][order], means[order]
    with np.errstate(invalid="ignore"):  # steps that no integer can hold stay floats
        whole = steps.astype(np.int64)
    return Series(whole if np.array_equal(whole, steps) else steps, values)


def _turns(steps: NDArray[np.float64]) -> NDArray[np.int64]:
    """For each point, how many earlier ones have its step."""
    order = np.argsort(steps, kind="stable")
    turns = np.empty(len(steps), np.int64)
    turns[order] = np.arange(len(steps)) - np.searchsorted(steps[order], steps[order])
    return turns
