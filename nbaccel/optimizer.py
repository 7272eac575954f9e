"""The type of a prepared optimizer, at Accelerate's import path."""

from nbaccel import _absent
from nbaccel._engine.optimizer import PreparedOptimizer
from nbaccel._runtime.wrappers import PreparedKind

__all__ = ["AcceleratedOptimizer"]
_absent.explain(globals())


class AcceleratedOptimizer(PreparedKind):
    """For `isinstance`: every optimizer that `prepare` returns is one."""


AcceleratedOptimizer.register(PreparedOptimizer)
