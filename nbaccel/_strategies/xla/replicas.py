"""Starts XLA in a chip's process, in the order of `torch_xla.launch`, and runs its replicas."""

import os
import threading
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future, as_completed

import torch

from nbaccel._runtime import topology
from nbaccel._runtime.topology import Topology
from nbaccel._strategies.xla.chips import Chips
from nbaccel.errors import ConfigError

Serve = Callable[[int, Topology, torch.device], None]

# torch_xla sets these only where they are unset, and a notebook's image sets them for one process
# that has every chip. Where torch_xla reads one, it also accepts the second name.
_ADDRESSING = {
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
    "TPU_PROCESS_ADDRESSES": None,
    "TPU_PROCESS_PORT": None,
    "TPU_VISIBLE_CHIPS": None,
    "PJRT_LOCAL_PROCESS_RANK": None,
    "PJRT_LOCAL_PROCESS_COUNT": None,
}


def run(chip: int, chips: Chips, serve: Serve) -> None:
    """Call `serve(core, topology, device)` for each core of `chip`. The first failure is raised."""
    start(chip, chips)
    if chips.cores_each == 1:
        place, device = _take(0, chips)
        os.environ.update(place.environment())
        serve(0, place, device)
        return

    def replica(core: int, outcome: Future[None]) -> None:
        try:
            place, device = _take(core, chips)
            topology.assign(place)
            serve(core, place, device)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    outcomes: list[Future[None]] = [Future() for _ in range(chips.cores_each)]
    # Daemons, since one that fails may leave the other waiting for it.
    threads = [threading.Thread(target=replica, args=a, daemon=True) for a in enumerate(outcomes)]
    for thread in threads:
        thread.start()
    for outcome in as_completed(outcomes):
        outcome.result()
    for thread in threads:
        thread.join()  # Python aborts if it exits while one is still closing its group.


def start(chip: int, chips: Chips) -> None:
    """Tell the runtime which chip is this process's, and start it."""
    forget_addressing(os.environ, chips)
    from torch_xla._internal import pjrt

    if chips.cores == 1:
        pjrt.initialize_singleprocess()
    else:
        pjrt.initialize_multiprocess(chip, chips.count)


def forget_addressing(environment: MutableMapping[str, str], chips: Chips) -> None:
    chosen = environment.get("TPU_VISIBLE_CHIPS", "")
    for name, alias in _ADDRESSING.items():
        if (value := environment.pop(name, None)) and alias:
            environment.setdefault(alias, value)
    if chips.cores == 1 and chosen.isdigit():
        environment["TPU_VISIBLE_CHIPS"] = chosen


def _take(core: int, chips: Chips) -> tuple[Topology, torch.device]:
    import torch_xla

    device: torch.device = torch_xla.device(core)  # Also makes it the thread's default.
    if (place := current()).world_size != chips.cores:
        raise ConfigError(
            f"This machine has {chips.cores} TPU cores, but XLA reports {place.world_size}. "
            "A TPU of several machines is not supported."
        )
    return place, device


def current() -> Topology:
    """The calling replica's place. The runtime numbers chips in an order of its own."""
    from torch_xla import runtime

    size = runtime.world_size()
    rank = runtime.global_ordinal() if size > 1 else 0
    return Topology(rank, size, rank, size)
