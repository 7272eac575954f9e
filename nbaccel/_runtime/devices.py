"""Finds the machine's accelerators without initialising them, and gives a rank its own."""

from dataclasses import dataclass, replace

import torch

from nbaccel._config.settings import Settings
from nbaccel._runtime import slurm
from nbaccel.errors import ConfigError

ADDRESSED = ("cpu", "cuda", "xpu", "npu")
"""The kinds of device on which a tensor's `data_ptr` tells what it shares memory with."""


@dataclass(frozen=True)
class Devices:
    """The devices that ranks may take on this machine."""

    type: str = "cpu"
    """torch's name for them. ROCm goes by `cuda`."""
    indices: tuple[int, ...] = ()
    """Empty on a CPU, which any number of ranks can share."""
    shared: bool = False
    """Whether there may be more ranks than devices."""

    def for_rank(self, local_rank: int) -> torch.device:
        if not self.indices:
            return torch.device(self.type)
        if len(self.indices) == 1 and slurm.binds_gpus():
            local_rank = 0
        self.require(local_rank + 1)
        return torch.device(self.type, self.indices[local_rank % len(self.indices)])

    def require(self, ranks: int) -> None:
        """Refuse more ranks than there are devices."""
        if not self.indices or ranks <= len(self.indices) or (self.shared and self.type == "cuda"):
            return
        sharing = "NBACCEL_SHARE_GPUS=1 to rehearse with ranks that share a GPU, or "
        raise ConfigError(
            f"{ranks} processes need {ranks} GPUs, but only {len(self.indices)} "
            f"({self.type}) can be used here. Ask for {len(self.indices)} or fewer, "
            f"or set {sharing * (self.type == 'cuda')}NBACCEL_CPU=1 to run on the CPU."
        )

    def sharing_variables(self, ranks: int) -> dict[str, str]:
        """For `ranks` on this machine. `{rank}` in a value stands for a rank's global number."""
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
        return {"NCCL_HOSTID": "nbaccel-rank-{rank}"} if 0 < len(self.indices) < ranks else {}


def detect() -> Devices:
    """Every accelerator that this process can see."""
    # Without `check_available` this names only what torch was built for, and CUDA's
    # `device_count` asks NVML. `is_available` would start the driver.
    built_for = torch.accelerator.current_accelerator()
    count = torch.get_device_module(built_for).device_count() if built_for else 0
    return Devices(built_for.type, tuple(range(count))) if built_for and count else Devices()


def usable(settings: Settings, found: Devices | None = None) -> Devices:
    """The devices that `settings` allow, of those `found` or else those of this process."""
    if settings.cpu:
        return Devices()
    found = replace(found or detect(), shared=settings.share_gpus)
    if settings.gpu_ids is None:
        return found
    if missing := [index for index in settings.gpu_ids if index not in found.indices]:
        raise ConfigError(
            f"gpu_ids names GPU {missing[0]}, but {len(found.indices)} GPUs are visible here."
        )
    return replace(found, indices=tuple(settings.gpu_ids))


def is_initialized() -> bool:
    """Whether torch has started this process's accelerator."""
    built_for = torch.accelerator.current_accelerator()
    module = torch.get_device_module(built_for) if built_for else None
    return bool(getattr(module, "is_initialized", bool)())


def activate(device: torch.device) -> None:
    """Make `device` the one that a bare `"cuda"` means in this process."""
    if device.index is not None and device.type != "mps":
        torch.accelerator.set_device_index(device.index)
