"""Makes fastprogress's bars report through events inside a rank."""

import time
from types import ModuleType
from typing import Any

from nbaccel._display.reporter import Reporter
from nbaccel._display.reports import BarKey, Progress


def patch(module: ModuleType) -> None:
    """Replace the drawing hooks of both kinds of bar: the kernel's and a script's."""
    base = module.ProgressBar

    def __init__(self: Any, *args: Any, txt_len: int = 0, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)

    def on_iter_begin(self: Any) -> None:
        base.on_iter_begin(self)
        self.is_active = True
        is_nested = self.parent is not None or self.master is not None
        if (self.display or is_nested) and not module.NO_BAR:
            self._nbaccel_reporter = Reporter(self, _describe)

    def on_update(self: Any, val: int, text: str, interrupted: bool = False) -> None:
        if reporter := getattr(self, "_nbaccel_reporter", None):
            reporter.changed()

    def on_iter_end(self: Any) -> None:
        self.is_active = False
        if reporter := vars(self).pop("_nbaccel_reporter", None):
            reporter.closed(self, leave=bool(self.leave))
        base.on_iter_end(self)

    def __iter__(self: Any) -> Any:
        try:
            yield from base.__iter__(self)
        finally:
            # fastprogress itself does not notice a loop that is left early.
            if getattr(self, "is_active", False):
                on_iter_end(self)

    for kind in (module.NBProgressBar, module.ConsoleProgressBar):
        for hook in (__init__, on_iter_begin, on_update, on_iter_end, __iter__):
            setattr(kind, hook.__name__, hook)
        kind.on_interrupt = base.on_interrupt

    master = module.NBMasterBar
    master.on_iter_begin = _write_headers
    master.on_interrupt = master.show = lambda self: None
    master.write = _write


def _describe(bar: Any, key: BarKey) -> Progress:
    n, elapsed = float(bar.last_v or 0), time.time() - getattr(bar, "start_t", time.time())
    total = None if bar.total is None else float(bar.total)
    rate = n / elapsed if n and elapsed > 0 else None
    return Progress(key, n, total, elapsed, rate, postfix=str(bar.comment), leave=bool(bar.leave))


def _write_headers(master: Any) -> None:
    if headers := getattr(master, "hdrs", None):
        master.write(headers, table=True)


def _write(master: Any, line: Any, table: bool = False) -> None:
    print("  ".join(f"{cell!s:<10}" for cell in line).rstrip() if table else line)
