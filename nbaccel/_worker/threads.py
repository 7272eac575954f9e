"""What the system says of this process: which threads run, and what it reads and sends."""

import ctypes
import os
import resource
import socket
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path

_LONGEST_SETTLING = 2.0
_LIBC = ctypes.CDLL(None)
_TCP_INFO = struct.Struct("2xB117xQQ")
"""Linux's `tcpi_retransmits`, `tcpi_bytes_acked` and `tcpi_bytes_received`."""


def wants_processor(native_id: int) -> bool:
    """On a crowded machine a thread that computes may get too little time to look busy."""
    try:
        with open(f"/proc/self/task/{native_id}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] in "RD"
    except (OSError, IndexError):
        return False


def cpu_time_of_others(thread: threading.Thread) -> float:
    """What Python threads other than `thread` have used: a busy one must not hide a deadlock."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.thread_time()
    total = time.thread_time()
    for other in threading.enumerate():
        if other is not thread and other.native_id and other.ident != threading.get_ident():
            # The id of a thread's clock, made so that one which has just ended is an error
            # rather than a dangling pointer.
            with suppress(OSError):
                total += time.clock_gettime((~other.native_id << 3) | 6)
    return total


def disk_reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


def network_use() -> tuple[int, bool]:
    """The bytes that its TCP connections have carried, and whether one is waiting to resend."""
    total, is_resending = 0, False
    for entry in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if os.readlink(entry).startswith("socket:"):
                info = ctypes.create_string_buffer(_TCP_INFO.size)
                # A `socket` object on the descriptor could change its blocking mode.
                size = ctypes.byref(ctypes.c_uint(_TCP_INFO.size))
                _LIBC.getsockopt(int(entry.name), socket.IPPROTO_TCP, socket.TCP_INFO, info, size)
                retransmits, sent, received = _TCP_INFO.unpack(info.raw)
                total, is_resending = total + sent + received, is_resending or retransmits > 0
    return total, is_resending


def await_idle_gloo_threads() -> None:
    """Let gloo's threads drop their last calls, for which they need the GIL.

    Otherwise one that asks for it while Python shuts down aborts the process, and one that is
    joined by the destructor of DDP's reducer, which holds the GIL, hangs it.
    """
    workers = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_text().startswith("pt_gloo_runloop"):
                workers.append(int(name.parent.name))
    deadline, idle_looks = time.monotonic() + _LONGEST_SETTLING, 0
    while idle_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.0005)
        idle_looks = 0 if any(map(wants_processor, workers)) else idle_looks + 1
