"""The command lines of the magics: their options, their help, and their errors."""

import argparse
import glob
import keyword
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NoReturn

from IPython.core.error import UsageError

from nbaccel._config import values

_RANGE = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")
_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+|\S""")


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
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in (flags := self.flags()):
                self.error(f"there is no option {flag}.{values.suggestion(flag, flags)}")
        return self.parse_intermixed_args(words)

    def flags(self, words: Sequence[str] = ()) -> list[str]:
        """Those that may follow `words`."""
        return [flag for action in self._actions for flag in action.option_strings]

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


class ScriptParser(Parser):
    """Its options come before a script's name. All that follows is the script's own."""

    def error(self, message: str) -> NoReturn:
        super().error(
            f"{message}\nThe script's own arguments go after its name, and settings that have no "
            "option go in a --config-file."
        )

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        end = self._script_at(words) + 1
        return argparse.Namespace(**vars(super().read(words[:end])), arguments=words[end:])

    def flags(self, words: Sequence[str] = ()) -> list[str]:
        return super().flags() if self._script_at(words) >= len(words) else []

    def _script_at(self, words: Sequence[str]) -> int:
        valued = [flag for each in self._actions if each.nargs != 0 for flag in each.option_strings]
        index = 0
        while index < len(words) and words[index].startswith("-"):
            index += 2 if words[index] in valued else 1
        return index


def split(line: str) -> list[str]:
    try:
        is_run = line.split()[:1] == ["run"]
        return list(_as_in_a_shell(line)) if is_run else shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{error} in {line!r}") from None


def _as_in_a_shell(line: str) -> Iterator[str]:
    """A script's arguments are often pasted from one. Only a word can begin a comment."""
    for typed in _WORD.findall(line):
        if typed.startswith("#"):
            return
        (word,) = shlex.split(typed)
        is_bare = word == typed
        word = os.path.expanduser(word) if typed.startswith("~") else word
        word = word if "'" in typed or "\\$" in typed else os.path.expandvars(word)
        yield from (is_bare and sorted(glob.glob(word))) or [word]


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
    parser.add_argument(
        "--background", action="store_true", help="free the kernel; `%%nbaccel show` follows it"
    )
    return parser


def _commands() -> dict[str, Parser]:
    described = {
        "start": "Start the ranks now, ahead of the first %%distributed cell.",
        "stop": "End the ranks. Their variables are lost, so pull what you need first.",
        "restart": "End the ranks and start new ones, as many as before unless -n is given.",
        "attach": "Drive the ranks that were started with --keep, with all their variables.",
        "show": "Follow the background cell, or replay the last cell's output.",
        "interrupt": "Stop the background cell. The ranks keep their variables.",
        "status": "Show each rank's device, memory and state.",
        "config": "Show the configuration widget.",
        "push": "Send variables to the ranks now, in place of the ranks' own.",
        "pull": "Bring variables from rank 0 into the kernel, plain and on the CPU.",
        "stacks": "Show where each rank is, or where it was when the last cell stopped.",
        "debug": "Open a post-mortem on the last failed cell.",
    }
    parsers = {name: Parser(f"%nbaccel {name}", text) for name, text in described.items()}
    for name in ("start", "restart"):
        parsers[name].with_settings().add_argument(
            "--keep", metavar="NAME", help="let them outlive the kernel, under this name"
        )
        parsers[name].add_argument(
            "--on",
            metavar="VARIABLE",
            help="an nbaccel.SSH or nbaccel.Slurm, with N on each machine",
        )
    parsers["attach"].add_argument("name", metavar="NAME", help="as it was given to --keep")
    parsers["push"].with_names().add_argument("--ranks", default="all", help="as in 0,2-3")
    source = parsers["pull"].with_names().add_mutually_exclusive_group()
    source.add_argument("--rank", metavar="RANK", help="take them from this rank")
    source.add_argument("--all", action="store_true", help="make each a list, by rank")
    parsers["debug"].add_argument("rank", nargs="?", help="by default the one that failed first")
    run = ScriptParser(
        "%nbaccel run", "Run a script on new ranks. The words after its name are its arguments."
    )
    run.with_settings().add_argument("script", metavar="SCRIPT", help="a Python file")
    run.add_argument(
        *("--config-file", "--config_file"),
        metavar="FILE",
        help="other settings, such as FSDP's, in place of your own config file",
    )
    run.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    return {**parsers, "run": run}


CELL = _cell()
COMMANDS = _commands()


def overview() -> str:
    listed = "\n".join(f"  {name:<9} {parser.description}" for name, parser in COMMANDS.items())
    return f"usage: %nbaccel COMMAND [options]\n\n{listed}\n\n`%nbaccel pull --help` lists options."


def completions(line: str) -> list[str]:
    """The commands or options that the last word of a `%nbaccel` line may become."""
    _, *words, last = re.split(r"\s+", line.lstrip())
    if not words:
        return [name for name in COMMANDS if name.startswith(last)]
    if words[0] not in COMMANDS or not last.startswith("-"):
        return []
    flags = COMMANDS[words[0]].flags(words[1:])
    return [flag for flag in flags if flag.startswith(last) and "_" not in flag]
