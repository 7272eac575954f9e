"""Checks a device map against a model and this machine, and applies it to each weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from nbaccel._bigmodel.placement import lineage
from nbaccel._bigmodel.weights import Weight
from nbaccel._runtime import devices
from nbaccel.errors import ConfigError

Device = int | str | torch.device
DeviceMap = Mapping[str, Device]

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Target:
    """Where a weight is used, and where it waits between uses if that is elsewhere."""

    device: torch.device
    offload: Literal["cpu", "disk"] | None = None


def lay_out(
    model: nn.Module,
    weights: list[Weight],
    device_map: DeviceMap,
    main_device: Device | None = None,
    offload_buffers: bool = False,
) -> dict[Weight, Target]:
    """The target of each weight. The longest name in `device_map` that covers it decides."""
    _check_names(model, weights, device_map)
    places = {n: None if where == "disk" else to_device(where) for n, where in device_map.items()}
    gpus = [device for device in places.values() if device not in (None, CPU)]
    main = min(gpus, key=lambda gpu: (gpu and gpu.index) or 0, default=None) or CPU
    main = main if main_device is None else to_device(main_device)

    def target(weight: Weight, name: str) -> Target:
        entry = next((parent for parent in reversed(lineage(name)) if parent in places), None)
        if entry is None:
            if not weight.is_saved:
                return Target(main)
            raise ConfigError(
                f"The device map gives no place for {name}. Add it or a module around it; "
                "the name '' stands for everything that is not listed."
            )
        device = places[entry]
        if device is not None and (device != CPU or main == CPU):
            return Target(device)
        if not weight.can_be_offloaded(offload_buffers):
            return Target(main)
        return Target(main, "cpu" if device else "disk")

    return {w: _shared(w, [target(w, name) for name in w.names]) for w in weights}


def to_device(where: Device) -> torch.device:
    """`where` as a device that this machine has."""
    found = devices.detect()
    if isinstance(where, int) and where not in found.indices:
        raise ConfigError(
            f"The device map names GPU {where}, but {len(found.indices)} GPUs are visible here."
        )
    try:
        device = torch.device(found.type, where) if isinstance(where, int) else torch.device(where)
        device = torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"{where!r} is not a device of this machine. A place is a GPU's index, a name such "
            "as 'cuda:0', 'cpu' or 'disk'."
        ) from error
    if device.type == "meta":
        raise ConfigError("The device 'meta' holds no values, so the weights would be lost.")
    return device


def _check_names(model: nn.Module, weights: list[Weight], device_map: DeviceMap) -> None:
    if not isinstance(device_map, Mapping):
        raise ConfigError(
            f"device_map is {device_map!r}, but here it must be a dict from names to places, "
            "such as infer_auto_device_map returns."
        )
    known = {name for name, _ in model.named_modules(remove_duplicate=False)}
    known.update(name for weight in weights for name in weight.names)
    for name in device_map:
        if name not in known:
            raise ConfigError(
                f"The device map names {name!r}, which is not in this {type(model).__name__}. "
                "Is it misspelt, or was the map made for another model?"
            )


def _shared(weight: Weight, targets: list[Target]) -> Target:
    for name, target in zip(weight.names, targets, strict=True):
        if target.device != targets[0].device:
            raise ConfigError(
                f"{weight.name} and {name} are one tied weight, but the device map runs them on "
                f"{targets[0].device} and {target.device}. Give them the same place."
            )
    return min(targets, key=lambda target: (None, "cpu", "disk").index(target.offload))
