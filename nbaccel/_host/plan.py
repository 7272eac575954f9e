"""Decides how many processes to start on this machine, and what each one is told."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel._host import gpus, tpu
from nbaccel._protocol.setup import Placement
from nbaccel._rendezvous import network
from nbaccel._rendezvous.store import Meeting
from nbaccel._runtime import devices, events
from nbaccel._runtime.devices import Devices
from nbaccel._runtime.topology import Topology
from nbaccel._serialization import inventory, process_state
from nbaccel._strategies.xla.chips import Chips
from nbaccel.errors import ConfigError

_MOST_RANKS = 64
"""On one machine, unless it has more cores than this."""
FLIGHT_RECORDER = {"TORCH_FR_BUFFER_SIZE": "2000"}
"""Deadlocks are told from torch's record of collectives, which some releases keep only if asked."""
_DEFAULTS = {
    **FLIGHT_RECORDER,
    # Otherwise torch's watchdog ends a rank, and its variables, after an error on any GPU.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Otherwise it polls the store, and prints C++ traces when that has been closed.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def threads_each(ranks: int) -> int:
    """A rank's share of this process's threads, unless the user has said how many."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen):
        return int(chosen)
    return max(1, torch.get_num_threads() // ranks)


@dataclass(frozen=True, repr=False)
class Origin:
    """What new ranks take over from the kernel."""

    state: process_state.ProcessState
    randomness: process_state.Randomness
    own_modules: Mapping[str, str]

    @classmethod
    def now(cls) -> "Origin":
        return cls(
            process_state.capture(), process_state.capture_randomness(), inventory.take().own
        )


@dataclass(frozen=True)
class Plan:
    """One rank to a process, each on its own device."""

    settings: Settings
    """With `num_processes` filled in."""
    devices: Devices
    ranks: int
    """On this machine."""
    ranks_each: int = 1
    """How many of them share a process, as threads."""
    ranks_are_known: bool = True
    """False where the runtime numbers the ranks itself, so that they have to be asked."""
    restarts: int = 0
    """How many attempts have failed before this one."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """What gives the ranks their devices."""
    origin: Origin | None = None
    """For ranks that the kernel does not start itself."""
    threads_given: int = 0

    @property
    def processes(self) -> int:
        return self.ranks // self.ranks_each

    @property
    def is_remote(self) -> bool:
        """Whether the ranks are on another machine than their kernel."""
        return self.origin is not None and self.origin.state.is_remote

    @property
    def is_scheduled(self) -> bool:
        """Whether the ranks may have to wait in a cluster's queue."""
        return False

    @property
    def per_machine(self) -> int:
        """What `num_processes` was given as."""
        return self.ranks

    @property
    def where(self) -> str:
        return self.devices.type

    @property
    def threads(self) -> int:
        return self.threads_given or threads_each(self.ranks)

    def placement(self, process: int, meeting: Meeting) -> Placement:
        return _OneRank(meeting.topology(process, self.ranks), self.devices.for_rank(process))

    def variables(self, process: int, meeting: Meeting) -> dict[str, str]:
        """The environment variables in which a process differs from the kernel."""
        settings = replace(self.settings, num_processes=meeting.world_size)
        rank, sharing = meeting.first_rank + process, self.devices.sharing_variables(self.ranks)
        variables = {
            **self.environment,
            **{name: value.format(rank=rank) for name, value in sharing.items()},
            **resolve.for_ranks(settings),
            **resolve.for_other_libraries(settings, self.devices.type, self.ranks),
            **meeting.variables(process, self.ranks, self.restarts),
            "NODE_RANK": str(meeting.node_rank),
            "OMP_NUM_THREADS": str(self.threads),
            **{name: os.environ.get(name, value) for name, value in _DEFAULTS.items()},
        }
        return variables | network.interfaces(meeting.address.host)


@dataclass(frozen=True)
class _OneRank:
    topology: Topology
    device: torch.device

    def take(self, serve: Callable[[int, Topology, torch.device], None], /) -> None:
        devices.activate(self.device)
        serve(0, self.topology, self.device)


@dataclass(frozen=True)
class _TpuPlan(Plan):
    def placement(self, process: int, meeting: Meeting) -> Placement:
        return tpu.Chip(process, Chips(self.processes, self.ranks_each))


def require_outside_ranks() -> None:
    if events.has_sink() or os.environ.get("TORCHELASTIC_RUN_ID"):
        raise ConfigError(
            "Ranks cannot be launched from inside a rank: this code already runs on every rank. "
            "Call the function directly."
        )


def for_settings(settings: Settings) -> Plan:
    """Refuses what this machine cannot do. It initialises no device."""
    require_outside_ranks()
    if chips := tpu.chips_for(settings):
        settings = replace(settings, num_processes=chips.cores, strategy="xla")
        return _TpuPlan(settings, Devices("xla"), chips.cores, chips.cores_each, chips.cores == 1)
    given = gpus.allocate(settings)
    ranks = given.ranks
    if ranks > (most := max(_MOST_RANKS, os.cpu_count() or 0)):
        raise ConfigError(
            f"num_processes is {ranks}, and the limit on this machine is {most}. "
            "Each rank is a whole process with its own copy of the model."
        )
    settings = replace(given.settings, num_processes=ranks * settings.num_machines)
    return Plan(settings, given.devices, ranks, environment=given.environment)
