"""A rank of `nbaccel launch`: runs the user's script, and reports when and how it failed.

It imports no third-party module, so the script starts as it would under plain `python`.
"""

import atexit
import builtins
import ctypes
import io
import os
import runpy
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol.messages import Failed
from nbaccel._protocol.script import Command
from nbaccel._runtime import echoes
from nbaccel._worker import failures, threads
from nbaccel._worker.patches import import_hooks, libraries

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, launcher: int, path: list[str], modules: set[str]) -> None:
    """`path` and `modules` are as Python had them when it started."""
    _die_with(launcher)
    channel = Channel(Descriptor(descriptor))
    command: Command = channel.receive()
    sys.path[:] = path
    _resemble_python(command)
    for name in sys.modules.keys() - modules - {"nbaccel"}:
        if "." not in name and PathFinder.find_spec(name, sys.path[:1]):
            del sys.modules[name]  # the script has its own module of that name
    failed_ranks: list[int] = []
    _monitor_once_torch_is_imported(channel, failed_ranks)
    if os.environ["WORLD_SIZE"] != "1":  # Alone, a script may have Lightning start the others.
        libraries.install()
    process, pid = int(os.environ["RANK"]), os.getpid()

    def run(rank: int) -> None:
        try:
            _run(command)
        except BaseException as error:
            failed = _describe(error, f"rank {rank}{command.where}")
            if failed.status == 0:
                return  # `sys.exit()` must not end a rank that shares this process
            failed_ranks.append(rank)
            if os.getpid() == pid:  # a forked child is no rank
                with suppress(OSError):
                    channel.send(failed)
            if isinstance(error, SystemExit):
                raise
            frames, sys.last_value = _users_part(error.__traceback__), error  # as Python sets it
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(failed.status)

    if command.tpu_cores_each:
        from nbaccel._strategies.xla import chips, replicas

        among = chips.Chips(int(os.environ["LOCAL_WORLD_SIZE"]), command.tpu_cores_each)
        replicas.run(process, among, lambda core, place, device: run(place.rank))
    else:
        run(process)


def _die_with(launcher: int) -> None:
    """A launcher that is killed outright must not leave ranks behind, holding the GPUs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != launcher:
            sys.exit(1)


def _monitor_once_torch_is_imported(channel: Channel, failed_ranks: list[int]) -> None:
    pid, world_size = os.getpid(), int(os.environ["WORLD_SIZE"])
    monitors: list[Any] = []

    def start(_torch: ModuleType) -> None:
        if os.getpid() == pid and not monitors:  # a forked child is no rank
            from nbaccel._worker.script_monitor import Monitor

            monitors.append(Monitor(channel, world_size))

    @atexit.register  # now, so that it runs after every handler of the script's
    def finish() -> None:
        if os.getpid() == pid and monitors:
            monitors[0].finish(has_failed=bool(failed_ranks))
            threads.await_idle_gloo_threads()

    import_hooks.after_import("torch", start)


def _resemble_python(command: Command) -> None:
    target, sys.argv = command.target, [command.target, *command.arguments]
    if command.kind == "program":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
        os.execvp(target, sys.argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Whole lines, at once: the ranks share these, and a log file should be up to date.
            stream.reconfigure(line_buffering=True, write_through=False)
    if not getattr(sys.flags, "safe_path", False):
        is_module = command.kind == "module"
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))


def _run(command: Command) -> None:
    if os.environ.get("NBACCEL_DEBUG") == "true":  # as the launcher writes it
        from nbaccel._runtime import debug

        debug.enable()
    if command.kind == "module":
        runpy.run_module(command.target, run_name="__main__", alter_sys=True)
        return
    # runpy would take `__main__` away again before the script's threads and exit handlers run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    run_file(command.target, main)


def run_file(file: str, main: ModuleType) -> None:
    path = os.path.abspath(file)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _describe(error: BaseException, who: str) -> Failed:
    failed = failures.report(error)
    text, status = failed.headline, 128 + signal.SIGINT if failed.interrupted else 1
    if isinstance(error, SystemExit):
        text = f"it exited with: {error.code}"
        if error.code is None or isinstance(error.code, int):
            status = (error.code or 0) % 256
            text = f"it exited with status {status}."
    echo = bool(status) and (failed.echo or echoes.is_echo(error.__cause__ or error.__context__))
    how = "lost contact with another rank. Did one end early?" if echo else "failed first:"
    summary = f"{who} {how} " + text.strip().partition("\n")[0][:300]
    return replace(failed, echo=echo, exiting=True, summary=summary, status=status)


def _users_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return frames
