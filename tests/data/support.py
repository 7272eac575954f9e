"""Datasets whose samples are their own numbers."""

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def row(index):
    return {"id": index, "x": torch.full((2,), float(index)), "text": f"t{index}"}


class Rows(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index)


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(row, range(start, self.count, step))


class SizedStream(Stream):
    def __len__(self):
        return self.count


def ids(loader):
    return [batch["id"].tolist() for batch in loader]
