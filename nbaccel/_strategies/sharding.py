"""What the strategies that shard a model have in common."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import HashStore

from nbaccel._engine.strategy import Context, Strategy
from nbaccel._runtime.communicator import TorchCommunicator
from nbaccel._strategies import travel


class Sharding(Strategy):
    name: str

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.porter = travel.Porter(self.communicator, self.name)

    def world(self) -> dist.ProcessGroup:
        """The default group, which these libraries need even when there is one rank."""
        if isinstance(self.communicator, TorchCommunicator):
            return self.communicator.world()
        if not dist.is_initialized():
            backend = dist.Backend.default_device_backend_map.get(self.device.type, "gloo")
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def match_norms_to_weights(self, model: nn.Module) -> None:
        """For a model whose weights are in 16 bits. The CPU's autocast leaves norms alone, and
        its kernels refuse 16-bit weights with an fp32 input.
        """
        for module in model.modules():
            if self.device.type == "cpu" and isinstance(module, nn.LayerNorm | nn.GroupNorm):
                module.register_forward_pre_hook(_like_weight)

    def clear(self) -> None:
        self.porter.clear()


def has_statistics(module: nn.Module) -> bool:
    """Whether it is like batch norm, whose weights must have the type of its running mean."""
    return module._buffers.get("running_mean") is not None


def _like_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return (args[0].to(norm.weight.dtype), *args[1:]) if args and norm.weight is not None else None
