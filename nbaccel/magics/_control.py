"""Holds the kernel's one session, for the magics and the widget alike."""

import ast
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from nbaccel._config.settings import Settings
from nbaccel._driver import arguments, far, far_group
from nbaccel._driver.background import kept
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host import plan
from nbaccel._job import reports
from nbaccel._runtime.topology import naming
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets.base import LiveTarget
from nbaccel.errors import ConfigError, MachineError, RankError
from nbaccel.magics import _completion
from nbaccel.magics._session import Session
from nbaccel.magics._sharing import names

_RUNS_ITS_BODY = re.compile(r"\A\s*%%(time|capture)\b.*\n")

_session: Session | None = None
in_cell = False
"""Whether the ranks are running a cell, which keeps the kernel from hearing the widget."""
last_ranks: int | None = None
"""How many ranks were last stopped."""
were_remote = False
"""Whether those were on other machines."""
watchers: list[Callable[[], None]] = []
"""Each is called when ranks have started or stopped, and when they begin or end a cell."""


class On(NamedTuple):
    """What `--on` names. As for the launcher, a target of `None` is this machine."""

    variable: str
    target: object


def _changed() -> None:
    for watcher in watchers:
        watcher()


@contextmanager
def running_cell() -> Iterator[None]:
    global in_cell
    in_cell = True
    try:
        _changed()
        yield
    finally:
        in_cell = False
        _changed()


def running() -> Session | None:
    return _session


def naming_machines() -> AbstractContextManager[None]:
    return naming(_session.group.machines if _session else {})


def require() -> Session:
    if _session is None:
        raise ConfigError("No ranks are running. Run a %%distributed cell, or `%nbaccel start`.")
    return _session


def _plan(settings: Settings, target: object) -> plan.Plan:
    if target is None:
        return plan.for_settings(settings)
    if not isinstance(checked := far.check(target, settings), LiveTarget):
        raise ConfigError(
            f"{type(target).__name__} runs no %%distributed cells, since a training job takes no "
            "connections. Use `notebook_launcher(train, on=...)`."
        )
    return far.plan_for(checked, settings)


def _target_of(session: Session) -> object:
    return session.plan.target if isinstance(session.plan, far.FarPlan) else None


def _start(shell: Any, wanted: plan.Plan, keep: str | None = None) -> Session:
    group: WorkerGroup
    if keep is not None:
        group = kept.start(wanted, keep)
    elif isinstance(wanted, far.FarPlan):
        with far.watched() as watcher:
            group = far_group.lasting_group(wanted, watcher)
    else:
        group = WorkerGroup(wanted, SharedObjects())
    return Session(shell, group).begin()


def attach(shell: Any, name: str, announce: Callable[[Session], None]) -> None:
    if _session is not None and _session.name is None:
        raise ConfigError(
            "This kernel has ranks of its own. `%nbaccel pull` what you need, and end them with "
            "`%nbaccel stop` first."
        )
    if _session is not None and _session.name == name and not _session.health.dead:
        announce(_session)
        return
    group = kept.attach(name)
    if _session is not None:
        _session.leave()
    session = _adopt(shell, Session(shell, group))
    announce(session)
    session.adopt(group.found)


def ensure(
    shell: Any,
    ranks: int | None = None,
    mixed_precision: str | None = None,
    keep: str | None = None,
    on: On | None = None,
) -> Session:
    """The running session, which must agree with what is asked, or else a new one."""
    wanted = arguments.settings(ranks, mixed_precision=mixed_precision)
    if _session is None:
        return _adopt(shell, _start(shell, _plan(wanted, on and on.target), keep))
    now = _session.plan
    if on is not None and on.target != _target_of(_session):
        _refuse(f"The running ranks are on {now.where}", f"--on {on.variable}")
    if keep is not None and keep != _session.name:
        how = "end with the kernel" if _session.name is None else f"are kept as {_session.name!r}"
        _refuse(f"The running ranks {how}", f"--keep {shlex.quote(keep)}")
    if ranks is not None and ranks != now.per_machine:
        each = " on each machine" * now.is_remote
        _refuse(f"{now.per_machine} ranks are running{each}, not {ranks}", f"-n {ranks}")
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


def restart(
    shell: Any,
    ranks: int | None = None,
    mixed_precision: str | None = None,
    keep: str | None = None,
    on: On | None = None,
) -> Session:
    """What is not asked for stays as it was, unless the widget or the config has changed it."""
    target = on.target if on else _target_of(_session) if _session else None
    if keep is not None and not (_session and _session.name == keep):
        kept.require_free(keep)
    if _session is not None:
        keep = _session.name if keep is None else keep
        before, now = _defaults_at_start, arguments.settings(None)
        if ranks is None and now.num_processes == before.num_processes:
            ranks = _session.plan.per_machine if target == _target_of(_session) else None
        was_asked = "mixed_precision" in _session.plan.settings.asked
        if mixed_precision is None and was_asked and now.mixed_precision == before.mixed_precision:
            mixed_precision = _session.plan.settings.mixed_precision
    wanted = _plan(arguments.settings(ranks, mixed_precision=mixed_precision), target)
    try:
        new = None if _session is None else _try_beside(_session, shell, wanted)
    except (ConfigError, MachineError, RankError) as error:
        raise reports.extend(error, "The running ranks were left as they are.") from None
    try:
        if new is not None and keep is not None:
            new.stop()  # They were only a trial, since an agent has to start the real ones.
            new = None
        stop()
    except BaseException:
        if new is not None:
            new.group.close()
        raise
    return _adopt(shell, new or _start(shell, wanted, keep))


def _try_beside(old: Session, shell: Any, wanted: plan.Plan) -> Session | None:
    """Start ranks while the old ones live: much can be checked only in a rank.

    Returns them, unless the real ones need what the old ones hold.
    """
    settings = wanted.settings
    if wanted.devices.type == "xla":  # a chip serves one process
        if (precision := settings.mixed_precision) in ("fp16", "fp8"):
            raise ConfigError(f'A TPU has no {precision}. Use mixed_precision="bf16".')
        return None
    if wanted.is_scheduled or (wanted.is_remote and settings.main_process_port):
        return None  # The new ones might wait for the nodes, or the port, that the old ones hold.
    trial = wanted
    if settings.num_machines > 1 or settings.main_process_port == old.group.meeting.address.port:
        alone = replace(settings, num_machines=1, machine_rank=0, main_process_port=None)
        trial = replace(wanted, settings=replace(alone, num_processes=wanted.ranks))
    try:
        session = _start(shell, trial)
    except RankError as error:
        if isinstance(error.original, ConfigError):
            raise ConfigError(str(error.original)) from None
        if wanted.devices.type == "cpu":
            raise
        return None  # the old ranks may have filled the GPUs
    if trial is wanted:
        return session
    session.stop()
    return None


def stop() -> str:
    """Returns what to tell the user."""
    global _session, last_ranks, were_remote
    ending, _session = _session, None
    if ending is None:
        return "No ranks are running."
    last_ranks, were_remote = ending.plan.per_machine, ending.plan.is_remote
    try:
        ending.stop()
    finally:
        _changed()
    return "Stopped the ranks."


_defaults_at_start = Settings()


def _adopt(shell: Any, session: Session) -> Session:
    global _session, _defaults_at_start
    _defaults_at_start = arguments.settings(None)
    _session = session
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
        _completion.install(shell, running)
    _changed()
    return session


def _after_cell(result: Any) -> None:
    if _session is None:
        return
    usage, error = names.Usage(), None
    if result is not None:
        error = result.error_before_exec or result.error_in_exec
        with suppress(SyntaxError, RecursionError):
            text = _session.transform(_RUNS_ITS_BODY.sub("", result.info.raw_cell))
            usage = names.analyse(ast.parse(text))
    with naming_machines():
        _session.after_cell(usage, error)
