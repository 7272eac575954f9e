"""Works out how many ranks this machine runs, and the environment that gives them its devices."""

import os
from dataclasses import dataclass, replace

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel._launch.plan import Plan
from nbaccel._runtime import devices
from nbaccel._strategies.xla import chips
from nbaccel.errors import ConfigError

_MASKS = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}


@dataclass(frozen=True)
class Share:
    """This machine's part of a job."""

    settings: Settings
    processes: int
    environment: dict[str, str]
    tpu_cores_each: int = 0
    """On a TPU a process has a chip, and runs a rank on each of its cores."""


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
    found = devices.usable(settings)
    ranks = settings.processes_per_machine or len(found.indices) or 1
    found.require(ranks)
    environment = resolve.for_other_libraries(settings, found.type, ranks)
    if settings.gpu_ids and found.type in _MASKS:
        # Hidden this way, the other GPUs are also hidden from code that uses `cuda:LOCAL_RANK`.
        environment.update(mask(found.type, settings.gpu_ids))
        settings = replace(settings, gpu_ids=None)
    if ranks > 1 and not os.environ.get("OMP_NUM_THREADS"):
        environment["OMP_NUM_THREADS"] = str(Plan(settings, found, ranks).threads)
    return Share(settings, ranks, environment)


def mask(device_type: str, chosen: tuple[int, ...]) -> dict[str, str]:
    """The variable that shows only `chosen`, which are numbered among those visible now."""
    # ROCm obeys CUDA's variable, unless its own is set.
    hip = device_type == "cuda" and os.environ.get("HIP_VISIBLE_DEVICES")
    variable = "HIP_VISIBLE_DEVICES" if hip else _MASKS[device_type]
    visible = os.environ.get(variable)
    names = (visible.split(",")[index].strip() if visible else str(index) for index in chosen)
    return {variable: ",".join(names)}
