# The public names. `__init__.py` reads these imports too, and makes each on first use.

from nbaccel._display.bar import tqdm as tqdm
from nbaccel._display.history import history as history
from nbaccel.accelerator import Accelerator as Accelerator
from nbaccel.big_modeling import cpu_offload as cpu_offload
from nbaccel.big_modeling import cpu_offload_with_hook as cpu_offload_with_hook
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
from nbaccel.magics import load_ipython_extension as load_ipython_extension
from nbaccel.magics import unload_ipython_extension as unload_ipython_extension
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
from nbaccel.utils import is_rich_available as is_rich_available
from nbaccel.utils import set_seed as set_seed
from nbaccel.utils import synchronize_rng_states as synchronize_rng_states

__version__: str
