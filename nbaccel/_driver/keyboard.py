"""The user's side of a running cell: the interrupt button and the input box."""

import builtins
import getpass
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nbaccel._protocol.messages import Ask


class Keyboard:
    """Counts interrupts, so that none lands in the middle of a message."""

    def __init__(self) -> None:
        self.interrupts = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with _handling(self._count):
            yield

    def interruptible(self) -> AbstractContextManager[None]:
        """For long work in the kernel itself, which may stop anywhere."""
        return _handling(signal.default_int_handler)

    def _count(self, *_: Any) -> None:
        self.interrupts += 1

    def answer(self, question: Ask, label: str) -> str | None:
        """What the user types; `None` if nobody can, or if they interrupt instead."""
        read = getpass.getpass if question.password else builtins.input
        try:
            with self.interruptible():
                return read(label + question.prompt)
        except KeyboardInterrupt:
            self.interrupts += 1
        except (EOFError, OSError, NotImplementedError):
            pass
        return None


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # signals go to the main thread alone
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)
