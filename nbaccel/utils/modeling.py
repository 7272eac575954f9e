"""Accelerate's import path for the functions that measure, place and load a model."""

from nbaccel._bigmodel.budgets import get_max_memory
from nbaccel._bigmodel.loading import load_checkpoint_in_model
from nbaccel._bigmodel.mapping import (
    compute_module_sizes,
    find_tied_parameters,
    get_balanced_memory,
    infer_auto_device_map,
)

__all__ = [
    "compute_module_sizes",
    "find_tied_parameters",
    "get_balanced_memory",
    "get_max_memory",
    "infer_auto_device_map",
    "load_checkpoint_in_model",
]
