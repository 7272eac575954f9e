"""Keeps whole models on the CPU, and brings each to the device when its turn comes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbaccel._bigmodel import hooking
from nbaccel._bigmodel.layout import CPU, Device, to_device
from nbaccel._runtime import devices
from nbaccel._runtime.nested import send_to_device


@dataclass(eq=False)
class OffloadHook:
    """Brings `model` to `device` when it is called."""

    model: nn.Module
    device: torch.device
    previous: "OffloadHook | None"

    def offload(self) -> None:
        """Move the model back to the CPU."""
        self.model.to(CPU)

    def remove(self) -> None:
        """Stop moving the model. It stays where it is."""
        hooking.clear(self.model, "swap", below=False)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.previous is not None:
            self.previous.offload()
        module.to(self.device)
        return send_to_device((args, kwargs), self.device)


def cpu_offload_with_hook(
    model: nn.Module,
    execution_device: Device | None = None,
    prev_module_hook: OffloadHook | None = None,
) -> tuple[nn.Module, OffloadHook]:
    """Keep a model on the CPU until it is called, and then on the device until it is offloaded.

    Unlike `cpu_offload`, it moves the weights once for a model that is called many times in a row.

    Args:
        model: It is changed in place.
        execution_device: Where it runs. By default the current accelerator, or else the CPU.
        prev_module_hook: The hook of a model to offload whenever this one is called.

    Returns:
        `model`, and a hook with the methods `offload()` and `remove()`.

    Example:
        >>> encoder, first = cpu_offload_with_hook(encoder)
        >>> decoder, last = cpu_offload_with_hook(decoder, prev_module_hook=first)
        >>> image = decoder(encoder(prompt))
        >>> last.offload()
    """
    default = torch.device(devices.detect().type)
    device = default if execution_device is None else to_device(execution_device)
    hook = OffloadHook(model, device, prev_module_hook)
    hook.remove()
    hook.offload()
    hooking.keep(model, "swap", model.register_forward_pre_hook(hook, with_kwargs=True))
    return model, hook
