"""One rank: runs the kernel's tasks on its own thread, while a side thread stays reachable."""

import itertools
import logging
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from nbaccel._attendance import rendezvous
from nbaccel._checkpoint import pending
from nbaccel._display import outlet
from nbaccel._ipc.channel import Channel
from nbaccel._protocol.messages import (
    Ask,
    Done,
    Drained,
    Drawn,
    Failed,
    Hold,
    Interrupt,
    LeftDebugger,
    PauseAt,
    Probe,
    Ready,
    Release,
    Reply,
    Request,
    Response,
    Resume,
    RunTask,
    Stop,
)
from nbaccel._runtime import device_queue, events, logs, optimizer_steps, recovery, releasing
from nbaccel._runtime.topology import Topology
from nbaccel._serialization import process_state, unpacking
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._timing.stopwatch import PAUSED, Spending, Stopwatch
from nbaccel._worker import failures, probing
from nbaccel._worker.interrupts import Interrupts
from nbaccel._worker.own_modules import OwnModules
from nbaccel._worker.patches import hosting
from nbaccel._worker.pauses import Pauses

T = TypeVar("T")

_log = logging.getLogger("nbaccel.worker")
_thread = threading.local()


def of_this_thread() -> "Rank | None":
    return getattr(_thread, "rank", None)


class Rank:
    """What a task is given to work with."""

    def __init__(
        self,
        channel: Channel,
        topology: Topology,
        device: torch.device,
        module: ModuleType,
        like: process_state.ProcessState,
    ) -> None:
        self.topology, self.device, self.module = topology, device, module
        self.namespace: dict[str, Any] = vars(module)
        self.shared = SharedObjects(shares_files=not like.is_remote)
        self.modules = OwnModules(speaks=topology.rank == 0)
        self.kept: dict[object, object] = {}
        self.released = False
        """Whether its process groups have been broken."""
        self.known: frozenset[int] | None = None
        """The tokens that a reader of its values has, unless that is the kernel that sent them."""
        self.pauses = Pauses(channel.send, self._serve_in_pause)
        self._channel, self._process_state = channel, like
        self._thread = threading.current_thread()
        self._interrupts = Interrupts()
        self._prober = probing.Prober(self._thread, threading.get_native_id())
        self._draining = False
        self._stopwatch, self._timing_due = Stopwatch(device), math.inf
        if device.type != "cpu":
            optimizer_steps.track()
        self._tasks: queue.SimpleQueue[RunTask | Resume | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._drawn = threading.Event()
        self._request_numbers = itertools.count()
        self._responses: dict[int, queue.SimpleQueue[bytes]] = {}

    def serve(self) -> None:
        """Run tasks until told to stop."""
        _thread.rank = self
        threading.Thread(target=self._listen, name="nbaccel control", daemon=True).start()
        is_main = self._thread is threading.main_thread()
        self._channel.send(Ready(None if is_main else self._thread.ident))
        while isinstance(order := self._tasks.get(), RunTask):
            _log.debug("starting %s on %s", type(order.task).__name__, self.device)
            if is_users := bool(order.number):
                self._stopwatch.restart()
                self._timing_due = time.monotonic() + 1
            outcome, order = self._perform(order), None
            if is_users:
                self._stopwatch.switch(PAUSED)
                self._send_timing(is_last=True)
            _log.debug("%s", outcome.headline if isinstance(outcome, Failed) else "done")
            with suppress(Exception):  # a bar's last state is not worth the result
                outlet.end_call()
            self._report(outcome)
            del outcome

    def _serve_in_pause(self) -> None:
        """Run tasks in the middle of one. They neither end its bars nor count as its interrupt."""
        self._interrupts.close()
        known = self.known
        with Spending(PAUSED):
            while isinstance(order := self._tasks.get(), RunTask):
                self._report(self._perform(order))
        self.known = known
        rendezvous.resume()
        if order is None or order.interrupt:
            if order is None:
                self._tasks.put(None)
            self._interrupts.delivered = True
            raise KeyboardInterrupt
        self._interrupts.open()

    def _send_timing(self, is_last: bool = False) -> None:
        """Ever less often, since a background run stores each."""
        with self._channel.sending:
            if is_last or time.monotonic() > self._timing_due:
                self._channel.send(timing := self._stopwatch.read())
                rest = math.inf if is_last else min(1 + timing.computing / 10, 60)
                self._timing_due = time.monotonic() + rest

    @property
    def interrupted(self) -> bool:
        """Whether the present task has been."""
        return self._interrupts.delivered

    def _report(self, outcome: Done | Failed) -> None:
        if not device_queue.is_asynchronous(self.device):
            self._channel.send(outcome)
        elif isinstance(outcome, Done):
            self._channel.send(self._drained())
            self._channel.send(outcome)
        else:
            # At once, since the device may be waiting for a rank that only the kernel can stop.
            self._channel.send(replace(outcome, draining=True))
            with suppress(RuntimeError):
                self._drain()
            self._channel.send(self._drained())

    def _drained(self) -> Drained:
        return Drained(
            device_queue.calls(),
            optimizer_steps.is_damaged(),
            device_queue.has_faulted(),
            recovery.last_checkpoint(),
        )

    def _drain(self) -> None:
        self._draining = True
        try:
            device_queue.drain(self.device)
        finally:
            self._draining = False

    def _perform(self, order: RunTask) -> Done | Failed:
        value, exited = None, False
        scope = rendezvous.task(order.number, order.on_all_ranks) if order.number else nullcontext()
        try:
            try:
                self._interrupts.open()
                try:
                    with scope, nullcontext() if self.pauses.is_paused else pending.finished_with():
                        value = order.task.run(self)
                except SystemExit as ending:
                    if ending.code:
                        raise
                    exited = True
                if order.number:  # So that the device has passed its last event when it is read.
                    self._stopwatch.switch(PAUSED)
                self._drain()
            finally:
                self._interrupts.close()
        except BaseException as error:
            self._interrupts.close()
            if not self.pauses.is_paused:
                with suppress(Exception):
                    outlet.note_failure(error)
            return failures.report(error, self._pack_exception)
        return Done(value, self.interrupted, exited)

    def _pack_exception(self, chain: object) -> Payload:
        packer = ToKernel(self.shared, self.known)
        packer.add("the exception", chain)
        return packer.finish()

    def _listen(self) -> None:
        _thread.rank = self
        try:
            while True:
                self._handle(self._channel.receive())
        finally:
            os.killpg(0, signal.SIGKILL)  # the kernel has gone, and Linux may not be here to do it

    def _handle(self, message: object) -> None:
        if isinstance(message, Interrupt | Release | Stop):
            _log.debug("received %s", type(message).__name__)
        match message:
            case RunTask():
                if message.number:
                    self.pauses.restart()
                self._interrupts.reset()
                self._tasks.put(message)
            case Stop():
                self._tasks.put(None)
            case Hold(pause):
                self.pauses.hold(pause)
            case PauseAt(update):
                self.pauses.agree(update)
            case Resume():
                if self.pauses.end():
                    self._interrupts.reset()
                    self._tasks.put(message)
            case Probe(thorough):
                # Bars' reports are rationed, so a stalled rank would seem to have stopped earlier.
                with self._channel.sending, suppress(Exception):
                    outlet.send_overdue(self.topology.rank)
                self._send_timing()
                seen = self._prober.snapshot(
                    self.device, self.interrupted, self._draining, thorough
                )
                handling = (
                    failures.in_flight(self._thread, self._pack_exception) if thorough else None
                )
                self._channel.send(replace(seen, handling=handling))
            case Interrupt():
                rendezvous.pause()
                self._interrupts.request()
            case Release():
                self.released = True
                releasing.release(self.device)
            case Reply(text):
                self._replies.put(text)
            case Response(number, data):
                self._responses.pop(number).put(data)
            case Drawn():
                self._drawn.set()

    def emit(self, event: events.Event) -> None:
        waits = isinstance(event, events.Display | events.ClearOutput)
        waits = waits and threading.current_thread() is self._thread
        if waits:
            self._drawn.clear()
        self._channel.send(event)
        if waits:
            # Text goes by another line, and what is printed next would overtake this.
            self._drawn.wait()

    def ask(self, prompt: str, password: bool = False) -> str:
        """`input`, through the notebook's own box."""
        while not self._replies.empty():  # the answer to a question that was interrupted
            self._replies.get()
        self._channel.send(Ask(prompt, password))
        if (text := self._replies.get()) is None:
            raise EOFError("input() was called in a rank, but nobody can type here")
        return text

    def request(self, data: bytes) -> bytes:
        """The kernel's response to `data`."""
        number = next(self._request_numbers)
        response = self._responses[number] = queue.SimpleQueue()
        self._channel.send(Request(number, data))
        return response.get()

    def leave_debugger(self) -> None:
        """Have the other ranks stopped. The caller raises this one's `KeyboardInterrupt`."""
        self._interrupts.delivered = True
        self._channel.send(LeftDebugger())

    def own(self, kind: Callable[["Rank"], T]) -> T:
        """This rank's one object of `kind`, which tasks keep between them."""
        if kind not in self.kept:
            self.kept[kind] = kind(self)
        return cast(T, self.kept[kind])

    def follow(self, now: process_state.ProcessState, reloaded: Collection[str] = ()) -> None:
        """Take over what has changed in the kernel's process since the last task."""
        before, self._process_state = self._process_state, now
        process_state.apply(now, before)
        logs.configure()
        self.modules.follow(now.overrides, reloaded)

    def unpack(self, payload: Payload) -> tuple[list[Any], list[Any]]:
        """The payload's values, and the objects that the kernel now shares by reference."""
        values, entered = unpacking.in_rank(payload, self.shared, self.namespace, self.device)
        hosting.name_in_main(entered, self.namespace)
        return values, entered
