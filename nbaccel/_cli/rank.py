"""The first code in each rank of a script: it runs the user's, and notes when and how it failed.

The launcher runs this file by its path. It imports no third-party module, so the script starts
as it would under plain `python`.
"""

import builtins
import ctypes
import io
import json
import os
import re
import runpy
import signal
import sys
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

_ORDERS = "orders.json"
_PR_SET_PDEATHSIG = 1


class Note(NamedTuple):
    """How a rank failed, in its own words."""

    rank: int
    time: float
    summary: str
    status: int
    echo: bool


def write_orders(folder: Path, **orders: Any) -> None:
    (folder / _ORDERS).write_text(json.dumps({**orders, "launcher": os.getpid()}))


def read_note(folder: Path, rank: int) -> Note | None:
    try:
        return Note(*json.loads((folder / f"{rank}.json").read_text()))
    except (OSError, ValueError):
        return None


def _main(folder: Path) -> None:
    orders = json.loads((folder / _ORDERS).read_text())
    _die_with(orders["launcher"])
    os.environ.update(orders["environment"])
    os.environ.update({k: v.format(rank=os.environ["RANK"]) for k, v in orders["by_rank"].items()})
    _resemble_python(orders["kind"], orders["target"], orders["arguments"])
    process, pid = int(os.environ["RANK"]), os.getpid()

    def run(rank: int) -> None:
        try:
            _run(orders["kind"], orders["target"])
        except BaseException as error:
            note = _describe(rank, error, orders["echo"])
            if note.status == 0:
                return  # `sys.exit()` must not end a rank that shares this process
            if os.getpid() == pid:
                with suppress(OSError), open(folder / f"{process}.json", "x") as file:
                    json.dump(note, file)
            if isinstance(error, SystemExit):
                raise
            frames = _users_part(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(note.status)

    if cores := orders["tpu_cores_each"]:
        from nbaccel._strategies.xla import chips, replicas

        among = chips.Chips(int(os.environ["LOCAL_WORLD_SIZE"]), cores)
        replicas.run(process, among, lambda core, place, device: run(place.rank))
    else:
        run(process)


def _die_with(launcher: int) -> None:
    """A launcher that is killed outright must not leave ranks behind, holding the GPUs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != launcher:
            sys.exit(1)


def _resemble_python(kind: str, target: str, arguments: list[str]) -> None:
    sys.argv = [target, *arguments]
    if kind == "program":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
        os.execvp(target, sys.argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Whole lines, at once: the ranks share these, and a log file should be up to date.
            stream.reconfigure(line_buffering=True, write_through=False)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))


def _run(kind: str, target: str) -> None:
    if os.environ.get("NBACCEL_DEBUG"):
        from nbaccel._runtime import debug

        debug.enable()
    if kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # runpy would take `__main__` away again before the script's threads and exit handlers run.
    path = os.path.abspath(target)
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _describe(rank: int, error: BaseException, echo_pattern: str) -> Note:
    now = time.time()
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            status = (error.code or 0) % 256
            return Note(rank, now, f"it exited with status {status}.", status, False)
        return Note(rank, now, _first_line(f"it exited with: {error.code}"), 1, False)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    earlier = error.__cause__ or error.__context__
    echo = any(
        isinstance(each, RuntimeError) and re.match(echo_pattern, f"{type(each).__name__}: {each}")
        for each in (error, earlier)
    )
    status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return Note(rank, now, _first_line(text), status, echo)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


def _users_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
