"""What the system says of this process's threads."""

import threading
import time
from contextlib import suppress
from pathlib import Path

_LONGEST_SETTLING = 2.0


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
    total = 0.0
    for other in threading.enumerate():
        if other is not thread and other.native_id:
            # The id of a thread's clock, made so that one which has just ended is an error
            # rather than a dangling pointer.
            with suppress(OSError):
                total += time.clock_gettime((~other.native_id << 3) | 6)
    return total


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
