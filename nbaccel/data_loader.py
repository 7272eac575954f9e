"""Loaders' helpers, at Accelerate's import path."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from nbaccel._data.loader import PreparedLoader, without_first
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._runtime.communicator import LocalCommunicator
from nbaccel._runtime.topology import Topology

__all__ = ["skip_first_batches"]


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> Any:
    """A loader without its first batches. Every rank must skip equally many.

    Args:
        dataloader: A `DataLoader`, prepared or not.
        num_batches: How many to leave out of each pass. They count from the start of the epoch, so
            after `load_state` nothing is skipped twice.

    Returns:
        A new loader. Go back to `dataloader` for the next whole epoch.
    """
    if not isinstance(dataloader, DataLoader):
        raise TypeError(
            f"skip_first_batches() takes a DataLoader, not {type(dataloader).__name__}."
        )
    if not isinstance(dataloader, PreparedLoader):
        alone = LocalCommunicator(Topology(), torch.device("cpu"))
        dataloader = PreparedLoader(dataloader, alone, DataLoaderConfiguration())
    return without_first(dataloader, num_batches)
