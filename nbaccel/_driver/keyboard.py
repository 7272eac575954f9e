"""The user's side of a running cell: the interrupt button and the input box."""

import builtins
import getpass
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from nbaccel._display.surface import encodable
from nbaccel._protocol.messages import Ask


@contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # signals go to the main thread alone
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)


def interruptible() -> AbstractContextManager[None]:
    """For long work in the kernel itself, which may stop anywhere."""
    return on_interrupt(signal.default_int_handler)


def answer(question: Ask, label: str) -> str | None:
    """What the user types; `None` if nobody can."""
    read = getpass.getpass if question.password else builtins.input
    with suppress(EOFError, OSError, NotImplementedError), interruptible():
        return read(encodable(label + question.prompt))
    return None
