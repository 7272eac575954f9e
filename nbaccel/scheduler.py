"""The type of a prepared scheduler, at Accelerate's import path."""

from nbaccel._engine.scheduler import PreparedScheduler
from nbaccel._runtime.wrappers import PreparedKind

__all__ = ["AcceleratedScheduler"]


class AcceleratedScheduler(PreparedKind):
    """For `isinstance`: every scheduler that `prepare` returns is one."""


AcceleratedScheduler.register(PreparedScheduler)
