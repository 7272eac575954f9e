"""The random generators that decide a loader's batches, so that a pass can be replayed."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nbaccel._runtime import rng
from nbaccel._runtime.rng import GlobalStates

T = TypeVar("T")

_LINKS = ("batch_sampler", "sampler", "dataset", "datasets", "transform", "transforms")


def isolated(items: Iterable[T], seed: int) -> Iterator[T]:
    """`items`, of which all but the first draw from global generators of their own.

    Otherwise they would depend on the model's draws between them, and could not be replayed.
    """
    source = iter(items)
    try:
        first = next(source)
    except StopIteration:
        return
    with GlobalStates.now().in_force():
        rng.seed_host(seed)
        own = GlobalStates.now()
    yield first
    while True:
        with own.in_force():
            try:
                item = next(source)
            except StopIteration:
                return
            own = GlobalStates.now()
        yield item


def parts(*roots: Any) -> list[Any]:
    """`roots` and the samplers, datasets and transforms that they wrap, each once."""
    found: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        part = waiting.pop(0)
        if id(part) not in found and hasattr(part, "__dict__"):
            found[id(part)] = part
            for name in _LINKS:
                inner = vars(part).get(name)
                is_several = name.endswith("s") and isinstance(inner, list | tuple)
                waiting.extend(inner if is_several else [inner])
    return list(found.values())


def generators_of(*roots: Any) -> list[Any]:
    held = (value for part in parts(*roots) for value in vars(part).values())
    usable = (
        v for v in held if isinstance(v, rng.GENERATORS) and type(v) is not random.SystemRandom
    )
    return list({id(value): value for value in usable}.values())


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [rng.state_of(generator) for generator in generators]


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    if len(generators) == len(states):  # Or the loader is no longer built as it was.
        for generator, state in zip(generators, states, strict=True):
            rng.set_state(generator, state)


class Reseeding:
    """An index batch that seeds the loader's worker as it is unpickled there.

    Persistent workers are seeded only once, which would tie an epoch to all those before it.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self._indices, self._seed = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._indices, self._seed)


def _arrive(indices: Any, seed: int) -> Any:
    rng.seed_host(seed)
    return indices
