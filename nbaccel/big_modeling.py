"""Models larger than memory: build them empty, place them, load them, and see what fits."""

from nbaccel._bigmodel.dispatching import cpu_offload, disk_offload, dispatch_model
from nbaccel._bigmodel.empty import init_empty_weights, init_on_device
from nbaccel._bigmodel.estimate.report import MemoryEstimate
from nbaccel._bigmodel.estimate.survey import estimate_memory
from nbaccel._bigmodel.loading import load_checkpoint_and_dispatch, load_checkpoint_in_model
from nbaccel._bigmodel.mapping import infer_auto_device_map

__all__ = [
    "MemoryEstimate",
    "cpu_offload",
    "disk_offload",
    "dispatch_model",
    "estimate_memory",
    "infer_auto_device_map",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
]
