"""Tries a job again after a failure, for the launcher and the command alike."""

from collections.abc import Callable
from typing import TypeVar

from nbaccel.errors import DeadlockError, RankError

T = TypeVar("T")


def with_restarts(
    attempt: Callable[[int], T], allowed: int, announce: Callable[[int, Exception], None]
) -> T:
    """Call `attempt(restarts so far)` until the ranks succeed, or `allowed` restarts are used."""
    for restarts in range(allowed):
        try:
            return attempt(restarts)
        except (RankError, DeadlockError) as error:
            announce(restarts + 1, error)
    return attempt(allowed)
