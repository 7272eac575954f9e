"""Stands beside a run's agent for a kernel elsewhere: sends its folder, and carries requests."""

import os
import select
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nbaccel._agent.arrival import take_stdio
from nbaccel._driver.background.run import Run
from nbaccel._ipc.channel import Channel
from nbaccel._remote import chunks
from nbaccel._remote.links import TICK
from nbaccel._remote.reducers import FROM_RANKS
from nbaccel._remote.stream import Stream
from nbaccel._runs import folder, sockets
from nbaccel._runs.folder import RunFolder, State
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.tunnel import Appended, Closed, Marked, Passed, Stored
from nbaccel.errors import ConfigError, RunError

_MOST_UNSENT = 50
_READ_BYTES = 1 << 20


def main(path: str, position: int, patience: float) -> NoReturn:
    """`position` is how much of the journal the kernel has."""
    try:
        stream = Stream(*take_stdio(), patience, reducers=FROM_RANKS, on_end=lambda: os._exit(0))
        with suppress(ConfigError):  # The run's own agents have said so.
            stream.cache = chunks.disk_cache()
        run = None
        try:
            run = folder.read(Path(path))
            ending = _Gateway(run, stream, position).serve()
        except (FileNotFoundError, RunError) as error:
            ending = Outcome.refusal(f"The run is lost, with its folder {path}: {error}", "lost")
        stream.send(ending)
        while not isinstance(stream.receive(), Stored):
            pass
        with suppress(FileNotFoundError):
            if run is not None:
                run.remove()
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)


class _Gateway:
    def __init__(self, run: RunFolder, stream: Stream, position: int) -> None:
        self._run, self._stream, self._position = run, stream, position
        self._state: State | None = None
        self._connections: dict[int, Channel | None] = {}

    def serve(self) -> Outcome:
        while self._catch_up():
            poller = select.poll()
            poller.register(self._stream, select.POLLIN)
            is_clogged = self._stream.unsent > _MOST_UNSENT
            connections = {n: c for n, c in self._connections.items() if c and not is_clogged}
            for channel in connections.values():
                poller.register(channel, select.POLLIN)
            poller.poll(TICK * 1000)
            for number, channel in connections.items():
                if channel.ready():
                    self._pass_up(number, channel)
            while self._stream.ready():
                self._pass_down(self._stream.receive())
        return Run(self._run)._outcome()

    def _catch_up(self) -> bool:
        """Returns whether the run goes on."""
        state = self._run.state()  # First: the journal is whole before a run is over.
        with open(self._run.journal, "rb") as journal:
            journal.seek(self._position)
            while data := journal.read(_READ_BYTES):
                self._stream.send(Appended(data))
                self._position += len(data)
        if (goes_on := state in ("queued", "running", "asking")) and state != self._state:
            self._state = state
            self._stream.send(Marked(state))
        return goes_on

    def _pass_up(self, number: int, channel: Channel) -> None:
        try:
            message: object = Passed(number, channel.receive(), time.monotonic())
        except (EOFError, OSError):
            self._connections[number], message = None, Closed(number)
        self._catch_up()  # What was printed before a question or an answer comes before it.
        self._stream.send(message)

    def _pass_down(self, message: Passed | Closed) -> None:
        if isinstance(message, Closed):
            self._connections.pop(message.connection, None)
            return
        try:
            if message.connection not in self._connections:
                self._connections[message.connection] = sockets.connect(self._run)
            if channel := self._connections[message.connection]:
                channel.send(message.message)
        except (EOFError, OSError, RunError) as error:
            if isinstance(error, RunError):  # A login node's name may lead to several machines.
                self._stream.send(Passed(message.connection, Outcome.refusal(str(error))))
            self._connections[message.connection] = None
            self._stream.send(Closed(message.connection))
