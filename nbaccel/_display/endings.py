"""Tells whether a bar's loop was left by `break`, or by the error that later ended the cell.

Python closes the loop's iterator alike in both cases. But an error's traceback passes through the
very instruction at which the loop was left.
"""

import dis
import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType

from nbaccel._display.reports import Ending
from nbaccel._runtime.echoes import is_echo

LIBRARIES = ("tqdm.", "fastprogress.", "nbaccel.")
"""The modules that stand between a bar and the user's code."""


@dataclass(frozen=True)
class Exit:
    """The instruction at which a loop was left."""

    code: CodeType
    offset: int

    def was_by(self, error: BaseException) -> bool:
        # After a `finally` block in the loop, the traceback has the place of the first raise.
        raised_again = dis.opname[self.code.co_code[self.offset]] == "RERAISE"
        entry: TracebackType | None = error.__traceback__
        while entry is not None:
            if entry.tb_frame.f_code is self.code and (
                raised_again or entry.tb_lasti == self.offset
            ):
                return True
            entry = entry.tb_next
        return False


def handled_now() -> int:
    """Names the exception that is being handled, without keeping it alive."""
    return id(sys.exc_info()[1])


def exit_now(handled_before: int) -> Exit | None:
    """Where the loop of a bar that is closing was left. `None` if it ran to its end."""
    error = sys.exc_info()[1]
    if error is None or id(error) == handled_before or isinstance(error, StopIteration):
        return None
    if not isinstance(error, GeneratorExit) and (entry := error.__traceback__):
        return Exit(entry.tb_frame.f_code, entry.tb_lasti)
    frame = sys._getframe()
    while frame.f_back is not None and _only_passes_it_on(frame):
        frame = frame.f_back
    return Exit(frame.f_code, max(frame.f_lasti, 0))


def _only_passes_it_on(frame: FrameType) -> bool:
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    return bool(is_generator) or str(frame.f_globals.get("__name__")).startswith(LIBRARIES)


def of(error: BaseException) -> Ending:
    # An echo only says that this rank was freed, or that another went away.
    return "interrupted" if isinstance(error, KeyboardInterrupt) or is_echo(error) else "failed"
