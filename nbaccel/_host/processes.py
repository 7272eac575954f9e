"""The kernel's handle on a worker process, whether it was forked or spawned."""

import fcntl
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nbaccel._host import forks
from nbaccel._ipc import descriptors, wiring
from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol.forkserver import Detached
from nbaccel._runtime import sources
from nbaccel._runtime.sources import Frame

_log = logging.getLogger("nbaccel.host")

_PIPE_BYTES = 1 << 20
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*$", re.MULTILINE)


@dataclass(frozen=True)
class RankLines:
    """The kernel's ends of one rank's lines."""

    channel: Channel
    stdout: Descriptor
    stderr: Descriptor


class Process:
    """Dropping this object, or the kernel's death, kills the process and its children."""

    def __init__(self, ranks: int) -> None:
        self.pid = 0
        self._status: Channel | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._code: int | None = None
        self._killed = False
        # Our copy of the reading end keeps the trigger set even when the worker itself has died.
        self._lifeline = descriptors.pipe()
        self._crash_log = descriptors.anonymous_file()
        self.lines: list[RankLines] = []
        theirs = []
        for _ in range(ranks):
            control, stdout, stderr = descriptors.socket_pair(), _output_pipe(), _output_pipe()
            self.lines.append(RankLines(Channel(control[0]), stdout[0], stderr[0]))
            theirs.append((control[1], stdout[1], stderr[1]))
        self.wiring = wiring.Wiring(self._lifeline[0], self._crash_log, tuple(theirs))

    def spawn(self, environment: Mapping[str, str]) -> None:
        ends = self.wiring.map(Descriptor.fileno)
        arguments = (ends.lifeline, ends.crash_log, ends.lines, sources.ipython_shell() is not None)
        self._child = wiring.start_python(
            "_worker.main", arguments, ends.lifeline, ends.all(), environment, ends.lines[0][2]
        )
        self._started(self._child.pid)

    def adopt(self, status: Channel) -> None:
        self._status = status
        pid, records = status.receive()
        self._started(pid)
        for record in records if _log.isEnabledFor(logging.DEBUG) else ():
            _log.handle(record)

    def _started(self, pid: int) -> None:
        self.pid = pid
        for rank_lines in self.wiring.lines:
            for end in rank_lines:
                end.close()

    def exit_code(self, seconds: float = 0) -> int | None:
        """Negative for a signal. `None` while it runs, or if the fork server died before it."""
        if self._code is None and self._child is not None:
            with suppress(subprocess.TimeoutExpired):
                self._code = self._child.wait(seconds)
        elif self._code is None and self._status is not None and self._status.ready(seconds):
            with suppress(EOFError, OSError):
                self._code = self._status.receive()
        return self._code

    def signal(self, number: int, children: bool = False) -> None:
        if self.pid and not self._killed and self.exit_code() is None:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if children else os.kill)(self.pid, number)

    def kill(self) -> None:
        """End the process and everything in its process group."""
        self.signal(signal.SIGKILL, children=True)
        self._killed = True
        self._lifeline[1].close()

    def close(self, wait: bool) -> None:
        self.kill()
        if wait or self._child is not None:
            self.exit_code(30)
        for end in (*self.wiring.all(), self._status):
            if end is not None:
                end.close()
        for rank_lines in self.lines:
            for end in (rank_lines.channel, rank_lines.stdout, rank_lines.stderr):
                end.close()

    def dumped_stack(self, thread: int | None = None) -> tuple[Frame, ...]:
        """A thread's stack as `faulthandler` last wrote it, at a crash or `DUMP_STACK`.

        By default the main thread's, which comes last.
        """
        number = self._crash_log.fileno()
        size = os.fstat(number).st_size
        text = os.pread(number, 1 << 18, max(0, size - (1 << 18))).decode(errors="replace")
        parts = _THREAD.split(text)
        by_thread = dict(zip((int(each, 16) for each in parts[1::2]), parts[2::2], strict=True))
        found = _FRAME.findall(parts[-1] if thread is None else by_thread.get(thread, ""))
        del found[-1:]  # the bootstrap
        return tuple(Frame(file, int(line), function) for file, line, function in reversed(found))

    def forget_stack(self) -> None:
        os.ftruncate(self._crash_log.fileno(), 0)
        os.lseek(self._crash_log.fileno(), 0, os.SEEK_SET)


def _output_pipe() -> tuple[Descriptor, Descriptor]:
    reading, writing = descriptors.pipe()
    os.set_blocking(reading.fileno(), False)
    if sys.platform == "linux":
        with suppress(OSError):  # between cells nothing reads it
            fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return reading, writing


def start_detached(module: str) -> Channel:
    """Run `module.main` in a process that is no descendant of this one. Returns a line to it."""
    for _ in range(2 if forks.are_used() else 0):
        ours, theirs = descriptors.socket_pair()
        try:
            forks.request([Detached(f"nbaccel.{module}", theirs)])[0].receive()
            return Channel(ours)
        except (EOFError, OSError):
            forks.discard()
        finally:
            theirs.close()
    ours, theirs = descriptors.socket_pair()
    arguments = (theirs.fileno(), None, sources.ipython_shell() is not None)
    wiring.start_python(module, arguments, None, [theirs.fileno()], os.environ).wait()
    theirs.close()
    return Channel(ours)


def start(environments: Sequence[Mapping[str, str]], ranks_each: int) -> list[Process]:
    """One process for each of `environments`. A forked one learns its own from its `Setup`."""
    # A server may be stale or dead. If its successor fails too, spawning will show why.
    for _ in range(2 if forks.are_used() else 0):
        processes = [Process(ranks_each) for _ in environments]
        try:
            statuses = forks.request([process.wiring for process in processes])
            for process, status in zip(processes, statuses, strict=True):
                process.adopt(status)
            return processes
        except BaseException as error:
            for process in processes:
                process.close(wait=False)
            if not isinstance(error, EOFError | OSError):
                raise
            _log.debug("the fork server is out of date, or has died")
            forks.discard()
    _log.debug("spawning %d processes", len(environments))
    # Forked ranks agree on the order of a set of strings, so spawned ones should too.
    hash_seed = {"PYTHONHASHSEED": str(int.from_bytes(os.urandom(3), "little"))}
    processes = [Process(ranks_each) for _ in environments]
    for process, environment in zip(processes, environments, strict=True):
        process.spawn({**hash_seed, **environment})
    return processes
