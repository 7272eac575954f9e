"""Starts agents by commands such as ssh and srun, whose stdin and stdout become their streams."""

import json
import logging
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from nbaccel._ipc import descriptors
from nbaccel._remote import greeting, versions
from nbaccel._remote.stream import Stream
from nbaccel._remote.versions import Remedy
from nbaccel._runtime.events import Event
from nbaccel.errors import ConfigError, MachineError

_log = logging.getLogger("nbaccel.remote")

TICK = 0.05
STARTING_SECONDS = 300.0
"""How long an agent may be silent at first: loading torch from a cold disk holds the GIL."""
_GREETING_SECONDS = 120.0
_AT_ONCE = 8
"""sshd begins to refuse connections once ten have not logged in yet."""
CACHE_SHARE = 8
"""A machine keeps payloads in up to an eighth of its memory."""


class Watcher(Protocol):
    """Is shown what is being waited for. `tick` is called all the while, and may raise."""

    def handle(self, rank: int, event: Event) -> None: ...
    def status(self, text: str | None) -> None: ...
    def note(self, text: str) -> None: ...
    def tick(self) -> None: ...


def _ignore(*_: object) -> None:
    pass


class Callbacks:
    """A `Watcher` that is not a view."""

    def __init__(
        self,
        handle: Callable[..., None] = _ignore,
        status: Callable[..., None] = _ignore,
        note: Callable[..., None] = _ignore,
        tick: Callable[..., None] = _ignore,
    ) -> None:
        self.handle, self.status, self.note, self.tick = handle, status, note, tick


@dataclass(frozen=True, repr=False)
class Startup:
    """What a new agent is to be."""

    environment: Mapping[str, str]
    module: str = "nbaccel._agent.arrival"
    arguments: tuple[object, ...] = ()
    """For that module's `main`."""
    libraries: Sequence[str] = field(default=(), compare=False)
    """Those whose versions to compare, beside the ones that nbaccel needs."""


@dataclass(frozen=True)
class Route:
    """The way to one machine."""

    name: str
    """As the user wrote it."""
    command: Sequence[str]
    """Runs `greeting.BOOTSTRAP` there."""
    remedy: Remedy
    workdir: str | None = None
    environment: Mapping[str, str] | None = field(default=None, repr=False)
    """The command's own."""


class Command:
    """A process that is talked to through a socket, out of reach of any terminal."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None) -> None:
        self.line, theirs = descriptors.socket_pair()
        self._errors = descriptors.anonymous_file()
        _log.debug("starting %s", command[0])
        try:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors.fileno(),
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(f"{command[0]} cannot be run here: {error.strerror}.") from None
        finally:
            theirs.close()

    def last_words(self, seconds: float = 0.5) -> str:
        """The end of its stderr, indented, after waiting for it to exit."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        size = os.fstat(self._errors.fileno()).st_size
        text = os.pread(self._errors.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")
        return "".join(f"\n  {line.strip()}" for line in text.splitlines()[-20:] if line.strip())

    def end(self, seconds: float = 0) -> None:
        """Close its stdin, and kill it if it has not ended within `seconds`."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.line.fileno())) as line:
            line.shutdown(socket.SHUT_WR)
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with a jump host's ssh
            self._process.wait()


class Link:
    """One agent, and what it has been told so far."""

    def __init__(self, name: str, stream: Stream, command: Command | None = None) -> None:
        self.name, self.stream, self._command = name, stream, command
        self.code: Mapping[str, bytes] = {}
        self.modules: set[str] = set()
        self.round_trip: float | None = None

    def why_closed(self) -> str:
        if self.stream.went_silent:
            return f"nothing has come from {self.name} for {self.stream.patience:g} s."
        words = self._command.last_words() if self._command else ""
        return f"the connection to {self.name} has closed{':' if words else '.'}{words}"

    def close(self, seconds: float = 0) -> None:
        """The agent ends, and its ranks with it. Its command has `seconds` to tell it so."""
        self.stream.close()
        if self._command is not None:
            self._command.end(seconds)


class _Attempt:
    def __init__(self, route: Route, startup: Startup) -> None:
        self.route, self.command = route, Command(route.command, route.environment)
        self._heard, self._began = b"", time.monotonic()
        order = {
            "files": versions.files(),
            "libraries": [*versions.NEEDED, *startup.libraries],
            "workdir": route.workdir,
            "module": startup.module,
            "arguments": startup.arguments,
        }
        code = f"{Path(greeting.__file__).read_text()}\nmain({order!a})"
        variables = {**startup.environment, greeting.VARIABLE: code}
        self._unsent = json.dumps(variables).encode() + b"\n"

    def advance(self) -> dict[str, Any] | None:
        """What the machine has said of itself, once it has."""
        with socket.socket(fileno=os.dup(self.command.line.fileno())) as line:
            line.setblocking(True)  # whatever `socket.setdefaulttimeout` was told
            with suppress(OSError):
                self._unsent = self._unsent[line.send(self._unsent, socket.MSG_DONTWAIT) :]
            try:
                self._heard += (news := line.recv(1 << 16, socket.MSG_DONTWAIT))
            except BlockingIOError:
                news = None
            except OSError:
                news = b""
        answer, is_whole, _ = self._heard.partition(greeting.MARK)[2].partition(b"\n")
        if is_whole:
            facts: dict[str, Any] = json.loads(answer)
            return facts
        is_late = time.monotonic() - self._began > _GREETING_SECONDS
        if news == b"" or is_late:
            words = self.command.last_words()
            how = f" within {_GREETING_SECONDS:g} s" * is_late
            raise MachineError(
                f"Nothing could be started on {self.route.name}{how}{':' if words else '.'}{words}"
            )
        return None


def connect(routes: Sequence[Route], startup: Startup, watcher: Watcher) -> list[Link]:
    """A link to a new agent on each machine. If any fails, all are ended."""
    attempts: list[_Attempt] = []
    facts: dict[_Attempt, dict[str, Any]] = {}
    began = time.monotonic()
    try:
        while len(facts) < len(routes):
            more = routes[len(attempts) : len(facts) + _AT_ONCE]
            attempts.extend(_Attempt(route, startup) for route in more)
            waiting, poller = [each for each in attempts if each not in facts], select.poll()
            for each in waiting:
                poller.register(each.command.line, select.POLLIN)
            poller.poll(TICK * 1000)
            facts |= {each: said for each in waiting if (said := each.advance())}
            if time.monotonic() - began > 1:
                watcher.status(f"Connecting to {listed([each.route.name for each in waiting])}.")
            watcher.tick()
        _compare([(each.route, facts[each]) for each in attempts], watcher)
        return [_link(each, facts[each]) for each in attempts]
    except BaseException:
        for each in attempts:
            each.command.end()
        raise
    finally:
        watcher.status(None)


def _compare(machines: Sequence[tuple[Route, versions.Facts]], watcher: Watcher) -> None:
    refusals = [
        "\n".join([f"{route.name} cannot run this kernel's code.", *found])
        for route, facts in machines
        if (found := versions.obstacles(facts, route.remedy))
    ]
    if refusals:
        raise ConfigError("\n".join(refusals[:4]))
    doubts = [(route, versions.doubts(facts, route.remedy)) for route, facts in machines]
    for route, doubt in [each for each in doubts if each[1]][:4]:
        watcher.note(f"Objects may not arrive on {route.name} as they left. {doubt}")


def _link(attempt: _Attempt, facts: versions.Facts) -> Link:
    line = attempt.command.line
    with suppress(OSError):  # The stream will say so.
        os.write(line.fileno(), greeting.GO_ON)
    stream = Stream(line, line, STARTING_SECONDS, facts["memory"] // CACHE_SHARE)
    return Link(attempt.route.name, stream, attempt.command)


def listed(names: Sequence[str]) -> str:
    shown = [*names[:3], f"{len(names) - 3} more"] if len(names) > 4 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
