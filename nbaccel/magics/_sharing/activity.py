"""Knows whether the user's code can have run in the kernel, and so have changed a value."""

import asyncio
import functools
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from nbaccel._runtime import sources

_HARMLESS = ("IPython", "ipykernel", "debugpy", "_pydev", "pydevd", "tqdm", "nbaccel")
"""Whose threads change none of the user's values."""
_WRAPPERS = ("threading", "decorator", "ipykernel.ipkernel")
"""Which only begin a thread. Late releases of ipykernel 6 wrap every thread's `run`."""


class Activity:
    def __init__(self, shell: Any) -> None:
        self._count = 0
        self._is_distributed = self._had_background = False
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_execute", self._end)  # which follows a widget's callback too

    def count(self) -> int:
        """The same as at the last call only if nothing but `%%distributed` cells has run since."""
        had_background, self._had_background = self._had_background, _has_background_work()
        # A second frame of the user's is code that runs cells itself, as in a loop over folds.
        own = [f for f in sources.stack(sys._getframe()) if not sources.is_library(f.filename)]
        is_direct = self._is_distributed and len(own) < 2
        self._count += had_background or self._had_background or not is_direct
        return self._count

    def _begin(self, info: Any) -> None:
        self._is_distributed = info.raw_cell.lstrip().startswith("%%distributed")

    def _end(self) -> None:
        self._count += not self._is_distributed
        self._is_distributed = False


@functools.cache
def of(shell: Any) -> Activity:
    return Activity(shell)


def _has_background_work() -> bool:
    for number, frame in sys._current_frames().items():
        modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
        owner = next((name for name in reversed(modules) if name not in _WRAPPERS), "")
        if number != threading.get_ident() and not owner.startswith(_HARMLESS):
            return True
    with suppress(RuntimeError):  # there is no loop
        codes = [getattr(task.get_coro(), "cr_code", None) for task in asyncio.all_tasks()]
        return any(code and not sources.is_library(code.co_filename) for code in codes)
    return False
