"""Joins the kernels of several machines into one meeting, and passes failures between them."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from nbaccel._config.settings import Settings
from nbaccel._launch.rendezvous import LOOPBACK, Address, Meeting, host_store, open_meeting
from nbaccel.errors import ConfigError, LaunchTimeoutError

T = TypeVar("T")

_PORT = 29500
_POLL_SECONDS = 0.25
_CALL_TIMEOUT = timedelta(seconds=10)


def meet(settings: Settings, ranks: int, run_id: str = "", elect: bool = False) -> Meeting:
    """The meeting of this machine's `ranks` with the rest of the job.

    With `elect`, the machine that owns the main address leads, and the others are numbered as
    they arrive.
    """
    if settings.num_machines == 1:
        return open_meeting(ranks, settings.main_process_port)
    door = Address(settings.main_process_ip or LOOPBACK, settings.main_process_port or _PORT)
    card = {"ranks": ranks, "machines": settings.num_machines, "id": run_id}
    joining = _Joining(door, card, time.monotonic() + settings.rdzv_timeout, settings.rdzv_timeout)
    if elect or settings.machine_rank == 0:
        try:
            lobby = host_store(socket.gethostbyname(door.host), door.port)
        except (ConfigError, OSError) as error:
            if not elect:
                raise ConfigError(
                    f"Machine 0 must listen on {door.host}:{door.port}, and cannot: {error}"
                ) from None
        else:
            try:
                return joining.lead(lobby)
            except BaseException as error:
                raise error.with_traceback(None) from None  # its frames would keep the port
            finally:
                del lobby
    return joining.follow(None if elect else settings.machine_rank)


@dataclass
class _Joining:
    """The named port is only a lobby, so it is free again for the next launch."""

    door: Address
    card: dict[str, Any]
    deadline: float
    seconds: int

    def lead(self, lobby: dist.Store) -> Meeting:
        machines = range(self.card["machines"])
        lobby.set("card/0", json.dumps(self.card))

        def missing() -> list[int]:
            return [node for node in machines if not lobby.check([f"card/{node}"])]

        store = host_store(socket.gethostbyname(self.door.host), 0)
        if self._wait(lambda: not missing()):
            cards = [json.loads(lobby.get(f"card/{node}")) for node in machines]
            verdict = {"port": store.port, "cards": cards}
        else:
            verdict = {"missing": missing()}
        lobby.set("verdict", json.dumps(verdict))
        self.deadline = time.monotonic() + 5
        self._wait(lambda: lobby.add("told", 0) >= len(machines) - len(missing()) - 1)
        return self._conclude(verdict, 0, store)

    def follow(self, node: int | None) -> Meeting:
        if (entry := self._wait(lambda: self._enter(node))) is None:
            raise LaunchTimeoutError(
                f"machine 0 did not answer at {self.door.host}:{self.door.port} within "
                f"{self.seconds} s. Has it been started, and can this machine reach that port? "
                "Does another machine have the same node_rank?"
            )
        lobby, node = entry
        try:
            self._wait(lambda: lobby.check(["verdict"]))
            if not lobby.check(["verdict"]):
                absent = [n for n in range(self.card["machines"]) if not lobby.check([f"card/{n}"])]
                return self._conclude({"missing": absent}, node, None)
            verdict = json.loads(lobby.get("verdict"))
            with suppress(dist.DistError):  # machine 0 closes the lobby on hearing this
                lobby.add("told", 1)
        except dist.DistError:
            raise LaunchTimeoutError("machine 0 went away before all had arrived.") from None
        return self._conclude(verdict, node, None)

    def _enter(self, node: int | None) -> tuple[dist.Store, int] | None:
        try:
            # torch's own retries cannot be interrupted.
            socket.create_connection((self.door.host, self.door.port), timeout=2).close()
            lobby = dist.TCPStore(self.door.host, self.door.port, timeout=_CALL_TIMEOUT)
            if lobby.check(["verdict"]):
                return None  # the last launch's, and about to close
            node = lobby.add("arrivals", 1) if node is None else node
            if lobby.add(f"taken/{node}", 1) > 1:
                return None
            lobby.set(f"card/{node}", json.dumps(self.card))
        except (OSError, dist.DistError):
            return None
        return lobby, node

    def _wait(self, attempt: Callable[[], T]) -> T | None:
        while not (found := attempt()):
            if time.monotonic() > self.deadline:
                return None
            time.sleep(0.05)
        return found

    def _conclude(self, verdict: dict[str, Any], node: int, store: dist.Store | None) -> Meeting:
        if "missing" in verdict:
            names = ", ".join(f"machine {each}" for each in verdict["missing"])
            raise LaunchTimeoutError(
                f"{names} did not arrive at {self.door.host}:{self.door.port} within "
                f"{self.seconds} s. Start the same launch there, with its own node_rank."
            )
        cards = verdict["cards"]
        for key, name in (("machines", "num_nodes"), ("id", "rdzv_id"), ("ranks", "num_processes")):
            if len({card[key] for card in cards}) > 1:
                told = ", ".join(f"{card[key]!r} on machine {n}" for n, card in enumerate(cards))
                raise ConfigError(f"The machines disagree on {name}: {told}.")
        address, ranks = Address(self.door.host, verdict["port"]), self.card["ranks"]
        store = store or dist.TCPStore(address.host, address.port, timeout=_CALL_TIMEOUT)
        on_loopback = socket.gethostbyname(address.host).startswith("127.")
        return _Job(address, ranks * len(cards), ranks * node, node, on_loopback, store, len(cards))


@dataclass
class _Job(Meeting):
    _round: int = 0
    _polled: float = 0.0
    _trouble: str | None = None

    def begin(self) -> None:
        self._round, self._trouble = self._round + 1, None

    def trouble_elsewhere(self) -> str | None:
        if self._trouble is None and time.monotonic() - self._polled > _POLL_SECONDS:
            self._look()
        return self._trouble

    def _look(self) -> None:
        self._polled, key = time.monotonic(), f"trouble/{self._round}"
        if self._ask(lambda store: store.check([key])):
            self._trouble = (self._ask(lambda store: store.get(key)) or b"").decode() or None

    def finish(self, trouble: str | None) -> None:
        if trouble is not None:
            text = f"on machine {self.node_rank}, {trouble}"
            self._ask(lambda store: store.compare_set(f"trouble/{self._round}", "", text))
        self._ask(lambda store: store.set(f"ended/{self._round}/{self.node_rank}", ""))

    def unfinished(self) -> list[int]:
        keys = {node: f"ended/{self._round}/{node}" for node in range(self.machines)}
        found = self._ask(lambda store: [n for n, key in keys.items() if not store.check([key])])
        self._look()
        return [] if self._trouble else found or []

    def release(self) -> None:
        """The store stays, since it carries the news of the failure."""

    def close(self) -> None:
        if self.store is not None:
            self._ask(lambda store: store.add("left", 1))
            # Machine 0 holds the store, so it gives the others a moment to read how things ended.
            deadline = time.monotonic() + 2 * (self.node_rank == 0)
            while time.monotonic() < deadline and self.store.add("left", 0) < self.machines:
                time.sleep(0.02)
        super().close()

    def _ask(self, call: Callable[[dist.Store], T]) -> T | None:
        try:
            return call(self.store) if self.store is not None else None
        except dist.DistError:
            self.store = None  # machine 0 has gone, and our ranks will find that out themselves
            return None
