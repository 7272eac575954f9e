"""Holds the kernel's one session, for the magics and the widget alike."""

import ast
import re
from contextlib import suppress
from typing import Any

from nbaccel._config.settings import Settings
from nbaccel._driver import arguments
from nbaccel._host import plan
from nbaccel.errors import ConfigError
from nbaccel.magics import _completion
from nbaccel.magics._session import Session
from nbaccel.magics._sharing import names

_RUNS_ITS_BODY = re.compile(r"\A\s*%%(time|capture)\b.*\n")

_session: Session | None = None


def running() -> Session | None:
    return _session


def require() -> Session:
    if _session is None:
        raise ConfigError("No ranks are running. Run a %%distributed cell, or `%nbaccel start`.")
    return _session


def ensure(shell: Any, ranks: int | None = None, mixed_precision: str | None = None) -> Session:
    """The running session, which must agree with what is asked, or else a new one."""
    wanted = arguments.settings(ranks, mixed_precision=mixed_precision)
    if _session is None:
        return _start(shell, plan.for_settings(wanted))
    now = _session.plan
    if ranks is not None and ranks != now.ranks:
        _refuse(f"{now.ranks} ranks are running, not {ranks}", f"-n {ranks}")
    if mixed_precision is not None and wanted.mixed_precision != now.settings.mixed_precision:
        _refuse(
            f"The ranks were started with mixed precision {now.settings.mixed_precision!r}",
            f"--mixed-precision {wanted.mixed_precision}",
        )
    return _session


def _refuse(fact: str, option: str) -> None:
    raise ConfigError(
        f"{fact}. To change that, run `%nbaccel restart {option}`. It discards the ranks' "
        "variables, so first `%nbaccel pull` what you need."
    )


def restart(shell: Any, ranks: int | None = None, mixed_precision: str | None = None) -> Session:
    """What is not asked for stays as it was, unless the widget or the config has changed it."""
    if _session is not None:
        before, now = _defaults_at_start, arguments.settings(None)
        if ranks is None and now.num_processes == before.num_processes:
            ranks = _session.plan.ranks
        was_asked = "mixed_precision" in _session.plan.settings.asked
        if mixed_precision is None and was_asked and now.mixed_precision == before.mixed_precision:
            mixed_precision = _session.plan.settings.mixed_precision
    # First, so that a bad option costs nothing.
    wanted = plan.for_settings(arguments.settings(ranks, mixed_precision=mixed_precision))
    stop()
    return _start(shell, wanted)


def stop() -> str:
    """Returns what to tell the user."""
    global _session
    ending, _session = _session, None
    if ending is None:
        return "No ranks are running."
    ending.stop()
    return "Stopped the ranks."


_defaults_at_start = Settings()


def _start(shell: Any, wanted: plan.Plan) -> Session:
    global _session, _defaults_at_start
    _defaults_at_start = arguments.settings(None)
    _session = Session(shell, wanted)
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
        _completion.install(shell, running)
    return _session


def _after_cell(result: Any) -> None:
    if _session is None:
        return
    assigned: set[str] = set()
    if result is not None and result.success:
        with suppress(SyntaxError, RecursionError):
            text = _session.transform(_RUNS_ITS_BODY.sub("", result.info.raw_cell))
            assigned = names.analyse(ast.parse(text)).surely_writes
    _session.after_cell(assigned)
