"""Indexes a plain `TensorDataset` a batch at a time, which gives what collating its rows would."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate


class WholeBatches:
    """Stands in for the dataset of a loader that `suits`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: list[Any]) -> Any:
        dataset = self._dataset
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        if set(map(type, indices)) != {int}:
            return default_collate([dataset[index] for index in indices])
        rows = torch.from_numpy(np.array(indices))
        # Indexing would copy `rows` to a GPU by itself, and wait for the device to do so.
        return [t[rows.to(t.device, non_blocking=True)].contiguous() for t in dataset.tensors]


def suits(loader: DataLoader[Any]) -> bool:
    """Whether indexing whole batches gives just what `loader` would collate row by row."""
    dataset: Any = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        type(loader) is DataLoader
        and type(dataset) is TensorDataset
        and loader.collate_fn is default_collate
        and loader.batch_sampler is not None
        and not loader.num_workers
        and all(type(t) is Tensor and t.layout is torch.strided for t in dataset.tensors)
    )


def already_collated(batch: Any) -> Any:
    return batch
