"""Counts each optimizer's steps, and knows which have stepped on an aborted collective."""

import functools
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbaccel._runtime import device_queue

taken: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
_latest_ns: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
_latest_of_any_ns = -1


@functools.cache
def track() -> None:
    register_optimizer_step_post_hook(_count)


def _count(optimizer: Optimizer, *_: Any) -> None:
    global _latest_of_any_ns
    if not torch.compiler.is_compiling():
        taken[optimizer] = taken.get(optimizer, 0) + 1
        _latest_ns[optimizer] = _latest_of_any_ns = time.time_ns()


def is_damaged(optimizer: Optimizer | None = None) -> bool:
    """Whether `optimizer`, or any, took a step that was queued behind a call that was aborted."""
    since = device_queue.aborted_since()
    latest = _latest_of_any_ns if optimizer is None else _latest_ns.get(optimizer, -1)
    return since is not None and latest >= since
