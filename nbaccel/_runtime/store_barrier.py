"""Has ranks meet in Python before a call that could be neither interrupted nor aborted."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

connecting: set[int] = set()
"""The threads in such a call. All its members have come, so it may be slow but is no deadlock."""

given_up = threading.Event()
"""Set once this rank has left a barrier, after which it counts them differently from others."""


def together(store: dist.Store, members: int, call: Callable[[], T]) -> T:
    """Wait until `members` ranks are here, and `call`. Either all of them call it, or none."""
    try:
        decision = _decide(store, members)
    except KeyboardInterrupt:
        given_up.set()
        if store.compare_set("decision", "", "given up") == b"go":
            with _connecting():
                call()
        raise
    if decision != b"go":
        raise dist.DistStoreError("Another rank was interrupted while it waited for this one.")
    with _connecting():
        return call()


def _decide(store: dist.Store, members: int) -> bytes:
    if store.add("here", 1) >= members:
        return store.compare_set("decision", "", "go")
    wait_for_keys(store, ["decision"])
    return store.get("decision")


def wait_for_keys(store: dist.Store, keys: list[str], seconds: float = math.inf) -> bool:
    """Whether all were set in time. A rank whose stack ends here is known to be waiting."""
    start = time.monotonic()
    while not store.check(keys):
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.0002 + waited / 20, 0.05))
    return True


@contextmanager
def _connecting() -> Iterator[None]:
    connecting.add(threading.get_ident())
    try:
        yield
    finally:
        connecting.discard(threading.get_ident())
