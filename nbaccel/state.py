"""Who this process is among the ranks, for code that has no `Accelerator` at hand."""

import functools
from typing import Any

import torch.distributed as dist

from nbaccel._config.resolve import resolve
from nbaccel._engine.process import Process
from nbaccel._engine.strategy import Strategy
from nbaccel._strategies import registry
from nbaccel.utils import DistributedType, InitProcessGroupKwargs

__all__ = ["AcceleratorState", "DistributedType", "PartialState"]


class PartialState(Process):
    """This rank's number and device, and ways to run code on only some ranks.

    It can be built any number of times. One built in the kernel becomes the rank's own when it is
    sent to a rank.

    Args:
        cpu: Use the CPU even where there are accelerators.
        **kwargs: `backend` and `timeout`, for the process group if none exists yet.
    """

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self._arguments = {"cpu": cpu, **kwargs}
        settings = resolve(cpu=cpu or None)
        kind = registry.choose(settings)
        communicator = registry.connect(kind, settings, InitProcessGroupKwargs(**kwargs))
        super().__init__(communicator, kind.distributed_type(communicator))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(PartialState, **self._arguments), ()

    def destroy_process_group(self) -> None:
        """Close the process groups, if any. Every rank must call it."""
        if dist.is_initialized():
            dist.destroy_process_group()

    def __repr__(self) -> str:
        return "".join(f"{name}: {value}\n" for name, value in self._facts().items())

    def _facts(self) -> dict[str, Any]:
        return {
            "Distributed environment": self.distributed_type.value,
            "Num processes": self.num_processes,
            "Process index": self.process_index,
            "Local process index": self.local_process_index,
            "Device": self.device,
        }


class AcceleratorState(PartialState):
    """What `Accelerator.state` is: a `PartialState` that also knows how that accelerator trains.

    Args:
        mixed_precision: By default from the launcher, the environment or the config file.
        cpu: Use the CPU even where there are accelerators.
    """

    mixed_precision: str
    fsdp_plugin: Any = None
    deepspeed_plugin: Any = None
    dynamo_plugin: Any = None

    def __init__(self, mixed_precision: str | None = None, cpu: bool = False) -> None:
        super().__init__(cpu)
        self.mixed_precision = resolve(mixed_precision=mixed_precision).mixed_precision

    @classmethod
    def _of(cls, strategy: Strategy) -> "AcceleratorState":
        state, communicator = cls.__new__(cls), strategy.communicator
        Process.__init__(state, communicator, strategy.distributed_type(communicator))
        state._arguments = {"cpu": strategy.settings.cpu}
        state.mixed_precision = strategy.settings.mixed_precision
        state.dynamo_plugin = strategy.context.dynamo_plugin
        if strategy.settings.strategy is not None:
            # A strategy that completes the user's plugin, or builds one, keeps it as `plugin`.
            plugin = getattr(strategy, "plugin", strategy.context.plugin)
            setattr(state, f"{strategy.settings.strategy}_plugin", plugin)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return AcceleratorState, (self.mixed_precision, self._arguments["cpu"])

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "Mixed precision type": self.mixed_precision}
