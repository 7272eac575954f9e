"""The kernel's side of the fork server: starts it, keeps it current, and replaces it."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from nbaccel._ipc import descriptors, wiring
from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol.forkserver import Detached, Fork, KernelState, Preload
from nbaccel._runtime import events, sources
from nbaccel._serialization import inventory
from nbaccel.errors import ConfigError

if TYPE_CHECKING:
    from nbaccel._forkserver.server import ForkServer

_METHODS = ("forkserver", "spawn")


def are_used() -> bool:
    """Whether workers come from the fork server. Only on Linux is a fork after imports safe."""
    method = os.environ.get("NBACCEL_START_METHOD") or _METHODS[sys.platform != "linux"]
    if method not in _METHODS:
        raise ConfigError(f"NBACCEL_START_METHOD is {method!r}. It can be forkserver or spawn.")
    return method == "forkserver"


def _environment() -> dict[str, str]:
    # With this, a library that asks for `cuda.is_available()` as it loads starts no driver.
    return {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class _Server:
    def __init__(self, loaded: "ForkServer | None" = None) -> None:
        self.owner, self.has_shell = os.getpid(), sources.ipython_shell() is not None
        ours, theirs = descriptors.socket_pair()
        self._lifeline = descriptors.pipe()
        lifeline = self._lifeline[0].fileno()
        self.process: subprocess.Popen[bytes] | None = None
        if loaded is None:
            arguments = (theirs.fileno(), lifeline, self.has_shell)
            self.process = wiring.start_python(
                "_forkserver.server", arguments, lifeline, [theirs.fileno()], _environment()
            )
        else:
            _fork(loaded, theirs.detach(), os.dup(lifeline))
        theirs.close()
        self.channel = Channel(ours)
        self.modules_told = 0

    @property
    def serves_us(self) -> bool:
        # The server never writes, so a channel that can be read has been closed.
        same = self.owner == os.getpid() and self.has_shell == (sources.ipython_shell() is not None)
        return same and not self.channel.ready()

    def tell(self) -> None:
        modules = inventory.take().installed
        kernel_state = KernelState(
            _environment(), wiring.search_path(), modules[self.modules_told :]
        )
        file = descriptors.anonymous_file()
        with open(file.fileno(), "wb", closefd=False) as stream:
            pickle.dump(kernel_state, stream)
        self.channel.send(Preload(file))
        self.modules_told = len(modules)


def _fork(loaded: "ForkServer", channel: int, lifeline: int) -> None:
    if os.fork() == 0:
        try:
            wiring.become_like_new()
            descriptors.die_with(lifeline)
            loaded.serve(channel, lifeline)
        finally:
            os._exit(1)
    os.close(channel)
    os.close(lifeline)


_lock = threading.RLock()
_server: _Server | None = None
_retired: list[_Server] = []
"""Kept until they end, which they do with their last worker."""


def _current() -> _Server:
    global _server
    if _server is not None and not _server.serves_us:
        discard()
    _retired[:] = [each for each in _retired if _is_running(each.process)]
    _server = _server or _Server()
    return _server


def _is_running(process: "subprocess.Popen[bytes] | None") -> bool:
    return process is None or process.poll() is None


def inherit(loaded: "ForkServer") -> None:
    """In a process that has a server's imports, and no threads: fork it to be that server."""
    import torch

    global _server
    _server = _Server(loaded)
    torch.set_num_threads(loaded.default_threads)  # Ranks get their shares of these.


def start_from_here(with_shell: bool) -> None:
    """In a new process that has yet to import torch: import it once, for both."""
    from nbaccel._forkserver.server import ForkServer

    before = dict(os.environ)
    os.environ.update(_environment())
    inherit(ForkServer(with_shell))
    os.environ.clear()
    os.environ.update(before)


def discard() -> None:
    """Have the next request start a new server."""
    global _server
    with _lock:
        if _server is not None:
            _server.channel.close()
            _retired.append(_server)
        _server = None


def request(wirings: Sequence[wiring.Wiring[Descriptor] | Detached]) -> list[Channel]:
    """Ask for a worker on each wiring. Its channel gives a process id, or closes on a refusal."""
    statuses = [descriptors.socket_pair() for _ in wirings]
    with _lock:
        server = _current()
        try:
            server.tell()
            for each, (_, theirs) in zip(wirings, statuses, strict=True):
                server.channel.send(Fork(each, theirs))
        except OSError:
            discard()
        except BaseException:
            discard()  # half a message may have gone
            raise
    for _, theirs in statuses:
        theirs.close()
    return [Channel(ours) for ours, _ in statuses]


def prewarm() -> None:
    """In a notebook, start the server now, and after each cell tell it of new imports."""
    in_worker = events.has_sink() or multiprocessing.parent_process() is not None
    if (ipython := sources.ipython_shell()) is None or in_worker:
        return
    if start not in ipython.events.callbacks["post_run_cell"]:
        ipython.events.register("post_run_cell", start)
    start()


def start(_cell_result: object = None) -> None:
    """Start the server now, or tell it of new imports, without waiting for it."""
    # A launch will report what goes wrong here.
    with _lock, suppress(OSError, ConfigError):
        if os.environ.get("NBACCEL_PREWARM") == "0" or not are_used():
            return
        if len(inventory.take().installed) > (_server.modules_told if _server else -1):
            _current().tell()
