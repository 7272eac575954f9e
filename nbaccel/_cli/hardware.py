"""Works out how many ranks this machine runs, and the environment that gives them its devices."""

import os
from dataclasses import dataclass, field, replace

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel._host import gpus
from nbaccel._host.plan import Plan
from nbaccel._runtime import devices
from nbaccel._strategies.xla import chips
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Share:
    """This machine's part of a job."""

    settings: Settings
    processes: int
    environment: dict[str, str]
    tpu_cores_each: int = 0
    """On a TPU a process has a chip, and runs a rank on each of its cores."""
    by_rank: dict[str, str] = field(default_factory=dict)
    """More variables, in whose values `{rank}` stands for each rank's number."""


def require_gpus() -> None:
    if not devices.detect().indices:
        raise ConfigError(
            "--multi_gpu was given, but torch sees no GPU here. "
            "For several ranks on the CPU, use --cpu --num_processes N."
        )


def share(settings: Settings) -> Share:
    if chips.are_wanted(settings):
        used = chips.choose(chips.available(), settings)
        environment = resolve.for_other_libraries(settings, "xla", used.cores)
        return Share(replace(settings, strategy="xla"), used.count, environment, used.cores_each)
    given = gpus.allocate(settings)
    found, ranks = given.devices, given.ranks
    environment = {**resolve.for_other_libraries(settings, found.type, ranks), **given.environment}
    if ranks > 1 and not os.environ.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(Plan(settings, found, ranks).threads)
    return Share(given.settings, ranks, environment, by_rank=found.sharing_variables(ranks))
