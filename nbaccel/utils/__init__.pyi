# The public names. `__init__.py` reads these imports too, and makes them.

from nbaccel._batch_size import find_executable_batch_size as find_executable_batch_size
from nbaccel._batch_size import should_reduce_batch_size as should_reduce_batch_size
from nbaccel._checkpoint.merging import merge_fsdp_weights as merge_fsdp_weights
from nbaccel._data.options import DataLoaderConfiguration as DataLoaderConfiguration
from nbaccel._display.bar import tqdm as tqdm
from nbaccel._engine.compile import DynamoBackend as DynamoBackend
from nbaccel._engine.compile import TorchDynamoPlugin as TorchDynamoPlugin
from nbaccel._engine.fp8 import AORecipeKwargs as AORecipeKwargs
from nbaccel._engine.memory import clear_device_cache as clear_device_cache
from nbaccel._engine.memory import release_memory as release_memory
from nbaccel._engine.options import AutocastKwargs as AutocastKwargs
from nbaccel._engine.options import DDPCommunicationHookType as DDPCommunicationHookType
from nbaccel._engine.options import DistributedDataParallelKwargs as DistributedDataParallelKwargs
from nbaccel._engine.options import DistributedType as DistributedType
from nbaccel._engine.options import GradientAccumulationPlugin as GradientAccumulationPlugin
from nbaccel._engine.options import GradScalerKwargs as GradScalerKwargs
from nbaccel._engine.options import InitProcessGroupKwargs as InitProcessGroupKwargs
from nbaccel._engine.options import KwargsHandler as KwargsHandler
from nbaccel._engine.options import PrecisionType as PrecisionType
from nbaccel._engine.options import ProfileKwargs as ProfileKwargs
from nbaccel._engine.options import ProjectConfiguration as ProjectConfiguration
from nbaccel._engine.parallelism import MegatronLMPlugin as MegatronLMPlugin
from nbaccel._engine.parallelism import ParallelismConfig as ParallelismConfig
from nbaccel._engine.seeding import RNGType as RNGType
from nbaccel._helpers.availability import *  # noqa: F403
from nbaccel._helpers.environment import clear_environment as clear_environment
from nbaccel._helpers.environment import patch_environment as patch_environment
from nbaccel._helpers.environment import write_basic_config as write_basic_config
from nbaccel._helpers.filenames import *  # noqa: F403
from nbaccel._helpers.structures import concatenate as concatenate
from nbaccel._helpers.structures import convert_to_fp32 as convert_to_fp32
from nbaccel._helpers.structures import find_batch_size as find_batch_size
from nbaccel._helpers.structures import recursively_apply as recursively_apply
from nbaccel._helpers.versions import compare_versions as compare_versions
from nbaccel._helpers.versions import is_torch_version as is_torch_version
from nbaccel._operations import broadcast as broadcast
from nbaccel._operations import broadcast_object_list as broadcast_object_list
from nbaccel._operations import extract_model_from_parallel as extract_model_from_parallel
from nbaccel._operations import gather as gather
from nbaccel._operations import gather_object as gather_object
from nbaccel._operations import is_compiled_module as is_compiled_module
from nbaccel._operations import pad_across_processes as pad_across_processes
from nbaccel._operations import reduce as reduce
from nbaccel._operations import save as save
from nbaccel._operations import synchronize_rng_state as synchronize_rng_state
from nbaccel._operations import synchronize_rng_states as synchronize_rng_states
from nbaccel._operations import wait_for_everyone as wait_for_everyone
from nbaccel._runtime.nested import send_to_device as send_to_device
from nbaccel._runtime.rng import set_seed as set_seed
from nbaccel._strategies.deepspeed.plugin import DeepSpeedPlugin as DeepSpeedPlugin
from nbaccel._strategies.deepspeed.plugin import DummyOptim as DummyOptim
from nbaccel._strategies.deepspeed.plugin import DummyScheduler as DummyScheduler
from nbaccel._strategies.deepspeed.plugin import (
    get_active_deepspeed_plugin as get_active_deepspeed_plugin,
)
from nbaccel._strategies.fsdp.plugin import (
    FullyShardedDataParallelPlugin as FullyShardedDataParallelPlugin,
)
from nbaccel._tracking.registry import LoggerType as LoggerType
from nbaccel.utils.modeling import compute_module_sizes as compute_module_sizes
from nbaccel.utils.modeling import find_tied_parameters as find_tied_parameters
from nbaccel.utils.modeling import get_balanced_memory as get_balanced_memory
from nbaccel.utils.modeling import get_max_memory as get_max_memory
from nbaccel.utils.modeling import infer_auto_device_map as infer_auto_device_map
from nbaccel.utils.modeling import load_checkpoint_in_model as load_checkpoint_in_model
