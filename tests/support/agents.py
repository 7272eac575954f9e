"""Background runs outlive their kernels, so tests have to find and end their processes."""

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.kernel import wait_until


def agent_of(folder):
    """The live agent of a run's folder, or `None`."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess), open(folder / "agent.lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return psutil.Process(int(file.read()))
    return None


def processes_of(folder):
    agent = agent_of(folder)
    return [agent, *agent.children(recursive=True)]


def is_gone(process):
    """A process shows as a zombie while its other threads, and so its files, are still there."""
    with suppress(psutil.NoSuchProcess):
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return is_zombie or not process.is_running()
    return True


def await_end(processes):
    wait_until(lambda: all(map(is_gone, processes)))


def end_agents(root):
    for agent in filter(None, map(agent_of, Path(root).glob("*/"))):
        with suppress(psutil.NoSuchProcess):
            agent.kill()
        await_end([agent])


def kill(kernel):
    """As harshly as any front end: its process group, and all its descendants."""
    descendants = psutil.Process(kernel.pid).children(recursive=True)
    os.killpg(os.getpgid(kernel.pid), signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await_end(descendants)
