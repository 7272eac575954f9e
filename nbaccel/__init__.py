"""Train PyTorch models on several GPUs or TPU cores from a notebook.

The public names load on first use, so `import nbaccel` imports no torch and starts nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nbaccel._display.bar import tqdm as tqdm
    from nbaccel._display.history import history as history
    from nbaccel.accelerator import Accelerator as Accelerator
    from nbaccel.big_modeling import cpu_offload as cpu_offload
    from nbaccel.big_modeling import disk_offload as disk_offload
    from nbaccel.big_modeling import dispatch_model as dispatch_model
    from nbaccel.big_modeling import estimate_memory as estimate_memory
    from nbaccel.big_modeling import infer_auto_device_map as infer_auto_device_map
    from nbaccel.big_modeling import init_empty_weights as init_empty_weights
    from nbaccel.big_modeling import init_on_device as init_on_device
    from nbaccel.big_modeling import load_checkpoint_and_dispatch as load_checkpoint_and_dispatch
    from nbaccel.big_modeling import load_checkpoint_in_model as load_checkpoint_in_model
    from nbaccel.data_loader import skip_first_batches as skip_first_batches
    from nbaccel.errors import CheckpointError as CheckpointError
    from nbaccel.errors import ConfigError as ConfigError
    from nbaccel.errors import DeadlockError as DeadlockError
    from nbaccel.errors import LaunchTimeoutError as LaunchTimeoutError
    from nbaccel.errors import NbaccelError as NbaccelError
    from nbaccel.errors import RankDiedError as RankDiedError
    from nbaccel.errors import RankError as RankError
    from nbaccel.errors import TransferError as TransferError
    from nbaccel.launchers import debug_launcher as debug_launcher
    from nbaccel.launchers import notebook_launcher as notebook_launcher
    from nbaccel.local_sgd import LocalSGD as LocalSGD
    from nbaccel.magics._widget.widget import config_widget as config_widget
    from nbaccel.state import PartialState as PartialState
    from nbaccel.utils import AutocastKwargs as AutocastKwargs
    from nbaccel.utils import DataLoaderConfiguration as DataLoaderConfiguration
    from nbaccel.utils import DDPCommunicationHookType as DDPCommunicationHookType
    from nbaccel.utils import DeepSpeedPlugin as DeepSpeedPlugin
    from nbaccel.utils import DistributedDataParallelKwargs as DistributedDataParallelKwargs
    from nbaccel.utils import DistributedType as DistributedType
    from nbaccel.utils import FullyShardedDataParallelPlugin as FullyShardedDataParallelPlugin
    from nbaccel.utils import GradScalerKwargs as GradScalerKwargs
    from nbaccel.utils import InitProcessGroupKwargs as InitProcessGroupKwargs
    from nbaccel.utils import ProfileKwargs as ProfileKwargs
    from nbaccel.utils import ProjectConfiguration as ProjectConfiguration
    from nbaccel.utils import find_executable_batch_size as find_executable_batch_size
    from nbaccel.utils import set_seed as set_seed
    from nbaccel.utils import synchronize_rng_states as synchronize_rng_states

_HOMES = {
    "tqdm": "_display.bar",
    "history": "_display.history",
    "Accelerator": "accelerator",
    "cpu_offload": "big_modeling",
    "disk_offload": "big_modeling",
    "dispatch_model": "big_modeling",
    "estimate_memory": "big_modeling",
    "infer_auto_device_map": "big_modeling",
    "init_empty_weights": "big_modeling",
    "init_on_device": "big_modeling",
    "load_checkpoint_and_dispatch": "big_modeling",
    "load_checkpoint_in_model": "big_modeling",
    "skip_first_batches": "data_loader",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "DeadlockError": "errors",
    "LaunchTimeoutError": "errors",
    "NbaccelError": "errors",
    "RankDiedError": "errors",
    "RankError": "errors",
    "TransferError": "errors",
    "debug_launcher": "launchers",
    "notebook_launcher": "launchers",
    "LocalSGD": "local_sgd",
    "config_widget": "magics._widget.widget",
    "PartialState": "state",
    "AutocastKwargs": "utils",
    "DataLoaderConfiguration": "utils",
    "DDPCommunicationHookType": "utils",
    "DeepSpeedPlugin": "utils",
    "DistributedDataParallelKwargs": "utils",
    "DistributedType": "utils",
    "FullyShardedDataParallelPlugin": "utils",
    "GradScalerKwargs": "utils",
    "InitProcessGroupKwargs": "utils",
    "ProfileKwargs": "utils",
    "ProjectConfiguration": "utils",
    "find_executable_batch_size": "utils",
    "set_seed": "utils",
    "synchronize_rng_states": "utils",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbaccel' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"nbaccel.{_HOMES[name]}"), name)
    return value


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbaccel`."""
    _import_module("nbaccel.magics").load_ipython_extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Called by `%unload_ext nbaccel` and `%reload_ext nbaccel`."""
    _import_module("nbaccel.magics").unload_ipython_extension(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
