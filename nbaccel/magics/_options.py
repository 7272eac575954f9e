"""The command lines of the magics: their options, their help, and their errors."""

import argparse
import keyword
import re
import shlex
from collections.abc import Sequence
from typing import NoReturn

from IPython.core.error import UsageError

from nbaccel._config import values

_RANGE = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")


class HelpWanted(Exception):
    """Holds the text to show."""


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, description=description, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        if {"?", "-h", "--help"} & set(words):
            raise HelpWanted(self.format_help())
        flags = [flag for action in self._actions for flag in action.option_strings]
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in flags:
                self.error(f"there is no option {flag}.{values.suggestion(flag, flags)}")
        return self.parse_intermixed_args(words)

    def with_settings(self) -> "Parser":
        self.add_argument(
            *("-n", "--num-processes", "--num_processes"),
            type=int,
            metavar="N",
            help="how many ranks (by default one for each device, and one on a CPU)",
        )
        self.add_argument(
            *("--mixed-precision", "--mixed_precision"),
            metavar="MODE",
            help="no, fp16, bf16 or fp8",
        )
        return self

    def with_names(self) -> "Parser":
        self.add_argument("names", nargs="+", metavar="NAME")
        return self


def split(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{error} in {line!r}") from None


def names(words: Sequence[str]) -> list[str]:
    found = [name for word in words for name in word.split(",") if name]
    for name in found:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"{name!r} is not a variable's name. Assign it to one first.")
    return list(dict.fromkeys(found))


def ranks(option: str, text: str, running: Sequence[int], world_size: int) -> list[int]:
    """This machine's ranks among those of `0,2-3`."""
    if text == "all":
        return list(running)
    chosen: set[int] = set()
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise UsageError(f"{option} is {text!r}. Write ranks as in 0,2-3, or `all`.")
        if last >= world_size:
            raise UsageError(
                f"{option} names rank {last}, but the ranks are 0 to {world_size - 1}."
            )
        chosen.update(range(first, last + 1))
    return [rank for rank in running if rank in chosen]


def _cell() -> Parser:
    parser = Parser(
        "%%distributed",
        "Run the cell on every rank. The first such cell starts the ranks, which keep their "
        "variables from cell to cell. `accelerator` is predefined, and the kernel's names are "
        "sent as the cell needs them.",
    ).with_settings()
    parser.add_argument("--ranks", default="all", help="where the cell runs, as in 0,2-3")
    parser.add_argument(
        "--show", default="all", metavar="RANKS", help="whose output is shown: ranks, all or none"
    )
    return parser


def _commands() -> dict[str, Parser]:
    described = {
        "start": "Start the ranks now, ahead of the first %%distributed cell.",
        "stop": "End the ranks. Their variables are lost, so pull what you need first.",
        "restart": "End the ranks and start new ones, as many as before unless -n is given.",
        "status": "Show each rank's device, memory and state.",
        "config": "Show the configuration widget.",
        "push": "Send variables to the ranks now, in place of the ranks' own.",
        "pull": "Bring variables from rank 0 into the kernel, plain and on the CPU.",
        "stacks": "Show where each rank is, or where it was when the last cell stopped.",
        "debug": "Open a post-mortem on the last failed cell.",
    }
    parsers = {name: Parser(f"%nbaccel {name}", text) for name, text in described.items()}
    parsers["start"].with_settings()
    parsers["restart"].with_settings()
    parsers["push"].with_names().add_argument("--ranks", default="all", help="as in 0,2-3")
    source = parsers["pull"].with_names().add_mutually_exclusive_group()
    source.add_argument("--rank", metavar="RANK", help="take them from this rank")
    source.add_argument("--all", action="store_true", help="make each a list, by rank")
    parsers["debug"].add_argument("rank", nargs="?", help="by default the one that failed first")
    return parsers


CELL = _cell()
COMMANDS = _commands()


def overview() -> str:
    listed = "\n".join(f"  {name:<8} {parser.description}" for name, parser in COMMANDS.items())
    return f"usage: %nbaccel COMMAND [options]\n\n{listed}\n\n`%nbaccel pull --help` lists options."
