"""A worker process from its start to its end."""

import atexit
import builtins
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
import weakref
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

import torch

from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._ipc.wiring import DUMP_STACK, Wiring
from nbaccel._libraries import remote
from nbaccel._protocol.messages import Stopped
from nbaccel._protocol.setup import Setup
from nbaccel._runtime import events, logs, topology, torch_compat
from nbaccel._runtime.topology import Topology
from nbaccel._serialization import process_state
from nbaccel._worker.patches import (
    call_tracking,
    group_creation,
    hosting,
    libraries,
    progress_bars,
    prompts,
    timing,
)
from nbaccel._worker.rank import Rank, of_this_thread


def main(
    lifeline: int, crash_log: int, lines: tuple[tuple[int, ...], ...], with_shell: bool
) -> NoReturn:
    """Where a spawned worker starts. A forked one has been prepared by the fork server."""
    prepare(with_shell)
    work(Wiring(lifeline, crash_log, lines))


def prepare(with_shell: bool) -> None:
    """Do what is the same for every worker, before any of the user's libraries is imported."""
    group_creation.install()
    call_tracking.install()
    timing.install()
    hosting.see_every_edit()
    hosting.send_definitions_to_spawned_children()
    sys.modules["__main__"] = _new_main()
    if with_shell:
        from nbaccel._worker import shell

        shell.create(sys.modules["__main__"])


def _new_main() -> ModuleType:
    module = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


def work(wiring: Wiring[int]) -> NoReturn:
    try:
        _Worker(wiring).run()
    except BaseException:
        traceback.print_exc()  # the kernel shows a dead rank's last output
        os._exit(1)
    os._exit(0)


class _Worker:
    def __init__(self, wiring: Wiring[int]) -> None:
        self._lines = wiring.lines
        for number in wiring.all():
            os.set_inheritable(number, False)
        os.dup2(wiring.lines[0][1], 1)
        os.dup2(wiring.lines[0][2], 2)
        faulthandler.enable(wiring.crash_log)
        faulthandler.register(DUMP_STACK, wiring.crash_log)
        signal.signal(signal.SIGINT, lambda *_: None)
        # These belong to the fork server: a temporary folder that an import made, say.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        self._channels = [Channel(Descriptor(ends[0])) for ends in wiring.lines]
        self._setup: Setup = self._channels[0].receive()
        self._ranks: list[Rank] = []

    def run(self) -> None:
        setup = self._setup
        environment = {**setup.process_state.environment, **setup.variables}
        hosting.prefer_own_modules(setup.user_modules)
        process_state.apply(replace(setup.process_state, environment=environment))
        logs.configure()
        torch.set_num_threads(setup.threads)
        torch_compat.renew_autograd_engine()
        events.install_sink(lambda event: self._rank().emit(event))
        os.register_at_fork(after_in_child=_leave_rank)
        prompts.install(lambda prompt, password: self._rank().ask(prompt, password))
        progress_bars.install()
        libraries.install()
        remote.install(
            remote.Kernel(lambda data: self._rank().request(data), group_creation.meeting_store)
        )
        if len(self._lines) > 1:
            vars(sys).update(
                stdout=hosting.StreamByThread(sys.stdout), stderr=hosting.StreamByThread(sys.stderr)
            )
        setup.placement.take(self._serve)
        self._finish()

    def _serve(self, index: int, place: Topology, device: torch.device) -> None:
        module = _new_main() if index else sys.modules["__main__"]
        if len(self._lines) > 1:
            topology.assign(place)
            streams: Any = (sys.stdout, sys.stderr)
            for stream, number in zip(streams, self._lines[index][1:], strict=True):
                stream.use(number)
        group_creation.meet_at(self._setup.address, device)
        process_state.apply_randomness(self._setup.randomness, device)
        rank = Rank(self._channels[index], place, device, module, self._setup.process_state)
        self._ranks.append(rank)
        # Last, since it runs the user's code.
        rank.modules.follow(self._setup.process_state.overrides)
        rank.serve()

    def _rank(self) -> Rank:
        """The calling thread's rank. Threads that the user started speak for the first."""
        return of_this_thread() or self._ranks[0]

    def _finish(self) -> None:
        """End as Python does, so that files are flushed, but leave the memory to the system."""
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for rank in self._ranks:
            rank.kept.clear()
            for name in reversed([name for name in rank.namespace if not name.startswith("__")]):
                rank.namespace[name] = None
        gc.collect()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        for channel in self._channels:
            channel.send(Stopped())


def _leave_rank() -> None:
    """A DataLoader's worker is no rank."""
    events.install_sink(None)
    remote.install(None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
