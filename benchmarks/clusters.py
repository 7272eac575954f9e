"""A relaunch over SSH, and how the supervisor's work grows with the number of ranks."""

import multiprocessing
import os
import select
import socket
import time

import psutil

from benchmarks import measuring
from nbaccel._config.settings import Settings
from nbaccel._display import surface
from nbaccel._display.reports import Progress
from nbaccel._display.view import View
from nbaccel._driver import far, far_group
from nbaccel._driver.foreground import Foreground
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._protocol import messages as ranks
from nbaccel._remote import messages
from nbaccel._remote.links import Callbacks
from nbaccel._remote.reducers import FROM_RANKS
from nbaccel._remote.stream import Stream
from nbaccel._rendezvous.store import Address
from nbaccel._runtime.events import Output
from nbaccel._runtime.flight_recorder import Channel, Operation
from nbaccel._runtime.sources import Frame
from nbaccel._targets.joined import Joined
from nbaccel.errors import DeadlockError
from tests.clusters import sshd

_STEP = """
import nbaccel

def step():
    accelerator = nbaccel.Accelerator()
    model = nn.Linear(8, 8)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    accelerator.backward(model(torch.ones(4, 8, device=accelerator.device)).sum())
    optimizer.step()
    return model
"""
_EACH, _PROBES = 8, 6


def relaunch() -> None:
    if missing := sshd.missing():
        print(f"\nA relaunch over SSH needs {missing}.")
        return
    machines = sshd.Machines()
    try:
        with measuring.kernel(f"{_STEP}\nfar = {machines.target()}", cpu=True) as kernel:
            cells = {
                "two ranks here": "nbaccel.notebook_launcher(step, (), 2);",
                "one on each of two machines": "nbaccel.notebook_launcher(step, (), 1, on=far);",
            }
            rivals = {n: lambda c=c: measuring.cell_seconds(kernel, c) for n, c in cells.items()}
            title = "From a cell to the end of one DDP step, with the model back"
            measuring.report(title, measuring.take_turns(rivals, 20))
    finally:
        machines.close()


class _FakeMachine:
    """Its ranks answer as NCCL's do. They print and move a bar, and then end or deadlock."""

    def __init__(self, line: socket.socket, deadlocks: bool) -> None:
        end = Descriptor(line.detach())
        self.stream, self._deadlocks = Stream(end, end, 600, reducers=FROM_RANKS), deadlocks
        self._probes: dict[int, int] = {}

    def take(self, request: object) -> None:
        match request:
            case messages.Calls(calls):
                sent = (arguments for method, arguments in calls if method == "send")
                said = [(r, each) for r, message in sent for each in self._answer(r, message)]
                self.stream.send(messages.News(time.monotonic(), said))
            case messages.Start(settings):
                self._world = Channel("0", tuple(range(settings.num_processes)))
                self.stream.send(messages.Answer([0] * _EACH))
            case messages.Survey():
                self.stream.send(messages.Answer(messages.Offer(_EACH, "cuda", _EACH, "fake")))
            case messages.OpenStore() | messages.Ping():
                self.stream.send(messages.Answer(Address("fake", 0)))

    def _answer(self, rank: int, message: object) -> list[object]:
        if isinstance(message, ranks.RunTask):
            return [ranks.Ready()]
        if isinstance(message, ranks.Interrupt):
            return [ranks.Failed(time.monotonic(), "KeyboardInterrupt", "", (), {}, None, True)]
        if not isinstance(message, ranks.Probe):
            return []
        count = self._probes[rank] = self._probes.get(rank, 0) + 1
        stack = (Frame("train.py", 10, "train", "loss.backward()"),)
        if self._deadlocks:
            is_last = rank == len(self._world.members) - 1
            call = Operation(self._world, 1, "broadcast" if is_last else "all_reduce")
            queued = {"calls": {self._world: 1}, "on_device": (call,), "held_by_device": True}
            return [ranks.Snapshot(stack, time=time.monotonic(), **queued)]
        calls = {self._world: count}
        return [
            Output("stdout", f"step {count}\n"),
            Progress((0, 0), count, _PROBES, count),
            ranks.Snapshot(stack, time=time.monotonic(), calls=calls, on_device=None),
            *[ranks.Drained(calls), ranks.Done(None)] * (count == _PROBES),
        ]


def _serve(lines: list[socket.socket], deadlocks: bool) -> None:
    machines = {(m := _FakeMachine(line, deadlocks)).stream.fileno(): m for line in lines}
    poller = select.poll()
    for number in machines:
        poller.register(number, select.POLLIN)
    try:
        while True:
            for number, _ in poller.poll():
                machines[number].take(machines[number].stream.receive())
    except EOFError:
        os._exit(0)


def _supervise(count: int, deadlocks: bool) -> tuple[float, int]:
    """The seconds of processor that the supervisor takes, and the bytes of its links."""
    pairs = [socket.socketpair() for _ in range(count // _EACH)]
    fakes = multiprocessing.get_context("fork").Process(
        target=_serve, args=([theirs for _, theirs in pairs], deadlocks)
    )
    fakes.start()
    target = Joined(
        [f"m{n}" for n in range(len(pairs))], [Descriptor(a.detach()) for a, _ in pairs], 600
    )
    plan = far.FarPlan(
        Settings(count),
        far.Devices("cuda"),
        count,
        origin=far.origin_for(target),
        target=target,
        startup=far.Startup({}),
        code={},
        modules=(),
        was_counted=True,
    )
    began, group = time.process_time(), far_group.lasting_group(plan, Callbacks())
    try:
        view = View(group.ranks, on=surface.Text())
        Foreground(group, view).run_with_other_machines(dict.fromkeys(group.ranks, "task"))
        view.close()
        assert not deadlocks
    except DeadlockError:
        assert deadlocks
    seconds, traffic = time.process_time() - began, psutil.Process(fakes.pid).io_counters()
    group.close()
    fakes.kill()
    fakes.join()
    return seconds, traffic.read_chars + traffic.write_chars


def scale() -> None:
    print(f"\nThe supervisor's work for each rank, with {_EACH} fake ranks on each machine\n")
    print("| ranks | a 3 s job: time | traffic | a deadlock: time | traffic |\n" + "|---" * 5 + "|")
    for count in (16, 64, 256, 1024):
        best = (min(_supervise(count, deadlocks) for _ in range(3)) for deadlocks in (False, True))
        cells = (f"{1000 * s / count:.2f} ms | {size / count / 1000:.1f} kB" for s, size in best)
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)
