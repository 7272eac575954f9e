"""The magics themselves. Until one is used, torch is not imported."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import TryNext, UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from nbaccel._config import values
from nbaccel.errors import NbaccelError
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
def _without_plumbing() -> Iterator[None]:
    try:
        yield
    except _options.HelpWanted as wanted:
        print(wanted)
    except (NbaccelError, KeyboardInterrupt) as error:
        # IPython keeps the last traceback, and our frames would keep the payloads alive.
        error.__traceback__, error.__suppress_context__ = None, True
        raise


@magics_class
class Commands(Magics):
    @cell_magic
    def distributed(self, line: str, cell: str) -> None:
        with _without_plumbing():
            options = _options.CELL.read(_options.split(line))
            from nbaccel.magics import _actions, _control

            with _control.naming_machines():
                _actions.run_cell(self.shell, options, line, cell)

    @line_magic
    def nbaccel(self, line: str) -> Any:
        with _without_plumbing():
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
