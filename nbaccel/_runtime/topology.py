"""Who this process is among the ranks."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from nbaccel._runtime import slurm

_thread = threading.local()
_machines: ContextVar[Mapping[int, str] | None] = ContextVar("machines", default=None)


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


def assign(topology: Topology | None) -> None:
    """Set the calling thread's topology: on older TPUs, two ranks are threads of one process."""
    _thread.topology = topology


def current() -> Topology:
    """The topology that this process was started with; alone, if no launcher started it."""
    assigned: Topology | None = getattr(_thread, "topology", None)
    if assigned is not None:
        return assigned
    if not (os.environ.get("RANK") and os.environ.get("WORLD_SIZE")):
        return _from_slurm()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Topology(
        rank,
        world_size,
        int(os.environ.get("LOCAL_RANK", rank)),
        int(os.environ.get("LOCAL_WORLD_SIZE", world_size)),
    )


def _from_slurm() -> Topology:
    step = slurm.step()
    if step is None or step.tasks == 1:
        return Topology()
    topology = Topology(step.task, step.tasks, step.local_task, step.local_tasks)
    # srun is the launcher here, so it falls to us to set what `init_process_group` reads.
    os.environ.update(topology.environment(), MASTER_ADDR=step.address, MASTER_PORT=str(step.port))
    return topology


@contextmanager
def naming(machines: Mapping[int, str]) -> Iterator[None]:
    """In the block, a rank is named with its machine, if `machines` has one for it."""
    reset = _machines.set(machines)
    try:
        yield
    finally:
        _machines.reset(reset)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 2-3`, or `rank 1 on gpu1 and ranks 2-3 on gpu2`."""
    if not (machines := _machines.get()):
        return _number(ranks)
    on: dict[str, list[int]] = {}
    for rank in sorted(ranks):
        on.setdefault(machines[rank], []).append(rank)
    if len(on) > 3:
        everyone = _number(rank for own in on.values() for rank in own)
        return f"{everyone} on {next(iter(on))} and {len(on) - 1} more machines"
    return " and ".join(f"{_number(own)} on {name}" for name, own in on.items())


def _number(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
    return f"ranks {names}" if ordered[1:] else f"rank {names}"
