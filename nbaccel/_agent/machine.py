"""The agent of one machine: starts ranks there for a supervisor elsewhere, and carries messages."""

import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from nbaccel._config.settings import Settings
from nbaccel._driver.background import agents
from nbaccel._driver.far import FarPlan
from nbaccel._forkserver.server import ForkServer
from nbaccel._host import forks, plan, processes
from nbaccel._host.local import LocalHost
from nbaccel._host.plan import Plan
from nbaccel._ipc import descriptors
from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol.setup import Placement
from nbaccel._remote import chunks, code, messages, reducers
from nbaccel._remote.links import STARTING_SECONDS, TICK
from nbaccel._remote.messages import Answer, News, Offer, Start
from nbaccel._remote.stream import Stream
from nbaccel._rendezvous import network
from nbaccel._rendezvous.store import Address, Meeting
from nbaccel._runs import folder, tunnel
from nbaccel._runs.claims import Demand
from nbaccel._runs.requests import Assignment
from nbaccel._runtime import logs
from nbaccel._serialization import inventory
from nbaccel._targets.joined import Gathering, Joined, introduce
from nbaccel._worker import shell
from nbaccel._worker.abroad import Abroad
from nbaccel.errors import ConfigError, MachineError, NbaccelError

_IDLE_SECONDS = 900.0
"""How long it waits for another launch."""
_MOST_UNSENT = 200
"""Lists of messages. A kernel reads none between cells, and then ranks that print must wait."""
_REACHING_SECONDS = 8.0


class Machine:
    """It ends when its stream does, and the ranks end with it."""

    def __init__(
        self, reading: Descriptor, writing: Descriptor, terminated: threading.Event
    ) -> None:
        logs.configure()
        self._folder = Path(tempfile.mkdtemp(prefix="nbaccel-code-"))
        self._terminated, self._expects_sigterm = terminated, False
        self._host: LocalHost | None = None
        self._store: object = None
        self._gathering: Gathering | None = None
        self._stream = Stream(
            reading, writing, STARTING_SECONDS, reducers=reducers.FROM_RANKS, on_end=self._end
        )
        with suppress(ConfigError):  # A `Survey` says so. A login node gets none.
            self._stream.cache = chunks.disk_cache()

    def _end(self, status: int = 0) -> NoReturn:
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(status)

    def serve(self) -> NoReturn:
        stream, last_used = self._stream, time.monotonic()
        try:
            while self._host or time.monotonic() - last_used < _IDLE_SECONDS:
                host = self._host if stream.unsent < _MOST_UNSENT else None
                if host and (news := host.receive(TICK)):
                    stream.send(News(time.monotonic(), news))
                while stream.ready(0 if host else TICK):
                    self._take(stream.receive())
                    host, last_used = self._host, time.monotonic()
                if self._terminated.is_set():
                    if not self._expects_sigterm:
                        os.write(2, b"nbaccel's agent was ended by SIGTERM.\n")
                        break
                    self._terminated.clear()
                    stream.send(messages.Terminated())
        except EOFError:
            pass
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        self._end()

    def _take(self, request: object) -> None:
        match request:
            case messages.Calls(calls):
                for method, arguments in calls if self._host else ():
                    getattr(self._host, method)(*arguments)
            case messages.Update(changed, modules):
                code.write(self._folder, changed)
                inventory.adopt(list(modules))
                forks.start()
            case messages.Patience(seconds):
                self._stream.patience = seconds
            case messages.CloseStore():
                self._store = None
            case messages.Finish():
                if self._host is not None:
                    self._host.close()
                if self._gathering is not None:
                    self._gathering.close()
                self._host = self._store = self._gathering = None
            case _:
                try:
                    self._stream.send(Answer(self._answer(request)))
                except (NbaccelError, OSError) as error:
                    self._stream.send(Answer(None, str(error), isinstance(error, ConfigError)))

    def _answer(self, request: object) -> object:
        match request:
            case messages.Survey(settings):
                self._stream.cache = chunks.disk_cache()
                found = _plan(settings)
                return Offer(
                    found.ranks, found.devices.type, len(found.devices.indices), _address()
                )
            case messages.OpenStore(host, port):
                self._store = None
                self._store = store = network.serve(host, port)
                return Address(host, store.port, network.is_offline())
            case Start():
                self._host = self._start(request)
                self._host.also_wakes = [self._stream.fileno()]
                return list(map(self._host.pid, self._host.ranks))
            case messages.Activity():
                return self._host.activity() if self._host else []
            case tunnel.Gather(host, port, secret):
                self._gathering = Gathering(host, port, secret)
                return self._gathering.port
            case tunnel.Join(host, port, secret, number):
                _leave_to_another(introduce(reach(host, port), secret, number))
            case tunnel.Submit():
                return self._submit(request)
        return None  # to a `Ping`

    def _submit(self, order: tunnel.Submit) -> str:
        far = order.plan
        assert isinstance(far, FarPlan)
        if order.gathered:
            ours, theirs = descriptors.socket_pair()
            _leave_to_another(theirs)
            lines = [ours, *(self._gathering.close() if self._gathering else ())]
            far = replace(far, stand_in=Joined(order.gathered, lines, far.target._link_timeout))
        # Hidden, since its name is one among the runs of the kernel's machine.
        path = folder.root() / ".mirrored" / order.description.id
        described = replace(order.description, host=socket.gethostname())
        made, lock = folder.create(described, described.name, path)
        try:
            agents.assign(Assignment(made, lock, far, Demand(), order.call, order.timeout))
        except BaseException:
            made.remove()
            raise
        return str(path)

    def _start(self, order: Start) -> LocalHost:
        settings, self._expects_sigterm = order.settings, order.survives_sigterm
        if settings.machine_rank:
            reach(order.address.host, order.address.port).close()
        found = _plan(code.with_files_in(self._folder, settings))
        given: dict[str, Any] = {each.name: getattr(found, each.name) for each in fields(found)}
        given |= {"origin": order.origin, "restarts": order.restarts}
        given["environment"] = {**os.environ, **found.environment, **order.environment}
        wrap = lambda inner: Abroad(inner, str(self._folder), order.survives_sigterm)  # noqa: E731
        first = found.ranks * settings.machine_rank
        meeting = _Meeting(order.address, found.ranks * settings.num_machines, first)
        meeting.number = settings.machine_rank
        return LocalHost(_Plan(**given, wrap=wrap), meeting)


def _leave_to_another(line: Descriptor) -> None:
    agent = processes.start_detached("_agent.machine")
    agent.send(line)
    agent.receive()


def main(channel: int, fork_server: ForkServer | None, with_shell: bool = False) -> NoReturn:
    """Where an agent starts that outlives the connection from the kernel."""
    if with_shell:
        shell.create(ModuleType("__main__"))
    parent = Channel(Descriptor(channel))
    line = parent.receive()
    parent.send(None)
    parent.close()
    if fork_server is not None:
        forks.inherit(fork_server)
    Machine(line, line, threading.Event()).serve()


def _plan(settings: Settings) -> Plan:
    found = plan.for_settings(settings)
    if found.devices.type == "xla":
        raise ConfigError("on= cannot drive a TPU. Open the notebook on the TPU's own machine.")
    return found


@dataclass(frozen=True, kw_only=True)
class _Plan(Plan):
    wrap: Callable[[Placement], Placement]

    def placement(self, process: int, meeting: Meeting) -> Placement:
        return self.wrap(super().placement(process, meeting))


class _Meeting(Meeting):
    number = 0

    @property
    def node_rank(self) -> int:
        return self.number


def _address() -> str:
    """One that has worked for somebody else. The name that the user wrote may be an alias."""
    if len(connection := os.environ.get("SSH_CONNECTION", "").split()) == 4:
        return connection[2]
    node = os.environ.get("SLURMD_NODENAME", "")
    return node if node and network.is_this_machine(node) else socket.gethostname()


def reach(host: str, port: int) -> socket.socket:
    """A connection to the first machine. torch would try for many minutes, and say nothing."""
    try:
        return socket.create_connection((host, port), _REACHING_SECONDS)
    except OSError as error:
        raise MachineError(
            f"the first machine cannot be reached at {host}, port {port} "
            f"({error.strerror or error}). The machines must be able to connect to each other. "
            "If they know the first by another address, give that as master_addr."
        ) from None
