"""Keeps the copies of a launch's large tensors and arrays, for a next launch with the same bytes.

A copy is found by a digest of the bytes as they are now, so no write can leave it stale, and its
file is never written again, so ranks may still be reading it.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nbaccel._ipc.descriptors import Descriptor, anonymous_file
from nbaccel._runtime.capacity import available_memory
from nbaccel._serialization import memory

_LEAST = 1 << 25
"""Fewer bytes than these are quickly copied again."""
_MOST_FILES = 8
_SHARE_OF_MEMORY = 4
_CHUNK = 1 << 18
"""Small enough to stay in the processor's cache while it is hashed and written."""


class _Copy(NamedTuple):
    file: Descriptor
    size: int
    originals: list[weakref.ref[Any]]


_copies: dict[bytes, _Copy] = {}


def clear() -> None:
    _copies.clear()


os.register_at_fork(after_in_child=clear)


def choose_files(sizes: Sequence[int]) -> list[int]:
    """For blocks of these sizes, the file that each goes to. File 0 is the one that is not kept.

    The largest have a file each, so that a change to one leaves the others. The rest share one.
    """
    files = [0] * len(sizes)
    if sum(sizes) < _LEAST:
        return files
    room = (available_memory() + sum(c.size for c in list(_copies.values()))) // _SHARE_OF_MEMORY
    rest, count = [], 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if _LEAST <= sizes[index] <= room and count < _MOST_FILES - 1:
            files[index] = count = count + 1
            room -= sizes[index]
        elif 0 < sizes[index] <= room:
            rest.append(index)
    if _LEAST <= sum(sizes[index] for index in rest) <= room:
        for index in rest:
            files[index] = count + 1
    return files


def attachments(layout: memory.Layout, reserve: Callable[[int], None]) -> tuple[Descriptor, ...]:
    """The files of `layout` from 1 on. A large payload drops the copies that it does not use.

    `reserve` is told how many bytes are about to be written.
    """
    digests = [_digest(layout, number) for number in range(1, len(layout.ends))]
    if sum(layout.ends) >= _LEAST:
        for digest in set(_copies).difference(digests):
            _copies.pop(digest, None)
    files = {digest: copy.file for digest in digests if (copy := _copies.get(digest))}
    sizes = dict(zip(digests, layout.ends[1:], strict=True))
    reserve(sum(size for digest, size in sizes.items() if digest not in files))
    attached = []
    for number, digest in enumerate(digests, 1):
        if (file := files.get(digest)) is None:
            # It goes by what it holds: another thread or process may have written since the digest.
            digest = _digest(layout, number, copy_to=(file := anonymous_file()))
            files[digest] = file
        _keep(digest, file, layout.ends[number], layout.views_in(number))
        attached.append(file)
    return tuple(attached)


def _keep(digest: bytes, file: Descriptor, size: int, views: Sequence[Any]) -> None:
    forget = _copies.pop
    originals = [weakref.ref(_owner(view), lambda _: forget(digest, None)) for view in views]
    _copies[digest] = _Copy(file, size, originals)


def _owner(view: Any) -> Any:
    """What lives for as long as the memory of `view` is in use."""
    while isinstance(view, np.ndarray) and isinstance(view.base, np.ndarray):
        view = view.base
    return view if isinstance(view, np.ndarray) else view.untyped_storage()


def _digest(layout: memory.Layout, number: int, copy_to: Descriptor | None = None) -> bytes:
    digest = xxhash.xxh3_128()
    for position, data in layout.contents(number):
        digest.update(f"{position},{len(data)}".encode())
        for start in range(0, len(data), _CHUNK):
            chunk = data[start : start + _CHUNK]
            if copy_to is not None:
                memory.write(copy_to, chunk := memoryview(bytes(chunk)), position + start)
            digest.update(chunk)
    return digest.digest()
