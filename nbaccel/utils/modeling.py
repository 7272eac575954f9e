"""Accelerate's import path for the functions that measure, place and load a model."""

from nbaccel import _absent
from nbaccel._bigmodel.budgets import get_max_memory as get_max_memory
from nbaccel._bigmodel.loading import load_checkpoint_in_model as load_checkpoint_in_model
from nbaccel._bigmodel.mapping import compute_module_sizes as compute_module_sizes
from nbaccel._bigmodel.mapping import find_tied_parameters as find_tied_parameters
from nbaccel._bigmodel.mapping import get_balanced_memory as get_balanced_memory
from nbaccel._bigmodel.mapping import infer_auto_device_map as infer_auto_device_map

_absent.explain(globals())
