"""Chooses the GPUs of new processes, and the variables that give them those GPUs."""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from nbaccel._config.settings import Settings
from nbaccel._runtime import devices, torch_compat
from nbaccel._runtime.devices import Devices

_MASKS = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}
_ROCM_MASKS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_COUNT = "import torch; print(torch.get_device_module({!r}).device_count())"


@dataclass(frozen=True)
class Allocation:
    """This machine's ranks and their devices."""

    ranks: int
    devices: Devices
    """As the ranks number them."""
    settings: Settings
    """For the ranks: without the `gpu_ids` that `environment` has already applied."""
    environment: Mapping[str, str]


def allocate(settings: Settings) -> Allocation:
    """Refuses what this machine cannot do. It initialises no device."""
    found = devices.usable(settings, Devices() if settings.cpu else visible())
    ranks = settings.processes_per_machine or len(found.indices) or 1
    found.require(ranks)
    environment = {}
    if settings.gpu_ids and found.type in _MASKS:
        # Hidden this way, the other GPUs are also hidden from code that uses `cuda:LOCAL_RANK`.
        environment = mask(found.type, settings.gpu_ids, os.environ)
        found = replace(found, indices=tuple(range(len(found.indices))))
        settings = replace(settings, gpu_ids=None)
    if found.type == "cuda" and len(found.indices) > 1 and ranks > 1:
        environment |= without_peer_to_peer(_nvidia_gpus(), {**os.environ, **environment})
    return Allocation(ranks, found, settings, environment)


def visible() -> Devices:
    """What a new process would see. One that has used its GPUs no longer reads their mask."""
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type not in _MASKS:
        return devices.detect()
    count = torch_compat.count_gpus_without_driver() if built_for.type == "cuda" else -1
    if count < 0:
        masks = tuple(map(os.environ.get, (_MASKS[built_for.type], *_ROCM_MASKS)))
        count = _count_in_new_process(built_for.type, masks)
    return Devices(built_for.type, tuple(range(count))) if count else Devices()


@functools.cache
def _count_in_new_process(device_type: str, _masks: tuple[str | None, ...]) -> int:
    if device_type == "cuda" and not (torch.version.hip or _nvidia_gpus()):
        return torch.cuda.device_count()  # No driver, as on most laptops: spare them the wait.
    command = [sys.executable, "-c", _COUNT.format(device_type)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def mask(
    device_type: str, chosen: tuple[int, ...], environment: Mapping[str, str]
) -> dict[str, str]:
    """The variable that shows only `chosen`, which are numbered among those visible now."""
    # ROCm obeys CUDA's variable, unless its own is set.
    hip = device_type == "cuda" and environment.get("HIP_VISIBLE_DEVICES")
    variable = "HIP_VISIBLE_DEVICES" if hip else _MASKS[device_type]
    shown = environment.get(variable)
    names = (shown.split(",")[index].strip() if shown else str(index) for index in chosen)
    return {variable: ",".join(names)}


def identities(found: Devices, environment: Mapping[str, str]) -> list[str]:
    """A name for each device that is the same in every process, whatever it has been shown."""
    if found.type not in _MASKS:
        return []
    (shown,) = mask(found.type, found.indices, environment).values()
    installed = _nvidia_gpus() if found.type == "cuda" else ()
    return [
        next((g.uuid for g in installed if name == g.index or g.uuid.startswith(name)), None)
        or f"{found.type}-{name}"
        for name in shown.split(",")
    ]


@dataclass(frozen=True)
class NvidiaGpu:
    index: str
    uuid: str
    name: str


@functools.cache
def _nvidia_gpus() -> tuple[NvidiaGpu, ...]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = (line.split(", ", 2) for line in lines.splitlines())
    return tuple(NvidiaGpu(*row) for row in rows if len(row) == 3)


def without_peer_to_peer(
    installed: Iterable[NvidiaGpu], environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables for RTX 40 cards, some of whose drivers offer NCCL a transport that hangs."""
    shown = [name.strip() for name in environment.get(_MASKS["cuda"], "GPU-").split(",")]
    used = (
        gpu
        for gpu in installed
        if gpu.index in shown or any(name and gpu.uuid.startswith(name) for name in shown)
    )
    if "NCCL_P2P_LEVEL" in environment or not any(re.search(r"RTX 40\d0", g.name) for g in used):
        return {}
    # `transformers.Trainer` refuses to start on these cards unless both are set.
    return {
        name: "1" for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if name not in environment
    }
