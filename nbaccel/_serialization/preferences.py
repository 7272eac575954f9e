"""How the kernel has been told to log, warn and plot, so that the ranks do the same."""

import functools
import logging
import pickle
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_MARK = "copied from the kernel"


@dataclass(frozen=True)
class _Handler:
    logger: str
    stream: str | None
    filename: str | None
    level: int
    formatter: bytes


@dataclass(frozen=True)
class Preferences:
    levels: Mapping[str, int]
    handlers: tuple[_Handler, ...]
    warning_filters: tuple[tuple[Any, ...], ...]
    plot_style: bytes


def capture() -> Preferences:
    known = list(logging.root.manager.loggerDict.items())
    loggers = {"": logging.root, **{n: each for n, each in known if type(each) is logging.Logger}}
    handlers = tuple(
        _describe(name, handler)
        for name, logger in loggers.items()
        for handler in logger.handlers
        # A library sets its own handlers up again when a rank imports it.
        if name == "__main__" or name.partition(".")[0] not in sys.modules
        if type(handler) in (logging.StreamHandler, logging.FileHandler)
    )
    levels = {name: logger.level for name, logger in loggers.items() if logger.level}
    filters = tuple(
        (action, message, (category.__module__, category.__qualname__), module, line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    )
    return Preferences(levels, handlers, filters, _plot_style())


def apply(now: Preferences, before: Preferences | None) -> None:
    for name, level in now.levels.items():
        logger = logging.getLogger(name)
        if level != (before.levels.get(name) if before else logger.level):
            logger.setLevel(level)
    if before is None or now.handlers != before.handlers:
        _replace_handlers(now.handlers, before.handlers if before else ())
    if before is None or now.warning_filters != before.warning_filters:
        _replace_filters(now.warning_filters)
    if now.plot_style and (before is None or now.plot_style != before.plot_style):
        import matplotlib

        matplotlib.rcParams.update(pickle.loads(now.plot_style))


def _describe(logger: str, handler: Any) -> _Handler:
    formatter = handler.formatter if type(handler.formatter) is logging.Formatter else None
    filename = getattr(handler, "baseFilename", None)
    stream = None if filename else "stdout" if handler.stream is sys.stdout else "stderr"
    return _Handler(logger, stream, filename, handler.level, pickle.dumps(formatter))


def _replace_handlers(now: tuple[_Handler, ...], before: tuple[_Handler, ...]) -> None:
    for logger in {logging.getLogger(each.logger) for each in before}:
        logger.handlers[:] = [each for each in logger.handlers if each.name != _MARK]
    for each in now:
        handler = (
            logging.FileHandler(each.filename, delay=True)
            if each.filename
            else logging.StreamHandler(getattr(sys, str(each.stream)))
        )
        handler.name = _MARK
        handler.setLevel(each.level)
        handler.setFormatter(pickle.loads(each.formatter))
        logging.getLogger(each.logger).addHandler(handler)


def _replace_filters(filters: tuple[tuple[Any, ...], ...]) -> None:
    warnings.resetwarnings()
    for action, message, (home, name), module, line in filters:
        # A category is not worth importing its library for.
        with suppress(KeyError, AttributeError):
            category = functools.reduce(getattr, name.split("."), sys.modules[home])
            entry: Any = (action, message, category, module, line)
            warnings.filters.append(entry)  # type: ignore[attr-defined]


def _plot_style() -> bytes:
    matplotlib = sys.modules.get("matplotlib")
    if not hasattr(matplotlib, "rcParamsOrig"):
        return b""
    assert matplotlib is not None
    original = dict(dict.items(matplotlib.rcParamsOrig))  # reading "backend" would start one
    changed = {
        key: value
        for key, value in dict.items(matplotlib.rcParams)
        if not re.match("backend|interactive", key) and value != original.get(key)
    }
    with suppress(Exception):
        return pickle.dumps(changed) if changed else b""
    return b""
