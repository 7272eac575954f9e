"""Mixed precision: autocast, and the loss scaling that fp16 needs."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbaccel._engine.options import AutocastKwargs, GradScalerKwargs, find
from nbaccel._runtime import torch_compat, wrappers
from nbaccel.errors import ConfigError

# With fp8, whatever is not a linear layer runs in bf16.
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


class Precision:
    def __init__(self, name: str, device: torch.device, handlers: Iterable[object] = ()) -> None:
        self.device = device
        self.dtype = _DTYPES.get(name)
        """What autocast computes in; `None` without mixed precision."""
        self.uses_autocast = True
        self._autocast = find(handlers, AutocastKwargs)
        self.scaler: torch.amp.GradScaler | None = None
        if name == "fp16" and (scaling := find(handlers, GradScalerKwargs)).enabled:
            self.scaler = torch.amp.GradScaler(device.type, **scaling.to_dict())
        self._unscaled: set[int] = set()
        self._overflows: dict[int, list[Tensor]] = {}

    def autocast(self, options: AutocastKwargs | None = None) -> AbstractContextManager[object]:
        if self.dtype is None or not self.uses_autocast:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, **(options or self._autocast).to_dict())

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def loss_scale(self) -> Tensor:
        """The scale on the device, which `GradScaler.get_scale` would wait for."""
        return self.scale(torch.ones((), device=self.device, dtype=torch.float32))

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scaler is None or id(optimizer) in self._unscaled:
            return
        if any(p.grad is not None for p in wrappers.parameters_of(optimizer)):
            self.scaler.unscale_(optimizer)
            self._unscaled.add(id(optimizer))

    def keep_overflow(self, parameters: Iterable[Tensor]) -> None:
        """Turn infinite gradients into NaN, which no clamp makes finite.

        The scaler looks at them afresh if another backward pass comes before their step.
        """
        for parameter in parameters if self.scaler is not None else ():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(math.nan, math.nan, math.nan)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if self.scaler is None:
            return optimizer.step() if closure is None else optimizer.step(closure)
        if closure is not None:
            raise ConfigError('step(closure) cannot scale its loss for "fp16". Use "bf16".')
        self.unscale(optimizer)
        self._overflows[id(optimizer)] = []
        if id(optimizer) not in self._unscaled:
            return optimizer.step()  # It has no gradients, which `GradScaler` refuses.
        self._overflows[id(optimizer)] = _overflow_flags(self.scaler, optimizer)
        return self.scaler.step(optimizer)

    def skipped(self, optimizer: Optimizer) -> bool:
        """Whether overflow cancelled the last step of `optimizer`."""
        return any(self._overflows.get(id(optimizer), ()))

    def forget(self) -> None:
        """Drop what was found since the last update: other ranks may not have got as far."""
        if self.scaler is not None and self._unscaled:
            self._unscaled.clear()
            self.scaler.update(self.scaler.get_scale())

    def update_scale(self) -> Tensor | None:
        """Adapt the scale to the gradients unscaled since last time. Returns new over old."""
        if self.scaler is None or not self._unscaled:
            return None
        before = self.loss_scale()
        self._unscaled.clear()
        self.scaler.update()
        return self.loss_scale() / before


def _overflow_flags(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> list[Tensor]:
    # A fused optimizer is called even on overflow, so there is no public way to tell.
    flags = torch_compat.overflow_by_device(scaler, optimizer).values()
    if torch_compat.unscales_by_itself(optimizer):
        return [flag.clone() for flag in flags]
    # The scaler is about to wait for these anyway. Read later, they would wait for the step too.
    return [flag.to("cpu", copy=True) for flag in flags]
