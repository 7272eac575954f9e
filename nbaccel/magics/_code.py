"""A cell's text, compiled once in the kernel so that a syntax error needs no ranks."""

import __future__

import ast
import itertools
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbaccel._runtime import sources
from nbaccel.errors import NbaccelError
from nbaccel.magics._sharing import names
from nbaccel.magics._tasks import cells

_cell_numbers = itertools.count(1)


class Code:
    def __init__(self, shell: Any, line: str, body: str) -> None:
        # Kept ranks also have the cells of earlier kernels.
        self.filename = f"<distributed-{os.getpid()}-{next(_cell_numbers)}>"
        # With these, line numbers are those of the cell as the user sees it.
        blank = body[: len(body) - len(body.lstrip())].count("\n")
        label = sources.running_cell()
        with _shown_as_in_a_cell(label, body.splitlines()[blank:], first=2 + blank):
            text = shell.input_transformer_manager.transform_cell(body)
        lines = (f"# %%distributed {line}\n", *["\n"] * blank, *text.splitlines(keepends=True))
        self.source = sources.Source(label, lines)
        sources.remember({self.filename: self.source})
        self.flags = shell.compile.flags & __future__.annotations.compiler_flag
        with _shown_as_in_a_cell(label, lines, first=1):
            tree = ast.parse("".join(lines), self.filename)
            cells.compile_cell(tree, self.filename, self.flags)
        self.usage = names.analyse(tree)


@contextmanager
def _shown_as_in_a_cell(label: str, lines: Sequence[str], first: int) -> Iterator[None]:
    """IPython shows every frame above a `SyntaxError` from a magic, so raise a namesake."""
    try:
        yield
    except SyntaxError as error:
        number = error.lineno or 1
        error.text = error.text or "".join(lines[number - 1 : number])
        *excerpt, _ = traceback.format_exception_only(error)[1:] or [""]
        where = f"{label}, line {number + first - 1}"
        namesake = type(type(error).__name__, (NbaccelError,), {})(error.msg)
        namesake._remote_traceback = f"  \x1b[32m{where}\x1b[0m\n{''.join(excerpt)}"
        raise namesake from None
