"""The fork server: imports what the kernel has imported, computes nothing, and forks workers."""

import gc
import importlib
import logging
import logging.handlers
import os
import pickle
import select
import signal
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NoReturn

from nbaccel._forkserver.freshness import Freshness
from nbaccel._ipc import descriptors
from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol.forkserver import Detached, Fork, KernelState, Preload
from nbaccel._runtime import sources
from nbaccel._serialization import inventory

_log = logging.getLogger("nbaccel.forkserver")

# A library that reads one of these as it loads must load in the ranks.
_RANK_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
)
# What every rank would otherwise import.
_ALWAYS = (
    "nbaccel.accelerator",
    "nbaccel.utils",
    "nbaccel._checkpoint.checkpointer",
    "nbaccel._tracking.hub",
    "nbaccel._strategies.ddp",
    "nbaccel._driver.launcher",
    "nbaccel._agent.main",
)
_SPARES = 2
"""How many workers are forked ahead of a launch, of which forking would take a quarter."""


def main(channel: int, lifeline: int, with_shell: bool) -> NoReturn:
    ForkServer(with_shell).serve(channel, lifeline)


class ForkServer:
    """Making one does the imports. Then this process can serve, or a fork of it."""

    def __init__(self, with_shell: bool) -> None:
        self._children: dict[int, Channel] = {}
        self._spares: list[tuple[int, Channel]] = []
        self._wanted_spares = _SPARES
        self._unsafe: set[str] = set()
        self._checks_each_package, self._has_gpus = False, True
        self._freshness = Freshness()
        # It has no output of its own, so the kernel is given its log with each worker.
        self._records = logging.handlers.BufferingHandler(capacity=1000)
        _log.addHandler(self._records)
        _log.setLevel(logging.DEBUG)
        _log.propagate = False
        _log.debug("started")
        gc.disable()
        with self._freshness.watch():
            import torch

            from nbaccel._forkserver import gpu_driver
            from nbaccel._runtime import torch_compat
            from nbaccel._worker import main as worker

            self.default_threads = torch.get_num_threads()
            torch.set_num_threads(1)  # so that no import can start OpenMP's pool
            worker.prepare(with_shell)
            _import_all((*torch_compat.LAZY_IMPORTS, *_ALWAYS))
        self._work, self._driver = worker.work, gpu_driver
        gc.freeze()  # or a worker's collections would copy every page

    def serve(self, channel: int, lifeline: int) -> NoReturn:
        gc.disable()
        self._channel, self._lifeline = Channel(Descriptor(channel)), lifeline
        self._open_wakeup_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        with suppress(EOFError, OSError):
            while True:
                signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
                self._report_exits(os.WNOHANG)
                # Not while workers run, which need the cores.
                lacks_spares = not self._children and len(self._spares) < self._wanted_spares
                watched = [self._channel.fileno(), self._wake.fileno()]
                ready, _, _ = select.select(watched, [], [], 0 if lacks_spares else None)
                if not ready:
                    self._spares.append(self._fork())
                if self._wake.fileno() in ready:
                    os.read(self._wake.fileno(), 4096)
                if self._channel.fileno() in ready:
                    self._handle(self._channel.receive())
        self._retire()

    def _open_wakeup_pipe(self) -> None:
        """A worker's exit ends `select` through it. A fork has closed its parent's."""
        self._wake, self._alarm = descriptors.pipe()
        os.set_blocking(self._alarm.fileno(), False)

    def _handle(self, request: Preload | Fork) -> None:
        if isinstance(request, Fork):
            self._start_worker(request)
            return
        number = request.kernel_state.fileno()
        kernel_state: KernelState = pickle.loads(os.pread(number, os.fstat(number).st_size, 0))
        if not self._freshness.holds_for(kernel_state.environment):
            self._retire()
        if any(name not in sys.modules for name in kernel_state.modules):
            self._end_spares()
            os.environ.clear()
            os.environ.update(kernel_state.environment)
            sys.path[:] = kernel_state.path
            while not self._preload(kernel_state.modules):
                pass
            gc.freeze()

    def _preload(self, modules: list[str]) -> bool:
        """Import `modules`. If one spoils this process, a copy made beforehand takes its place."""
        packages: dict[str, list[str]] = {}
        for name in modules:
            if name not in sys.modules and name.partition(".")[0] not in self._unsafe:
                packages.setdefault(name.partition(".")[0], []).append(name)
        if not packages:
            return True
        progress = descriptors.anonymous_file().detach()
        (reading, writing), channel = os.pipe(), os.dup(self._channel.fileno())
        signal.set_wakeup_fd(-1)
        if (standby := os.fork()) == 0:
            os.close(writing)
            os.read(reading, 1)  # returns only if the original gives up or crashes
            self._learn_from(os.pread(progress, 256, 0).decode().strip())
            self._channel, self._children = Channel(Descriptor(channel)), {}
            self._open_wakeup_pipe()
            os.close(reading)
            os.close(progress)
            return False
        os.close(reading)
        os.close(channel)
        if not self._import_packages(packages, progress):
            os.close(writing)
            self._retire()
        os.kill(standby, signal.SIGKILL)
        os.waitpid(standby, 0)
        os.close(writing)
        os.close(progress)
        return True

    def _import_packages(self, packages: Mapping[str, list[str]], progress: int) -> bool:
        """Whether this process is still fit to fork. If not, `progress` names the package."""
        for package, names in packages.items():
            _log.debug("importing %s", package)
            os.pwrite(progress, package.encode().ljust(256), 0)
            if not self._import_safely(names):
                return False
            if self._checks_each_package and self._has_started_driver():
                return False
        # Asking takes as long as starting the driver, so it is done once while all goes well.
        os.pwrite(progress, b"".ljust(256), 0)
        is_fit = self._checks_each_package or not self._has_started_driver()
        self._checks_each_package = False
        return is_fit

    def _has_started_driver(self) -> bool:
        return self._has_gpus and not self._driver.works_after_fork()

    def _learn_from(self, culprit: str) -> None:
        """For the copy that takes over. Without a `culprit`, any of the packages may be it."""
        if culprit:
            _log.debug("%s is not safe to fork, so each rank will import it", culprit)
            self._unsafe.add(culprit)
        else:
            # The driver may fail for reasons of its own, and then no import is to blame.
            self._has_gpus = self._checks_each_package = self._driver.works_after_fork()

    def _import_safely(self, names: list[str]) -> bool:
        before = set(sys.modules)
        with self._freshness.watch() as variables, self._driver.cached_gpu_properties():
            _import_all(names)
        new = inventory.files_of([name for name in list(sys.modules) if name not in before])
        return (
            threading.active_count() == 1
            and not _device_is_initialised()
            and not variables & _RANK_VARIABLES
            and all(sources.is_library(file) for _, file in new)
        )

    def _fork(self) -> tuple[int, Channel]:
        """A process that becomes a worker when it is sent a wiring, and ends if none comes."""
        ours, theirs = descriptors.socket_pair()
        number = theirs.detach()
        signal.set_wakeup_fd(-1)
        sys.path_importer_cache.clear()  # or the worker would have to refresh each entry
        if (pid := os.fork()) == 0:
            try:
                os.close(self._lifeline)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                order = Channel(Descriptor(number)).receive()
                os.setsid()
                if isinstance(order, Detached):
                    self._detach(order)
                wiring = order.map(Descriptor.detach)
                descriptors.die_with(wiring.lifeline)
                gc.enable()
                self._work(wiring)
            finally:
                os._exit(1)
        os.close(number)
        return pid, Channel(ours)

    def _detach(self, order: Detached) -> NoReturn:
        channel = order.channel.detach()
        if not os.fork():  # Some front ends end all of a kernel's descendants with it.
            gc.enable()
            self._children, self._spares, self._wanted_spares = {}, [], 0
            importlib.import_module(order.module).main(channel, self)
        os._exit(0)

    def _start_worker(self, request: Fork) -> None:
        while True:
            pid, channel = self._spares.pop() if self._spares else self._fork()
            with suppress(ConnectionError):  # somebody has killed it
                channel.send(request.wiring)
                break
        _log.debug("forked process %d", pid)
        self._children[pid] = Channel(request.status)
        with suppress(OSError):
            self._children[pid].send((pid, self._records.buffer))
        self._records.flush()

    def _end_spares(self) -> None:
        while self._spares:
            pid, channel = self._spares.pop()
            channel.close()
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def _report_exits(self, options: int) -> None:
        while self._children:
            pid, status = os.waitpid(-1, options)
            if not pid:
                return
            if child := self._children.pop(pid, None):
                with suppress(OSError):
                    child.send(os.waitstatus_to_exitcode(status))
                child.close()

    def _retire(self) -> NoReturn:
        """Take no more requests, but stay to say how the running workers end."""
        try:
            self._channel.close()
            self._end_spares()
            self._report_exits(0)
        finally:
            os._exit(0)


def _import_all(names: Iterable[str]) -> None:
    for name in names:
        # A rank that needs the module will meet the error again, and report it.
        with suppress(BaseException):
            importlib.import_module(name)


def _device_is_initialised() -> bool:
    from nbaccel._runtime import devices

    return devices.is_initialized() or "_XLAC" in sys.modules
