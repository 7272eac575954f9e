"""Measures a real training step by the allocator's own record, which estimates do not use."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(run):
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
