"""Runs the stages of a save or a load on all ranks, so that they succeed or fail together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbaccel._runtime.topology import Topology, on_machine
from nbaccel.errors import CheckpointError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """The ranks that save or load one checkpoint."""

    me: Topology
    exchange: Callable[[Any], list[Any]]
    """Gives every rank the list of what each one passed."""
    on_each_node: bool = False
    """Whether each machine may have a disk, and so a copy of the checkpoint, of its own."""
    absent: int = 0
    """How many more the job has, if the main rank saves without them."""

    @property
    def writes(self) -> bool:
        return self.me.rank == 0 or (self.on_each_node and self.me.local_rank == 0)

    def barrier(self) -> None:
        self.exchange(None)

    def together(self, stage: Callable[[], _T]) -> list[_T]:
        """Each rank's result of `stage`. If it fails anywhere it fails everywhere: none waits."""
        try:
            result = stage()
        except Exception as error:
            told = str(error)
            if not isinstance(error, CheckpointError):
                who = f"Rank {self.me.rank}{on_machine(self.me.rank)}"
                told = f"{who} raised {type(error).__name__}: {error}"
            self.exchange((None, told))
            raise
        results, failures = zip(*self.exchange((result, None)), strict=True)
        for failure in filter(None, failures):
            raise CheckpointError(failure)
        return list(results)

    def share_of(self, items: list[_T]) -> list[_T]:
        """This rank's turn of `items`, such that every copy of the checkpoint is covered."""
        if self.on_each_node:
            return items[self.me.local_rank :: self.me.local_world_size]
        return items[self.me.rank :: self.me.world_size]
