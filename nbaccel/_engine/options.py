"""The option objects that `Accelerator` takes, under Accelerate's names."""

import builtins
import dataclasses
import enum
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from nbaccel.errors import ConfigError


class Choice(str, enum.Enum):
    """An enumeration whose members compare and print as their values."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def list(cls) -> builtins.list[str]:
        """Every value, as for the `choices` of a flag."""
        return [str(member) for member in cls]


class DistributedType(str, enum.Enum):
    """How the job is spread over devices."""

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_XPU = "MULTI_XPU"
    MULTI_NPU = "MULTI_NPU"
    FSDP = "FSDP"
    DEEPSPEED = "DEEPSPEED"
    XLA = "XLA"
    # Never in force. Ported scripts compare with them.
    MEGATRON_LM = "MEGATRON_LM"
    MULTI_HPU = "MULTI_HPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_NEURON = "MULTI_NEURON"
    MULTI_SDAA = "MULTI_SDAA"


MULTI_DEVICE = (DistributedType.MULTI_GPU, DistributedType.MULTI_XPU, DistributedType.MULTI_NPU)


class PrecisionType(Choice):
    """The values of `mixed_precision`."""

    NO = "no"
    FP8 = "fp8"
    FP16 = "fp16"
    BF16 = "bf16"


class DDPCommunicationHookType(Choice):
    """How DDP compresses gradients before it sends them."""

    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"
    """Refused, since torch's hook fails as soon as it starts to compress."""


@dataclass
class KwargsHandler:
    """Arguments for something that `Accelerator` builds; pass it in `kwargs_handlers`."""

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def to_kwargs(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


Handler = TypeVar("Handler")


def find(handlers: Iterable[object], kind: type[Handler]) -> Handler:
    """The handler of type `kind`, or one with the defaults."""
    return next((handler for handler in handlers if isinstance(handler, kind)), None) or kind()


@dataclass
class AutocastKwargs(KwargsHandler):
    """Arguments for `torch.autocast`."""

    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    """Arguments for `DistributedDataParallel`, and its communication hook."""

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool | None = None
    """Saves a copy of the gradients. `None` turns it on where that changes no result."""
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    """`FP16` or `BF16`: compress to that type around `comm_hook`."""
    comm_state_option: dict[str, Any] = field(default_factory=dict)
    """Arguments for `PowerSGDState`."""


@dataclass
class GradScalerKwargs(KwargsHandler):
    """Arguments for the `GradScaler` that `mixed_precision="fp16"` uses."""

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    """Arguments for `init_process_group`, used if no group exists yet."""

    backend: str | None = None
    """`None` picks the one that suits the device."""
    init_method: str | None = None
    timeout: timedelta | None = None

    def __post_init__(self) -> None:
        if self.init_method not in (None, "env://"):
            raise ConfigError(
                f"init_method={self.init_method!r} is not supported: the launcher arranges the "
                "rendezvous. To use your own, call init_process_group before Accelerator()."
            )


@dataclass
class ProfileKwargs(KwargsHandler):
    """Arguments for `torch.profiler.profile`, used by `Accelerator.profile`."""

    activities: list[str] | None = None
    """Such as `"cpu"` and `"cuda"`. `None` records all that are available."""
    schedule_option: dict[str, int] | None = None
    """Arguments for `torch.profiler.schedule`."""
    on_trace_ready: Callable[..., Any] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | os.PathLike[str] | None = None
    """Each rank writes a Chrome trace, `profile_RANK.json`, here."""


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    """How gradients are accumulated."""

    num_steps: int | None = None
    """Batches in each update."""
    adjust_scheduler: bool = True
    """Schedulers wait for the update. `False` is refused: it changes nothing in Accelerate."""
    sync_with_dataloader: bool = True
    """A loader's last batch ends the window, however short that leaves it."""
    sync_each_batch: bool = False
    """Reduce gradients after every batch: slower, but sharded models need less memory."""


@dataclass
class ProjectConfiguration:
    """Where checkpoints and logs go."""

    project_dir: str | os.PathLike[str] | None = None
    logging_dir: str | os.PathLike[str] | None = None
    """Defaults to `project_dir`."""
    automatic_checkpoint_naming: bool = False
    """Save to `project_dir/checkpoints/checkpoint_N`, where N is `iteration`."""
    total_limit: int | None = None
    """How many automatically named checkpoints to keep."""
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: str | os.PathLike[str] | None = None) -> None:
        """Set `project_dir`, and `logging_dir` too if it has no value yet."""
        self.project_dir = project_dir
        if self.logging_dir is None:
            self.logging_dir = project_dir
