"""Sends a rank's `input()`, `getpass()` and `breakpoint()` to the notebook's input box."""

import builtins
import getpass
import itertools
import pdb
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from nbaccel._runtime import sources
from nbaccel._worker.rank import of_this_thread


def install(ask: Callable[[str, bool], str]) -> None:
    def read(prompt: object = "", /) -> str:
        return ask(str(prompt), False)

    def read_secret(prompt: str = "Password: ", stream: Any = None) -> str:
        return ask(prompt, True)

    builtins.input, getpass.getpass = read, read_secret
    sys.breakpointhook = pdb.set_trace = _breakpoint
    # On the base class, which reaches IPython's debugger and ipdb too.
    pdb.Pdb._cmdloop = _take_commands  # type: ignore[method-assign,assignment]


def _take_commands(debugger: pdb.Pdb) -> None:
    """pdb's own loop prompts again after an interrupt. Here that and `q` both end the task."""
    rank = of_this_thread()
    was_interrupted = rank is not None and rank.interrupted

    def postcmd(stop: bool, line: str) -> bool:
        if rank is not None and rank.interrupted and not was_interrupted:
            raise KeyboardInterrupt  # it landed in a command, and pdb only printed it
        return type(debugger).postcmd(debugger, stop, line)

    vars(debugger)["postcmd"] = postcmd
    try:
        debugger.cmdloop()
        is_post_mortem = debugger.botframe is None
        if rank is None or is_post_mortem or not debugger.quitting:
            return
    except KeyboardInterrupt:
        debugger.set_quit()
    finally:
        del debugger.postcmd
    if rank is not None:
        rank.leave_debugger()
    raise KeyboardInterrupt


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        # Pdb's own SIGINT handler would keep every later interrupt for itself.
        super().__init__(nosigint=True, skip=["nbaccel.*"])

    def format_stack_entry(self, frame_lineno: Any, lprefix: str = ": ") -> str:
        filename = frame_lineno[0].f_code.co_filename
        entry = super().format_stack_entry(frame_lineno, lprefix)
        return entry.replace(self.canonic(filename), sources.label(filename), 1)

    def get_stack(self, f: Any, t: Any) -> Any:
        stack, index = super().get_stack(f, t)
        own = [entry for entry in stack if not sources.is_plumbing(entry[0].f_code.co_filename)]
        if not own:
            return stack, index
        return own, own.index(stack[index]) if stack[index] in own else len(own) - 1

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        super().user_return(frame, return_value)
        if _is_the_users_outermost(frame):
            self.set_continue()  # one more step would lead into the rank's own loop


def _is_the_users_outermost(frame: FrameType) -> bool:
    files = (each.filename for each in sources.stack(frame))
    *callers, own = [*itertools.dropwhile(lambda file: not sources.is_ours(file), files)] or [""]
    is_called_by_us = bool(callers) and sources.is_ours(callers[-1])
    return is_called_by_us and all(map(sources.is_library, callers)) and not sources.is_library(own)


def _breakpoint(*_: Any, header: str | None = None, **__: Any) -> None:
    if header:
        print(header)
    _Debugger().set_trace(sys._getframe(1))


def post_mortem(traceback: TracebackType | None) -> None:
    debugger = _Debugger()
    debugger.reset()
    with suppress(KeyboardInterrupt):
        debugger.interaction(None, traceback)
