"""`%nbaccel run`: a script on ranks of its own, which end when it does.

A script assumes that it owns its process: it destroys process groups, configures logging, and
leaves its model on the GPU. So the ranks of `%%distributed` are left alone.
"""

import linecache
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from nbaccel._config import files, values
from nbaccel._driver.launcher import notebook_launcher
from nbaccel._helpers.environment import patch_environment
from nbaccel._host.plan import Plan
from nbaccel._protocol.script import Command
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import ConfigError, RankError
from nbaccel.magics._tasks import script


def run(options: Namespace, running: Plan | None) -> None:
    """The `running` ranks give the defaults, unless a config file is named."""
    command = _command(options.script, options.module, tuple(options.arguments))
    ranks, precision = options.num_processes, options.mixed_precision
    if running is not None and options.config_file is None:
        ranks = running.ranks if ranks is None else ranks
        settings = running.settings
        # A "no" that nobody asked for must not overrule DeepSpeed's JSON.
        if settings.mixed_precision != "no" or "mixed_precision" in settings.asked:
            precision = precision or settings.mixed_precision
    linecache.checkcache()  # Our errors quote the script's lines, which may have been edited.
    config = {} if options.config_file is None else {files.VARIABLE: options.config_file}
    try:
        with patch_environment(**config):
            notebook_launcher(script.run, (command,), ranks, precision)
    except RankError as error:
        exits = {r: e.code for r, e in error.errors.items() if isinstance(e, SystemExit)}
        if not exits or len(exits) < len(error.errors):
            raise
        raise RankError(_describe(command.target, exits), error.rank, error.errors) from None


def _command(target: str, is_module: bool, arguments: tuple[str, ...]) -> Command:
    if is_module:
        if target.endswith(".py") and os.path.isfile(target):
            raise ConfigError(f"{target} is a file, not a module's name. Leave out -m.")
        return Command("module", target, arguments)
    if target.lower().endswith((".ipynb", ".ipy")):
        raise ConfigError(f"{target} is no Python script. `nbaccel launch` runs a notebook.")
    if (path := next(filter(os.path.isfile, (target, f"{target}.py")), None)) is None:
        if os.path.isdir(target):
            raise ConfigError(f"{target} is a folder. Name a file in it, or a package with -m.")
        hint = values.suggestion(target, map(str, Path(target).parent.glob("*.py")))
        raise ConfigError(f"There is no file {os.path.abspath(target)}.{hint}")
    return Command("script", path, arguments)


def _describe(target: str, exits: Mapping[int, object]) -> str:
    """As Python does, it shows no traceback for `sys.exit`, which is how argparse refuses."""
    alike: dict[str, list[int]] = {}
    for rank, code in sorted(exits.items()):
        how = f" with status {code}." if isinstance(code, int) else f": {code}"
        alike.setdefault(how, []).append(rank)
    return "\n".join(
        f"on {name_ranks(ranks)}, {target} exited{how}" for how, ranks in alike.items()
    )
