"""Makes a run on other machines look like one on this: a thread plays the part of its agent.

It holds the lock of a folder here, keeps that folder's journal and state current, and answers on
its socket. At the end it stores the outcome, and the run is then wholly here. Without such a thread
in any kernel, the run is "disconnected", and whoever needs it next starts another.
"""

import itertools
import json
import os
import select
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._remote import links
from nbaccel._remote.links import TICK, Route, Startup
from nbaccel._remote.machines import Clock
from nbaccel._remote.stream import Stream
from nbaccel._remote.versions import Remedy
from nbaccel._runs import files, outcome, sockets
from nbaccel._runs.clients import Client, Listener
from nbaccel._runs.folder import RunFolder
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Attached, Returned
from nbaccel._runs.tunnel import Appended, Closed, Marked, Passed, Stored
from nbaccel._targets import ssh
from nbaccel.errors import MachineError, NbaccelError

_MOST_UNSENT = 200
_RETRY_SECONDS = 5.0

_failures: dict[str, tuple[float, str]] = {}
"""By a run's id, when its last mirror failed, and why."""


class Mirror(ABC):
    def __init__(self, folder: RunFolder, lock: Descriptor, way: Mapping[str, Any]) -> None:
        self._folder, self._lock, self._way = folder, lock, way
        self.is_current = threading.Event()
        """Also set when it has ended."""
        os.pwrite(lock.fileno(), b"%-10d\n" % os.getpid(), 0)
        files.machine_folder()
        Path(folder.description.socket).unlink(missing_ok=True)
        self._listener = Listener(sockets.listen(folder))
        _failures.pop(folder.description.id, None)
        threading.Thread(target=self._run, name="nbaccel mirror", daemon=True).start()

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:
            text = str(error) if isinstance(error, NbaccelError) else repr(error)
            _failures[self._folder.description.id] = time.monotonic(), text
        finally:
            with suppress(OSError):
                os.unlink(self._folder.description.socket)
            self._lock.close()  # First, so that a client who is cut off can tell why.
            self.is_current.set()
            self._listener.close()

    @abstractmethod
    def _follow(self) -> None:
        """Until the outcome is stored."""


class _OverSSH(Mirror):
    def _follow(self) -> None:
        way, position = self._way, self._folder.journal.stat().st_size
        remedy = Remedy(way["python"], way["ssh"])
        route = Route(way["name"], way["command"], remedy, None, ssh.without_prompts())
        arguments = (way["folder"], position, way["link_timeout"])
        startup = Startup(way["environment"], "nbaccel._agent.gateway", arguments)
        [link] = links.connect([route], startup, links.Callbacks())
        self._clients: dict[int, Client] = {}
        self._clock = Clock()
        try:
            self._store(self._relay(link.stream))
            link.stream.send(Stored())
            link.stream.flush(1)
            self._listener.close()
            link.stream.ready(5)  # It ends once it has removed its folder.
        except EOFError:
            reason = link.why_closed()
            raise MachineError(reason[0].upper() + reason[1:]) from None
        finally:
            link.close()

    def _relay(self, stream: Stream) -> Outcome:
        numbers, counter = dict[Client, int](), itertools.count()
        while True:
            # A kernel reads nothing from kept ranks between cells, and then they must wait.
            is_clogged = any(client.unsent > _MOST_UNSENT for client in numbers)
            poller = select.poll()
            for each in self._listener.descriptors + [stream.fileno()] * (not is_clogged):
                poller.register(each, select.POLLIN)
            poller.poll(TICK * 1000)
            for client, message in self._listener.receive():
                if client not in numbers:
                    numbers[client] = next(counter)
                    self._clients[numbers[client]] = client
                stream.send(Passed(numbers[client], message))
            for client in [each for each in numbers if not each.is_open]:
                del self._clients[number := numbers.pop(client)]
                stream.send(Closed(number))
            if not is_clogged and stream.ready():
                if isinstance(message := stream.receive(), Outcome):
                    return message
                self._take(message, stream)

    def _take(self, news: object, stream: Stream) -> None:
        match news:
            case Appended(data):
                with open(self._folder.journal, "ab") as journal:
                    journal.write(data)
            case Marked(state):
                self._folder.mark(state)
                stream.patience = self._way["link_timeout"]
                self.is_current.set()
            case Passed(number, message, sent) if number in self._clients:
                if sent:
                    self._clock.observe(sent, stream.arrived)
                self._clients[number].send(self._by_our_clock(message))
            case Closed(number) if number in self._clients:
                self._clients[number].hang_up()

    def _by_our_clock(self, message: object) -> object:
        translate = self._clock.translate
        if isinstance(message, list):
            return [(rank, translate(each)) for rank, each in message]
        if isinstance(message, Returned) and isinstance(message.value, Attached):
            for state in message.value.states:
                state.snapshots.clear()
                state.outcome = translate(state.outcome)
                state.finished_at += self._clock.offset
                state.died_at += self._clock.offset
        return message

    def _store(self, ending: Outcome) -> None:
        if self._folder.description.kept:
            self._folder.remove()
        else:
            outcome.save(ending, self._folder)


KINDS: dict[str, type[Mirror]] = {"ssh": _OverSSH}


def start(folder: RunFolder, lock: Descriptor, way: Mapping[str, Any]) -> None:
    """`way` is all that a later kernel needs to find the run. It holds no secret."""
    with files.written_atomically(folder.way) as file:
        file.write(json.dumps(way, indent=1).encode())
    KINDS[way["kind"]](folder, lock, way)


def reconnect(folder: RunFolder, patiently: bool = False) -> str:
    """Returns why the run is still disconnected, if it is. `patiently` is for those who poll."""
    failed, why = _failures.get(folder.description.id, (-_RETRY_SECONDS, ""))
    if folder.state() != "disconnected":
        return ""
    if not (patiently and time.monotonic() - failed < _RETRY_SECONDS):
        # Whoever only looks at the lock holds it for a moment.
        while not (lock := files.lock(folder.path / "agent.lock")):
            if folder.state() != "disconnected":
                return ""
        files.require_own(folder.way)
        way = json.loads(folder.way.read_bytes())
        KINDS[way["kind"]](folder, lock, way).is_current.wait()
        _, why = _failures.get(folder.description.id, (0, ""))
    return why and f"{folder.name!r} cannot be reached now, and may well be going on. {why}"


def require_connected(folder: RunFolder) -> None:
    if trouble := reconnect(folder):
        raise MachineError(trouble)
