"""Keeps one record per machine on machine 0's store, and a fresh copy of all of them here.

A thread of its own talks to the store, so a dead network never blocks a launcher or a kernel.
"""

import itertools
import json
import socket
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbaccel._config.settings import Settings
from nbaccel._rendezvous import network
from nbaccel._runtime import slurm
from nbaccel.errors import ConfigError

DEFAULT_PORT = 29500

_CALL_TIMEOUT = timedelta(seconds=60)
_LINGERING = 10

Record = dict[str, Any]


@dataclass(frozen=True)
class StoreLocation:
    """Where the store is, and this machine's number there."""

    main: str
    port: int
    machines: int
    number: int | None
    """`None` takes the next free one."""
    server: dist.TCPStore | None = None
    """On machine 0."""


def locate_store(settings: Settings, by_arrival: bool) -> StoreLocation:
    """Host the store if this is machine 0; `by_arrival`, that is the first one that can."""
    machines = settings.num_machines
    main = settings.main_process_ip or network.LOOPBACK
    port = settings.main_process_port or (DEFAULT_PORT if machines > 1 else 0)
    by_arrival = by_arrival and machines > 1
    if network.is_this_machine(main) if by_arrival else settings.machine_rank == 0:
        try:
            server = network.serve(main, port)
            return StoreLocation(main, server.port, machines, 0, server)
        except ConfigError:
            if not by_arrival:
                raise
    return StoreLocation(main, port, machines, None if by_arrival else settings.machine_rank)


class NodeStatus:
    """This machine's view of what each machine has posted."""

    def __init__(self, location: StoreLocation, **record: Any) -> None:
        self.main, self.port, self.machines = location.main, location.port, location.machines
        self.number = -1 if location.number is None else location.number
        """This machine's rank; -1 until it is given one."""
        self.error: Exception | None = None
        """What stopped the records from being renewed."""
        self._server = location.server
        self._mine = {"host": slurm.node_name() or socket.gethostname(), "left": False, **record}
        self._records: dict[int, Record] = {}
        self._heard: dict[int, float] = {}
        self._asked = self._awake = time.monotonic()
        self._reached = self.main
        self._closing = False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbaccel-status", daemon=True)
        self._thread.start()

    @property
    def records(self) -> dict[int, Record]:
        """By machine. Empty until the store has answered."""
        return {**self._records, self.number: self._mine} if self._records else {}

    @property
    def main_address(self) -> str:
        """Machine 0's address on the job's network. On Debian, its own name gives it 127.0.1.1."""
        if self.number > 0:
            return self._reached
        seen = (record["reached"] for number, record in self._records.items() if number > 0)
        own = sorted(filter(network.is_this_machine, set(seen)), key=network.is_loopback)
        return own[0] if own else self.main

    def post(self, **changes: Any) -> None:
        self._mine = {**self._mine, **changes}
        self._news.set()

    def name(self, number: int) -> str:
        record = self.records.get(number)
        host = record["host"] if record else slurm.node_name(number)
        return f"machine {number} ({host})" if host else f"machine {number}"

    def silent(self, seconds: float) -> list[int]:
        """The machines that were here, and have not been heard for `seconds`."""
        now = time.monotonic()
        if now - self._asked > 1:
            self._awake = now  # this process was suspended or busy, and may not have listened
        self._asked = now
        heard = dict(self._heard).items()
        quiet = sorted(n for n, last in heard if now - max(last, self._awake) > seconds)
        # Our own record comes back through machine 0.
        return [0] if self.error or self.number in quiet else quiet

    def leave(self) -> None:
        """Machine 0 first lets the others read its last post."""
        self.post(left=True)
        deadline = time.monotonic() + _LINGERING
        try:
            while self._server and self._readers() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            self._closing = True
            self._news.set()
            self._thread.join(timeout=3)
            self._server = None

    def _readers(self) -> list[int]:
        recent = time.monotonic() - _LINGERING
        others = ((n, record) for n, record in self._records.items() if n != self.number)
        return [n for n, record in others if record["reading"] and self._heard[n] > recent]

    def _run(self) -> None:
        try:
            if store := self._connect():
                self._claim(store)
                self._exchange(store)
        except (RuntimeError, ValueError) as error:
            self.error = error.with_traceback(None)

    def _connect(self) -> dist.Store | None:
        host = network.own_address(self.main) if self._server else self.main
        while not self._closing:
            try:
                # torch would retry too, but with a page of warnings and no way to stop it.
                with socket.create_connection((host, self.port), timeout=2) as probe:
                    self._reached = probe.getpeername()[0]
            except OSError:
                time.sleep(0.1)
            else:
                client = dist.TCPStore(
                    host, self.port, timeout=_CALL_TIMEOUT, wait_for_workers=False
                )
                return dist.PrefixStore("nbaccel-status", client)
        return None

    def _claim(self, store: dist.Store) -> None:
        job = f"The job at {self.main}, port {self.port},"
        if self.number < 0:
            self.number = store.add("arrivals", 1)
        if self.number >= self.machines:
            raise ConfigError(f"{job} already has its {self.machines} machines.")
        if store.add(f"claims/{self.number}", 1) > 1:
            raise ConfigError(
                f"{job} already has a machine {self.number}. Give each machine its own "
                "--machine_rank or node_rank, and each job its own port."
            )

    def _exchange(self, store: dist.Store) -> None:
        keys = [str(number) for number in range(self.machines)]
        for key in keys:
            # Reading a key that does not exist would wait for it.
            store.append(key, "")  # type: ignore[attr-defined]
        for beat in itertools.count():
            self._news.clear()
            main_has_left = self.number > 0 and self._records.get(0, {}).get("left", False)
            reading = not (self._closing or main_has_left)
            signs = {"beat": beat, "reading": reading, "reached": self._reached}
            store.set(keys[self.number], json.dumps(self._mine | signs))
            if not reading:
                return
            texts = enumerate(store.multi_get(keys))
            records = {number: json.loads(text) for number, text in texts if text}
            for number, record in records.items():
                if record != self._records.get(number):
                    self._heard[number] = time.monotonic()
            self._records = records
            self._news.wait(0.02 + self.machines / 200 if self.machines > 1 else None)
