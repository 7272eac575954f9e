"""Builds the communication hook that `DistributedDataParallelKwargs` asks for."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import GradBucket
from torch.nn.parallel import DistributedDataParallel

from nbaccel._engine.options import DDPCommunicationHookType, DistributedDataParallelKwargs
from nbaccel._runtime import recovery
from nbaccel.errors import ConfigError


class Compression:
    """A hook and its state. It names no process group, so it follows a change of the default."""

    def __init__(self, options: DistributedDataParallelKwargs) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        hooks: dict[str, Any] = {
            "no": default_hooks.allreduce_hook,
            "fp16": default_hooks.fp16_compress_hook,
            "bf16": default_hooks.bf16_compress_hook,
            "power_sgd": powerSGD_hook.powerSGD_hook,
        }
        wrappers: dict[str, Any] = {
            "no": lambda hook: hook,
            "fp16": default_hooks.fp16_compress_wrapper,
            "bf16": default_hooks.bf16_compress_wrapper,
        }
        for name, known in (("comm_hook", hooks), ("comm_wrapper", wrappers)):
            if (value := str(getattr(options, name))) not in known:
                raise ConfigError(f"{name}={value!r} is not supported: use {', '.join(known)}.")
        self._hook = wrappers[str(options.comm_wrapper)](hooks[str(options.comm_hook)])
        self._options = options
        self._state_type = powerSGD_hook.PowerSGDState if "power" in options.comm_hook else None
        self._state: Any = None
        self.reset()
        # After a failure, the ranks' counts of steps and remembered errors may differ.
        recovery.on_failure(self.reset)

    def reset(self) -> None:
        if self._state_type is not None:
            self._state = self._state_type(None, **self._options.comm_state_option)

    def reduce(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        reduced: torch.futures.Future[Tensor] = self._hook(self._state, bucket)
        return reduced


def register(ddp: DistributedDataParallel, options: DistributedDataParallelKwargs) -> None:
    if {str(options.comm_hook), str(options.comm_wrapper)} != {DDPCommunicationHookType.NO.value}:
        ddp.register_comm_hook(Compression(options), Compression.reduce)
