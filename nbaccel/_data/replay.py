"""Reads a pass so that, resumed at any batch, it makes the same random draws."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbaccel._data import randomness
from nbaccel._data.feeding import Feed
from nbaccel._data.loops import Step
from nbaccel._data.position import Position
from nbaccel._data.reading import Reader
from nbaccel._runtime.rng import GlobalStates

Loaded = Iterator[tuple[Any, Step]]


def generators(reader: Reader) -> list[Any]:
    """Those that the loader's samplers, datasets and transforms hold."""
    return randomness.generators_of(reader.loader, reader.loader.collate_fn)


def _loading_generators(reader: Reader) -> list[Any]:
    """Those that loading a batch in this process may draw from."""
    if not reader.draws_as_it_loads:
        return []
    return randomness.generators_of(reader.loader.dataset, reader.loader.collate_fn)


def resume(reader: Reader, position: Position) -> Loaded:
    """The rest of the pass that had got to `position`."""
    loading = _loading_generators(reader)
    if not reader.loader.num_workers:
        # Indices can be skipped unloaded. Workers' generators have to go through the batches.
        position.skip, position.steps = position.consumed(reader), 0
    present = randomness.states_of(loading)
    randomness.set_states(generators(reader), position.generators)
    with position.host.in_force():
        loaded = reader.read(position.start)
        deque(islice(loaded, position.steps), maxlen=0)
    randomness.set_states(loading, present)
    return loaded


def record(reader: Reader, position: Position, loaded: Loaded, feed: Feed) -> Loaded:
    """`loaded` through `feed`, with `position` kept up to date however far that reads ahead."""
    loading, draws = _loading_generators(reader), reader.draws_as_it_loads
    coming: deque[Step] = deque()

    def batches() -> Iterator[Any]:
        taken_before, position.ahead = position.ahead, deque()
        while True:
            if taken_before:
                host, states = taken_before.popleft()
                randomness.set_states(loading, states)
                with host.in_force():
                    item = next(loaded, None)
                before = [(host, states)]
            else:
                is_early = draws and coming
                before = [(GlobalStates.now(), randomness.states_of(loading))] if is_early else []
                item = next(loaded, None)
            if item is None:
                return
            position.ahead.extend(before)
            coming.append(item[1])
            yield item[0]

    for batch in feed(batches()):
        step = coming.popleft()
        if len(position.ahead) > len(coming):
            position.ahead.popleft()
        position.steps, position.at_end = position.steps + 1, step.last
        yield batch, step
