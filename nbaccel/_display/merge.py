"""Puts the ranks' output in one order, with what they have in common appearing once."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")
Ranks = tuple[int, ...]


class _Queue(Generic[Item]):
    """One rank's waiting items, each with its arrival time and key."""

    def __init__(self) -> None:
        self.entries: deque[tuple[float, Hashable, Item]] = deque()
        self.keys: dict[Hashable, int] = {}

    def push(self, arrived: float, key: Hashable, item: Item) -> None:
        self.entries.append((arrived, key, item))
        self.keys[key] = self.keys.get(key, 0) + 1

    def pop(self) -> Item:
        _, key, item = self.entries.popleft()
        if left := self.keys.pop(key) - 1:
            self.keys[key] = left
        return item

    @property
    def first_key(self) -> Hashable:
        return self.entries[0][1]


class Merger(Generic[Item]):
    """Holds each item until every rank has sent one with its key, or until it is released.

    Each rank's items reach `deliver` in the order sent, each with the ranks that sent it.

    Args:
        is_marker: Whether a key only marks a place, which may differ a little by rank. Matching
            markers never parts other items that would match.
    """

    def __init__(
        self,
        ranks: Iterable[int],
        deliver: Callable[[Ranks, Hashable, Item], None],
        is_marker: Callable[[Hashable], bool],
    ) -> None:
        self._queues: dict[int, _Queue[Item]] = {rank: _Queue() for rank in sorted(ranks)}
        self._deliver, self._is_marker = deliver, is_marker
        self._holders: Counter[Hashable] = Counter()
        """How many queues have each key."""

    def add(self, rank: int, key: Hashable, item: Item, now: float) -> None:
        self._holders[key] += key not in self._queues[rank].keys
        self._queues[rank].push(now, key, item)
        while self._everywhere(key) and not self._would_part(key):
            self._deliver_next(self._oldest()[1])

    def release(self, arrived_by: float = float("inf")) -> None:
        """Stop waiting for the other ranks to match the items that had arrived by then."""
        while (oldest := self._oldest())[1] >= 0 and oldest[0] <= arrived_by:
            self._deliver_next(oldest[1])

    def unmatched(self, rank: int) -> Iterator[Item]:
        """The other ranks' waiting items for which `rank` has no match."""
        own = self._queues[rank]
        for queue in self._queues.values():
            if queue is not own:
                yield from (item for _, key, item in queue.entries if key not in own.keys)

    def _everywhere(self, key: Hashable) -> bool:
        return self._holders[key] == len(self._queues)

    def _would_part(self, key: Hashable) -> bool:
        """The first rank may go ahead: it speaks for all, and a late rank's repeat is not shown."""
        _, *others = self._queues.values()
        return self._is_marker(key) and any(each.first_key != key for each in others)

    def _oldest(self) -> tuple[float, int]:
        heads = [(q.entries[0][0], rank) for rank, q in self._queues.items() if q.entries]
        return min(heads, default=(0.0, -1))

    def _deliver_next(self, rank: int) -> None:
        own = self._queues[rank]
        key = own.first_key
        for other in self._queues.values():
            # Let a rank that has this item further back catch up, unless that would cost a match.
            while key in other.keys and (
                other.first_key not in own.keys
                or (self._is_marker(other.first_key) and not self._is_marker(key))
            ):
                self._deliver_heads(other.first_key)
        self._deliver_heads(key)

    def _deliver_heads(self, key: Hashable) -> None:
        ranks = [r for r, q in self._queues.items() if q.entries and q.entries[0][1] == key]
        items = [self._queues[rank].pop() for rank in ranks]
        self._holders[key] -= sum(key not in self._queues[rank].keys for rank in ranks)
        if not self._holders[key]:
            del self._holders[key]
        self._deliver(tuple(ranks), key, items[0])
