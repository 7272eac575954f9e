"""How the threads that write a checkpoint agree, apart from the training's process groups."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from nbaccel._runtime import groups, store_barrier
from nbaccel.errors import CheckpointError

_CLOSE_TIMEOUT = 2.0


class StoreExchange:
    """A `Ranks.exchange` of JSON. Only `writers` are heard, so a lone one waits for nobody."""

    def __init__(self, world: dist.ProcessGroup, token: str, writers: Sequence[int]) -> None:
        self._rank, self._size, self._writers = world.rank(), world.size(), writers
        self._server = groups.store_of(world, f"checkpoint/{token}")  # Rank 0 may be its host.
        self._store = self._server.clone()  # type: ignore[attr-defined]
        self._rounds = itertools.count()

    def __call__(self, value: Any) -> list[Any]:
        number, heard = next(self._rounds), {self._rank: value}
        if self._rank in self._writers:
            with suppress(RuntimeError):  # Those that need it will find the store closed.
                self._store.set(f"{number}/{self._rank}", json.dumps(value))
        try:
            for rank in set(self._writers) - {self._rank}:
                store_barrier.wait_for_keys(self._store, [f"{number}/{rank}"])
                heard[rank] = json.loads(self._store.get(f"{number}/{rank}"))
        except RuntimeError as error:
            raise CheckpointError(
                f"Rank {self._rank} lost touch with the other ranks before the checkpoint was "
                "finished. If it was not, the one saved there before is intact."
            ) from error
        return [heard.get(rank, (None, None)) for rank in range(self._size)]

    def close(self) -> None:
        """The store may end with rank 0's process, so that gives the others time to read it."""
        with suppress(RuntimeError):
            if self._store.add("closed", 1) == self._size:
                self._store.set("all closed", "")
            if self._rank == 0:
                store_barrier.wait_for_keys(self._store, ["all closed"], _CLOSE_TIMEOUT)
