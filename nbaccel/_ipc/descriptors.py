"""File descriptors that belong to one process, and close when it drops them or forks."""

import ctypes
import fcntl
import os
import select
import signal
import socket
import sys
import tempfile
from weakref import WeakSet

_LIBC = ctypes.CDLL(None)
_MFD_CLOEXEC = 1


class Descriptor:
    """An open descriptor. A forked child does not keep it, so its peer sees the owner's death."""

    def __init__(self, number: int) -> None:
        self._number = number
        os.set_inheritable(number, False)
        _owned.add(self)

    def fileno(self) -> int:
        if self._number < 0:
            raise OSError("the descriptor is closed")
        return self._number

    def detach(self) -> int:
        number, self._number = self.fileno(), -1
        return number

    def close(self) -> None:
        if self._number >= 0:
            os.close(self.detach())

    __del__ = close


_owned: WeakSet[Descriptor] = WeakSet()


def _close_all() -> None:
    for descriptor in list(_owned):
        descriptor.close()


os.register_at_fork(after_in_child=_close_all)


def pipe() -> tuple[Descriptor, Descriptor]:
    """The reading end and the writing end."""
    reading, writing = os.pipe()
    return Descriptor(reading), Descriptor(writing)


def socket_pair() -> tuple[Descriptor, Descriptor]:
    """Two connected sockets with no address, which no other process can reach."""
    one, other = socket.socketpair()
    one.setblocking(True)  # whatever `socket.setdefaulttimeout` was told
    other.setblocking(True)
    return Descriptor(one.detach()), Descriptor(other.detach())


def anonymous_file() -> Descriptor:
    """A file with no name. On Linux it is memory, and does not count against `/dev/shm`."""
    # conda's Python has no `os.memfd_create`, though the C library does.
    create = getattr(_LIBC, "memfd_create", None)
    if create and (number := create(b"nbaccel", _MFD_CLOEXEC)) >= 0:
        return Descriptor(number)
    with tempfile.TemporaryFile() as file:
        return Descriptor(os.dup(file.fileno()))


def readable(descriptor: Descriptor | int, seconds: float | None = 0) -> bool:
    poller = select.poll()  # `select.select` fails past 1,024 open files
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if seconds is None else seconds * 1000))


def die_with(lifeline: int) -> None:
    """Have this process's group killed when the writing end of the pipe `lifeline` closes.

    Linux does the killing itself, so it also reaches a process that is stuck in C code.
    """
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if readable(lifeline):
        os.killpg(0, signal.SIGKILL)
