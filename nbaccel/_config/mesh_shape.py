"""The sizes of the mesh's dimensions, and which ranks lie along each."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nbaccel.errors import ConfigError

PREFIX = "parallelism_config_"
"""Of each key in the settings' `parallelism_config`."""
MICROBATCHES_PER_STAGE = 4
REST = -1
"""As a data-parallel size: as many as the other sizes leave room for."""


class MeshShape(NamedTuple):
    """Outermost first: neighbouring ranks differ in `tp`, which talks the most."""

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1

    @classmethod
    def asked(cls, section: Mapping[str, Any]) -> "MeshShape":
        return cls(*(section.get(f"{PREFIX}{name}_size", 1) for name in cls._fields))

    @property
    def dp(self) -> int:
        """How many different batches there are in a step."""
        return self.dp_replicate * self.dp_shard

    @property
    def only_replicates(self) -> bool:
        return self == MeshShape(dp_replicate=self.dp_replicate)

    def arguments(self) -> dict[str, int]:
        """Those of the `ParallelismConfig` that has this shape."""
        return {f"{name}_size": size for name, size in self._asdict().items() if size != 1}

    def __str__(self) -> str:
        return ", ".join(f"{k}={v}" for k, v in self.arguments().items()) or "every size 1"

    def fitted(self, ranks: int) -> "MeshShape":
        """This shape with `REST` filled in. One that does not have `ranks` places is refused."""
        if self.count(REST) > 1:
            raise ConfigError("Only one of dp_replicate_size and dp_shard_size can be -1.")
        given = abs(math.prod(self))
        shape = MeshShape(*(max(ranks // given, 1) if size == REST else size for size in self))
        if math.prod(shape) != ranks:
            nearest = sorted(shapes_of(ranks), key=self._distance)[:2]
            raise ConfigError(
                f"A mesh with {self} has {math.prod(shape)} place(s), and {ranks} rank(s) run. "
                f"Launch with num_processes={math.prod(shape)}, or use "
                f"{' or '.join(f'({each})' for each in nearest)}."
            )
        return shape

    def _distance(self, other: "MeshShape") -> tuple[int, int, int]:
        changed = [mine != theirs for mine, theirs in zip(self, other, strict=True)]
        return changed[0] + changed[3] + changed[4], sum(changed), -other.dp_shard

    def place_of(self, rank: int) -> "MeshShape":
        """A rank's number along each dimension."""
        return MeshShape(*(rank // math.prod(self[n + 1 :]) % size for n, size in enumerate(self)))

    def lines(self, *names: str) -> list[list[int]]:
        """The ranks, in groups whose members differ only along the dimensions `names`."""
        found: dict[MeshShape, list[int]] = {}
        for rank in range(math.prod(self)):
            first = self.place_of(rank)._replace(**dict.fromkeys(names, 0))
            found.setdefault(first, []).append(rank)
        return list(found.values())


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def shapes_of(ranks: int) -> Iterator[MeshShape]:
    """Every mesh of that many ranks."""
    for outer in itertools.product(divisors(ranks), repeat=4):
        if ranks % math.prod(outer) == 0:
            yield MeshShape(*outer, ranks // math.prod(outer))  # type: ignore[call-arg]
