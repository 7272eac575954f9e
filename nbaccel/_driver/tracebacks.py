"""Takes nbaccel's frames off the errors that its public calls raise."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nbaccel.errors import NbaccelError

P = ParamSpec("P")
T = TypeVar("T")


def without_inner_frames(function: Callable[P, T]) -> Callable[P, T]:
    """They tell the user nothing, and IPython keeps the last traceback with all that they hold.

    A context manager cannot do this: `contextlib` puts the traceback back.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (NbaccelError, KeyboardInterrupt) as error:
            error.__suppress_context__ = True
            raise error.with_traceback(None)  # noqa: B904

    return call
