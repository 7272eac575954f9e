"""Turns an exception in a rank into a report that can reach the kernel."""

import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeGuard

from nbaccel._protocol.messages import Failed
from nbaccel._runtime import sources
from nbaccel._runtime.echoes import is_echo
from nbaccel._runtime.sources import Frame
from nbaccel._serialization.payload import Payload
from nbaccel._worker import missing_files
from nbaccel.errors import DeadlockError

Pack = Callable[[Any], Payload]

_FILE_LINE = re.compile(r'File "(Cell In\[\d*\])"')
_LONGEST = 20_000


def _is_consequence(error: BaseException) -> bool:
    return is_echo(error) or isinstance(error, DeadlockError)


def _is_the_users(error: object) -> TypeGuard[Exception]:
    """Whether it is an error of its own, which came through the user's code."""
    if not isinstance(error, Exception) or _is_consequence(error):
        return False
    return not all(sources.is_library(frame.filename) for frame in _frames(error))


def in_flight(thread: threading.Thread, pack: Pack | None = None) -> Failed | None:
    """The exception that `thread` is handling."""
    error: object = sys._current_exceptions().get(thread.ident or 0)
    error = error[1] if isinstance(error, tuple) else error  # a triple before Python 3.12
    return report(error, pack) if _is_the_users(error) else None


def report(error: BaseException, pack: Pack | None = None) -> Failed:
    if _is_consequence(error):
        # A collective in a `finally` block fails because of the exception that led there.
        error = next(filter(_is_the_users, _chain(error)), error)
    now, chain = time.monotonic(), list(_chain(error))
    interrupted = isinstance(error, KeyboardInterrupt)
    # An interrupt that waited behind a collective lands in the code that handles its failure.
    stack = _frames(error)
    if interrupted and is_echo(error.__context__):
        stack += _frames(error.__context__)[1:]  # type: ignore[arg-type]
    payload = None
    if pack and not interrupted:
        with suppress(Exception):  # the text below still tells the whole story
            payload = pack([(each, _portable_traceback(each)) for each in chain])
    text = _text(error) + missing_files.explain((each, _text(each)) for each in chain)
    return Failed(
        now,
        _shorten(f"{type(error).__name__}: {text}" if text else type(error).__name__),
        _format(error),
        stack,
        sources.collect(frame.filename for each in chain for frame in _frames(each)),
        payload,
        interrupted,
        is_echo(error),
    )


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be read)"


def _shorten(text: str) -> str:
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]}\n[...]\n{text[-half:]}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _frames(error: BaseException) -> tuple[Frame, ...]:
    return tuple(
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )


def _portable_traceback(error: BaseException) -> dict[str, Any] | None:
    entry = None
    for frame in reversed(_frames(error)[-100:]):
        if not sources.is_plumbing(frame.filename):
            code = {"co_filename": frame.filename, "co_name": frame.function}
            place = {"f_globals": {}, "f_code": code, "f_lineno": frame.line}
            entry = {"tb_frame": place, "tb_lineno": frame.line, "tb_next": entry}
    return entry


def _format(error: BaseException) -> str:
    """Python's own traceback without our frames, and without the last line, which we repeat."""
    summary = traceback.TracebackException.from_exception(error)
    waiting = [summary]
    while waiting:
        each = waiting.pop()
        each.stack[:] = [frame for frame in each.stack if not sources.is_plumbing(frame.filename)]
        for frame in each.stack:
            frame.filename = sources.label(frame.filename)
        related = (each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ()))
        waiting.extend(filter(None, related))
    text, ending = "".join(summary.format()), "".join(summary.format_exception_only())
    if ending.count("\n") == _text(error).count("\n") + 1:  # no notes, and no SyntaxError's caret
        text = text.removesuffix(ending)
    return _shorten(_FILE_LINE.sub(r"\1", text))
