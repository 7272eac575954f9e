"""Models larger than memory: build them empty, place them, load them, and see what fits."""

from nbaccel import _absent
from nbaccel._bigmodel.dispatching import cpu_offload as cpu_offload
from nbaccel._bigmodel.dispatching import disk_offload as disk_offload
from nbaccel._bigmodel.dispatching import dispatch_model as dispatch_model
from nbaccel._bigmodel.empty import init_empty_weights as init_empty_weights
from nbaccel._bigmodel.empty import init_on_device as init_on_device
from nbaccel._bigmodel.estimate.report import MemoryEstimate as MemoryEstimate
from nbaccel._bigmodel.estimate.survey import estimate_memory as estimate_memory
from nbaccel._bigmodel.loading import load_checkpoint_and_dispatch as load_checkpoint_and_dispatch
from nbaccel._bigmodel.loading import load_checkpoint_in_model as load_checkpoint_in_model
from nbaccel._bigmodel.mapping import infer_auto_device_map as infer_auto_device_map
from nbaccel._bigmodel.swapping import cpu_offload_with_hook as cpu_offload_with_hook

_absent.explain(globals())
