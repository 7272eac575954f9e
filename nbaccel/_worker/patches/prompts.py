"""Sends a rank's `input()`, `getpass()` and `breakpoint()` to the notebook's input box."""

import builtins
import getpass
import pdb
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from nbaccel._runtime import sources


def install(ask: Callable[[str, bool], str]) -> None:
    def read(prompt: object = "", /) -> str:
        return ask(str(prompt), False)

    def read_secret(prompt: str = "Password: ", stream: Any = None) -> str:
        return ask(prompt, True)

    builtins.input, getpass.getpass, sys.breakpointhook = read, read_secret, _breakpoint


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


def _breakpoint(*_: Any, header: str | None = None) -> None:
    if header:
        print(header)
    _Debugger().set_trace(sys._getframe(1))


def post_mortem(traceback: TracebackType | None) -> None:
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, traceback)
