"""Trains each rank by itself, and averages their weights only now and then."""

from contextlib import ExitStack

import torch
from torch import nn

from nbaccel._engine.options import DistributedType
from nbaccel.accelerator import Accelerator
from nbaccel.errors import ConfigError

__all__ = ["LocalSGD"]

_SHARDED = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.XLA)


class LocalSGD:
    """Lets each rank train by itself in a block, and averages their weights now and then.

    Every rank must enter the block, and call `step` equally often. The weights are also averaged at
    its end.

    Args:
        accelerator: It must not shard the model, or run on a TPU.
        model: The prepared model.
        local_sgd_steps: How many calls of `step` lie between two averages.
        enabled: If false, gradients are averaged at every step as usual.

    Example:
        >>> with LocalSGD(accelerator, model, local_sgd_steps=8) as local_sgd:
        ...     for x, y in loader:
        ...         train_step(x, y)
        ...         local_sgd.step()
    """

    def __init__(
        self, accelerator: Accelerator, model: nn.Module, local_sgd_steps: int, enabled: bool = True
    ) -> None:
        self.enabled = enabled and accelerator.use_distributed
        if enabled and accelerator.distributed_type in _SHARDED:
            raise ConfigError(f"LocalSGD needs DDP, not {accelerator.distributed_type.value}.")
        if enabled and not (isinstance(local_sgd_steps, int) and local_sgd_steps > 0):
            raise ConfigError(f"local_sgd_steps={local_sgd_steps!r} is not 1 or more.")
        self._accelerator, self._model, self._period = accelerator, model, local_sgd_steps
        self._exits = ExitStack()
        self.num_steps = 0

    def __enter__(self) -> "LocalSGD":
        if self.enabled:
            self._exits.enter_context(self._accelerator.no_sync(self._model))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exits.close()
        if self.enabled and kind is None:  # After an error, the other ranks would not join in.
            self._average()

    def step(self) -> None:
        """Count one step, and average the weights if that is due. Every rank must call it."""
        self.num_steps += 1
        if self.enabled and self.num_steps % self._period == 0:
            self._average()

    @torch.no_grad()
    def _average(self) -> None:
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        for parameter, mean in zip(trained, self._accelerator.reduce(trained, "mean"), strict=True):
            parameter.copy_(mean)
