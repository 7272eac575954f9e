"""Cuts payloads into chunks named by their content, and keeps those on a machine's disk."""

import itertools
import math
import os
import re
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import xxhash

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._serialization import memory
from nbaccel.errors import ConfigError

FOLDER, LIMIT = "NBACCEL_CACHE_DIR", "NBACCEL_CACHE_GB"
_LONGEST, _WORTH_STORING = 1 << 22, 1 << 16
_GIGABYTES = 5
_UNUSED_SECONDS = 7 * 86_400
_OURS = re.compile(r"[0-9a-f]{32}(\.partial-\w+)?")


@dataclass(frozen=True)
class Chunk:
    position: int
    size: int
    digest: bytes

    @property
    def name(self) -> str:
        return self.digest.hex()

    @property
    def is_worth_storing(self) -> bool:
        return self.size >= _WORTH_STORING

    def read(self, file: Descriptor) -> bytes:
        return os.pread(file.fileno(), self.size, self.position)

    def restore(self, file: Descriptor, data: bytes) -> bool:
        """Write `data` in this chunk's place, unless it is not what the chunk holds."""
        if is_whole := xxhash.xxh3_128_digest(data) == self.digest:
            memory.write(file, memoryview(data), self.position)
        return is_whole


_hashed: WeakKeyDictionary[Descriptor, list[Chunk]] = WeakKeyDictionary()
_hashing = threading.Lock()


def split(file: Descriptor, cuts: Sequence[int]) -> list[Chunk]:
    """Cut where large values begin, so that one has the same chunks wherever it lies in a file."""
    with _hashing:
        if file not in _hashed:
            edges = sorted({0, *cuts, os.fstat(file.fileno()).st_size})
            spans = (
                (position, min(_LONGEST, end - position))
                for start, end in itertools.pairwise(edges)
                for position in range(start, end, _LONGEST)
            )
            _hashed[file] = [
                Chunk(at, size, xxhash.xxh3_128_digest(os.pread(file.fileno(), size, at)))
                for at, size in spans
            ]
        return _hashed[file]


def total_size(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.size for chunk in chunks)


class DiskCache:
    """A file for each chunk, for later agents. Any number of them may use one folder at once.

    What is read is checked against its name, so a damaged or missing file is only sent again.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._admitted: dict[int, Chunk] = {}

    def fill(self, file: Descriptor, chunks: Sequence[Chunk]) -> list[bool]:
        """Write those of `chunks` that it has, and say which. It makes room for the others."""
        self._admitted = {}
        try:
            self.open()
            found = [self._restore(file, chunk) for chunk in chunks]
            fitting = self._make_room(chunks)
        except OSError:
            return [False] * len(chunks)
        self._admitted = {chunk.position: chunk for chunk in fitting}
        return found

    def add(self, position: int, data: memoryview) -> None:
        """For what has come after `fill`."""
        if (chunk := self._admitted.pop(position, None)) is None:
            return
        try:
            number, partial = tempfile.mkstemp(dir=self._folder, prefix=f"{chunk.name}.partial-")
            with open(number, "wb") as file:
                file.write(data)
            os.replace(partial, self._folder / chunk.name)
        except FileNotFoundError:  # Another agent has made room.
            pass
        except OSError:  # The disk or a quota is full, and checkpoints need it more.
            self._admitted = {}
            with suppress(OSError):
                for name in self._held():
                    (self._folder / name).unlink(missing_ok=True)

    def open(self) -> None:
        """The chunks become pickles, so nobody else may write them. Nor should any read them."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self._folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"other users can write to {self._folder}")

    def _restore(self, file: Descriptor, chunk: Chunk) -> bool:
        with suppress(OSError):
            os.utime(path := self._folder / chunk.name)
            return chunk.restore(file, path.read_bytes())
        return False

    def _held(self) -> dict[str, os.stat_result]:
        held = {}
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
            with suppress(FileNotFoundError):
                held[name] = (self._folder / name).stat()
        return held

    def _make_room(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """As many of `chunks` as fit stay, and then those that were used last."""
        held = self._held()
        free = shutil.disk_usage(self._folder).free + sum(each.st_size for each in held.values())
        left, fitting = min(self._limit, free // 4), []
        for chunk in {chunk.name: chunk for chunk in chunks}.values():
            if chunk.size <= left:
                left -= chunk.size
                fitting.append(chunk)
                held.pop(chunk.name, None)
        for name in sorted(held, key=lambda name: -held[name].st_mtime):
            left -= held[name].st_size
            if left < 0 or time.time() - held[name].st_mtime > _UNUSED_SECONDS:
                (self._folder / name).unlink(missing_ok=True)
        return fitting


def disk_cache() -> DiskCache | None:
    """This machine's. Only a place that the user has chosen is refused if it cannot be used."""
    try:
        gigabytes = float(given := os.environ.get(LIMIT) or _GIGABYTES)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise ConfigError(f"{LIMIT} is {given!r}. It must be a number of gigabytes, or 0 for none.")
    if not gigabytes:
        return None
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/nbaccel"
    folder = os.path.expanduser(os.environ.get(FOLDER) or default)
    cache = DiskCache(Path(folder, "values").absolute(), int(gigabytes * 1e9))
    if os.environ.get(FOLDER):
        try:
            cache.open()
        except OSError as error:
            reason = error.strerror or error
            raise ConfigError(f"{FOLDER} is {folder!r}, which cannot be used: {reason}.") from None
    return cache
