"""Who this process is among the ranks, for code that has no `Accelerator` at hand."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from nbaccel import _absent
from nbaccel._config.resolve import resolve
from nbaccel._display import outlet
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.process import Process
from nbaccel._engine.strategy import Strategy
from nbaccel._runtime import devices
from nbaccel._strategies import registry
from nbaccel.errors import ConfigError
from nbaccel.utils import DistributedType, InitProcessGroupKwargs

__all__ = ["AcceleratorState", "DistributedType", "GradientState", "PartialState", "is_initialized"]
_absent.explain(globals())


class _Newest(threading.local):
    """What this rank's newest `Accelerator` has, for code that is given none."""

    state: "AcceleratorState | None" = None
    accumulation: "weakref.ref[Accumulation] | None" = None
    """Weak, since it holds the prepared models."""


_newest = _Newest()


def is_initialized() -> bool:
    """Ask whether `AcceleratorState()` has an `Accelerator` to describe.

    Returns:
        Whether this rank has built one.
    """
    return _newest.state is not None


class PartialState(Process):
    """This rank's number and device, and ways to run code on only some ranks.

    It can be built any number of times. One built in the kernel becomes the rank's own when it is
    sent to a rank.

    Args:
        cpu: Use the CPU even where there are accelerators.
        **kwargs: `backend` and `timeout`, for the process group if none exists yet.
    """

    initialized = True

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self._arguments = {"cpu": cpu, **kwargs}
        settings = resolve(cpu=cpu or None)
        kind = registry.choose(settings)
        communicator = registry.connect(kind, settings, InitProcessGroupKwargs(**kwargs))
        super().__init__(communicator, kind.distributed_type(communicator))
        self.debug = settings.debug

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(PartialState, **self._arguments), ()

    @property
    def backend(self) -> str | None:
        """What carries the device's tensors, such as `"nccl"`. `None` for a lone process."""
        return self._communicator.backend

    @property
    def default_device(self) -> torch.device:
        """The kind of device that this machine has, whatever `cpu` says."""
        return torch.device(devices.detect().type)

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        """Private in Accelerate too, but notebooks call it before they build an `Accelerator`."""
        _newest.state = _newest.accumulation = None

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

    With no arguments it describes this rank's newest `Accelerator`, if there is one.

    Args:
        mixed_precision: By default from the launcher, the environment or the config file.
        cpu: Use the CPU even where there are accelerators.
    """

    mixed_precision: str
    fsdp_plugin: Any = None
    deepspeed_plugin: Any = None
    deepspeed_plugins: Mapping[str, Any] | None = None
    dynamo_plugin: Any = None
    parallelism_config: Any = None
    _mesh: Any = None
    _strategy: Callable[[], Any]

    def __init__(self, mixed_precision: str | None = None, cpu: bool = False) -> None:
        if _newest.state is not None and mixed_precision is None and not cpu:
            self.__dict__ = vars(_newest.state)
        else:
            super().__init__(cpu)
            self.mixed_precision = resolve(mixed_precision=mixed_precision).mixed_precision

    @classmethod
    def _of(cls, strategy: Strategy, accumulation: Accumulation) -> "AcceleratorState":
        state, communicator = cls.__new__(cls), strategy.communicator
        Process.__init__(state, communicator, strategy.distributed_type(communicator))
        state._arguments = {"cpu": strategy.settings.cpu}
        state.debug = strategy.settings.debug
        state.mixed_precision = strategy.settings.mixed_precision
        state.dynamo_plugin = strategy.context.dynamo_plugin
        if strategy.settings.strategy is not None:
            # A strategy that completes the user's plugin, or builds one, keeps it as `plugin`.
            plugin = getattr(strategy, "plugin", strategy.context.plugin)
            setattr(state, f"{strategy.settings.strategy}_plugin", plugin)
        state.deepspeed_plugins = getattr(strategy, "plugins", None)
        state.parallelism_config, state._mesh = strategy.parallelism_config, strategy.mesh
        state._data = strategy.data
        outlet.ranks_share_batches = state._data.topology.world_size < state.num_processes
        state._strategy = weakref.ref(strategy)
        _newest.state, _newest.accumulation = state, weakref.ref(accumulation)
        return state

    def get_deepspeed_plugin(self, name: str) -> Any:
        """One of the `deepspeed_plugins` that the `Accelerator` was given.

        Args:
            name: Its key there.

        Returns:
            The plugin, with the config that is in force.
        """
        if name not in (plugins := self.deepspeed_plugins or {}):
            raise ConfigError(f"deepspeed_plugins has no {name!r}. It has {list(plugins)}.")
        return plugins[name]

    def select_deepspeed_plugin(self, name: str) -> None:
        """Use another of `deepspeed_plugins` for the models that are built and prepared next.

        Args:
            name: Its key there. At first, the first one is in use.
        """
        plugin = self.get_deepspeed_plugin(name)
        if (strategy := self._strategy()) is not None:
            strategy.select(name)
        self.deepspeed_plugin = plugin

    @property
    def device_mesh(self) -> Any:
        """The accelerator's `torch_device_mesh`."""
        return self._mesh and self._mesh.device_mesh

    @property
    def is_fsdp2(self) -> bool:
        """Whether FSDP is in force. It is always FSDP2, whatever `fsdp_version` says."""
        return self.distributed_type is DistributedType.FSDP

    def __reduce__(self) -> tuple[Any, ...]:
        return AcceleratorState, (self.mixed_precision, self._arguments["cpu"])

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "Mixed precision type": self.mixed_precision}


def _followed(name: str, otherwise: object) -> Any:
    def read(_: object) -> Any:
        accumulation = _newest.accumulation and _newest.accumulation()
        return otherwise if accumulation is None else getattr(accumulation, name)

    return property(read)


class GradientState(_absent.Explained):
    """Reads the `gradient_state` of whichever `Accelerator` is this rank's newest."""

    initialized = True
    sync_gradients = _followed("sync_gradients", True)
    num_steps = _followed("num_steps", 1)
    sync_with_dataloader = _followed("sync_with_dataloader", True)
    in_dataloader = _followed("in_dataloader", False)
    end_of_dataloader = _followed("end_of_dataloader", False)

    _reset_state = staticmethod(PartialState._reset_state)
