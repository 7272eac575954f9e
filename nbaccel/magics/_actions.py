"""What each magic command does with its options."""

from argparse import Namespace
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from nbaccel._display import surface
from nbaccel._runtime.topology import name_ranks
from nbaccel.magics import _control, _options, _script, _status
from nbaccel.magics._code import Code
from nbaccel.magics._session import Session


def _ranks(session: Session, option: str, text: str) -> list[int]:
    return _options.ranks(option, text, session.group.ranks, session.group.meeting.world_size)


def _one_rank(session: Session, option: str, text: str) -> int:
    if len(ranks := _ranks(session, option, text)) != 1:
        raise UsageError(f"{option} is {text!r}. It takes one rank of this machine.")
    return ranks[0]


def run_cell(shell: Any, options: Namespace, line: str, body: str) -> None:
    code = Code(shell, line, body)
    is_new = _control.running() is None
    session = _control.ensure(shell, options.num_processes, options.mixed_precision)
    if is_new and options.num_processes is None:
        _announce("Started", session, is_asked=False)
    show = [] if options.show == "none" else _ranks(session, "--show", options.show)
    with _control.running_cell():
        session.run(code, _ranks(session, "--ranks", options.ranks), show, options.background)


def _announce(verb: str, session: Session, is_asked: bool) -> None:
    text, before = f"{verb}: {_status.heading(session)}", _control.last_ranks
    if not is_asked and _control.were_remote and not session.plan.is_remote:
        text += (
            " They are on this machine, unlike the last ones. `%nbaccel restart --on` moves them."
        )
    elif not is_asked and before not in (None, session.plan.per_machine):
        text += f" For {before}, as before, run `%nbaccel restart -n {before}`."
    surface.current().note(text)


def _wanted(shell: Any, options: Namespace) -> tuple[Any, ...]:
    if options.on is not None and options.on not in shell.user_ns:
        raise UsageError(
            f"--on takes a variable's name, and there is no `{options.on}`. "
            f"First write, for example, `far = nbaccel.SSH({options.on!r})`."
        )
    on = None if options.on is None else _control.On(options.on, shell.user_ns[options.on])
    return options.num_processes, options.mixed_precision, options.keep, on


def start(shell: Any, options: Namespace) -> None:
    was_running = _control.running() is not None
    session = _control.ensure(shell, *_wanted(shell, options))
    _announce("Running", session, is_asked=was_running or options.num_processes is not None)


def restart(shell: Any, options: Namespace) -> None:
    session = _control.restart(shell, *_wanted(shell, options))
    surface.current().note(f"Restarted: {_status.heading(session)}")


def attach(shell: Any, options: Namespace) -> None:
    _control.attach(shell, options.name, partial(_announce, "Attached", is_asked=True))


def show(_shell: Any, _: Namespace) -> None:
    _control.require().following.show()


def interrupt(_shell: Any, _: Namespace) -> None:
    _control.require().following.interrupt()


def stop(_shell: Any, _: Namespace) -> None:
    surface.current().note(_control.stop())


def status(_shell: Any, _: Namespace) -> None:
    display(_status.of(_control.running()))


def config(_shell: Any, _: Namespace) -> None:
    from nbaccel.magics._widget.widget import config_widget

    display(config_widget())


def push(_shell: Any, options: Namespace) -> None:
    names, session = _options.names(options.names), _control.require()
    session.push(names, _ranks(session, "--ranks", options.ranks))


def pull(_shell: Any, options: Namespace) -> None:
    names, session = _options.names(options.names), _control.require()
    if options.all or options.rank == "all":
        session.pull(names, session.group.ranks, as_list=True)
    elif options.rank is not None:
        session.pull(names, [_one_rank(session, "--rank", options.rank)], as_list=False)
    else:
        session.following.wait()
        session.group.receive(0)
        first, rank = session.group.ranks[0], session.health.best_source()
        why = "is damaged" if first in session.health.damaged else "cannot answer"
        session.pull(names, [rank], as_list=False)
        if rank != first:
            source, unfit = name_ranks([rank]), name_ranks([first])
            surface.current().note(f"Pulled from {source}, since {unfit} {why}.")


def run(_shell: Any, options: Namespace) -> None:
    session = _control.running()
    if session is not None and session.plan.is_remote:
        raise UsageError(
            "%nbaccel run starts a script on this machine, and the running ranks are on others. "
            "Import the script, and call its function in a %%distributed cell."
        )
    _script.run(options, None if session is None else session.plan)


def stacks(_shell: Any, _: Namespace) -> None:
    print(_control.require().stacks())


def debug(_shell: Any, options: Namespace) -> None:
    session = _control.require()
    session.debug(None if options.rank is None else _one_rank(session, "the rank", options.rank))
