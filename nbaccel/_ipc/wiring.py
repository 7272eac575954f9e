"""The descriptors that a new process is given, and the command that starts a fresh interpreter."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

DUMP_STACK = signal.SIGURG  # ignored by a process that is not ready for it

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOTSTRAP = """\
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = {path!r}
for stream in sys.stdout, sys.stderr:
    stream.reconfigure(encoding="utf-8", errors="backslashreplace")
from nbaccel._ipc.descriptors import die_with
if (lifeline := {lifeline}) is not None:
    die_with(lifeline)
elif os.fork():
    os._exit(0)
from nbaccel.{module} import main
main(*{arguments!r})
"""


@dataclass(frozen=True)
class Wiring(Generic[T]):
    """A worker's ends of its lines to the kernel."""

    lifeline: T
    crash_log: T
    lines: tuple[tuple[T, ...], ...]
    """For each rank of the process: its control socket, its stdout and its stderr."""

    def all(self) -> list[T]:
        return [
            self.lifeline,
            self.crash_log,
            *(end for rank_lines in self.lines for end in rank_lines),
        ]

    def map(self, function: Callable[[T], U]) -> "Wiring[U]":
        lines = tuple(tuple(map(function, rank_lines)) for rank_lines in self.lines)
        return Wiring(function(self.lifeline), function(self.crash_log), lines)


def search_path() -> list[str]:
    """Where this process finds modules, in a form that holds in any working directory."""
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    return path if _HOME in path else [*path, _HOME]


def become_like_new() -> None:
    """In a fork: take the session, signals and streams that `start_python` would have given."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with open(os.devnull, "wb") as nothing:
        for stream in sys.stdout, sys.stderr:
            os.dup2(nothing.fileno(), stream.fileno())
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]


def start_python(
    module: str,
    arguments: tuple[object, ...],
    lifeline: int | None,
    descriptors: Sequence[int],
    environment: Mapping[str, str],
    output: int = subprocess.DEVNULL,
) -> "subprocess.Popen[bytes]":
    """Run `module.main(*arguments)` in a new interpreter, out of reach of the kernel's signals.

    Without a `lifeline` it runs on by itself, in a child of the process that is returned.
    """
    code = _BOOTSTRAP.format(
        path=search_path(), lifeline=lifeline, module=module, arguments=arguments
    )
    # `-u` unbuffers C's streams too, so a crash loses no output.
    return subprocess.Popen(
        [sys.executable, "-u", "-c", code],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors if lifeline is None else [lifeline, *descriptors],
        env=environment,
        start_new_session=True,
    )
