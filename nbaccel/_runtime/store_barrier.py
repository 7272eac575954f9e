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
    for pause in _pauses(seconds):
        if store.check(keys):
            return True
        time.sleep(pause)
    return store.check(keys)


def wait_for_change(store: dist.Store, key: str, value: bytes, seconds: float) -> bool:
    """Whether `key` came to have another value in time. This is a known wait too."""
    for pause in _pauses(seconds):
        if store.get(key) != value:
            return True
        time.sleep(2 * pause)  # A `get` is two requests, and more traffic would look like work.
    return False


def _pauses(seconds: float) -> Iterator[float]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) <= seconds:
        yield min(0.0002 + waited / 20, 0.05)


@contextmanager
def _connecting() -> Iterator[None]:
    connecting.add(threading.get_ident())
    try:
        yield
    finally:
        connecting.discard(threading.get_ident())
