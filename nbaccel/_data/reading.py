"""Reads one rank's batches for one pass over a loader."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from nbaccel._data import divided, order, randomness, rows, sharding, tensors
from nbaccel._data.loops import Step
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._data.sharding import Batch, IndivisibleError, Round, Rules
from nbaccel._data.warn import warn
from nbaccel._runtime import nested, rng, torch_compat
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.rng import GlobalStates
from nbaccel.errors import ConfigError


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True)
class Start:
    """What decides a pass, beside the generators' states."""

    epoch: int
    seed: int
    skip: int = 0
    """How many of the loader's own batches to leave out."""


class Reader:
    """Divides a loader's batches among the ranks, and loads this rank's."""

    def __init__(
        self, loader: DataLoader[Any], communicator: Communicator, options: DataLoaderConfiguration
    ) -> None:
        self.loader, self.communicator, self.options = loader, communicator, options
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._divider = divided.divider(loader, communicator.topology)
        self._data_seed = torch.initial_seed() if options.data_seed is None else options.data_seed
        self._kept: _LoaderCopy | None = None
        rules = self.rules
        if rules.split and rules.batch_size and rules.batch_size % rules.ranks:
            raise ConfigError(
                f"split_batches=True cannot divide batch_size={rules.batch_size} equally among "
                f"{rules.ranks} ranks."
            )

    @property
    def rules(self) -> Rules:
        sampler = self.loader.batch_sampler
        return Rules(
            ranks=1 if self._divider is not None else self.communicator.topology.world_size,
            batch_size=getattr(sampler, "batch_size", None),
            split=self.options.split_batches,
            even=self.options.even_batches,
            drop_last=getattr(sampler, "drop_last", False),
        )

    @property
    def is_divided(self) -> bool:
        return self._divider is not None

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What the ranks compare of the dataset. Empty if each may have its own."""
        dataset, is_shared = self.loader.dataset, self.rules.ranks > 1 and not self.streams
        return divided.fingerprint(dataset, length_of(dataset)) if is_shared else {}

    @property
    def interleaved(self) -> bool:
        return isinstance(self._divider, DistributedSampler)

    @property
    def _rank(self) -> int:
        return self.communicator.topology.rank if self.rules.ranks > 1 else 0

    @property
    def _dispatches(self) -> bool:
        chosen = self.options.dispatch_batches
        return self.rules.ranks > 1 and (self._is_iterable if chosen is None else chosen)

    @property
    def streams(self) -> bool:
        """Whether batches are divided after they are loaded, and not as indices."""
        is_cut_later = (
            self.rules.split and self.rules.ranks > 1 and self.loader.batch_sampler is None
        )
        return self._is_iterable or self._dispatches or is_cut_later

    @property
    def draws_as_it_loads(self) -> bool:
        """Whether loading a batch may draw from this process's global generators."""
        return not (self.streams or self.loader.num_workers or tensors.suits(self.loader))

    def steps(self, skip: int = 0) -> int:
        samples = length_of(self.loader.dataset if self._is_iterable else self._samples)
        return self.rules.steps(max(len(self.loader) - skip, 0), self._rank, samples)

    @property
    def _samples(self) -> Any:
        return getattr(self.loader.batch_sampler, "sampler", None)

    def restart_workers(self) -> None:
        self._kept = None

    def read(self, start: Start) -> Iterator[tuple[Any, Step]]:
        """Every draw that decides the order is made before this returns."""
        return self._streamed(start) if self.streams else self._indexed(start)

    def _indexed(self, start: Start) -> Iterator[tuple[Any, Step]]:
        sampler, samples = self._sampler(start), length_of(self.loader.dataset)
        if self._divider is None:
            drawn = order.shared(sampler, start.seed, self.communicator, samples, self.fingerprint)
        else:
            drawn = _lazily(lambda: order.drawn(sampler, start.seed))
        if self.loader.batch_sampler is None:
            batches = (Batch(index, None) for index in drawn)
        else:
            batches = (Batch(indices, len(indices)) for indices in drawn)
        plan = _Plan(self._mine(self._shard(batches, start), start))
        loaded = iter(self._loading(plan, start, whole_batches=tensors.suits(self.loader)))
        plan.draw_first()
        # A subclass of `DataLoader` may give more batches than its sampler has.
        return ((batch, plan.steps.pop(0) if plan.steps else Step()) for batch in loaded)

    def _streamed(self, start: Start) -> Iterator[tuple[Any, Step]]:
        host = None
        if self._may_be_divided:
            divided.compare_streams(self.loader.dataset, self.communicator, order.CALL)
        if self.rules.ranks > 1 and not self._dispatches:
            # Every rank reads the whole stream, so all must shuffle it as rank 0 does.
            own, generators = GlobalStates.now().stored(), randomness.generators_of(self.loader)
            told = own, randomness.states_of(generators), start
            theirs, states, start = self.communicator.share(order.CALL, told)
            randomness.set_states(generators, states)
            if not all(rng.same(own[kind], theirs[kind]) for kind in own):
                host = GlobalStates.from_stored(theirs)
        rounds = self._rounds(start)
        mine = self._mine(self._dispatched(rounds) if self._dispatches else rounds, start)
        with nullcontext() if host is None else host.in_force():
            return chain(list(islice(mine, 1)), mine)

    @property
    def _may_be_divided(self) -> bool:
        return self._is_iterable and self.rules.ranks > 1

    def _shard(self, batches: Iterator[Batch], start: Start, *how: Any) -> Iterator[Round]:
        rules, is_empty = self.rules, True
        has_any = bool(first := list(islice(batches, 1)))
        for each in sharding.shard(chain(first, batches), rules, start.skip, *how):
            is_empty = False
            yield each
        if has_any and is_empty and not start.skip:
            warn(
                f"This loader gives no step: with drop_last=True, a step needs a whole batch for "
                f"each of {rules.ranks} ranks, and it has fewer. Make batch_size smaller, or pass "
                "drop_last=False."
            )

    def _rounds(self, start: Start) -> Iterator[Round]:
        loader = self._loading(_lazily(lambda: iter(self._sampler(start))), start, counted=True)
        in_workers = self._is_iterable and loader.num_workers > 0
        loaded = loader if in_workers else randomness.isolated(loader, start.seed)
        if self._may_be_divided and not in_workers:
            loaded = divided.WorldSizeProbe().first_of(loaded)
        batches = (_counted(batch) for batch in loaded)
        if self.rules.split:
            batches = (Batch(data, size or rows.size_of(data)) for data, size in batches)
        # Each worker of an iterable dataset may end on a short batch, which `len` does not know.
        length = None if in_workers else length_of(self.loader)
        is_stacked = self.loader.collate_fn is default_collate
        if (length is None or self.rules.ranks > 1) and not (loader.num_workers or is_stacked):
            # They are read ahead, and the dataset may fill one buffer again and again.
            batches = (Batch(rows.copied(data), size) for data, size in batches)
        try:
            yield from self._shard(batches, start, length, rows.cut, rows.join)
        except IndivisibleError as error:
            raise ConfigError(f"split_batches=True cannot divide a batch: {error}.") from None

    def _dispatched(self, rounds: Iterator[Round]) -> Iterator[Round]:
        is_reader = self.communicator.topology.rank == 0
        while True:
            read = nested.on_host(next(rounds, None)) if is_reader else None
            if (shared := self.communicator.share(order.CALL, read)) is None:
                return
            yield shared

    def _mine(self, rounds: Iterator[Round], start: Start) -> Iterator[tuple[Any, Step]]:
        rules, rank = self.rules, self._rank
        if not rules.even and rules.ranks > 1:
            rounds = _ending_together(rounds, rules.ranks)
        taken = start.skip * (rules.batch_size or 1)
        for shares, last in rounds:
            if rank < len(shares):
                (data, size), padding = shares[rank]
                if self.interleaved:
                    taken += size or 1
                    padding = self._repeats_among(taken)
                yield data, Step(size, padding, last, len(shares) % rules.ranks or None)

    def _repeats_among(self, taken: int) -> int:
        """A `DistributedSampler` pads by itself, with at most one sample for each rank."""
        sampler = self._divider
        return int((taken - 1) * sampler.num_replicas + sampler.rank >= len(sampler.dataset))

    def _sampler(self, start: Start) -> Any:
        sampler = order.index_sampler(self.loader)
        if self.options.use_seedable_sampler:
            return order.seeded(sampler, self._data_seed + start.epoch)
        return sampler

    def _loading(
        self,
        indices: Iterable[Any],
        start: Start,
        whole_batches: bool = False,
        counted: bool = False,
    ) -> DataLoader[Any]:
        """A copy of the user's loader that loads `indices`."""
        workers = [] if self._kept is None else torch_compat.kept_workers(self._kept.copy)
        if not all(worker.is_alive() for worker in workers):
            self._kept = None  # torch would fail on the dead one in every later epoch
        loader = self._kept or self._copy(whole_batches, counted)
        if loader.copy.persistent_workers:
            self._kept = loader
            if start.epoch:
                indices = _reseeding(indices, start.seed, loader.copy.num_workers)
                # A loader that has kept its workers draws no seed, so one that has not may not.
                loader.copy.generator = torch.Generator()
        loader.sampler.indices = indices
        return loader.copy

    def _copy(self, whole_batches: bool, counted: bool) -> "_LoaderCopy":
        loader, sampler = copy.copy(self.loader), _Sampler(order.index_sampler(self.loader))
        is_batched = loader.batch_sampler is not None
        # `DataLoader` forbids setting these, and a subclass's constructor could take anything.
        changes = vars(loader)
        changes.update({"batch_sampler" if is_batched else "sampler": sampler})
        changes.update({torch_compat.WORKER_ITERATOR: None}, in_order=True)
        if self._may_be_divided:
            changes.update(worker_init_fn=divided.WorldSizeProbe(loader.worker_init_fn))
        if whole_batches:
            changes.update(dataset=tensors.WholeBatches(loader.dataset))
            changes.update(collate_fn=tensors.already_collated)
        elif counted and is_batched and type(loader).__iter__ is DataLoader.__iter__:
            changes.update(collate_fn=_Counting(loader.collate_fn))
        return _LoaderCopy(loader, sampler)


def _lazily(make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    yield from make()


class _Sampler:
    """Gives a loader `indices` in the place of its `original` sampler."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.indices: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self._original)


@dataclass(frozen=True)
class _LoaderCopy:
    copy: DataLoader[Any]
    sampler: _Sampler


class _Plan:
    """This rank's index batches. It keeps the `steps` of those that are being loaded."""

    def __init__(self, planned: Iterator[tuple[Any, Step]]) -> None:
        self._planned = planned
        self.steps: list[Step] = []

    def draw_first(self) -> None:
        if not self.steps:  # Or workers have been sent some already.
            self._planned = chain(list(islice(self._planned, 1)), self._planned)

    def __iter__(self) -> "_Plan":
        return self

    def __next__(self) -> Any:
        indices, step = next(self._planned)
        self.steps.append(step)
        return indices


class _Counting:
    """A `collate_fn` that also says how many samples it was given."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Batch:
        return Batch(self._collate(samples), len(samples))


def _counted(loaded: Any) -> Batch:
    return loaded if isinstance(loaded, Batch) else Batch(loaded, None)


def _reseeding(indices: Iterable[Any], seed: int, workers: int) -> Iterator[Any]:
    for number, batch in enumerate(indices):  # Workers take batches in turn.
        yield randomness.Reseeding(batch, seed + number + 1) if number < workers else batch


def _ending_together(rounds: Iterator[Round], ranks: int) -> Iterator[Round]:
    """`rounds`, where the last one that every rank has also counts as an end."""
    ended: Iterator[Any] = chain(rounds, [None])
    for present, following in pairwise(ended):
        is_ragged = following is not None and len(following.shares) < ranks
        yield Round(present.shares, present.last or is_ragged)
