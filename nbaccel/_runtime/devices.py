"""Finds the machine's accelerators without initialising them, and gives a rank its own."""

from dataclasses import dataclass

import torch

from nbaccel._config.settings import Settings
from nbaccel._runtime import slurm
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Devices:
    """The devices that ranks may take on this machine."""

    type: str = "cpu"
    """torch's name for them. ROCm goes by `cuda`."""
    indices: tuple[int, ...] = ()
    """Empty on a CPU, which any number of ranks can share."""

    def for_rank(self, local_rank: int) -> torch.device:
        if not self.indices:
            return torch.device(self.type)
        if len(self.indices) == 1 and slurm.binds_gpus():
            local_rank = 0
        self.require(local_rank + 1)
        return torch.device(self.type, self.indices[local_rank])

    def require(self, ranks: int) -> None:
        """Refuse more ranks than there are devices."""
        if self.indices and ranks > len(self.indices):
            raise ConfigError(
                f"{ranks} processes need {ranks} GPUs, but only {len(self.indices)} "
                f"({self.type}) can be used here. Ask for {len(self.indices)} or fewer, "
                "or set NBACCEL_CPU=1 to run on the CPU."
            )


def detect() -> Devices:
    """Every accelerator that this process can see."""
    # Without `check_available` this names only what torch was built for, and CUDA's
    # `device_count` asks NVML. `is_available` would start the driver.
    built_for = torch.accelerator.current_accelerator()
    count = torch.get_device_module(built_for).device_count() if built_for else 0
    return Devices(built_for.type, tuple(range(count))) if built_for and count else Devices()


def usable(settings: Settings) -> Devices:
    """The devices that `settings` allow."""
    if settings.cpu:
        return Devices()
    found = detect()
    if settings.gpu_ids is None:
        return found
    if missing := [index for index in settings.gpu_ids if index not in found.indices]:
        raise ConfigError(
            f"gpu_ids names GPU {missing[0]}, but {len(found.indices)} GPUs are visible here."
        )
    return Devices(found.type, tuple(settings.gpu_ids))


def activate(device: torch.device) -> None:
    """Make `device` the one that a bare `"cuda"` means in this process."""
    if device.index is not None and device.type != "mps":
        torch.accelerator.set_device_index(device.index)
