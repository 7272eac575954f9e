"""Counts a machine's TPU cores and decides how to use them, without loading torch_xla."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0
# By PCI device number. The first is v2 and v3; from v4 on, a device runs one replica.
_CORES = {0x27: 2, 0x56: 1, 0x5E: 1, 0x62: 1, 0x63: 1, 0x6F: 1, 0x76: 1}
_DEVICE_FILES = ("/dev/accel", "/dev/vfio/")


@dataclass(frozen=True)
class Chips:
    """Each chip takes a process, and each of its cores a thread of that process."""

    count: int
    cores_each: int = 1

    @property
    def cores(self) -> int:
        return self.count * self.cores_each


def on_bus(bus: Path = _PCI) -> Chips:
    found = []
    for device in bus.glob("*"):
        with suppress(OSError, ValueError, KeyError):
            if int((device / "vendor").read_text(), 16) == _GOOGLE:
                found.append(_CORES[int((device / "device").read_text(), 16)])
    return Chips(len(found), max(found, default=1))


def are_wanted(settings: Settings) -> bool:
    """Whether `settings` ask for XLA, or leave the choice open on a machine with a TPU."""
    if settings.strategy is not None or settings.cpu:
        return settings.strategy == "xla"
    return _plugin() == "TPU" and (bool(os.environ.get("PJRT_DEVICE")) or on_bus().count > 0)


def available() -> Chips:
    """What the runtime will find. With `PJRT_DEVICE=CPU`, that is one chip of emulated cores."""
    require_library()
    if _plugin() == "CPU":
        return Chips(1, int(os.environ.get("CPU_NUM_DEVICES") or 1))
    if _plugin() != "TPU":
        raise ConfigError(f"PJRT_DEVICE={_plugin()} is not supported, only TPU and CPU.")
    if not (found := on_bus()).count:
        raise ConfigError(
            "This machine has no TPU. On Colab or Kaggle, choose one as the notebook's "
            "accelerator. To try XLA on the CPU, set PJRT_DEVICE=CPU."
        )
    return found


def choose(found: Chips, settings: Settings) -> Chips:
    """The part of `found` to run on."""
    if settings.num_machines > 1:
        raise ConfigError("A TPU of several machines is not supported. Leave num_machines at 1.")
    if settings.num_processes in (None, found.cores):
        return found
    if settings.num_processes == 1:
        return Chips(1)
    choices = "its only core" if found.cores == 1 else f"one core or on all {found.cores}"
    raise ConfigError(
        f"num_processes is {settings.num_processes}, but this TPU runs on {choices}. "
        "Leave num_processes out to use the whole TPU."
    )


def require_library() -> None:
    if find_spec("torch_xla") is None:
        raise ConfigError(
            'A TPU needs torch_xla, in the version of your torch: pip install "nbaccel[tpu]". '
            "To train on the CPU instead, set NBACCEL_CPU=1."
        )


def require_free() -> None:
    """Refuse to start ranks from a process that has the TPU: only one process can have a chip."""
    from nbaccel._runtime import torch_compat  # Counting chips needs no torch.

    if torch_compat.xla_has_started() or _has_device_open():
        raise ConfigError(
            "This kernel holds the TPU, so the ranks cannot have it. Making an Accelerator, "
            "calling torch_xla.device(), moving a tensor to 'xla' and using JAX all take it for "
            "good. Restart the kernel, and do those only inside the function that you launch or "
            "in %%distributed cells."
        )


def _has_device_open() -> bool:
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if os.readlink(descriptor).startswith(_DEVICE_FILES):
                return True
    return False


def _plugin() -> str:
    return (os.environ.get("PJRT_DEVICE") or "TPU").split("_")[0]
