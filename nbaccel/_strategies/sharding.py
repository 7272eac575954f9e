"""What the strategies that shard a model have in common."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nbaccel._bigmodel.matching import match
from nbaccel._bigmodel.reader import Checkpoint
from nbaccel._bigmodel.weights import list_weights
from nbaccel._engine.mesh import default_group
from nbaccel._engine.strategy import Context, Strategy
from nbaccel._runtime.torch_compat import own_buffers
from nbaccel._strategies import shards, state, unsharding
from nbaccel._strategies.shards import Stored
from nbaccel.errors import ConfigError


class Sharding(Strategy):
    """The base of FSDP, the mesh and DeepSpeed, whose ranks each hold a part of the state."""

    name: str
    is_sharded = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gatherer = unsharding.ParameterGatherer(self.communicator, self.name)

    def world(self) -> dist.ProcessGroup:
        """The default group, which these libraries need even when there is one rank."""
        return default_group(self.communicator)

    def refuse_quantized(self, model: nn.Module) -> None:
        if name := next((n for n, p in model.named_parameters() if state.is_quantized(p)), None):
            raise ConfigError(
                f"{name} is quantised, which {self.name} cannot shard. Load the model without "
                "quantization, or train LoRA on top of it under DDP or FSDP."
            )

    def match_norms_to_weights(self, model: nn.Module) -> None:
        """For a model whose weights are in 16 bits. Autocast leaves these norms alone, and their
        kernels refuse 16-bit weights with an fp32 input.
        """
        kinds = (
            (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm) if self.device.type == "cpu" else nn.RMSNorm
        )
        for module in model.modules():
            if isinstance(module, kinds) or "running_mean" in own_buffers(module):
                module.register_forward_pre_hook(_like_weight)

    def unshard(self, value: Any) -> Any:
        """A sharded `value` whole and in host memory. Every rank calls this."""
        # Not through a DTensor's mesh, whose groups `end_training` may have closed.
        mine = shards.of_dtensor(value) if shards.is_dtensor(value) else value
        return shards.whole(mine, self.communicator)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        parts = state.of_model(model).get()
        if any(map(shards.is_sharded, parts.values())):
            self.communicator.barrier("get_state_dict()")
        return shards.all_whole(parts, self.unshard)

    def clear(self) -> None:
        self.gatherer.clear()


def has_statistics(module: nn.Module) -> bool:
    """Whether it is like batch norm, whose weights must have the type of its running mean."""
    return own_buffers(module).get("running_mean") is not None


def around_forward(model: nn.Module, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Run every call of `model` inside `context()`, however the call reaches it."""
    entered: list[ExitStack] = []

    def enter(*_: Any) -> None:
        entered.append(ExitStack())
        entered[-1].enter_context(context())

    def leave(*_: Any) -> None:
        if entered:
            entered.pop().close()

    model.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True)
    model.register_forward_hook(torch.compiler.disable(leave), always_call=True)


def load_in_place(
    model: nn.Module,
    write: Callable[[Stored, Tensor], None],
    path: str | os.PathLike[str],
    strict: bool,
) -> None:
    """Read this rank's part of each weight, and no more, from an ordinary checkpoint."""
    checkpoint = Checkpoint(path)
    model.state_dict()  # A block that FSDP still has gathered goes back to its shards.
    for key, weight in match(model, list_weights(model), checkpoint, strict=strict).items():
        write(Stored.of(checkpoint.tensor(key)), weight.tensor)


def _like_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weight = getattr(norm, "weight", None)
    like = own_buffers(norm).get("running_mean") if weight is None else weight
    if not args or like is None or like.dtype == torch.float32:
        return None
    return args[0].to(like.dtype), *args[1:]
