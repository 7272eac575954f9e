"""Helpers at Accelerate's import paths: re-exports only."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from nbaccel._batch_size import find_executable_batch_size
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine.compile import DynamoBackend, TorchDynamoPlugin
from nbaccel._engine.fp8 import AORecipeKwargs
from nbaccel._engine.memory import release_memory
from nbaccel._engine.options import (
    AutocastKwargs,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProfileKwargs,
    ProjectConfiguration,
)
from nbaccel._engine.seeding import RNGType
from nbaccel._operations import (
    broadcast,
    broadcast_object_list,
    extract_model_from_parallel,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    synchronize_rng_states,
    wait_for_everyone,
)
from nbaccel._runtime.nested import send_to_device
from nbaccel._runtime.rng import set_seed
from nbaccel._strategies.deepspeed.plugin import DeepSpeedPlugin, DummyOptim, DummyScheduler
from nbaccel._strategies.fsdp.plugin import FullyShardedDataParallelPlugin

if TYPE_CHECKING:
    from nbaccel._display.bar import tqdm as tqdm
    from nbaccel._tracking.registry import LoggerType as LoggerType
    from nbaccel.utils.modeling import compute_module_sizes as compute_module_sizes
    from nbaccel.utils.modeling import find_tied_parameters as find_tied_parameters
    from nbaccel.utils.modeling import get_balanced_memory as get_balanced_memory
    from nbaccel.utils.modeling import get_max_memory as get_max_memory
    from nbaccel.utils.modeling import infer_auto_device_map as infer_auto_device_map
    from nbaccel.utils.modeling import load_checkpoint_in_model as load_checkpoint_in_model

# These load on first use, since a training loop needs none of them.
_HOMES = {
    "tqdm": "_display.bar",
    "LoggerType": "_tracking.registry",
    "compute_module_sizes": "utils.modeling",
    "find_tied_parameters": "utils.modeling",
    "get_balanced_memory": "utils.modeling",
    "get_max_memory": "utils.modeling",
    "infer_auto_device_map": "utils.modeling",
    "load_checkpoint_in_model": "utils.modeling",
}

__all__ = [
    "AORecipeKwargs",
    "AutocastKwargs",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "DummyOptim",
    "DummyScheduler",
    "DynamoBackend",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "KwargsHandler",
    "ProfileKwargs",
    "ProjectConfiguration",
    "RNGType",
    "TorchDynamoPlugin",
    "broadcast",
    "broadcast_object_list",
    "extract_model_from_parallel",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "pad_across_processes",
    "reduce",
    "release_memory",
    "send_to_device",
    "set_seed",
    "synchronize_rng_states",
    "wait_for_everyone",
]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbaccel.utils' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"nbaccel.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
