"""Raises `KeyboardInterrupt` in a rank's task: once, and never where it would do lasting harm."""

import ctypes
import os
import signal
import sys
import threading
from types import FrameType

from nbaccel._runtime import echoes, sources

# Half a message would spoil the channel, half an update the model, and half a batch the history.
_INDIVISIBLE = tuple(
    os.path.join(*parts)
    for parts in (
        ("nbaccel", "_ipc", "channel.py"),
        ("nbaccel", "_engine", "optimizer.py"),
        ("nbaccel", "_tracking", "charting.py"),
        ("torch", "optim", "optimizer.py"),
    )
)
_PAUSE = os.path.join("nbaccel", "_worker", "pauses.py")
_RETRY_SECONDS = 0.003


class Interrupts:
    """For the thread that makes it."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._open = self._wanted = self.delivered = False
        if self._thread is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_signal)

    def reset(self) -> None:
        """A new task has arrived."""
        self._wanted = self.delivered = False

    def open(self) -> None:
        self._open = True
        if self._wanted:
            self._deliver()

    def close(self) -> None:
        self._open = False

    def request(self) -> None:
        """For the side thread."""
        self._wanted = True
        self._nudge()

    def _nudge(self) -> None:
        if not (self._wanted and self._open) or self.delivered:
            return
        assert self._thread.ident is not None
        if self._thread is threading.main_thread():
            signal.pthread_kill(self._thread.ident, signal.SIGINT)
        elif _is_indivisible(sys._current_frames().get(self._thread.ident)):
            self._retry()
        else:
            self.delivered = True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(KeyboardInterrupt)
            )

    def _retry(self) -> None:
        timer = threading.Timer(_RETRY_SECONDS, self._nudge)
        timer.daemon = True
        timer.start()

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if not self._open or self.delivered:
            return
        self._wanted = True
        if _is_indivisible(frame):
            self._retry()
        elif frame and not _in_library(frame) and echoes.is_echo(sys.exc_info()[1]):
            # A released collective has already sent the user's code into its `finally` block.
            self.delivered = True
        else:
            self._deliver()

    def _deliver(self) -> None:
        self.delivered = True
        raise KeyboardInterrupt


def _in_library(frame: FrameType) -> bool:
    return sources.is_library(frame.f_code.co_filename)


def _is_indivisible(frame: FrameType | None) -> bool:
    while frame and _in_library(frame) and not frame.f_code.co_filename.endswith(_PAUSE):
        # Python only prints an exception that is raised in a finalizer.
        if frame.f_code.co_filename.endswith(_INDIVISIBLE) or frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False
