"""Condenses any number of events to the few that a replay needs to look as they would have."""

import itertools
import re
from array import array
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from nbaccel._display.flood import CHARACTERS_PER_LINE, MESSAGE_COST
from nbaccel._display.reports import Metrics, Progress
from nbaccel._runtime.events import ClearOutput, Display, Event, Note, Output

_LINES = 1200
"""Kept of all ranks together: a quarter from the start and the rest from the end."""
_SPARE = 2 * CHARACTERS_PER_LINE
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

_Numbered = tuple[int, Event]


def _cost(event: Event) -> int:
    """In characters, so that the pieces of a text add up exactly."""
    if isinstance(event, Output):
        return event.text.count("\n") * CHARACTERS_PER_LINE + len(event.text)
    return int(MESSAGE_COST * CHARACTERS_PER_LINE)


def _lines(events: Iterable[_Numbered]) -> int:
    return sum(e.text.count("\n") if isinstance(e, Output) else 1 for _, e in events)


class _Ends:
    """The start and the end of one rank's text and displays."""

    def __init__(self, lines: int) -> None:
        budget = lines * CHARACTERS_PER_LINE
        self._head_budget, self._tail_budget = budget // 4, budget * 3 // 4
        self._head: list[_Numbered] = []
        self._tail: deque[tuple[int, _Numbered]] = deque()
        self._head_cost = self._tail_cost = self._dropped = 0

    def add(self, number: int, event: Event) -> None:
        cost = _cost(event)
        if self._head_cost < self._head_budget + _SPARE:
            self._head.append((number, event))
            self._head_cost += cost
            return
        tail = self._tail
        tail.append((cost, (number, event)))
        self._tail_cost += cost
        while self._tail_cost - tail[0][0] > self._tail_budget + _SPARE:
            cost, (_, oldest) = tail.popleft()
            self._tail_cost -= cost
            self._dropped += oldest.text.count("\n") if isinstance(oldest, Output) else 1

    def cut(self) -> tuple[list[_Numbered], int, list[_Numbered]]:
        """At the same lines however the text arrived, so that ranks that say the same still do."""
        pieces = list(_in_lines([*self._head, *(entry for _, entry in self._tail)]))
        if self._head_cost + self._tail_cost <= self._head_budget + self._tail_budget:
            return pieces, 0, []
        head = _fitting(pieces, self._head_budget)
        tail = len(pieces) - max(1, _fitting(pieces[head:][::-1], self._tail_budget))
        while head and not _is_whole(pieces[head - 1][1]):
            head -= 1
        while tail < len(pieces) - 1 and not _is_whole(pieces[tail - 1][1]):
            tail += 1
        return pieces[:head], self._dropped + _lines(pieces[head:tail]), pieces[tail:]


def _in_lines(events: Iterable[_Numbered]) -> Iterator[_Numbered]:
    for number, event in events:
        if isinstance(event, Output):
            yield from ((number, Output(event.stream, each)) for each in _LINE.findall(event.text))
        else:
            yield number, event


def _fitting(pieces: list[_Numbered], budget: int) -> int:
    """How many of the first are within the budget."""
    costs = itertools.accumulate(_cost(event) for _, event in pieces)
    return next((count for count, cost in enumerate(costs) if cost > budget), len(pieces))


def _is_whole(event: Event) -> bool:
    return not isinstance(event, Output) or event.text.endswith("\n")


class Backlog:
    """Keeps every point, each bar's last state, and both ends of the text.

    Args:
        rest: A clause that says where the text that is left out can be read.
    """

    def __init__(self, ranks: int, rest: str = "") -> None:
        self._budget, self._rest = max(_LINES // ranks, 80), rest
        self._numbers = itertools.count()
        self._texts: dict[int, _Ends] = {}
        self._states: dict[tuple[int, Hashable], _Numbered] = {}
        """Each takes the place at which the first of its kind came."""

    def add(self, rank: int, event: Event) -> None:
        number = next(self._numbers)
        if isinstance(event, Progress):
            self._replace(rank, event.key, number, event)
            if event.closed and not event.leave:
                del self._states[rank, event.key]
        elif isinstance(event, Metrics):
            for name, points in event.series.items():
                self._extend(rank, number, event, name, points)
        elif isinstance(event, Note):
            self._replace(0, event, number, event)
        elif isinstance(event, Display) and event.update:
            self._states[rank, event.display_id] = number, event
        elif isinstance(event, Output | Display | ClearOutput):
            if rank not in self._texts:
                self._texts[rank] = _Ends(self._budget)
            self._texts[rank].add(number, event)

    def _replace(self, rank: int, key: Hashable, number: int, event: Event) -> None:
        self._states[rank, key] = self._states.get((rank, key), (number,))[0], event

    def _extend(self, rank: int, number: int, event: Metrics, name: str, points: Any) -> None:
        key = rank, (event.source, event.counted, name)
        if key not in self._states:
            empty: Any = array("d"), array("d")
            self._states[key] = number, replace(event, series={name: empty})
        kept: Any = self._states[key][1]
        for column, more in zip(kept.series[name], points, strict=True):
            column.extend(more)

    def events(self) -> list[tuple[int, Event]]:
        """Each with its rank, in order."""
        ends = {rank: each.cut() for rank, each in self._texts.items()}
        states = [(number, rank, _copy(e)) for (rank, _), (number, e) in self._states.items()]
        heads = [(n, rank, e) for rank, (head, _, _) in ends.items() for n, e in head]
        tails = [(n, rank, e) for rank, (_, _, tail) in ends.items() for n, e in tail]
        gap = min((number for number, _, _ in tails), default=float("inf"))
        before = sorted(heads + [each for each in states if each[0] < gap], key=_number)
        after = sorted(tails + [each for each in states if each[0] >= gap], key=_number)
        if dropped := max((count for _, count, _ in ends.values()), default=0):
            before.append((0, 0, Note(f"… {dropped:,} lines not shown{self._rest}")))
        return [(rank, event) for _, rank, event in before + after]


def _number(entry: tuple[int, int, Event]) -> int:
    return entry[0]


def _copy(event: Event) -> Event:
    if not isinstance(event, Metrics):
        return event
    return replace(event, series={name: (x[:], y[:]) for name, (x, y) in event.series.items()})
