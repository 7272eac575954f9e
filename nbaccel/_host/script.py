"""This machine's ranks of a script: plain processes, with torchrun's variables."""

import logging
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from signal import SIGKILL

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel._host import gpus, plan
from nbaccel._ipc import descriptors, wiring
from nbaccel._ipc.channel import Channel
from nbaccel._protocol.messages import Done, Exited, Stopped
from nbaccel._protocol.script import Command
from nbaccel._rendezvous import network
from nbaccel._rendezvous.store import Meeting
from nbaccel._strategies.xla import chips

_log = logging.getLogger("nbaccel.host")

_BOOTSTRAP = (
    "import sys; before, sys.path = (sys.path, set(sys.modules)), {path!r}; "
    "from nbaccel._worker.script import main; main({channel}, {launcher}, *before)"
)


@dataclass(frozen=True)
class Layout:
    """This machine's part of a job."""

    settings: Settings
    processes: int
    environment: Mapping[str, str]
    tpu_cores_each: int = 0
    by_rank: Mapping[str, str] = field(default_factory=dict)
    """More variables, in whose values `{rank}` stands for each rank's number."""


def lay_out(settings: Settings) -> Layout:
    if chips.are_wanted(settings):
        used = chips.choose(chips.available(), settings)
        environment = resolve.for_other_libraries(settings, "xla", used.cores)
        return Layout(replace(settings, strategy="xla"), used.count, environment, used.cores_each)
    given = gpus.allocate(settings)
    found, ranks = given.devices, given.ranks
    environment = {**resolve.for_other_libraries(settings, found.type, ranks), **given.environment}
    if ranks > 1 and not os.environ.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(plan.threads_each(ranks))
    return Layout(given.settings, ranks, environment, by_rank=found.sharing_variables(ranks))


class ScriptHost:
    """A `Host`. Its ranks write to this process's own streams, and start without a task."""

    def __init__(
        self, command: Command, layout: Layout, meeting: Meeting, restarts: int, where: str
    ) -> None:
        assert meeting.status is not None
        self.ranks = range(meeting.first_rank, meeting.first_rank + layout.processes)
        self._is_program = command.kind == "program"
        self._folder = tempfile.TemporaryDirectory(prefix="nbaccel-")
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._channels: dict[int, Channel] = {}
        settings = replace(layout.settings, machine_rank=meeting.node_rank)
        common = {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **plan.FLIGHT_RECORDER,
            **os.environ,
            **network.interfaces(meeting.status.main_address),
            **layout.environment,
            **resolve.for_ranks(settings),
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": str(meeting.world_size),
            "GROUP_WORLD_SIZE": str(meeting.machines),
            "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
            "TORCHELASTIC_RUN_ID": f"nbaccel-{meeting.status.port}",
        }
        try:
            for index, rank in enumerate(self.ranks):
                own = {
                    **meeting.variables(index, layout.processes, restarts),
                    **{name: value.format(rank=rank) for name, value in layout.by_rank.items()},
                    "ROLE_RANK": str(rank),
                    "TORCHELASTIC_ERROR_FILE": os.path.join(self._folder.name, f"{rank}.json"),
                }
                self._start(rank, command.target, common | own)
                self.send(rank, replace(command, where=where, tpu_cores_each=layout.tpu_cores_each))
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, target: str, environment: Mapping[str, str]) -> None:
        ours, theirs = descriptors.socket_pair()
        code = _BOOTSTRAP.format(
            path=wiring.search_path(), channel=theirs.fileno(), launcher=os.getpid()
        )
        self._running[rank] = subprocess.Popen(
            [sys.executable, "-c", code, target],  # the target is there for `ps`
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        self._channels[rank] = Channel(ours)
        _log.debug("rank %d is process %d", rank, self._running[rank].pid)

    def send(self, rank: int, message: object) -> None:
        with suppress(KeyError, OSError):
            self._channels[rank].send(message)

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        poller = select.poll()
        for channel in self._channels.values():
            poller.register(channel, select.POLLIN)
        poller.poll(seconds * 1000)
        return [(rank, message) for rank in list(self._running) for message in self._read(rank)]

    def _read(self, rank: int) -> Iterator[object]:
        code = self._running[rank].poll()
        while rank in self._channels and self._channels[rank].ready():
            try:
                yield self._channels[rank].receive()
            except (EOFError, OSError):  # it has ended, or become another program
                self._channels.pop(rank).close()
        if code is not None:
            if code:
                self.signal(rank, SIGKILL, children=True)  # what it had started
            del self._running[rank]
            self._channels.pop(rank, None)
            yield from [Exited(code)] if code else [Done(None), Stopped()]

    def request_stack(self, rank: int) -> None:
        """A script keeps its signal handlers to itself, so there is no way."""

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        # macOS refuses to signal a group that holds only the dead.
        with suppress(KeyError, ProcessLookupError, PermissionError):
            deliver = os.killpg if children or self._is_program else os.kill
            deliver(self._running[rank].pid, number)

    def close(self) -> None:
        for rank, process in self._running.items():
            self.signal(rank, SIGKILL, children=True)
            process.wait()
        self._running.clear()
        self._folder.cleanup()
