"""The magics themselves. Until one is used, torch is not imported."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import TryNext, UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nbaccel._config import values
from nbaccel._driver.tracebacks import without_inner_frames
from nbaccel.magics import _options

_QUESTION = re.compile(r"^(\s*%nbaccel +\w+) *\?+(?=\s*$)")


def question_mark_as_help(lines: list[str]) -> list[str]:
    """IPython would read `%nbaccel pull?` as a question about a variable named `pull`."""
    return [_QUESTION.sub(r"\1 --help", line) for line in lines]


def complete(_shell: Any, event: Any) -> list[str]:
    """IPython's own completers take the rest, such as files."""
    if " " in (line := event.text_until_cursor.lstrip()) and (found := _options.completions(line)):
        return found
    raise TryNext


@contextmanager
def _printing_help() -> Iterator[None]:
    try:
        yield
    except _options.HelpWanted as wanted:
        print(wanted)


@magics_class
class Commands(Magics):
    @cell_magic
    @without_inner_frames
    def distributed(self, line: str, cell: str) -> None:
        with _printing_help():
            options = _options.CELL.read(_options.split(line))
            from nbaccel.magics import _actions, _control

            with _control.naming_machines():
                _actions.run_cell(self.shell, options, line, cell)

    @line_magic
    @without_inner_frames
    def nbaccel(self, line: str) -> Any:
        with _printing_help():
            command, *words = _options.split(line) or ["?"]
            if command in ("?", "-h", "--help", "help"):
                raise _options.HelpWanted(_options.overview())
            if command not in _options.COMMANDS:
                hint = values.suggestion(command, _options.COMMANDS)
                hint = hint or f" There are {', '.join(_options.COMMANDS)}."
                raise UsageError(f"%nbaccel has no command {command!r}.{hint}")
            options: argparse.Namespace = _options.COMMANDS[command].read(words)
            from nbaccel.magics import _actions, _control

            with _control.naming_machines():
                getattr(_actions, command)(self.shell, options)

    distributed.__doc__ = _options.CELL.format_help()
    nbaccel.__doc__ = "\n\n".join(
        [_options.overview(), *(each.format_help() for each in _options.COMMANDS.values())]
    )
