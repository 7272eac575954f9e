"""The messages between the kernel and a rank. Events to show travel the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from nbaccel._runtime.flight_recorder import Calls, Operation
from nbaccel._runtime.sources import Frame, Source
from nbaccel._serialization.payload import Payload


class Task(Protocol):
    """Work for a rank's main thread. What it returns must survive plain `pickle`."""

    def run(self, rank: Any, /) -> Any: ...


# From the kernel.


@dataclass(frozen=True)
class RunTask:
    """Answered by one `Done` or `Failed`."""

    task: Task
    number: int = 0
    """If it runs the user's code, its place among such tasks: the same on every machine."""
    on_all_ranks: bool = True


@dataclass(frozen=True)
class Probe:
    """Answered by a `Snapshot`."""

    thorough: bool = False


@dataclass(frozen=True)
class Interrupt:
    """Raise `KeyboardInterrupt` in the latest task, once."""


@dataclass(frozen=True)
class Release:
    """Break the process groups' connections, so that a call blocked in one fails."""


@dataclass(frozen=True)
class Reply:
    """Answers an `Ask`, with `None` if nobody can type."""

    text: str | None


@dataclass(frozen=True)
class Response:
    """Answers the `Request` of this number."""

    number: int
    data: bytes


@dataclass(frozen=True)
class Drawn:
    """A display has taken its place after the text so far, so the rank may print again."""


@dataclass(frozen=True)
class Hold:
    """Begins a pause: do not pass the next update until told. Answered by `Promised`."""

    pause: int


@dataclass(frozen=True)
class PauseAt:
    """Go on to this update, say `Paused`, and take tasks there until `Resume`."""

    update: int


@dataclass(frozen=True)
class Resume:
    """Ends a pause, or calls it off."""

    interrupt: bool = False
    """Whether a paused rank raises `KeyboardInterrupt` where it stands."""


@dataclass(frozen=True)
class Stop:
    """Run the exit handlers, say `Stopped` and end."""


# From a rank.


@dataclass(frozen=True)
class Ready:
    """Its imports are over, and it has begun to take tasks."""

    thread: int | None = None
    """The identifier of the thread that runs them, if that is not the main one."""


@dataclass(frozen=True)
class Done:
    value: Any
    interrupted: bool = False
    """Whether the user's code caught an interrupt, and went on to its end."""
    exited: bool = False
    """Whether it ended by `sys.exit(0)`."""


@dataclass(frozen=True)
class Failed:
    time: float
    """By `time.monotonic`, which all processes of a machine share."""
    headline: str
    traceback: str
    stack: tuple[Frame, ...]
    cells: Mapping[str, Source]
    exceptions: Payload | None = None
    """The exception and then its causes, each with its traceback in tblib's form."""
    interrupted: bool = False
    echo: bool = False
    """Whether it only says that another rank went away."""
    draining: bool = False
    """Whether the rank stays busy until it sends `Drained`."""
    exiting: bool = False
    """Whether it is a program, which stays busy until its process has ended."""
    summary: str = ""
    """A program's last words, which name its rank."""
    status: int = 1


@dataclass(frozen=True)
class Ask:
    prompt: str
    password: bool = False


@dataclass(frozen=True)
class Request:
    """A call on an object that has stayed in the kernel."""

    number: int
    data: bytes


@dataclass(frozen=True)
class Promised:
    """The rank will not pass this update, counted from 1."""

    pause: int
    update: int


@dataclass(frozen=True)
class Paused:
    pause: int


@dataclass(frozen=True)
class LeftDebugger:
    """The user has ended its task from a debugger's prompt, by `q` or by an interrupt."""


@dataclass(frozen=True)
class Drained:
    """Its device has done all that the task gave it. This precedes `Done`, and follows `Failed`."""

    calls: Calls = field(default_factory=dict)
    damaged: bool = False
    """Whether an optimizer has stepped on the output of an aborted collective."""
    faulted: bool = False
    """Whether the device is of no more use to this process."""
    checkpoint: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """Where a rank is, and whether it is getting anywhere."""

    stack: tuple[Frame, ...]
    cells: Mapping[str, Source] = field(default_factory=dict)
    in_collective: bool = False
    """Whether its host is blocked in a distributed call."""
    progress: tuple[int, ...] = ()
    """Numbers that move when collectives start or end, and when its code goes on."""
    disk_reads: int = 0
    network_bytes: int = 0
    time: float = 0.0
    cpu_time: float = 0.0
    """Spent by the rank's own thread and the back end's."""
    calls: Calls = field(default_factory=dict)
    """Those given to its device."""
    on_device: tuple[Operation, ...] | None = ()
    """Those that the device has not finished. `None` if not read, since the rank is making more."""
    held_by_device: bool = False
    """Whether its host, if it stays here, is waiting for `on_device`."""
    in_order: bool = False
    """Whether each of `on_device` waits for those before it, even on another group."""
    connecting: bool = False
    """Whether it is starting a communicator, to which all members have come."""
    has_helpers: bool = False
    """Whether another thread of the user's may yet make a distributed call."""
    unsure: bool = False
    """Whether it may be waiting for something that is not recorded, or not part of the job."""
    backend_error: str | None = None
    interrupted: bool = False
    """Whether the task has been interrupted, and is in its `finally` or `except` blocks."""
    handling: Failed | None = None
    """After a thorough probe, the exception whose `finally` or `except` block it is in."""


@dataclass(frozen=True)
class Stopped:
    """It has ended as it should."""


# From a host, on a rank's behalf.


@dataclass(frozen=True)
class Exited:
    """Its process has ended without `Stopped`."""

    code: int | None
    """Negative for a signal, and `None` if it was lost."""
    stack: tuple[Frame, ...] = ()
    cause: str = ""
    """If it is on another machine, which can no longer be reached: why not."""


@dataclass(frozen=True)
class StackDump:
    stack: tuple[Frame, ...]
