"""Measures a real training step on real tensors."""

import weakref
from itertools import accumulate

import torch
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default


def peak_bytes(run):
    """By the allocator's own record, which estimates do not use."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        run()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def train_twice(model, batch, autocast=False):
    """The second step is the first to have optimizer state throughout."""
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad])
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class LiveTensors(TorchDispatchMode):
    """The peak of all storages seen, for when other threads free them unknown to the profiler."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its operations on the local shards come here next.
        if func in _PRODUCTS and args[0].dtype is torch.bfloat16:
            # A CPU without bf16 is far faster in fp32. These copies are not counted.
            result = func(*(each.float() for each in args), **(kwargs or {})).bfloat16()
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_plain = type(tensor) is torch.Tensor and tensor.is_cpu
            if is_plain and id(storage := tensor.untyped_storage()) not in self.storages:
                self.storages[id(storage)] = storage
                self.peak = max(self.peak, sum(each.nbytes() for each in self.storages.values()))
        return result
