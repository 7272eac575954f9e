"""The order of index batches that all ranks share: each draws one, and rank 0's counts."""

import copy
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from nbaccel._data import divided, randomness
from nbaccel._runtime.communicator import Communicator
from nbaccel.errors import ConfigError

CALL = "next(loader)"

_FIXED = (SequentialSampler, list, tuple, range)
# These have made all their draws from the global generators by their first index.
_SHUFFLED_AT_ONCE = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_INDICES_AT_ONCE = 1 << 16


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _innermost(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def seeded(sampler: Any, seed: int) -> Any:
    """`sampler`, shuffling by `seed` alone if it is what `shuffle=True` makes."""
    if type(_innermost(sampler)) is not RandomSampler:
        return sampler
    sampler = copy.copy(sampler)
    if type(sampler) is BatchSampler:
        sampler.sampler = seeded(sampler.sampler, seed)
    else:
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler


def drawn(sampler: Iterable[Any], seed: int) -> Iterator[Any]:
    """This rank's own draw of `sampler`, which can be replayed."""
    if type(_innermost(sampler)) in (*_FIXED, *_SHUFFLED_AT_ONCE):
        return iter(sampler)
    # Batches are read ahead, and a batch sampler may fill one list again and again.
    items = randomness.isolated(sampler, seed)
    return (copy.copy(item) if isinstance(item, list | np.ndarray) else item for item in items)


def shared(
    sampler: Any,
    seed: int,
    communicator: Communicator,
    samples: int | None,
    fingerprint: dict[str, Any],
) -> Iterator[Any]:
    """Rank 0's draw of `sampler`, over a dataset of `samples`."""
    mine, ranks = drawn(sampler, seed), communicator.topology.world_size
    kind = type(_innermost(sampler))
    if ranks == 1 or kind is SequentialSampler:
        yield from mine
        return
    divided.compare_datasets([fingerprint], communicator, CALL)
    # A sampler of the user's own may follow the training, so it is not read far ahead.
    count = ranks
    if kind in (*_FIXED, *_SHUFFLED_AT_ONCE):
        count = max(ranks, _INDICES_AT_ONCE // getattr(sampler, "batch_size", 64))
    is_whole = not samples or kind in (RandomSampler, WeightedRandomSampler)
    overlap = None if is_whole else divided.Overlap(samples or 0, ranks)
    while True:
        own = list(islice(mine, count))
        theirs, chunk = communicator.share(CALL, (samples, own))
        if theirs != samples:
            raise ConfigError(
                f"This rank's dataset has {samples} samples and rank 0's has {theirs}. `prepare` "
                "divides one dataset among the ranks: do not prepare one that is divided already."
            )
        if overlap is not None and not overlap.is_settled:
            overlap.add([chunk, communicator.share(CALL, own, source=1)], len(chunk) < count)
        yield from chunk
        if len(chunk) < count:
            return
