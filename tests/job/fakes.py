"""Hosts, machines and a clock that exist only in memory."""

import json
import math
import signal
from dataclasses import dataclass

from nbaccel._job.group import RankGroup
from nbaccel._job.job import Job
from nbaccel._job.peers import Peers
from nbaccel._protocol import messages
from nbaccel._protocol.messages import Done, Exited, Failed, Snapshot
from nbaccel._runtime.sources import Frame


@dataclass
class Clock:
    now: float = 1000.0

    def __call__(self):
        return self.now


@dataclass(frozen=True)
class Plan:
    """A rank computes for `after` seconds, and then does `action`.

    It returns, raises, echoes, dies, waits in a collective, or sticks in C code.
    """

    action: str
    after: float = 0.0
    ready_after: float = 0.0
    exit_takes: float = 0.0
    """For a program that has raised."""
    ignores_sigterm: bool = False


class FakeHost:
    def __init__(self, clock, plans, programs=False):
        self.ranks, self.signals, self.received = list(plans), [], []
        self._clock, self._plans, self._programs, self._start = clock, plans, programs, clock()
        self._doing = dict.fromkeys(plans, "starting")
        self._inbox = {rank: [] for rank in plans}
        self._outbox = []

    @property
    def elapsed(self):
        return self._clock() - self._start

    def send(self, rank, message):
        self.received.append((rank, message))
        self._inbox[rank].append(message)

    def receive(self, seconds):
        assert 0 <= seconds <= 0.05
        self._clock.now += max(seconds, 0.001)
        for rank, plan in self._plans.items():
            self._advance(rank, plan)
            while self._inbox[rank] and self._doing[rank] not in ("starting", "sticks", "gone"):
                self._answer(rank, self._inbox[rank].pop(0))
        news, self._outbox = self._outbox, []
        return news

    def _say(self, rank, doing, *said):
        self._doing[rank] = doing
        self._outbox += [(rank, message) for message in said]

    def _stack(self, rank):
        return (Frame("train.py", 10 + rank, "main"),)

    def _failed(self, rank, headline, **more):
        summary = f"rank {rank} failed first: {headline}"
        more |= {"exiting": self._programs, "summary": summary}
        return Failed(self._clock(), headline, "", self._stack(rank), {}, **more)

    def _advance(self, rank, plan):
        due = plan.ready_after + plan.after
        if self._doing[rank] == "starting" and self.elapsed >= plan.ready_after:
            self._say(rank, "computes", messages.Ready())
        if self._doing[rank] == "computes" and self.elapsed >= due:
            if plan.action == "returns":
                self._say(rank, "idle", Done(rank * 10), *[messages.Stopped()] * self._programs)
            elif plan.action in ("raises", "echoes"):
                failed = self._failed(rank, f"Error: {rank}", echo=plan.action == "echoes")
                self._say(rank, "exits" if self._programs else "idle", failed)
            elif plan.action == "dies":
                self._say(rank, "gone", Exited(-signal.SIGSEGV))
            else:
                self._say(rank, plan.action)
        if self._doing[rank] == "exits" and self.elapsed >= due + plan.exit_takes:
            self._say(rank, "gone", Exited(1))

    def _answer(self, rank, message):
        doing, now = self._doing[rank], self._clock()
        if isinstance(message, messages.Probe):
            waits = doing == "waits"
            seen = Snapshot(
                self._stack(rank), in_collective=waits, time=now, cpu_time=now * (not waits)
            )
            self._say(rank, doing, seen)
        elif (type(message), doing) in (
            (messages.Interrupt, "computes"),
            (messages.Release, "waits"),
        ):
            self._say(rank, "idle", self._failed(rank, "KeyboardInterrupt", interrupted=True))

    def request_stack(self, rank):
        self._outbox.append((rank, messages.StackDump(self._stack(rank))))

    def signal(self, rank, number, children=False):
        self.signals.append((rank, number, self.elapsed))
        is_deadly = number == signal.SIGTERM and not self._plans[rank].ignores_sigterm
        if (is_deadly or number == signal.SIGKILL) and self._doing[rank] != "gone":
            self._say(rank, "gone", Exited(-number))


class Machine:
    """A job on its own clock. `hosts` is how many its ranks are spread over."""

    def __init__(self, plans, hosts=1, programs=False, clock=None, world_size=None, **options):
        plans = plans if isinstance(plans, dict) else dict(enumerate(plans))
        self.clock, self.events = clock or Clock(), []
        parts = [dict(list(plans.items())[first::hosts]) for first in range(hosts)]
        self.hosts = [FakeHost(self.clock, part, programs) for part in parts]
        self.group = RankGroup(self.hosts, self.clock, world_size)
        self.job = Job(self.group, dict.fromkeys(plans, None if programs else "task"), **options)

    @property
    def elapsed(self):
        return self.hosts[0].elapsed

    def run(self, until=None):
        """Poll until that time, or else to the end. Returns the error."""
        while not self.job.done and self.elapsed < (until or math.inf):
            assert self.elapsed < 1000, "the job hangs"
            self.events += self.job.poll()
        return self.job.error


class FakeStatus:
    """One machine's view of records that pass through JSON, as they do on the store."""

    def __init__(self, number, records):
        self.number, self.records, self.machines = number, records, len(records)
        self.quiet = []

    def post(self, **changes):
        self.records[self.number] |= json.loads(json.dumps(changes))

    def name(self, number):
        return f"machine {number}"

    def silent(self, seconds):
        return self.quiet


class Cluster:
    """A machine for each plan, with clocks that are far apart."""

    def __init__(self, plans, programs=False):
        self.records = {number: {"left": False} for number in range(len(plans))}
        self.statuses = [FakeStatus(number, self.records) for number in self.records]
        self.peers = [Peers(status, patience=60) for status in self.statuses]
        self.machines = []
        for rank, (plan, peers) in enumerate(zip(plans, self.peers, strict=True)):
            peers.begin()
            clock = Clock(1000.0 + 5000 * rank)
            self.machines.append(Machine({rank: plan}, 1, programs, clock, len(plans), peers=peers))

    def run(self, until=None, frozen=()):
        """Each machine's error."""
        awake = [each for number, each in enumerate(self.machines) if number not in frozen]
        while going := [m for m in awake if not m.job.done and m.elapsed < (until or math.inf)]:
            behind = min(going, key=lambda machine: machine.elapsed)
            behind.run(behind.elapsed + 0.05)
        return [machine.job.error for machine in self.machines]
