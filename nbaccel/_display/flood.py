"""Keeps a flood of output within what Jupyter carries, and all of it in a log file."""

import contextlib
import os
import tempfile
import time
from collections import deque
from collections.abc import Hashable
from typing import IO, Generic, TypeVar

from nbaccel._display.rate_limit import TokenBucket

Item = TypeVar("Item")

# Costs are in short lines. Jupyter Server drops output past 1,000 messages or 1 MB a second.
MESSAGE_COST = 8
CHARACTERS_PER_LINE = 150
_BURST = 2000
_PER_SECOND = 20
_TAIL = 50
_CALM_SECONDS = 2.0


class OutputLimiter(Generic[Item]):
    """Admits items while the budget lasts, then keeps only the last few from each source."""

    def __init__(self) -> None:
        self._budget = TokenBucket(_PER_SECOND, _BURST)
        self._tails: dict[Hashable, deque[tuple[int, float, Item]]] = {}
        self._tail_costs: dict[Hashable, float] = {}
        self._recent_cost = self._since = 0.0
        self.held = 0
        """How many items the present flood has brought."""

    def admit(self, source: Hashable, item: Item, cost: float) -> bool:
        if not self.held:
            if self._budget.take(cost):
                return True
            self._recent_cost, self._since = 0.0, time.monotonic()
        self.held += 1
        self._recent_cost += cost
        tail = self._tails.setdefault(source, deque())
        tail.append((self.held, cost, item))
        total = self._tail_costs.get(source, 0.0) + cost
        while total > _TAIL and len(tail) > 1:
            total -= tail.popleft()[1]
        self._tail_costs[source] = total
        return False

    def has_calmed(self) -> bool:
        """Whether a flood has slowed to a rate that could be shown."""
        seconds = time.monotonic() - self._since
        if not self.held or seconds < _CALM_SECONDS:
            return False
        rate = self._recent_cost / seconds
        self._recent_cost, self._since = 0.0, time.monotonic()
        return rate < _PER_SECOND / 2

    def tail(self) -> list[Item]:
        entries = [entry for tail in self._tails.values() for entry in tail]
        return [item for _, _, item in sorted(entries, key=lambda entry: entry[0])]

    def end(self) -> tuple[int, list[Item]]:
        """End the flood. Returns how many items were dropped, and the last ones."""
        tail = self.tail()
        dropped, self.held = self.held - len(tail), 0
        self._tails.clear()
        self._tail_costs.clear()
        return dropped, tail

    def cleared(self) -> None:
        """The cell was wiped, as for each frame of an animation, which is no flood."""
        self.end()
        self._budget.refund(4 * _TAIL)


class Log:
    """All of a cell's text. It becomes a lasting file only if someone is told where it is."""

    _IN_MEMORY = 1 << 20

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._length = 0
        self._file: IO[str] | None = None
        self._path = self._trouble = ""
        self._announced = False

    def write(self, text: str) -> None:
        self._texts.append(text)
        self._length += len(text)
        if self._length > self._IN_MEMORY:
            self._spill()

    def whereabouts(self) -> str:
        self._spill()
        self._announced = True
        return self._trouble or f"full log: {self._path}"

    def close(self) -> None:
        if self._file is None:
            return
        self._spill()
        with contextlib.suppress(OSError):
            self._file.close()
        if not self._announced:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _spill(self) -> None:
        texts, self._texts, self._length = self._texts, [], 0
        if self._trouble:
            return
        try:
            if self._file is None:
                descriptor, self._path = tempfile.mkstemp(prefix="nbaccel-", suffix=".log")
                self._file = os.fdopen(descriptor, "w", encoding="utf-8", errors="replace")
            self._file.writelines(texts)
            self._file.flush()
        except OSError as error:
            # A full disk is no reason to end the training.
            self._trouble = f"the full log could not be written: {error}"
