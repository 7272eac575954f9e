"""The one checkpoint that a thread is writing while the training goes on."""

import atexit
import functools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path

_log = logging.getLogger("nbaccel.checkpoint")


class _Saving(futures.Future[Path]):
    was_asked = False
    """Whether the user has been given its outcome."""

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


_latest: _Saving | None = None


def done(folder: Path) -> futures.Future[Path]:
    future = futures.Future[Path]()
    future.set_result(folder)
    return future


def start(write: Callable[[], Path], is_main: bool) -> futures.Future[Path]:
    global _latest
    saving = _Saving()
    saving.set_running_or_notify_cancel()

    def work() -> None:
        try:
            saving.set_result(write())
        except BaseException as error:
            if is_main:  # The next save, which raises it, may be hours away.
                _log.warning("A save_state(blocking=False) has failed: %s", error)
            saving.set_exception(error)

    threading.Thread(target=work, name="nbaccel checkpoint").start()
    _latest = saving
    _check_at_exit()
    return saving


def wait() -> None:
    """Until nothing is being written. Raises the write's error, unless the user has had it."""
    global _latest
    if (saving := _latest) is not None:
        futures.wait([saving])
        _latest = None
        if not saving.was_asked:
            saving.result()


@contextmanager
def finished_with() -> Iterator[None]:
    """For a launch or a cell. Its own error goes before that of the write, which is logged."""
    global _latest
    try:
        yield
        wait()
    finally:
        if _latest is not None:
            futures.wait([_latest])
            _latest = None


@functools.cache
def _check_at_exit() -> None:
    owner = os.getpid()

    @atexit.register
    def check() -> None:
        try:
            if os.getpid() == owner:
                wait()
        except Exception:
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)  # An exit handler's error would leave the status at 0.
