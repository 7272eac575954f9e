"""Lets an optimizer and a loss scaler work on a mix of tensors and DTensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbaccel._engine.precision import Precision
from nbaccel._engine.strategy import Context
from nbaccel._runtime import torch_compat, wrappers
from nbaccel._strategies.shards import is_dtensor, local


@contextmanager
def grouped_by_mesh(optimizer: Optimizer) -> Iterator[None]:
    """During a step inside it, each parameter group is one of plain tensors or of one mesh's.

    That is what `foreach` and `fused` need. Hooks around the step see the groups as they were.
    """
    groups, parts = optimizer.param_groups, list[tuple[dict[str, Any], dict[str, Any]]]()

    def part(*_: Any) -> None:
        for group in groups:
            kinds: dict[Any, list[Tensor]] = {}
            for parameter in (p for p in group["params"] if p.grad is not None):
                mesh = parameter.device_mesh if is_dtensor(parameter) else None
                kinds.setdefault(mesh, []).append(parameter)
            if len(kinds) > 1:
                parts.extend((group, {**group, "params": kind}) for kind in kinds.values())
            else:
                parts.append((group, group))
        optimizer.param_groups = [each for _, each in parts]

    def join(*_: Any) -> None:
        optimizer.param_groups = groups
        while parts:
            group, each = parts.pop()
            group.update(each, params=group["params"])  # Some keep counts in their groups.

    with ExitStack() as stack:
        stack.callback(join)
        stack.enter_context(optimizer.register_step_pre_hook(part))
        stack.enter_context(optimizer.register_step_post_hook(join))
        yield


class MeshPrecision(Precision):
    """An overflow in any rank's part cancels the update on all."""

    def __init__(self, context: Context) -> None:
        communicator = self._communicator = context.communicator
        super().__init__(context.settings.mixed_precision, communicator.device, context.handlers)

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scaler is None or id(optimizer) in self._unscaled:
            return
        groups = optimizer.param_groups
        gradients = [local(p.grad) for p in wrappers.parameters_of(optimizer) if p.grad is not None]
        holders = []
        # A stage with nothing to train has to follow the scale too.
        for gradient in (self.scale(torch.zeros(1, device=self.device)), *gradients):
            holders.append(gradient.detach())
            holders[-1].grad = gradient
        optimizer.param_groups = [{"params": holders}]
        try:
            super().unscale(optimizer)
        finally:
            optimizer.param_groups = groups
        flags = list(torch_compat.overflow_by_device(self.scaler, optimizer).values())
        mine = torch.stack([flag.to(self.device) for flag in flags]).max()
        anywhere = self._communicator.all_reduce(mine, "max")
        for flag in flags:
            flag.copy_(anywhere)
