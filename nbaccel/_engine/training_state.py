"""Everything that one `Accelerator` has prepared, as checkpoints see it."""

from dataclasses import dataclass, field

import torch
from torch import nn

from nbaccel._data.loader import PreparedLoader
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.optimizer import PreparedOptimizer
from nbaccel._engine.options import ProjectConfiguration
from nbaccel._engine.scheduler import PreparedScheduler
from nbaccel._engine.strategy import Strategy
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.recovery import Stateful


@dataclass
class TrainingState:
    """A `PreparedRegistry` fills the lists, in the order of preparation."""

    strategy: Strategy
    accumulation: Accumulation
    project: ProjectConfiguration
    optimizers: list[PreparedOptimizer] = field(default_factory=list)
    schedulers: list[PreparedScheduler] = field(default_factory=list)
    loaders: list[PreparedLoader] = field(default_factory=list)
    objects: list[Stateful] = field(default_factory=list)
    """Those registered for checkpointing."""

    @property
    def models(self) -> list[nn.Module]:
        return self.accumulation.updates.models

    @property
    def communicator(self) -> Communicator:
        return self.strategy.communicator

    @property
    def device(self) -> torch.device:
        return self.strategy.device

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self.strategy.precision.scaler
