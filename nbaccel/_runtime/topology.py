"""Who this process is among the ranks."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """A rank's place in the job and on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    def environment(self) -> dict[str, str]:
        """This topology as torchrun's variables."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
        }


def current() -> Topology:
    """The topology that this process was started with; alone, if no launcher started it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return Topology()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Topology(
        rank,
        world_size,
        int(os.environ.get("LOCAL_RANK", rank)),
        int(os.environ.get("LOCAL_WORLD_SIZE", world_size)),
    )
