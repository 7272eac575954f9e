"""The memory helpers, at Accelerate's import path."""

from nbaccel._batch_size import find_executable_batch_size
from nbaccel._engine.memory import release_memory

__all__ = ["find_executable_batch_size", "release_memory"]
