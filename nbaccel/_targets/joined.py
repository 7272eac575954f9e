"""Machines whose agents the kernel has introduced to the first one's, so that it may go away.

They may hold no keys to each other, so each connects by TCP. Both sides then prove that they know
a secret that came over ssh. Nothing is unpickled before that. The port closes once all are in.
"""

import hmac
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

import psutil

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._remote import links, machines
from nbaccel._remote.links import STARTING_SECONDS, Link, Startup, Watcher
from nbaccel._remote.stream import Stream
from nbaccel._rendezvous import network
from nbaccel._targets.base import Lease, LiveTarget
from nbaccel.errors import MachineError

_NONCE, _PROOF, _NUMBER = 32, 32, 4
_SECONDS = 10.0


def _proof(secret: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join(parts), "sha256")


def _read(line: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := line.recv(size - len(data))):
            raise ConnectionError("it has closed the connection")
        data += part
    return data


def _detach(line: socket.socket) -> Descriptor:
    line.setblocking(True)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Descriptor(line.detach())


def introduce(line: socket.socket, secret: bytes, number: int) -> Descriptor:
    """The side of machine `number`, which has connected."""
    with line:
        line.settimeout(_SECONDS)
        theirs, ours, who = _read(line, _NONCE), os.urandom(_NONCE), number.to_bytes(_NUMBER, "big")
        line.sendall(who + ours + _proof(secret, b"joins", who, theirs, ours))
        if not hmac.compare_digest(_read(line, _PROOF), _proof(secret, b"admits", ours, theirs)):
            raise MachineError("what answers at the first machine's address is not its agent.")
        return _detach(line)


class Gathering:
    """The first machine's side."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        self._server, self._secret = network.bind(network.listening_address(host), port), secret
        self._server.listen(socket.SOMAXCONN)
        self.port: int = self._server.getsockname()[1]
        self._lines: dict[int, Descriptor] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, name="nbaccel gathering", daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while line := self._server.accept()[0]:  # A stranger that stalls holds nobody up.
                threading.Thread(target=self._admit, args=(line,), daemon=True).start()

    def _admit(self, line: socket.socket) -> None:
        with line, suppress(OSError):
            line.settimeout(_SECONDS)
            line.sendall(ours := os.urandom(_NONCE))
            who, theirs, proof = (_read(line, size) for size in (_NUMBER, _NONCE, _PROOF))
            if hmac.compare_digest(proof, _proof(self._secret, b"joins", who, ours, theirs)):
                with self._lock:
                    line.sendall(_proof(self._secret, b"admits", theirs, ours))
                    self._lines[int.from_bytes(who, "big")] = _detach(line)

    def close(self) -> list[Descriptor]:
        """The lines to those that have come, in their order."""
        with self._server, self._lock:
            with suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            lines, self._lines = self._lines, {}
        return [lines[number] for number in sorted(lines)]


class Joined(LiveTarget):
    def __init__(self, names: Sequence[str], lines: Sequence[Descriptor], timeout: float) -> None:
        super().__init__(None, timeout)
        self._lines = dict(zip(names, lines, strict=True))

    @property
    def _machines(self) -> int:
        return len(self._lines)

    @property
    def _label(self) -> str:
        return links.listed(list(self._lines))

    def _lease(self, startup: Startup, ranks_each: int = 1) -> Lease:
        room = psutil.virtual_memory().total // links.CACHE_SHARE
        streams = {n: Stream(line, line, STARTING_SECONDS, room) for n, line in self._lines.items()}
        return _Lease([Link(*each) for each in streams.items()], self._link_timeout)


class _Lease(Lease):
    def __init__(self, joined: list[Link], link_timeout: float) -> None:
        self._links, self._link_timeout = joined, link_timeout

    def links(self, watcher: Watcher, patience: float) -> list[Link]:
        for link in self._links:
            if not link.stream.is_open:
                raise MachineError(
                    f"The ranks cannot be started: {link.why_closed()} Only a kernel can log in "
                    "there again."
                )
        machines.greet(self._links, patience, self._link_timeout, watcher)
        return self._links

    def close(self) -> None:
        for link in self._links:
            link.close()
