"""The first message to a new worker. Unlike the others, it needs torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from nbaccel._rendezvous.store import Address
from nbaccel._runtime.topology import Topology
from nbaccel._serialization.process_state import ProcessState, Randomness


class Placement(Protocol):
    """Assigns a worker process its rank and device, or on older TPUs one for each thread."""

    def take(self, serve: Callable[[int, Topology, torch.device], None], /) -> None:
        """Call `serve(index, topology, device)` for each rank, and return when all calls have."""


@dataclass(frozen=True, repr=False)
class Setup:
    """Who a new process is. Always the first message."""

    placement: Placement
    address: Address
    threads: int
    process_state: ProcessState
    randomness: Randomness
    variables: Mapping[str, str]
    """The environment variables in which a rank differs from the kernel."""
    user_modules: Mapping[str, str]
    """The file of each of the kernel's modules that is not installed."""
