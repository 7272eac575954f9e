"""Other machines' ranks as one host, so that one job sees them all."""

import math
import os
import select
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbaccel._display.reports import Progress
from nbaccel._protocol.messages import Exited, Failed, Snapshot, Stopped
from nbaccel._remote import code, messages
from nbaccel._remote.links import TICK, Link, Watcher, listed
from nbaccel._remote.messages import Answer, Calls, News, Terminated
from nbaccel._remote.stream import Transfer
from nbaccel.errors import ConfigError, MachineError

_MOST_LISTS = 200
"""Read from one machine at a time, so that a flood does not starve the others."""
_DRIFT = 1e-3
"""The most by which two machines' clocks are taken to differ in speed."""
_BAR_FROM = 1 << 23
_BAR_SECONDS = 0.1


def ask(requests: Mapping[Link, object], watcher: Watcher) -> list[Any]:
    """Each agent's answer. If that is cut short, the links are closed."""
    answers: dict[Link, Answer] = {}
    bars, began = Bars(list(requests)), time.monotonic()
    try:
        for link, request in requests.items():
            link.stream.send(request)
        while waiting := [link for link in requests if link not in answers]:
            for link in _ready(waiting, TICK):
                try:
                    message = link.stream.receive()
                except EOFError:
                    raise MachineError(
                        f"Before any rank had started, {link.why_closed()}"
                    ) from None
                if isinstance(message, Answer):  # The rest is from the last launch.
                    answers[link] = message
            for report in bars.reports():
                watcher.handle(0, report)
            if time.monotonic() - began > 1 and not bars.are_shown:
                watcher.status(f"Starting on {listed([link.name for link in waiting])}.")
            watcher.tick()
    except BaseException:
        for link in requests:
            link.close()
        raise
    finally:
        watcher.status(None)
    for link in requests:
        if (answer := answers[link]).refusal:
            kind = ConfigError if answer.is_config_error else MachineError
            raise kind(f"On {link.name}: {answer.refusal}")
    return [answers[link].value for link in requests]


def _ready(links: Sequence[Link], seconds: float, others: Sequence[int] = ()) -> list[Link]:
    poller, owners = select.poll(), {link.stream.fileno(): link for link in links}
    for number in (*owners, *others):
        poller.register(number, select.POLLIN)
    return [owners[number] for number, _ in poller.poll(seconds * 1000) if number in owners]


def greet(links: Sequence[Link], theirs: float, ours: float, watcher: Watcher) -> None:
    """Wait until the agents are up, and set each side's patience with the other's silence."""
    if new := [link for link in links if link.round_trip is None]:
        ask(dict.fromkeys(new, messages.Ping()), watcher)
    for link in links:
        link.stream.send(messages.Patience(theirs))
    began = time.monotonic()
    ask(dict.fromkeys(links, messages.Ping()), watcher)
    for link in links:
        link.round_trip, link.stream.patience = min(link.stream.arrived - began, 1.0), ours


def update(link: Link, files: code.Code, modules: Sequence[str] = ()) -> None:
    changed, new = code.changes(link.code, files), [m for m in modules if m not in link.modules]
    if changed or new:
        link.stream.send(messages.Update(changed, new))
        link.code = files
        link.modules.update(new)


class Bars:
    """One bar for all the large values that go in one direction at a time."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links, self._looked = links, 0.0
        self._places = {link.name: place for place, link in enumerate(links)}
        self._going: dict[bool, tuple[int, list[tuple[str, Transfer]]]] = {}
        self.are_shown = False

    def add(self, name: str, transfer: Transfer) -> None:
        if transfer.total >= _BAR_FROM:
            bar = self._going.setdefault(transfer.is_outgoing, (_new_key(), []))
            bar[1].append((name, transfer))

    def reports(self) -> Iterator[Progress]:
        now = time.monotonic()
        more_may_go = any(link.stream.has_unsent_files for link in self._links)
        for link in self._links:
            while link.stream.transfers:
                self.add(link.name, link.stream.transfers.popleft())
        is_due = now - self._looked > _BAR_SECONDS
        for is_outgoing, (number, parts) in list(self._going.items()):
            done, total = sum(t.done for _, t in parts), sum(t.total for _, t in parts)
            if is_over := done == total and not (is_outgoing and more_may_go):
                del self._going[is_outgoing]
            elif not is_due:
                continue
            self._looked, self.are_shown = now, True
            names = listed(sorted(dict(parts), key=lambda name: self._places.get(name, 0)))
            elapsed = now - parts[0][1].began
            yield Progress(
                (-1, number),
                done,
                total,
                elapsed,
                done / elapsed if done else None,
                f"Sending to {names}" if is_outgoing else f"Receiving from {names}",
                unit="B",
                unit_divisor=1024,
                closed=is_over,
            )


def _new_key() -> int:
    """A cell may show the bars of several processes: the kernel's, and an agent's."""
    return int.from_bytes(os.urandom(6), "big")


class Clock:
    """Turns another machine's times into ours. The quickest message so far gives the difference."""

    def __init__(self) -> None:
        self.offset, self._looked = math.inf, 0.0

    def observe(self, sent: float, arrived: float) -> None:
        self.offset = min(arrived - sent, self.offset + _DRIFT * (arrived - self._looked))
        self._looked = arrived

    def translate(self, message: Any) -> Any:
        if isinstance(message, Snapshot) and message.handling:
            message = replace(message, handling=self.translate(message.handling))
        if isinstance(message, Snapshot | Failed):
            return replace(message, time=message.time + self.offset)
        return message


class Machines:
    """A `WorkerHost`. What is sent to a machine's ranks leaves as one message, at `flush`."""

    def __init__(self, links: Sequence[Link], pids: Sequence[Sequence[int]]) -> None:
        self.links = links
        self._link_of = [link for link, own in zip(links, pids, strict=True) for _ in own]
        self._pids = [pid for own in pids for pid in own]
        self.ranks = range(len(self._pids))
        self.names = {rank: link.name for rank, link in enumerate(self._link_of)}
        self.also_wakes: list[int] = []
        """Descriptors that end a wait in `receive` when they can be read."""
        self.was_terminated = False
        self._alive: dict[Link, set[int]] = {link: set() for link in links}
        for rank, link in enumerate(self._link_of):
            self._alive[link].add(rank)
        self._clocks, self._bars = {link: Clock() for link in links}, Bars(links)
        self._calls: dict[Link, list[tuple[str, tuple[object, ...]]]] = defaultdict(list)
        self._answers: dict[Link, Answer] = {}
        self._news: list[tuple[int, object]] = []

    def pid(self, rank: int) -> int:
        return self._pids[rank]

    def send(self, rank: int, message: object) -> None:
        self._calls[self._link_of[rank]].append(("send", (rank, message)))

    def request_stack(self, rank: int) -> None:
        self._calls[self._link_of[rank]].append(("request_stack", (rank,)))

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        self._calls[self._link_of[rank]].append(("signal", (rank, number, children)))

    def flush(self) -> None:
        while self._calls:
            link, calls = self._calls.popitem()
            link.stream.send(Calls(calls))

    def tell(self, request: object) -> None:
        for link in self.links:
            link.stream.send(request)

    def update(self, files: code.Code) -> None:
        for link in self.links:
            update(link, files)

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        self._read(0 if self._news else seconds, self.also_wakes)
        news, self._news = self._news, []
        return [*((0, report) for report in self._bars.reports()), *news]

    def _read(self, seconds: float, also_wakes: Sequence[int] = ()) -> None:
        self.flush()
        for link in _ready(list(self._alive), seconds, also_wakes):
            try:
                for _ in range(_MOST_LISTS):
                    self._take(link, link.stream.receive())
                    if not link.stream.ready():
                        break
            except EOFError:
                lost = Exited(None, cause=link.why_closed())
                self._news += [(rank, lost) for rank in sorted(self._alive.pop(link))]
                link.close()

    def _take(self, link: Link, message: object) -> None:
        match message:
            case News(sent, said):
                (clock := self._clocks[link]).observe(sent, link.stream.arrived)
                self._news += [(rank, clock.translate(each)) for rank, each in said]
                self._alive[link] -= {r for r, each in said if isinstance(each, Exited | Stopped)}
            case Answer():
                self._answers[link] = message
            case Terminated():
                self.was_terminated = True

    def ask(self, links: Sequence[Link], request: object) -> list[Any]:
        """The answers of those that are still there."""
        self.flush()
        for link in links:
            link.stream.send(request)
        while any(link in self._alive and link not in self._answers for link in links):
            self._read(TICK)
        answers, self._answers = self._answers, {}
        return [answers[link].value for link in links if link in answers]

    def activity(self) -> list[int]:
        return [0, *(n for each in self.ask(self.links, messages.Activity()) for n in each)]

    def close(self) -> None:
        """The agents stay for another launch, but for one that is still being sent something."""
        alive, self._alive = self._alive, {}
        self._calls.clear()
        for link in alive:
            if link.stream.is_transferring:
                link.close()
            else:
                link.stream.send(messages.Finish())
