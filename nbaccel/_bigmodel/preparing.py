"""Decides what `prepare` may do with a model that a device map has already placed."""

from typing import Any

import torch
from torch import nn

from nbaccel._bigmodel.installing import backing_of, is_composite
from nbaccel._bigmodel.quantizing import QuantizedLinear
from nbaccel._runtime.torch_compat import DDP_IGNORES
from nbaccel.errors import ConfigError


def keeps_its_placement(model: nn.Module, world_size: int) -> bool:
    """Whether `prepare` must leave `model` where it is. Refuses what cannot be trained.

    It also marks quantised weights as ones that DDP must not broadcast.
    """
    if world_size > 1:
        _hide_quantized_weights(model)
    device_map = _device_map(model)
    if device_map is None:
        return False
    places = sorted({_name(place) for place in device_map.values()})
    if len(places) > 1 or places == ["disk"]:
        if world_size > 1:
            raise ConfigError(
                f"This model is spread over {', '.join(places)} by a device map, so it cannot "
                f"also be replicated in {world_size} processes. Train it in one process, or load "
                "it without `device_map` and shard it with FSDP."
            )
    elif world_size > 1:
        _require_own_device(places[0])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (parameter.is_meta or backing_of(parameter)):
            raise ConfigError(
                f"{name} is offloaded, so an optimizer cannot update it. Freeze the offloaded "
                "weights (LoRA trains on top of them), give the model enough memory to be "
                "resident, or train it with FSDP. For inference, `prepare` is not needed."
            )
    # A model that was simply loaded into host memory is like any other, and goes to the device.
    return places != ["cpu"] or any(backing_of(p) or is_composite(p) for p in model.parameters())


def _hide_quantized_weights(model: nn.Module) -> None:
    # DDP cannot flatten them, and need not: they are frozen, and each rank has loaded the same.
    # This waits until now because adding adapters changes their names.
    layers = (name for name, module in model.named_modules() if isinstance(module, QuantizedLinear))
    if names := {f"{name}.weight".lstrip(".") for name in layers}:
        vars(model)[DDP_IGNORES] = sorted(names.union(getattr(model, DDP_IGNORES, ())))


def _device_map(model: nn.Module) -> dict[str, Any] | None:
    # Wrappers such as peft's, and the user's own, hold the dispatched model further down.
    for module in model.modules():
        if device_map := vars(module).get("hf_device_map"):
            return dict(device_map)
    return None


def _name(place: int | str | torch.device) -> str:
    if isinstance(place, int):
        accelerator = torch.accelerator.current_accelerator()
        return f"{accelerator.type if accelerator else 'cuda'}:{place}"
    return str(place)


def _require_own_device(place: str) -> None:
    index = torch.device(place).index
    if index is not None and index != (own := torch.accelerator.current_device_index()):
        raise ConfigError(
            f"This rank trains on device {own}, but the model's device map put it on {place}. "
            'Load it with `device_map={"": accelerator.device}`.'
        )
