"""The messages from the kernel to the fork server."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._ipc.wiring import Wiring


@dataclass(frozen=True, repr=False)
class KernelState:
    """How the kernel stands, and the modules that it has imported since it last said so."""

    environment: Mapping[str, str]
    path: list[str]
    modules: list[str]


@dataclass(frozen=True)
class Preload:
    """Not answered. A server that is stale closes its channel."""

    kernel_state: Descriptor
    """A pickled `KernelState`: the kernel must not wait on a full socket while we import."""


@dataclass(frozen=True)
class Detached:
    """In place of a worker's wiring: a process that outlives the kernel and the server."""

    module: str
    """Its `main` is given the number of `channel`, and a way to start a server of its own."""
    channel: Descriptor


@dataclass(frozen=True)
class Fork:
    wiring: Wiring[Descriptor] | Detached
    status: Descriptor
    """A channel for the worker's process id with the server's log, and later its exit code."""
