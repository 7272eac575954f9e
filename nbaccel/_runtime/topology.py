"""Who this process is among the ranks."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from nbaccel._runtime import slurm

_thread = threading.local()
_machines: ContextVar[Mapping[int, str] | None] = ContextVar("machines", default=None)
_NAMES = "_NBACCEL_MACHINES"
_MOST_NAMES = 64
"""If each of more machines were told all, the traffic would grow as their square."""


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


def naming_variables(machines: Sequence[str]) -> dict[str, str]:
    """With these, a rank's own errors name the machines. Each has as many ranks, in this order."""
    return {_NAMES: "\n".join(machines)} if len(machines) <= _MOST_NAMES else {}


def on_machine(rank: int) -> str:
    """` on gpu1`, or nothing for a rank that is on its kernel's machine."""
    name = (_machines.get() or {}).get(rank)
    if name is None and (names := os.environ.get(_NAMES, "").splitlines()):
        name = dict(enumerate(names)).get(rank // current().local_world_size)
    return f" on {name}" if name else ""


def name_ranks(ranks: Iterable[int]) -> str:
    """For errors and notes: as `number_ranks`, or `rank 1 on gpu1 and ranks 2-3 on gpu2`."""
    on: dict[str, list[int]] = {}
    for rank in (ordered := sorted(ranks)):
        on.setdefault(on_machine(rank), []).append(rank)
    if len(on) > 3:
        return f"{number_ranks(ordered)}{next(iter(on))} and {len(on) - 1} more machines"
    named = (number_ranks(own) + where for where, own in on.items())
    return " and ".join(named) or number_ranks(ordered)


def number_ranks(ranks: Iterable[int]) -> str:
    """For labels: `rank 1`, or `ranks 0, 2-3`."""
    runs: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)
    return f"ranks {names}" if ordered[1:] else f"rank {names}"
