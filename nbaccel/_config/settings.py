"""The settings that the launcher, the magic, the command line and `Accelerator` share."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nbaccel.errors import ConfigError

MixedPrecision = Literal["no", "fp16", "bf16", "fp8"]
StrategyName = Literal["ddp", "fsdp", "deepspeed", "xla"]


@dataclass(frozen=True)
class Settings:
    """How to run. `None` leaves a value to be detected."""

    num_processes: int | None = None
    """Ranks over all machines. Detected: one for each device, and one on a CPU."""
    cpu: bool = False
    """Train on the CPU even where there are accelerators."""
    gpu_ids: tuple[int, ...] | None = None
    """Which of the visible GPUs to use. Detected: all."""
    mixed_precision: MixedPrecision = "no"
    gradient_accumulation_steps: int = 1
    strategy: StrategyName | None = None
    """Detected: XLA on a TPU, DDP elsewhere."""
    fsdp_config: Mapping[str, Any] = field(default_factory=dict)
    """Accelerate's section of that name, with its keys. So are the next two."""
    deepspeed_config: Mapping[str, Any] = field(default_factory=dict)
    dynamo_config: Mapping[str, Any] = field(default_factory=dict)
    num_machines: int = 1
    machine_rank: int = 0
    main_process_ip: str | None = None
    main_process_port: int | None = None
    rdzv_backend: str = "static"
    rdzv_timeout: int = 900
    """Seconds to wait for the other machines."""
    max_restarts: int = 0
    debug: bool = False
    """Check that raw `torch.distributed` collectives agree across ranks."""
    asked: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """Which of the settings that DeepSpeed's JSON also holds an argument, a flag or a variable
    gave. Those bind even at their defaults."""
    share_gpus: bool = False
    """Allow more ranks than GPUs, to rehearse a larger job."""
    restore_loader_position: bool = True
    """Whether `load_state` puts loaders back where they were. Accelerate's does not."""
    parallelism_config: Mapping[str, Any] = field(default_factory=dict)
    """The mesh's sizes, under Accelerate's keys."""

    @property
    def processes_per_machine(self) -> int | None:
        """This machine's share of `num_processes`."""
        if self.num_processes is None:
            return None
        share, left = divmod(self.num_processes, self.num_machines)
        if left:
            raise ConfigError(
                f"num_processes is the total over all machines, and {self.num_processes} cannot "
                f"be shared equally among {self.num_machines}."
            )
        return share

    def chosen(self) -> dict[str, Any]:
        """The values that differ from the defaults."""
        defaults = asdict(Settings(asked=self.asked))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}
