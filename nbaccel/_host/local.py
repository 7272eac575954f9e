"""This machine's workers: forked or spawned processes that take tasks."""

import codecs
import logging
import os
import select
import signal
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from nbaccel._host import processes
from nbaccel._host.plan import Origin, Plan
from nbaccel._host.processes import Process, RankLines
from nbaccel._ipc.wiring import DUMP_STACK
from nbaccel._protocol.messages import Exited, Ready, StackDump, Stopped
from nbaccel._protocol.setup import Setup
from nbaccel._rendezvous.store import Meeting
from nbaccel._runtime.events import Output
from nbaccel._runtime.sources import Frame

_log = logging.getLogger("nbaccel.host")

_MOST_MESSAGES = 200
"""Read from one rank at a time, so that a flood does not starve the others."""


class _Connection:
    """Reads one rank's channel and its two streams."""

    def __init__(self, process: Process, lines: RankLines) -> None:
        self.process, self.channel, self.is_open = process, lines.channel, True
        self.dump: tuple[Frame, ...] | None = None
        """While a stack is awaited, as much of it as had been written at the last look."""
        self._thread: int | None = None
        decoder = codecs.getincrementaldecoder("utf-8")
        self.pipes = {
            "stdout": (lines.stdout, decoder("replace")),
            "stderr": (lines.stderr, decoder("replace")),
        }

    def read(self) -> Iterator[object]:
        yield from self._read_output()
        for _ in range(_MOST_MESSAGES):
            if not (self.is_open and self.channel.ready()):
                return
            try:
                message = self.channel.receive()
            except (EOFError, OSError):
                message = Exited(self.process.exit_code(1), self.process.dumped_stack(self._thread))
                self.process.kill()  # its DataLoader workers
            if isinstance(message, Ready):
                self._thread = message.thread
            self.is_open = not isinstance(message, Exited | Stopped)
            yield from self._read_output()  # what it printed before the message comes before it
            yield message

    def _read_output(self) -> Iterator[Output]:
        for stream, (pipe, decoder) in list(self.pipes.items()):
            with suppress(BlockingIOError):
                data = os.read(pipe.fileno(), 1 << 20)
                if text := decoder.decode(data, final=not data):
                    yield Output("stderr" if stream == "stderr" else "stdout", text)
                if not data:
                    del self.pipes[stream]

    def read_dump(self) -> Iterator[StackDump]:
        """It is written line by line, so it is whole once it has stopped growing."""
        if self.dump is not None:
            before, self.dump = self.dump, self.process.dumped_stack(self._thread)
            if before and before == self.dump:
                self.dump = None
                yield StackDump(before)


class LocalHost:
    """A `WorkerHost`. It does not wait for its ranks: messages queue until they are ready."""

    def __init__(self, plan: Plan, meeting: Meeting) -> None:
        origin = plan.origin or Origin.now()
        now, randomness, own_modules = origin.state, origin.randomness, origin.own_modules
        self.also_wakes: list[int] = []
        """Descriptors that end a wait in `receive` when they can be read."""
        variables = [plan.variables(index, meeting) for index in range(plan.processes)]
        # The next launch needs the device's memory, but need not wait for the CPU's.
        self._awaits_exit = plan.devices.type != "cpu"
        self._processes = processes.start(
            [{**now.environment, **each} for each in variables], plan.ranks_each
        )
        connections = (_Connection(each, lines) for each in self._processes for lines in each.lines)
        self._connections = dict(enumerate(connections, meeting.first_rank))
        for index, own in enumerate(variables):
            rank, where = self.ranks[index * plan.ranks_each], plan.placement(index, meeting)
            _log.debug("rank %d is process %d", rank, self.pid(rank))
            setup = Setup(where, meeting.address, plan.threads, now, randomness, own, own_modules)
            self.send(rank, setup)

    @property
    def ranks(self) -> list[int]:
        return sorted(self._connections)

    def renumber(self, new: Mapping[int, int]) -> None:
        self._connections = {new[rank]: each for rank, each in self._connections.items()}

    def pid(self, rank: int) -> int:
        return self._connections[rank].process.pid

    def send(self, rank: int, message: object) -> None:
        with suppress(OSError):
            self._connections[rank].channel.send(message)

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        connections = {rank: each for rank, each in self._connections.items() if each.is_open}
        poller, owners = select.poll(), {}
        for rank, each in connections.items():
            for number in (each.channel.fileno(), *(p.fileno() for p, _ in each.pipes.values())):
                poller.register(number, select.POLLIN)
                owners[number] = rank
        for number in self.also_wakes:
            poller.register(number, select.POLLIN)
        woken = dict.fromkeys(owners[n] for n, _ in poller.poll(seconds * 1000) if n in owners)
        news = [(rank, message) for rank in woken for message in connections[rank].read()]
        return news + [(r, dump) for r, each in connections.items() for dump in each.read_dump()]

    def request_stack(self, rank: int) -> None:
        connection = self._connections[rank]
        connection.dump = ()
        connection.process.forget_stack()
        connection.process.signal(DUMP_STACK)

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        process = self._connections[rank].process
        if number == signal.SIGKILL:
            process.kill()
        else:
            process.signal(number, children)

    def activity(self) -> list[int]:
        numbers = [0]
        for process in self._processes:
            with suppress(psutil.Error, AttributeError):
                watched = psutil.Process(process.pid)
                numbers += [int(sum(watched.cpu_times())), watched.io_counters().write_chars >> 16]
        return numbers

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.close(wait=self._awaits_exit)
        for connection in self._connections.values():
            connection.is_open = False
        self._processes = []
