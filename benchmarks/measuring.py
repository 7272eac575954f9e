"""Kernels to measure in, turns to take, and the table that comes of it."""

import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.support.kernel import Kernel

ON_GPUS = torch.cuda.device_count() >= (1 if os.environ.get("NBACCEL_SHARE_GPUS") else 2)
Samples = dict[str, list[float]]

PRELUDE = f"""
import os, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
ON_GPUS = {ON_GPUS}

def now():
    if ON_GPUS and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()
"""


@contextmanager
def kernel(first_cell: str = "", cpu: bool = not ON_GPUS) -> Iterator[Kernel]:
    variables = {"NBACCEL_CPU": "1", "ACCELERATE_USE_CPU": "true"} if cpu else {}
    if torch.cuda.device_count() == 1:  # Or Accelerate would give DDP `cuda:1` on rank 1.
        variables["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    with tempfile.TemporaryDirectory() as folder:
        started = Kernel(Path(folder), **variables)
        try:
            if first_cell:
                started.run(PRELUDE + first_cell)
            yield started
        finally:
            started.close()


def cell_seconds(running: Kernel, code: str) -> float:
    """As the front end sees it: from the request to the kernel's being idle."""
    start = time.monotonic()
    running.run(code)
    return time.monotonic() - start


def take_turns(rivals: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 1) -> Samples:
    """Each round runs every rival once, so that a change in the machine's load hits them all."""
    samples: Samples = {name: [] for name in rivals}
    for number in range(-warm_up, rounds):
        for name, measure in rivals.items():
            value = measure()
            time.sleep(0.1)  # for its processes to finish ending
            if number >= 0:
                samples[name].append(value)
    return samples


def report(title: str, samples: Mapping[str, Sequence[float]], ratios: bool = True) -> None:
    """A ratio is the median, over the rounds, of a row's time divided by the first row's."""
    base = next(iter(samples.values()))
    print(f"\n{title}\n\n| | median | middle half | runs |{' ratio |' * ratios}")
    print("|---" * (4 + ratios) + "|")
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        ratio = f" {statistics.median(map(operator.truediv, values, base)):.2f} |" * ratios
        print(
            f"| {name} | {_time(median)} | {_time(low)} to {_time(high)} | {len(values)} |{ratio}"
        )
    print(end="", flush=True)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
