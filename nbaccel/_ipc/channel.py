"""Carries messages, and the descriptors inside them, over an inherited socket."""

import io
import pickle
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbaccel._ipc.descriptors import Descriptor, readable


class Channel:
    """One end of a socket pair. Any thread may send; one thread receives."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self.sending = threading.RLock()

    def fileno(self) -> int:
        return self._descriptor.fileno()

    def close(self) -> None:
        self._descriptor.close()

    def ready(self, seconds: float | None = 0) -> bool:
        return readable(self._descriptor, seconds)

    def send(self, message: object) -> None:
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.dump(message)
        with self.sending, self._borrowed() as raw:
            raw.sendall(buffer.tell().to_bytes(8, "big") + buffer.getbuffer())
            for number in pickler.descriptors:
                socket.send_fds(raw, [b"."], [number])

    def receive(self) -> Any:
        """The next message. Raises `EOFError` or `OSError` once the other process is gone."""
        with self._borrowed() as raw:
            return _Unpickler(_read(raw, int.from_bytes(_read(raw, 8), "big")), raw).load()

    @contextmanager
    def _borrowed(self) -> Iterator[socket.socket]:
        raw = socket.socket(fileno=self.fileno())
        try:
            raw.setblocking(True)
            yield raw
        finally:
            raw.detach()


def _read(raw: socket.socket, size: int) -> bytes:
    # Not multiprocessing's `Connection`, whose import would fix a script's `__main__` too early.
    parts = []
    while size:
        if not (part := raw.recv(size, socket.MSG_WAITALL)):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> str | None:
        if type(value) is not Descriptor:
            return None
        self.descriptors.append(value.fileno())
        return "descriptor"


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, raw: socket.socket) -> None:
        super().__init__(io.BytesIO(data))
        self._raw = raw

    def persistent_load(self, _: object) -> Descriptor:
        numbers = socket.recv_fds(self._raw, 1, 1)[1]
        if not numbers:
            raise EOFError("a descriptor did not arrive; too many files may be open")
        return Descriptor(numbers[0])
