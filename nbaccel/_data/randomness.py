"""The random generators that decide a loader's batches, so that a pass can be replayed."""

import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

from nbaccel._runtime import rng

T = TypeVar("T")

_LINKS = ("batch_sampler", "sampler", "dataset", "datasets", "transform", "transforms")


class GlobalStates(NamedTuple):
    """The global generators' states. Quick enough to take at every batch."""

    python: Any
    numpy: Any
    torch: Any

    @classmethod
    def now(cls) -> "GlobalStates":
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def stored(self) -> rng.State:
        with self.in_force():
            return rng.capture()

    @classmethod
    def from_stored(cls, state: rng.State) -> "GlobalStates":
        with cls.now().in_force():
            rng.restore(state)
            return cls.now()

    def seed(self, *salt: int) -> int:
        """A seed that follows from these states, and takes no draw from them."""
        data = pickle.dumps(salt, 4) + self.torch.numpy().tobytes()
        return xxhash.xxh3_64_intdigest(data) >> 1

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Draw from these states inside it, and leave no trace outside."""
        outside = GlobalStates.now()
        self.restore()
        try:
            yield
        finally:
            outside.restore()


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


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
        seed_host(seed)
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
    seed_host(seed)
    return indices
