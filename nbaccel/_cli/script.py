"""Runs this machine's ranks of a script, under the agent and rendezvous that torchrun uses."""

import logging
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from nbaccel._cli import failures, rank
from nbaccel._cli.crew import Crew
from nbaccel._cli.failures import Failure
from nbaccel._cli.hardware import Share
from nbaccel._config import resolve
from nbaccel._rendezvous import network
from nbaccel._runtime import echoes

_POLL = 0.05
# Every machine is known to be there by the time the agents meet.
_MEETING_SECONDS = 60


@dataclass(frozen=True)
class Command:
    """What each rank runs: a `script`, a `module` or a `program`."""

    kind: str
    target: str
    arguments: tuple[str, ...]


class _Agent(LocalElasticAgent):
    """Notes which ranks ended by themselves, which torch's report does not tell apart."""

    def __init__(self, spec: WorkerSpec, folder: Path, stopping: Callable[[], bool]) -> None:
        super().__init__(spec, DefaultLogsSpecs(str(folder)))
        self.ended: dict[int, float] = {}
        self._stopping = stopping

    def processes(self) -> dict[int, int]:
        return {w.global_rank: w.id for w in self.get_worker_group().workers if w.id}

    def living(self) -> dict[int, int]:
        return {n: pid for n, pid in self.processes().items() if n not in self.ended}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        for number, pid in self.living().items():
            if _has_ended(pid):
                self.ended[number] = time.time() - _POLL
        # At the first failure torch stops the rest, so it looks only after we have. While ranks
        # are being stopped, each gets its time to save, however the others end.
        if (self._stopping() and self.living()) or not self.ended:
            return RunResult(WorkerState.HEALTHY)
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _exit_barrier(self) -> None:
        """The crew waits instead: this barrier never hears of a failure on another machine."""


class Run:
    """One attempt at a script."""

    def __init__(self, command: Command, share: Share, crew: Crew) -> None:
        self._command, self._share, self._crew = command, share, crew
        self._store: dist.TCPStore | None = None
        self._agent: _Agent | None = None
        self._stopped_at = math.inf
        self._unsent: list[int] = []

    def open_port(self) -> int:
        if self._crew.attempt == 0:
            return self._crew.port
        # In a used store, new ranks would find the addresses of dead ones.
        self._store = network.serve(self._crew.main, 0)
        return self._store.port

    def run(self, port: int) -> list[Failure]:
        _quieten_torch()
        with tempfile.TemporaryDirectory(prefix="nbaccel-") as name:
            folder = Path(name)
            # Arguments go by file, since the agent rewrites `${local_rank}` in its own.
            rank.write_orders(
                folder,
                **asdict(self._command),
                environment=self._environment(),
                by_rank=self._share.by_rank,
                echo=echoes.PATTERN,
                tpu_cores_each=self._share.tpu_cores_each,
            )
            self._agent = agent = _Agent(self._spec(folder, port), folder, self._is_stopping)
            codes = {number: each.exitcode for number, each in agent.run().failures.items()}
            notes = {number: rank.read_note(folder, number) for number in agent.processes()}
        # torch 2.8 does not list the ranks that it stopped, though one may have failed by then.
        codes |= {n: note.status for n, note in notes.items() if note and codes and n not in codes}
        for number in codes:
            _signal(os.killpg, agent.processes()[number], signal.SIGKILL)  # what it had started
        # A rank may end between our look and torch's, which lists such a rank first.
        own = codes.keys() & agent.ended.keys() or list(codes)[:1]
        found = (
            self._failure(number, code, notes[number], agent.ended.get(number, time.time()))
            for number, code in codes.items()
            if number in own or notes[number]
        )
        return [failure for failure in found if failure.time < self._stopped_at]

    def send(self, number: int) -> None:
        # A script's data workers are spared, so that its handler can finish the step and save.
        whole = number == signal.SIGKILL or self._command.kind == "program"
        for pid in self._agent.living().values() if self._agent else ():
            _signal(os.killpg if whole else os.kill, pid, number)

    def stop(self, number: int) -> None:
        self._stopped_at = time.time()
        self._unsent.append(number)

    def close(self) -> None:
        self._agent = self._store = None

    def _is_stopping(self) -> bool:
        """The agent asks this once its ranks exist, which `stop` does not wait for."""
        while self._unsent:
            self.send(self._unsent.pop())
        return self._stopped_at < math.inf

    def _spec(self, folder: Path, port: int) -> WorkerSpec:
        crew = self._crew
        host = network.own_address(crew.main) if crew.machine == 0 else crew.main
        job = f"nbaccel-{crew.port}"
        return WorkerSpec(
            role="default",
            local_world_size=self._share.processes,
            rdzv_handler=StaticTCPRendezvous(
                host, port, crew.machine, crew.machines, job, _MEETING_SECONDS
            ),
            entrypoint=sys.executable,
            args=(rank.__file__, str(folder), self._command.target),
            master_addr=crew.main,
            max_restarts=0,  # the machines must restart together, which is the crew's work
            monitor_interval=_POLL,
        )

    def _environment(self) -> dict[str, str]:
        settings = replace(self._share.settings, machine_rank=self._crew.machine)
        return {
            **self._crew.interfaces,
            **self._share.environment,
            **resolve.for_ranks(settings, binding=True),
            "TORCHELASTIC_RESTART_COUNT": str(self._crew.attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
        }

    def _failure(self, number: int, code: int, note: rank.Note | None, ended: float) -> Failure:
        who = f"rank {note.rank if note else number}{self._crew.where}"
        if note is None:
            message = f"{who} failed first: it {failures.ending(code)}."
            return Failure(message, ended, failures.exit_status(code))
        if note.echo:
            message = f"{who} lost contact with another rank. Did one end early? {note.summary}"
            return Failure(message, note.time, echo=True)
        return Failure(f"{who} failed first: {note.summary}", note.time, note.status)


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _signal(deliver: Callable[[int, int], None], pid: int, number: int) -> None:
    # macOS refuses to signal a group that holds only the dead.
    with suppress(ProcessLookupError, PermissionError):
        deliver(pid, number)


def _quieten_torch() -> None:
    """The agent would add a page about processes that it stopped itself."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
