"""Divides one shared order of batches among the ranks, as pure functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, pairwise
from typing import Any, NamedTuple


class Batch(NamedTuple):
    """A list of indices, or what `collate_fn` made of their samples."""

    data: Any
    size: int | None
    """Its number of samples; `None` if the dataset does its own batching."""


class Share(NamedTuple):
    """One rank's batch for one step."""

    batch: Batch
    padding: int = 0
    """How many samples at its end are repeats. A batch of unknown size counts as one."""


class Round(NamedTuple):
    """One step's batches, by rank. Without `even`, the last ranks may have none."""

    shares: list[Share]
    last: bool


class IndivisibleError(ValueError):
    """A batch cannot be cut between its samples, or joined to another."""


@dataclass(frozen=True)
class Rules:
    """The options that decide which of a loader's batches each rank gets."""

    ranks: int
    batch_size: int | None = None
    """The size of a full batch of the loader, if it has one."""
    split: bool = False
    even: bool = True
    drop_last: bool = False

    @property
    def per_round(self) -> int:
        """How many of the loader's batches make one step."""
        return 1 if self.split else self.ranks

    @property
    def share_size(self) -> int | None:
        return self.batch_size and self.batch_size * self.per_round // self.ranks

    def steps(self, batches: int, rank: int, samples: int | None = None) -> int:
        """How many of the loader's `batches`, which hold `samples`, rank `rank` gets."""
        whole, left = divmod(batches, self.per_round)
        if self.drop_last:
            return whole
        if self.split and not self.even and samples and self.batch_size and self.share_size:
            return whole - (0 < samples % self.batch_size <= rank * self.share_size)
        return whole + (left > (0 if self.even else rank))


Cut = Callable[[Batch, int, int], Batch]
Join = Callable[[Sequence[Batch]], Batch]


def cut_list(batch: Batch, start: int, stop: int) -> Batch:
    return Batch(batch.data[start:stop], stop - start)


def join_lists(batches: Sequence[Batch]) -> Batch:
    joined = [index for batch in batches for index in batch.data]
    return Batch(joined, len(joined))


def shard(
    batches: Iterable[Batch],
    rules: Rules,
    skip: int = 0,
    length: int | None = None,
    cut: Cut = cut_list,
    join: Join = join_lists,
) -> Iterator[Round]:
    """The rounds after the first `skip` of `batches`. Given their `length`, it reads none ahead."""
    source = iter(batches)
    head = list(islice(source, rules.per_round))
    if length is None and rules.ranks > 1:
        source = chain(following := list(islice(source, max(2 - len(head), 0))), source)
        sizes = [batch.size for batch in (*head, *following)]
        if len(sizes) > 1 and rules.batch_size not in sizes:
            rules = replace(rules, batch_size=None)  # It counts something else, such as tokens.
    remaining = None if length is None else length - skip
    for group, last in _groups(islice(chain(head, source), skip, None), rules, remaining):
        if rules.ranks == 1:
            yield Round([Share(group[0])], last)
            continue
        group = _split(group[0], rules, cut) if rules.split else group
        is_short = last and any(batch.size != rules.share_size for batch in group)
        if rules.even and (len(group) < rules.ranks or is_short):
            yield Round(_padded(group, head, rules, cut, join), last)
        else:
            yield Round([Share(batch) for batch in group], last)


def _groups(
    batches: Iterator[Batch], rules: Rules, remaining: int | None
) -> Iterator[tuple[list[Batch], bool]]:
    size = rules.per_round
    least = size if rules.drop_last else 1
    group = list(islice(batches, size))
    while len(group) >= least:
        if remaining is None:
            following = list(islice(batches, size))
            yield group, len(following) < least
            group = following
        else:
            remaining -= size
            yield group, -size < remaining < least or len(group) < size
            group = list(islice(batches, size))


def _split(batch: Batch, rules: Rules, cut: Cut) -> list[Batch]:
    if batch.size is None:
        raise IndivisibleError("it has no dimension of samples")
    if rules.share_size:
        edges = [min(rank * rules.share_size, batch.size) for rank in range(rules.ranks + 1)]
    else:
        each, extra = divmod(batch.size, rules.ranks)
        edges = [rank * each + min(rank, extra) for rank in range(rules.ranks + 1)]
    return [cut(batch, start, stop) for start, stop in pairwise(edges) if start < stop]


def _padded(
    group: list[Batch], head: list[Batch], rules: Rules, cut: Cut, join: Join
) -> list[Share]:
    """A share for every rank, filled from the start of the epoch."""
    if rules.share_size:
        try:
            return _topped_up(group, head, rules.share_size, rules.ranks, cut, join)
        except IndivisibleError:
            pass  # A short batch stays short, and ranks without one repeat a whole batch.
    spare = _split(head[0], rules, cut) if rules.split else head
    repeats = islice(cycle(spare), rules.ranks - len(group))
    return [*map(Share, group), *(Share(batch, batch.size or 1) for batch in repeats)]


def _topped_up(
    group: list[Batch], head: list[Batch], size: int, ranks: int, cut: Cut, join: Join
) -> list[Share]:
    spare = cycle(head)
    source, used = next(spare), 0
    shares = []
    for rank in range(ranks):
        pieces = group[rank : rank + 1]
        padding = needed = size - sum(piece.size or 0 for piece in pieces)
        while needed > 0:
            if used == source.size:
                source, used = next(spare), 0
            taken = min(needed, (source.size or 0) - used)
            pieces.append(cut(source, used, used + taken))
            used, needed = used + taken, needed - taken
        shares.append(Share(pieces[0] if len(pieces) == 1 else join(pieces), max(padding, 0)))
    return shares
