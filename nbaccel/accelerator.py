"""The object through which a training loop runs on any number of ranks."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from nbaccel._data import metrics
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine import arguments, joining, memory, options, profiling, seeding
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.options import GradientAccumulationPlugin, ProjectConfiguration
from nbaccel._engine.prepared import PreparedRegistry
from nbaccel._engine.preparing import Preparer
from nbaccel._engine.process import Process
from nbaccel._engine.strategy import Context
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import collectives, wrappers
from nbaccel._strategies import registry
from nbaccel.data_loader import skip_first_batches
from nbaccel.errors import ConfigError
from nbaccel.state import AcceleratorState

if TYPE_CHECKING:
    from nbaccel._checkpoint.checkpointer import Keeper
    from nbaccel._tracking.hub import Trackers

__all__ = ["Accelerator"]

_Path = str | os.PathLike[str]


class Accelerator(Process):
    """Runs one training loop alone, on the ranks of a launcher, or under `torchrun`.

    ```python
    accelerator = Accelerator(mixed_precision="bf16")
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(loss_fn(model(x), y))
        optimizer.step()
    ```

    Build as many as you like, with any settings. An argument left at `None` comes from the
    launcher, the environment or the config file. One that is built in the kernel and used in a
    rank is built again there, from the same arguments.

    Args:
        device_placement: Whether `prepare` moves models and batches to `device`.
        split_batches: A loader's `batch_size` is that of all ranks together, not of each.
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        gradient_accumulation_steps: Batches in each update. See `accumulate`.
        cpu: Use the CPU even where there are accelerators.
        dataloader_config: How loaders are divided among the ranks.
        deepspeed_plugin: Train with DeepSpeed.
        fsdp_plugin: Shard models with FSDP.
        rng_types: Generators, such as `"torch"`, that take rank 0's state before each epoch.
            Shuffling agrees across ranks without this.
        log_with: The trackers that `log` writes to.
        project_dir: Where logs and automatically named checkpoints go.
        project_config: The same, in more detail.
        gradient_accumulation_plugin: Accumulation, in more detail.
        step_scheduler_with_optimizer: If false, a prepared scheduler advances once at every call.
        kwargs_handlers: Options for DDP, autocast, loss scaling, the process group and profiling.
        dynamo_backend: Compile models with this back end of `torch.compile`.
        dynamo_plugin: The same, in more detail.
        step_scheduler_once_per_update: In a loader's loop, advance a prepared scheduler once for
            each update, and not once for each rank.
    """

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = False,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        *,
        rng_types: Iterable[str] | None = None,
        log_with: Any = None,
        project_dir: _Path | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[object] | None = None,
        dynamo_backend: Any = None,
        dynamo_plugin: Any = None,
        step_scheduler_once_per_update: bool = False,
        **unsupported: Any,
    ) -> None:
        given = dict(locals())
        del given["self"], given["unsupported"], given["__class__"]
        arguments.refuse_others(unsupported, given)
        self._arguments = given
        self._handlers = arguments.handlers(kwargs_handlers)
        accumulating = arguments.typed(
            "gradient_accumulation_plugin", gradient_accumulation_plugin, GradientAccumulationPlugin
        )
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        self.log_with = log_with
        self.dataloader_config = arguments.loading(dataloader_config, split_batches)
        self.project_configuration = arguments.project(project_config, project_dir)
        self.rng_types = seeding.checked(rng_types or ["generator"])

        settings = arguments.settings(given, accumulating)
        kind = registry.choose(settings)
        group = options.find(self._handlers, options.InitProcessGroupKwargs)
        communicator = registry.connect(kind, settings, group)
        super().__init__(communicator, kind.distributed_type(communicator))
        self._handlers = arguments.for_ranks(self._handlers, self.num_processes)
        plugin = deepspeed_plugin if fsdp_plugin is None else fsdp_plugin
        self._strategy = kind(
            Context(settings, communicator, self._handlers, plugin, dynamo_plugin)
        )
        self.state = AcceleratorState._of(self._strategy)
        self.gradient_state = Accumulation(self._strategy, accumulating)
        self._run = TrainingState(self._strategy, self.gradient_state, self.project_configuration)
        self._registry = PreparedRegistry(self._run)

        once = step_scheduler_once_per_update or self.split_batches
        self._preparer = Preparer(
            self._run,
            self._registry,
            self.dataloader_config,
            (1 if once else self.num_processes) if step_scheduler_with_optimizer else None,
            functools.partial(seeding.synchronize, communicator, self.rng_types),
        )
        self._triggered = False
        if log_with:
            _ = self._trackers  # A tracker that cannot work is refused now.

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._arguments), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    def __repr__(self) -> str:
        return (
            f"<Accelerator: rank {self.process_index} of {self.num_processes} on {self.device}, "
            f"mixed_precision={self.mixed_precision!r}>"
        )

    @functools.cached_property
    def _keeper(self) -> "Keeper":
        from nbaccel._checkpoint.checkpointer import Keeper

        return Keeper(self._run, self._registry)

    @functools.cached_property
    def _trackers(self) -> "Trackers":
        from nbaccel._tracking.hub import Trackers

        return Trackers(self.log_with, self.logging_dir)

    # Settings

    @property
    def mixed_precision(self) -> str:
        return self._strategy.settings.mixed_precision

    @property
    def native_amp(self) -> bool:
        """Whether prepared models run under autocast."""
        return self._strategy.precision.dtype is not None

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The loss scaler of `"fp16"`."""
        return self._run.scaler

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"gradient_accumulation_steps={steps!r} is not 1 or more.")
        self.gradient_state.num_steps = steps

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def dispatch_batches(self) -> bool | None:
        return self.dataloader_config.dispatch_batches

    @property
    def use_seedable_sampler(self) -> bool:
        return self.dataloader_config.use_seedable_sampler

    @property
    def non_blocking(self) -> bool:
        return self.dataloader_config.non_blocking

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    @property
    def project_dir(self) -> _Path | None:
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> _Path | None:
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        """The number of the next automatically named checkpoint."""
        return self.project_configuration.iteration

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Make models, optimizers, loaders and schedulers work across the ranks.

        They come back in the order given, and anything else comes back as it is. Preparing an
        object again gives the same result. `device_placement` has one entry for each argument.
        """
        chosen = [None] * len(args) if device_placement is None else device_placement
        if not isinstance(chosen, Sequence) or len(chosen) != len(args):
            raise ConfigError(f"device_placement needs a list of {len(args)}: one per argument.")
        placements = [self.device_placement if each is None else each for each in chosen]
        prepared = self._preparer.prepare(args, placements)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """`prepare` for one model. With `evaluation_mode`, only its device and precision."""
        if not evaluation_mode:
            return self.prepare(model, device_placement=[device_placement])
        place = self.device_placement if device_placement is None else device_placement
        return self._preparer.for_inference(model, place)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """`prepare` for one optimizer."""
        return self.prepare(optimizer, device_placement=[device_placement])

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """`prepare` for one scheduler, which need not be one of torch's."""
        return self._preparer.prepare([scheduler], [True], role="schedulers")[0]

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: None = None,
    ) -> Any:
        """`prepare` for one loader."""
        if slice_fn_for_dispatch is not None:
            raise ConfigError("slice_fn_for_dispatch is not supported: ranks get whole batches.")
        return self.prepare(data_loader, device_placement=[device_placement])

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> Any:
        """The model as it was before `prepare`, with the trained weights.

        It never has mixed precision of its own: call it under `autocast`, or call the prepared one.
        """
        return wrappers.unwrap(model, keep_compiled=keep_torch_compile)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """`dataloader` without its first batches. After `load_state`, it does not skip twice."""
        return skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> list[None]:
        """Let go of everything prepared. Returns a `None` to assign to each of `objects`."""
        self._preparer.clear()
        return memory.release_memory(*objects)

    clear = free_memory

    # Steps

    def backward(
        self, loss: Tensor, *, weight: float | Tensor | None = None, **kwargs: Any
    ) -> None:
        """Backpropagate `loss`, scaled for mixed precision and accumulation.

        If `loss` is a mean over a varying number of tokens or samples, give that as `weight`.
        The gradient is then that of one mean over all ranks and all batches of the update.

        ```python
        accelerator.backward(loss, weight=(labels != -100).sum())
        ```
        """
        if not self._registry.is_settled:
            self._registry.settle()
        self.gradient_state.backward(loss, weight, **kwargs)

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        """Count the block as one batch. Optimizers and schedulers act only on an update's last.

        ```python
        with accelerator.accumulate(model):
            accelerator.backward(loss_fn(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        ```
        """
        return self.gradient_state.accumulate([self._as_prepared(model) for model in models])

    def no_sync(self, model: nn.Module) -> AbstractContextManager[object]:
        """Keep on this rank the gradients of the forward and backward passes in the block."""
        return self._strategy.no_sync(self._as_prepared(model))

    def _as_prepared(self, model: Any) -> Any:
        prepared = self._preparer.prepared(model)
        return model if prepared is None else prepared

    @property
    def sync_gradients(self) -> bool:
        """Whether the present batch is the last of its update."""
        return self.gradient_state.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether fp16 overflow cancelled the last update of any optimizer."""
        return any(optimizer.step_was_skipped for optimizer in self._run.optimizers)

    def autocast(
        self, autocast_handler: options.AutocastKwargs | None = None
    ) -> AbstractContextManager[object]:
        """Use mixed precision in the block. A prepared model does so by itself."""
        return self._strategy.precision.autocast(autocast_handler)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clip an update's gradients by their norm, and return the norm that they had.

        Before the last batch of an update it changes nothing.
        """
        return self.gradient_state.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        """Clip each element of an update's gradients. Before its last batch it changes nothing."""
        self.gradient_state.clip_grad_value_(parameters, clip_value)

    def unscale_gradients(self, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> None:
        """Give an update's gradients their true size, for `optimizer` or for all."""
        chosen = self._run.optimizers if optimizer is None else optimizer
        groups = (
            g
            for o in (chosen if isinstance(chosen, Sequence) else [chosen])
            for g in o.param_groups
        )
        self.gradient_state.unscale(p for group in groups for p in group["params"])

    def join_uneven_inputs(
        self, joinables: Sequence[Any], even_batches: bool | None = None
    ) -> AbstractContextManager[None]:
        """Let the ranks take different numbers of steps with the models in `joinables`.

        `even_batches` overrides that setting of the prepared loaders in the block. At its end all
        ranks have the weights, optimizers and schedulers of the one that went on longest.
        """
        prepared = [self._as_prepared(joinable) for joinable in joinables]
        return joining.uneven_inputs(self._run, prepared, self.dataloader_config, even_batches)

    def profile(
        self, profile_handler: options.ProfileKwargs | None = None
    ) -> AbstractContextManager[torch.profiler.profile]:
        """Run torch's profiler over the block."""
        chosen = profile_handler or options.find(self._handlers, options.ProfileKwargs)
        return profiling.profile(chosen, self.process_index)

    # Collectives

    def gather(self, tensor: Any, *, with_grad: bool = False) -> Any:
        """Every rank's tensors or numbers, in any nesting, joined along the first dimension.

        That dimension may differ between ranks. With `with_grad`, gradients flow back to each
        part, so a loss that all compute from the result has the gradient of the unsplit batch.
        """
        return collectives.gather(self._communicator, tensor, with_grad)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without the samples that pad a loader's last batch. It takes objects too.

        With `use_gather_object`, every list counts as a list of samples, even a list of tensors.
        """
        return metrics.gather_for_metrics(self._communicator, input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The ranks' `"sum"`, `"mean"`, `"max"` or `"min"` of each tensor, times `scale`."""
        return collectives.reduce(self._communicator, tensor, reduction, scale)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
    ) -> Any:
        """Each tensor, padded along `dim` to the largest size that any rank has."""
        return collectives.pad(self._communicator, tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every rank, as for stopping early."""
        self._triggered = True

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check. Every rank calls this."""
        mine, self._triggered = self._triggered, False
        return any(self._communicator.exchange("check_trigger()", mine))

    # Checkpoints

    def save_state(
        self, output_dir: _Path | None = None, safe_serialization: bool = True, **options: Any
    ) -> Path:
        """Save all that is needed to go on exactly, and return the folder. Every rank calls this.

        If it is cut short, the checkpoint that was there before still loads.
        """
        return self._keeper.save_state(output_dir, safe_serialization, **options)

    def load_state(
        self,
        input_dir: _Path | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Restore what `save_state` saved, loaders' positions included. Every rank calls this.

        With automatic naming and no `input_dir`, it takes the latest checkpoint.
        """
        self._keeper.load_state(input_dir, load_kwargs, **options)

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Save and load `objects` too, through their `state_dict` and `load_state_dict`."""
        self._keeper.register_for_checkpointing(*objects)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, weights, folder)` in `save_state`. It may pop what it saves."""
        return self._keeper.register_save_state_pre_hook(hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, folder)` in `load_state`. It may pop models that it loads."""
        return self._keeper.register_load_state_pre_hook(hook)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The whole state of `model` under its own keys. If sharded, every rank calls this."""
        return self._keeper.get_state_dict(self._as_prepared(model), unwrap)

    def save(self, obj: Any, f: _Path | BinaryIO, safe_serialization: bool = False) -> None:
        """`torch.save`, or safetensors, on rank 0 only."""
        self._keeper.save(obj, f, safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: _Path,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write `model.safetensors`, or shards and their index, as `from_pretrained` opens them."""
        prepared = self._as_prepared(model)
        self._keeper.save_model(prepared, save_directory, max_shard_size, safe_serialization)

    # Tracking

    @property
    def trackers(self) -> list[Any]:
        """The started trackers that write on this rank."""
        return self._trackers.active

    def init_trackers(
        self,
        project_name: str,
        config: Mapping[str, Any] | None = None,
        init_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Start a run in each tracker of `log_with`. `init_kwargs` is keyed by tracker."""
        self._trackers.start(project_name, config, init_kwargs)

    def log(
        self,
        values: Mapping[str, Any],
        step: Any = None,
        log_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Send `values` to the notebook's live chart and to each tracker."""
        self._trackers.log(values, step, log_kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """The tracker called `name`, or with `unwrap` its library's own object."""
        return self._trackers.get(name, unwrap)

    def end_training(self) -> None:
        """Finish the trackers' runs. The ranks can still work together afterwards."""
        self._trackers.finish()
