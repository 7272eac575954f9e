"""The memory helpers, at Accelerate's import path."""

from nbaccel._batch_size import find_executable_batch_size as find_executable_batch_size
from nbaccel._batch_size import should_reduce_batch_size as should_reduce_batch_size
from nbaccel._engine.memory import clear_device_cache as clear_device_cache
from nbaccel._engine.memory import release_memory as release_memory
