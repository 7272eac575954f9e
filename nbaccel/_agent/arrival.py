"""The first moments of an agent that ssh or srun has started. It has not imported torch yet."""

import gc
import os
import signal
import sys
import threading
import traceback
from types import ModuleType
from typing import NoReturn

from nbaccel._host import forks
from nbaccel._ipc.descriptors import Descriptor
from nbaccel.errors import ConfigError


def take_stdio() -> tuple[Descriptor, Descriptor]:
    """From here on nothing else can read or write the stream. stderr still reaches the kernel."""
    reading, writing = Descriptor(os.dup(0)), Descriptor(os.dup(1))
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    os.dup2(2, 1)
    return reading, writing


def _forks_ranks() -> bool:
    try:
        return forks.are_used()
    except ConfigError:  # The launch will report it.
        return False


def main(with_shell: bool) -> NoReturn:
    try:
        ends, terminated = take_stdio(), threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        gc.disable()  # Imports make many objects, and next to no garbage.
        if _forks_ranks():
            forks.start_from_here(with_shell)
        elif with_shell:  # By this it knows that the ranks are to have one.
            from nbaccel._worker import shell

            shell.create(ModuleType("__main__"))
        from nbaccel._agent.machine import Machine

        gc.freeze()
        gc.enable()
        Machine(*ends, terminated).serve()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    os._exit(1)
