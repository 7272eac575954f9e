"""Keeps one record per machine on machine 0's store, and a fresh copy of all of them here.

A thread of its own talks to the store, so a dead network never blocks the launcher.
"""

import itertools
import json
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbaccel._cli import network
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

_PATIENCE = 60


class Board:
    """This machine's view of what each machine has posted."""

    def __init__(self, settings: Settings, **record: Any) -> None:
        self.main = settings.main_process_ip or network.LOOPBACK
        self.port = settings.main_process_port or 0
        self.error: Exception | None = None
        """Why the records are no longer renewed."""
        self._machines = settings.num_machines
        self._silence = min(_PATIENCE, max(5, settings.rdzv_timeout))
        self._records: dict[int, dict[str, Any]] = {}
        self._heard: dict[int, float] = {}
        self._asked = self._awake = time.monotonic()
        self._mine = record
        self._closing = threading.Event()

        by_arrival = settings.rdzv_backend == "c10d" and self._machines > 1
        self._server = self._try_to_host() if by_arrival else self._host(settings.machine_rank)
        self.number = 0 if self._server else -1 if by_arrival else settings.machine_rank
        """This machine's rank; -1 until it is given one."""
        if self._server:
            self.port = self._server.port
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def records(self) -> dict[int, dict[str, Any]]:
        """By machine. Empty until the store has answered."""
        return {**self._records, self.number: self._mine} if self._records else {}

    def post(self, **changes: Any) -> None:
        self._mine = {**self._mine, **changes}

    def silent(self) -> list[int]:
        """The machines that were here and no longer answer."""
        now = time.monotonic()
        if now - self._asked > 1:
            self._awake = now  # this process was suspended, and could not have heard
        self._asked = now
        heard = dict(self._heard).items()
        quiet = sorted(n for n, last in heard if now - max(last, self._awake) > self._silence)
        # Our own record comes back through machine 0.
        return [0] if self.error or self.number in quiet else quiet

    def close(self) -> None:
        """Send the last post, and stop serving."""
        self._closing.set()
        self._thread.join(timeout=3)
        self._server = None

    def _host(self, machine_rank: int) -> dist.TCPStore | None:
        return network.serve(self.main, self.port) if machine_rank == 0 else None

    def _try_to_host(self) -> dist.TCPStore | None:
        try:
            return self._host(0) if network.is_this_machine(self.main) else None
        except ConfigError:
            return None  # another launcher on this machine came first

    def _run(self) -> None:
        try:
            if store := self._connect():
                self._claim(store)
                self._exchange(store)
        except (RuntimeError, ValueError) as error:
            self.error = error

    def _connect(self) -> dist.Store | None:
        host = network.own_address(self.main) if self._server else self.main
        while not self._closing.is_set():
            try:
                # torch would retry too, but with a page of warnings and no way to stop it.
                socket.create_connection((host, self.port), timeout=2).close()
            except OSError:
                self._closing.wait(0.2)
            else:
                timeout = timedelta(seconds=_PATIENCE)
                client = dist.TCPStore(host, self.port, timeout=timeout, wait_for_workers=False)
                return dist.PrefixStore("nbaccel-board", client)
        return None

    def _claim(self, store: dist.Store) -> None:
        if self.number < 0:
            self.number = store.add("arrivals", 1)
        if self.number >= self._machines:
            raise ConfigError(f"The job at {self.main} already has its {self._machines} machines.")
        if store.add(f"claims/{self.number}", 1) > 1:
            raise ConfigError(
                f"The job at {self.main}, port {self.port}, already has a machine {self.number}. "
                "Give each machine its own --machine_rank, and each job its own port."
            )

    def _exchange(self, store: dist.Store) -> None:
        keys = [str(number) for number in range(self._machines)]
        for key in keys:
            store.append(key, "")  # reading a key that does not exist would wait for it
        for beat in itertools.count():
            last = self._closing.is_set()
            store.set(keys[self.number], json.dumps({**self._mine, "beat": beat}))
            if last:
                store.check(keys)  # an answer shows that the post has arrived
                return
            texts = enumerate(store.multi_get(keys))
            records = {number: json.loads(text) for number, text in texts if text}
            for number, record in records.items():
                if record != self._records.get(number):
                    self._heard[number] = time.monotonic()
            self._records = records
            self._closing.wait(0.05 + self._machines / 100)
