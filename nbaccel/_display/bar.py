"""`nbaccel.tqdm`, and the same behaviour for every other tqdm class inside a rank."""

import functools
import math
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

import tqdm.std as standard
from tqdm import TMonitor

from nbaccel._display import outlet
from nbaccel._display.reporter import Reporter
from nbaccel._display.reports import BarKey, Progress
from nbaccel._runtime import events, topology

if TYPE_CHECKING:
    _Standard = standard.tqdm[Any]
else:
    _Standard = standard.tqdm

_FILE_POSITION = 4


class _NullFile:
    """The file of a bar that is drawn elsewhere. With no `isatty`, `disable=None` keeps it on."""

    encoding = "utf-8"

    def write(self, text: str) -> None:
        pass

    def flush(self) -> None:
        pass


class tqdm(_Standard):
    """One progress bar for all the ranks. It takes the arguments of `tqdm.tqdm`.

    In a notebook it shows the slowest rank's count, rate and time left, the total rate, and a line
    for each rank. In a terminal it is one ordinary bar.

    Example:
        >>> for x, y in (bar := tqdm(loader, desc="train")):
        ...     bar.set_postfix(loss=step(x, y))

    Args:
        main_process_only: Count only rank 0.
    """

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        *args: Any,
        main_process_only: bool = False,
        **kwargs: Any,
    ) -> None:
        me, args = topology.current(), (iterable, *args)
        if _is_for_the_screen(args, kwargs):
            if outlet.can_draw() and not (main_process_only and me.rank):
                self._nbaccel_reporter = Reporter(self, _describe)
            if outlet.can_draw() or me.local_rank or (main_process_only and me.rank):
                args, kwargs = _written_nowhere(args, kwargs)
        super().__init__(*args, **kwargs)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        return _report(self, msg) or super().display(msg, pos)


def patch_standard(module: ModuleType) -> None:
    """Change the base class itself, which reaches subclasses and names already imported."""
    base = module.tqdm
    plain_init, plain_display, plain_iter = base.__init__, base.display, base.__iter__

    @functools.wraps(plain_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if events.has_sink() and _is_for_the_screen(args, kwargs):
            self._nbaccel_reporter = Reporter(self, _describe)
            args, kwargs = _written_nowhere(args, kwargs)
        plain_init(self, *args, **kwargs)

    @functools.wraps(plain_display)
    def display(self: Any, msg: str | None = None, pos: int | None = None) -> Any:
        return _report(self, msg) or plain_display(self, msg, pos)

    @functools.wraps(plain_iter)
    def __iter__(self: Any) -> Iterator[Any]:
        # tqdm keeps its count in a local variable between redraws.
        start = getattr(self, "n", 0)
        for done, item in enumerate(plain_iter(self), 1):
            yield item
            self._nbaccel_reached = start + done

    base.__init__, base.display, base.__iter__ = __init__, display, __iter__


def patch_notebook(module: ModuleType) -> None:
    """Make the widget bar a standard one: a rank has no front end to hold a widget."""
    widget_bar = module.tqdm_notebook

    def __init__(self: Any, *args: Any, display: bool = True, **kwargs: Any) -> None:
        kwargs.pop("gui", None)
        if isinstance(kwargs.get("ncols"), str):
            del kwargs["ncols"]
        if not display:
            kwargs["file"] = _NullFile()
        super(widget_bar, self).__init__(*args, **kwargs)

    for name in vars(widget_bar).keys() - {"__module__", "__doc__"}:
        if name in ("colour", "__iter__") or not name.startswith("_"):
            delattr(widget_bar, name)
    widget_bar.__init__ = __init__


def _is_for_the_screen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    file = args[_FILE_POSITION] if len(args) > _FILE_POSITION else kwargs.get("file")
    screens = None, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return not kwargs.get("gui") and any(file is screen for screen in screens)


def _written_nowhere(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if len(args) > _FILE_POSITION:
        return (*args[:_FILE_POSITION], _NullFile(), *args[_FILE_POSITION + 1 :]), kwargs
    return args, {**kwargs, "file": _NullFile()}


def _report(bar: Any, message: str | None) -> bool:
    reporter = vars(bar).get("_nbaccel_reporter")
    if reporter is None:
        return False
    if bar.disable:
        # `close` disables the bar, then displays it, or an empty message if it is not to be left.
        reporter.closed(bar, leave=message != "")
    elif not isinstance(threading.current_thread(), TMonitor):
        reporter.changed()
    return True


def _finite(number: Any, factor: float) -> float | None:
    with suppress(TypeError, OverflowError):  # `None`, or an integer that no float can hold
        if math.isfinite(scaled := float(number) * factor):
            return scaled
    return None


def _describe(bar: Any, key: BarKey) -> Progress:
    state = bar.format_dict
    if not bar.disable:
        state["n"] = max(state["n"], vars(bar).get("_nbaccel_reached", 0))
    elapsed, scale = float(state["elapsed"]), state["unit_scale"]
    factor = 1.0 if scale in (True, False, None) else float(scale)
    n, initial = (_finite(state[name], factor) or 0.0 for name in ("n", "initial"))
    rate = _finite(state["rate"], factor) or (elapsed and (n - initial) / elapsed)
    return Progress(
        key,
        n=n,
        total=_finite(state["total"], factor),
        elapsed=elapsed,
        rate=_finite(rate, 1) if rate > 0 else None,
        description=str(state["prefix"] or "").rstrip().removesuffix(":"),
        postfix=str(state["postfix"] or ""),
        unit=str(state["unit"]),
        unit_divisor=int(state["unit_divisor"]) if scale and factor == 1 else None,
        colour=str(state["colour"]) if state["colour"] else None,
        leave=bar.leave is None or bool(bar.leave),
        initial=initial,
    )
