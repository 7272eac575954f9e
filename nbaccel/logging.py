"""A logger that speaks on rank 0 only, unless told otherwise."""

import functools
import logging
import os
import sys
from typing import Any

from nbaccel._runtime import topology

__all__ = [
    "MultiProcessAdapter",
    "get_logger",
    "get_verbosity",
    "set_verbosity",
    "set_verbosity_debug",
    "set_verbosity_error",
    "set_verbosity_info",
    "set_verbosity_warning",
]

# Python 3.10 counts the frame of `LoggerAdapter.log` too.
_OWN_FRAMES = 1 if sys.version_info >= (3, 11) else 2


class MultiProcessAdapter(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Its methods take `main_process_only=False`, and `in_order=True` to log rank after rank."""

    def __init__(self, logger: logging.Logger, extra: dict[str, Any] | None = None) -> None:
        super().__init__(logger, extra or {})
        self._warned: set[str] = set()

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        in_order = kwargs.pop("in_order", False)
        main_only = kwargs.pop("main_process_only", not in_order)
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + _OWN_FRAMES
        me = topology.current()
        if main_only or not in_order:
            if me.rank == 0 or not main_only:
                super().log(level, msg, *args, **kwargs)
            return
        from nbaccel._strategies.registry import communicator

        # Whatever its level: scripts often set another on rank 0 than on the rest.
        for rank in range(me.world_size):
            if rank == me.rank:
                super().log(level, msg, *args, **kwargs)
            communicator().barrier("log(in_order=True)")

    def warning_once(self, msg: object, *args: object, **kwargs: Any) -> None:
        """`warning`, unless this logger has given the same one before."""
        if (key := repr((msg, args))) not in self._warned:
            self._warned.add(key)
            self.log(logging.WARNING, msg, *args, **{"stacklevel": 2, **kwargs})


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """A logger that speaks on rank 0 only, unless a call passes `main_process_only=False`.

    A call with `in_order=True` logs rank after rank, and every rank must make it.

    Args:
        name: As for `logging.getLogger`.
        log_level: Such as `"INFO"`. By default the variable `NBACCEL_LOG_LEVEL`, if it is set.

    Returns:
        An adapter around Python's logger of that name.

    Example:
        >>> get_logger(__name__).warning("Slow disk", main_process_only=False)
    """
    logger = logging.getLogger(name)
    if level := log_level or os.environ.get("NBACCEL_LOG_LEVEL"):
        logger.setLevel(level.upper())
    return MultiProcessAdapter(logger)


def get_verbosity() -> int:
    """Ask how much nbaccel's own loggers say.

    Returns:
        A level, such as `logging.WARNING`.
    """
    return logging.getLogger("nbaccel").getEffectiveLevel()


def set_verbosity(verbosity: int | str) -> None:
    """Set how much nbaccel's own loggers say. `set_verbosity_info()` and its like are short forms.

    Args:
        verbosity: A level, such as `logging.INFO` or `"info"`.
    """
    level = verbosity.upper() if isinstance(verbosity, str) else verbosity
    logging.getLogger("nbaccel").setLevel(level)


set_verbosity_debug = functools.partial(set_verbosity, logging.DEBUG)
set_verbosity_info = functools.partial(set_verbosity, logging.INFO)
set_verbosity_warning = functools.partial(set_verbosity, logging.WARNING)
set_verbosity_error = functools.partial(set_verbosity, logging.ERROR)
