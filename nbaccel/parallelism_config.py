"""`ParallelismConfig`, at Accelerate's import path."""

from nbaccel import _absent
from nbaccel._engine.parallelism import ParallelismConfig

__all__ = ["ParallelismConfig"]
_absent.explain(globals())
