"""Carries messages, and the payloads inside them, over any pair of byte streams."""

import io
import itertools
import os
import pickle
import queue
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nbaccel._ipc import descriptors
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._remote.chunks import Chunk, DiskCache, split, total_size
from nbaccel._serialization import memory
from nbaccel._serialization.payload import Payload

_HEADER = struct.Struct("!cQQI")
"""A frame's kind, a file's number, a position in that file, and the length of the body."""
_SOURCE = struct.Struct("!QQQ")
_OFFERED = struct.Struct("!QQ16s")
_KINDS = [bytes([each]) for each in b"MFOABDCXH"]
_MESSAGE, _FILE, _OFFER, _ALREADY, _BEGIN, _DATA, _COPY, _FORGET, _HEARTBEAT = _KINDS
_END_OF_FRAME = b"\n"
"""srun holds output back until a line ends."""

HEARTBEAT_SECONDS = 1.0
_LARGE = 1 << 20
_MOST_UNREAD = 1000

Reducers = Mapping[type, Callable[[Any], Any]]


@dataclass
class Transfer:
    """A large payload on its way, in bytes."""

    is_outgoing: bool
    total: int
    done: int = 0
    began: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, eq=False)
class _Letter:
    data: bytes
    files: Mapping[Descriptor, Sequence[int]]
    """Each with the positions at which its large values begin or end."""


class Stream:
    """Like a `Channel`, between machines. Sending never blocks, and one thread receives.

    Args:
        patience: After how many seconds of silence the other end counts as gone.
        room: How many bytes of payloads the other end keeps, so that they are not sent again.
            With any, it is also asked what its disk has. Only one end may have room.
        on_end: Called from another thread, once nothing more can come.
    """

    def __init__(
        self,
        reading: Descriptor,
        writing: Descriptor,
        patience: float,
        room: int = 0,
        reducers: Reducers | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        self.patience, self.is_open, self.went_silent = patience, True, False
        self.transfers: deque[Transfer] = deque(maxlen=16)
        self._transfer = Transfer(True, 0)
        self.arrived = 0.0
        """When the message came that was last received."""
        self.cache: DiskCache | None = None
        """Has chunks that earlier streams have brought, and gets those that this one brings."""
        self._reading, self._writing = reading, writing
        self._reducers, self._on_end = dict(reducers or {}), on_end
        self._kept, self._offers = _KeptFiles(room), bool(room)
        self._outbox: queue.Queue[_Letter | bytes | threading.Event | None] = queue.Queue()
        """`bytes` answer an offer, with a flag for each chunk."""
        self._with_files: set[_Letter] = set()
        """The letters whose files have not all left."""
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._inbox: queue.Queue[tuple[float, bytes, list[Descriptor]]] = queue.Queue(_MOST_UNREAD)
        self._bell, ringer = descriptors.pipe()
        self._writer = threading.Thread(target=self._write_all, name="nbaccel link", daemon=True)
        self._writer.start()
        threading.Thread(
            target=self._read_all, args=(ringer,), name="nbaccel link", daemon=True
        ).start()

    def fileno(self) -> int:
        """Can be read when `receive` would not block."""
        return self._bell.fileno()

    def ready(self, seconds: float | None = 0) -> bool:
        return descriptors.readable(self._bell, seconds)

    @property
    def unsent(self) -> int:
        return self._outbox.qsize()

    @property
    def has_unsent_files(self) -> bool:
        """If not, `transfers` has been given all that `send` has caused so far."""
        return self.is_open and bool(self._with_files)

    @property
    def is_transferring(self) -> bool:
        return self._transfer.done < self._transfer.total

    def send(self, message: object) -> None:
        """It is no error if the other end has gone: `receive` says so."""
        pickler = _Pickler(buffer := io.BytesIO(), self._reducers)
        pickler.dump(message)
        if self.is_open:
            letter = _Letter(buffer.getvalue(), pickler.files)
            if letter.files:
                self._with_files.add(letter)
            self._outbox.put(letter)

    def receive(self) -> Any:
        """The next message. Raises `EOFError` once there can be no more."""
        if not os.read(self._bell.fileno(), 1):
            raise EOFError
        self.arrived, data, files = self._inbox.get()
        return _Unpickler(data, files).load()

    def departure(self) -> threading.Event:
        """Is set once all that has been sent so far has left."""
        self._outbox.put(has_left := threading.Event())
        return has_left

    def flush(self, seconds: float | None = None) -> None:
        """Wait for all to have left. Nothing can be sent afterwards."""
        self._outbox.put(None)
        self._writer.join(seconds)

    def close(self) -> None:
        """At once, dropping what has not left."""
        self.is_open = False
        self._outbox.put(None)
        # This wakes both threads. On a pipe it cannot, but a process that has one ends with it.
        with suppress(OSError):
            raw = socket.socket(fileno=self._reading.fileno())
            try:
                raw.shutdown(socket.SHUT_RDWR)
            finally:
                raw.detach()

    def _write_all(self) -> None:
        with suppress(OSError):
            while self.is_open and self._write_next():
                pass

    def _write_next(self) -> bool:
        try:
            letter = self._outbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            self._write(_HEARTBEAT)
            return True
        if letter is None:
            return False
        if isinstance(letter, threading.Event):
            letter.set()
            return True
        if isinstance(letter, bytes):
            self._write(_ALREADY, body=letter)
            return True
        numbers = [self._write_file(file, cuts) for file, cuts in letter.files.items()]
        self._with_files.discard(letter)
        listed = struct.pack(f"!{len(numbers)}Q", *numbers)
        self._write(_MESSAGE, len(numbers), body=listed + letter.data)
        for number in self._kept.trim():
            self._write(_FORGET, number)
        return True

    def _write_file(self, file: Descriptor, cuts: Sequence[int]) -> int:
        chunks = split(file, cuts)
        if (number := self._kept.same_as(chunks)) is not None:
            return number
        number, sources = self._kept.add(chunks)
        self._write(_FILE, number)
        for chunk, source in sources.items():
            self._write(_COPY, number, chunk.position, _SOURCE.pack(*source, chunk.size))
        new = self._offer(number, [chunk for chunk in chunks if chunk not in sources])
        transfer = self._begin(Transfer(True, total_size(new)))
        self._write(_BEGIN, number, transfer.total)
        for chunk in new:
            self._write(_DATA, number, chunk.position, chunk.read(file))
            transfer.done += chunk.size
        return number

    def _offer(self, number: int, chunks: list[Chunk]) -> list[Chunk]:
        """Those that the other end has not found on its disk."""
        offered = [chunk for chunk in chunks if chunk.is_worth_storing]
        if not self._offers or total_size(offered) < _LARGE:
            return chunks
        self._transfer = Transfer(True, total_size(offered))  # Nothing else can pass meanwhile.
        listed = (_OFFERED.pack(chunk.position, chunk.size, chunk.digest) for chunk in offered)
        self._write(_OFFER, number, body=b"".join(listed))
        while self.is_open:
            try:
                flags = self._answers.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                self._write(_HEARTBEAT)
            else:
                found = set(itertools.compress(offered, flags))
                self._transfer.done = self._transfer.total
                return [chunk for chunk in chunks if chunk not in found]
        raise OSError("the stream has closed")

    def _begin(self, transfer: Transfer) -> Transfer:
        if transfer.total >= _LARGE:
            self.transfers.append(transfer)
            self._transfer = transfer
        return transfer

    def _write(self, kind: bytes, number: int = 0, position: int = 0, body: bytes = b"") -> None:
        left = memoryview(_HEADER.pack(kind, number, position, len(body)) + body + _END_OF_FRAME)
        while left:
            left = left[os.write(self._writing.fileno(), left) :]

    def _read_all(self, ringer: Descriptor) -> None:
        try:
            with suppress(EOFError, OSError):
                for letter in self._letters():
                    while self.is_open:
                        with suppress(queue.Full):
                            self._inbox.put(letter, timeout=HEARTBEAT_SECONDS)
                            os.write(ringer.fileno(), b".")
                            break
                    del letter  # It may hold a model.
        finally:
            self.close()
            ringer.close()
            if self._on_end is not None:
                self._on_end()

    def _letters(self) -> Iterator[tuple[float, bytes, list[Descriptor]]]:
        files: dict[int, Descriptor] = {}
        transfer, cache = Transfer(False, 0), self.cache
        while True:
            kind, number, position, size = _HEADER.unpack(self._read(_HEADER.size))
            if kind not in _KINDS:
                raise OSError("something else has written to the stream")
            body = self._read(size + len(_END_OF_FRAME))[:size]
            if kind == _MESSAGE:
                used = struct.unpack_from(f"!{number}Q", body)
                yield time.monotonic(), bytes(body[8 * number :]), [files[each] for each in used]
            elif kind == _FILE:
                files[number] = descriptors.anonymous_file()
                cache = None
            elif kind == _OFFER:
                offered = [Chunk(*each) for each in _OFFERED.iter_unpack(body)]
                cache = self.cache
                self._outbox.put(bytes(cache.fill(files[number], offered) if cache else ()))
            elif kind == _ALREADY:
                self._answers.put(bytes(body))
            elif kind == _BEGIN:
                transfer = self._begin(Transfer(False, position))
            elif kind == _DATA:
                memory.write(files[number], body, position)
                if cache is not None:
                    cache.add(position, body)
                transfer.done += size
            elif kind == _COPY:
                source, start, length = _SOURCE.unpack(body)
                data = os.pread(files[source].fileno(), length, start)
                memory.write(files[number], memoryview(data), position)
            elif kind == _FORGET:
                del files[number]

    def _read(self, size: int) -> memoryview:
        left = whole = memoryview(bytearray(size))
        while left:
            # Counted in waits, so time that this process spends frozen is not held against them.
            silence = 0.0
            while not descriptors.readable(self._reading, HEARTBEAT_SECONDS):
                if (silence := silence + HEARTBEAT_SECONDS) >= self.patience:
                    self.went_silent = True
                    raise EOFError
            if not (count := os.readv(self._reading.fileno(), [left])):
                raise EOFError
            left = left[count:]
        return whole


class _KeptFiles:
    """The sender's record of the files that the other end holds, the least recently used first."""

    def __init__(self, room: int) -> None:
        self._room, self._numbers = room, itertools.count()
        self._files: dict[int, list[Chunk]] = {}
        self._superseded: set[int] = set()

    def same_as(self, chunks: list[Chunk]) -> int | None:
        number = next((n for n, kept in self._files.items() if kept == chunks), None)
        if number is not None:
            self._files[number] = self._files.pop(number)
        return number

    def add(self, chunks: list[Chunk]) -> tuple[int, dict[Chunk, tuple[int, int]]]:
        """Its number, and for the chunks that are there already, their file and position."""
        held = {c.digest: (n, c.position) for n, kept in self._files.items() for c in kept}
        digests = {chunk.digest for chunk in chunks}
        for number, kept in self._files.items():
            if total_size([chunk for chunk in kept if chunk.digest not in digests]) < _LARGE:
                self._superseded.add(number)
        self._files[number := next(self._numbers)] = chunks
        return number, {chunk: held[chunk.digest] for chunk in chunks if chunk.digest in held}

    def trim(self) -> list[int]:
        """The files to forget."""
        dropped, left = [], self._room
        for number in reversed(list(self._files)):
            size = total_size(self._files[number])
            if _LARGE <= size <= left and number not in self._superseded:
                left -= size
            else:
                dropped.append(number)
                del self._files[number]
        self._superseded.clear()
        return dropped


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducers: Reducers) -> None:
        super().__init__(file, protocol=5)
        self.files: dict[Descriptor, Sequence[int]] = {}
        self._reducers = reducers

    def reducer_override(self, value: object) -> Any:
        if type(value) is Payload:
            self.files[value.file] = value.cuts
        reducer = self._reducers.get(type(value))
        return reducer(value) if reducer else NotImplemented

    def persistent_id(self, value: object) -> int | None:
        return list(self.files).index(value) if type(value) is Descriptor else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, files: Sequence[Descriptor]) -> None:
        super().__init__(io.BytesIO(data))
        self._files = files

    def persistent_load(self, index: int) -> Descriptor:
        return self._files[index]
