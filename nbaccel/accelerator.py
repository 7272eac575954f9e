"""The object through which a training loop runs on any number of ranks."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from nbaccel._attendance import rendezvous
from nbaccel._config.mesh_shape import MeshShape
from nbaccel._data import metrics
from nbaccel._data.loader import identity
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine import arguments, joining, memory, options, profiling, seeding
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.options import GradientAccumulationPlugin, ProjectConfiguration
from nbaccel._engine.parallelism import MegatronLMPlugin, ParallelismConfig
from nbaccel._engine.prepared import PreparedRegistry
from nbaccel._engine.preparing import Preparer
from nbaccel._engine.process import Process
from nbaccel._engine.strategy import Context, Step
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import collectives, wrappers
from nbaccel._strategies import registry
from nbaccel.data_loader import skip_first_batches
from nbaccel.errors import ConfigError
from nbaccel.state import AcceleratorState

if TYPE_CHECKING:
    from nbaccel._checkpoint.checkpointer import Checkpointer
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
        deepspeed_plugins: A `DeepSpeedPlugin` for each name, as for a student and its teacher.
            `state.select_deepspeed_plugin(name)` chooses the one that `prepare` uses.
        step_scheduler_once_per_update: In a loader's loop, advance a prepared scheduler once for
            each update, and not once for each rank.
        restore_loader_position: If false, `load_state` leaves loaders as they are, as Accelerate's
            does. That suits a script that skips batches by hand or counts its epoch from its steps.
        parallelism_config: Tensor, pipeline and context parallelism, with FSDP and replication.
        megatron_lm_plugin: The same, under Megatron-LM's names.
        **unsupported: Accelerate's other arguments, which are refused by name.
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
        deepspeed_plugins: Any = None,
        step_scheduler_once_per_update: bool = False,
        restore_loader_position: bool | None = None,
        parallelism_config: ParallelismConfig | None = None,
        megatron_lm_plugin: MegatronLMPlugin | None = None,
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
        rendezvous.enrol(communicator)
        super().__init__(communicator, kind.distributed_type(communicator))
        self._handlers = arguments.for_ranks(self._handlers, self.num_processes)
        plugin = next((given[name] for name in arguments.PLUGINS if given[name] is not None), None)
        self._strategy = kind(
            Context(
                settings, communicator, self._handlers, plugin, dynamo_plugin, parallelism_config
            )
        )
        self._data = self._strategy.data
        self.gradient_state = Accumulation(self._strategy, accumulating)
        self.state = AcceleratorState._of(self._strategy, self.gradient_state)
        self._training = TrainingState(
            self._strategy, self.gradient_state, self.project_configuration
        )
        self._registry = PreparedRegistry(self._training)

        once = step_scheduler_once_per_update or self.split_batches
        self._preparer = Preparer(
            self._training,
            self._registry,
            self.dataloader_config,
            (1 if once else self._data.topology.world_size)
            if step_scheduler_with_optimizer
            else None,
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
    def _checkpointer(self) -> "Checkpointer":
        from nbaccel._checkpoint.checkpointer import Checkpointer

        return Checkpointer(self._training, self._registry)

    @functools.cached_property
    def _trackers(self) -> "Trackers":
        from nbaccel._tracking.hub import Trackers

        return Trackers(self.log_with, self.logging_dir)

    # Settings

    @property
    def mixed_precision(self) -> str:
        """The precision in force: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`."""
        return self._strategy.settings.mixed_precision

    @property
    def native_amp(self) -> bool:
        """Whether prepared models run under autocast. Assign `False` to turn that off."""
        precision = self._strategy.precision
        return precision.dtype is not None and precision.uses_autocast

    @native_amp.setter
    def native_amp(self, value: bool) -> None:
        self._strategy.precision.uses_autocast = value

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The loss scaler of `"fp16"`."""
        return self._training.scaler

    @property
    def gradient_accumulation_steps(self) -> int:
        """How many batches make one update under `accumulate`. It can be assigned."""
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"gradient_accumulation_steps={steps!r} is not 1 or more.")
        self.gradient_state.num_steps = steps

    @property
    def split_batches(self) -> bool:
        """Whether a loader's `batch_size` is that of all ranks together, not of each."""
        return self.dataloader_config.split_batches

    @property
    def dispatch_batches(self) -> bool | None:
        """Whether rank 0 reads the data for all ranks. `None`: for iterable datasets only."""
        return self.dataloader_config.dispatch_batches

    @property
    def use_seedable_sampler(self) -> bool:
        """Whether shuffling depends on nothing but `data_seed` and the epoch."""
        return self.dataloader_config.use_seedable_sampler

    @property
    def non_blocking(self) -> bool:
        """Whether loaders were asked not to wait for their copies to the device."""
        return self.dataloader_config.non_blocking

    @property
    def use_stateful_dataloader(self) -> bool:
        """That setting of `dataloader_config`. Prepared loaders have a `state_dict` either way."""
        return self.dataloader_config.use_stateful_dataloader

    @property
    def even_batches(self) -> bool:
        """Whether loaders pad an epoch, so that ranks take equally many steps. Assignable."""
        return self.dataloader_config.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    @property
    def project_dir(self) -> _Path | None:
        """The folder for logs and automatically named checkpoints, if one was given."""
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> _Path | None:
        """The folder that trackers write in. By default, `project_dir`."""
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        """The number of the next automatically named checkpoint."""
        return self.project_configuration.iteration

    @property
    def deepspeed_plugin(self) -> Any:
        """The `DeepSpeedPlugin` in force, or `None`."""
        return self.state.deepspeed_plugin

    @property
    def is_fsdp2(self) -> bool:
        """Whether FSDP is in force. It is always FSDP2, whatever `fsdp_version` says."""
        return self.state.is_fsdp2

    @property
    def multi_device(self) -> bool:
        """Whether several ranks have a GPU each, and train with DDP."""
        return self.distributed_type in options.MULTI_DEVICE

    @property
    def should_save_model(self) -> bool:
        """Whether this is the first rank of its machine."""
        return self.is_local_main_process

    @property
    def parallelism_config(self) -> ParallelismConfig | None:
        """The mesh in force, with each size filled in. `None` if none was asked for."""
        return self._strategy.parallelism_config

    @property
    def torch_device_mesh(self) -> Any:
        """The `DeviceMesh` of `parallelism_config`, or `None`. Every rank must make its first use.

        Its dimensions are `pp`, `dp_replicate`, `dp_shard`, `cp` and `tp`.
        """
        return self.state.device_mesh

    @property
    def _place(self) -> MeshShape:
        """Without a mesh, every rank is data parallel."""
        if (mesh := self._strategy.mesh) is not None:
            return mesh.place
        name = "dp_shard" if self._strategy.is_sharded else "dp_replicate"
        return MeshShape(0, 0, 0, 0, 0)._replace(**{name: self.process_index})

    @property
    def tensor_parallel_rank(self) -> int:
        """This rank's number among those that share its layers."""
        return self._place.tp

    @property
    def pipeline_parallel_rank(self) -> int:
        """The number of this rank's stage."""
        return self._place.pp

    @property
    def context_parallel_rank(self) -> int:
        """Which part of each sequence this rank takes."""
        return self._place.cp

    @property
    def data_parallel_rank(self) -> int:
        """This rank's number along `dp_replicate`, as in Accelerate."""
        return self._place.dp_replicate

    @property
    def data_parallel_shard_rank(self) -> int:
        """This rank's number along `dp_shard`."""
        return self._place.dp_shard

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Make models, optimizers, loaders and schedulers work across the ranks.

        Every rank must call it, with the same kinds of object in the same order. Preparing an
        object again gives the same result.

        Args:
            *args: Models, optimizers, `DataLoader`s and torch's learning-rate schedulers, in any
                order. Anything else comes back as it is.
            device_placement: For each of `args`, whether to move it (or a loader's batches) to
                `device`. `None` follows the accelerator's `device_placement`.

        Returns:
            The objects to train with, as a tuple in the order given. One object comes back bare.

        Example:
            >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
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
        """`prepare` for one model. Every rank must call it, unless with `evaluation_mode`.

        Args:
            model: The model.
            device_placement: Whether to move it to `device`. `None` follows the accelerator's.
            evaluation_mode: Give it only its device, precision and compilation. It is not sharded,
                and its gradients are not averaged over the ranks.

        Returns:
            The model to call in its place.

        Example:
            >>> teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        """
        if not evaluation_mode:
            return self.prepare(model, device_placement=[device_placement])
        place = self.device_placement if device_placement is None else device_placement
        return self._preparer.for_inference(model, place)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """`prepare` for one optimizer. Every rank must call it.

        Args:
            optimizer: The optimizer.
            device_placement: Has no effect: an optimizer's state follows its parameters.

        Returns:
            An optimizer whose `step` and `zero_grad` act only on the last batch of an update.
        """
        return self.prepare(optimizer, device_placement=[device_placement])

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """`prepare` for one scheduler, which need not be one of torch's. Every rank must call it.

        Args:
            scheduler: An object with a `step` method. To be checkpointed, it also needs
                `state_dict` and `load_state_dict`.

        Returns:
            A scheduler whose `step` keeps pace with the optimizer's updates.
        """
        return self._preparer.prepare([scheduler], [True], role="schedulers")[0]

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: None = None,
    ) -> Any:
        """`prepare` for one loader. Every rank must call it.

        Args:
            data_loader: A loader over the whole dataset.
            device_placement: Whether to move batches to `device`. `None` follows the accelerator's.
            slice_fn_for_dispatch: Not supported, and must be `None`.

        Returns:
            A loader that yields this rank's share of the batches.
        """
        if slice_fn_for_dispatch is not None:
            raise ConfigError("slice_fn_for_dispatch is not supported: ranks get whole batches.")
        return self.prepare(data_loader, device_placement=[device_placement])

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> Any:
        """The model as it was before `prepare`, with the trained weights.

        Any rank may call it alone. A sharded model stays sharded: see `get_state_dict`.

        Args:
            model: A prepared model. One that has no wrapper comes back as it is.
            keep_fp32_wrapper: Has no effect. The result never has mixed precision of its own: call
                it under `autocast`, or call the prepared one.
            keep_torch_compile: Keep the wrapper that your own `torch.compile` put around it.

        Returns:
            The model inside, which shares its parameters with the prepared one.
        """
        return wrappers.unwrap(model, keep_compiled=keep_torch_compile)

    def verify_device_map(self, model: nn.Module) -> bool:
        """Tell whether a model was placed part by part. Any rank may call it alone.

        Args:
            model: A model, prepared or not.

        Returns:
            Whether it, or a module in it, has a device map with more than one entry.
        """
        return any(len(getattr(each, "hf_device_map", None) or ()) > 1 for each in model.modules())

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A loader without its first batches. Every rank must skip equally many.

        Args:
            dataloader: A `DataLoader`, prepared or not.
            num_batches: How many to leave out of each pass. They count from the start of the epoch,
                so after `load_state` nothing is skipped twice.

        Returns:
            A new loader. Go back to `dataloader` for the next whole epoch.

        Example:
            >>> rest_of_epoch = accelerator.skip_first_batches(loader, 100)
        """
        return skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> list[None]:
        """Let go of everything prepared, and empty the device's cache. Every rank must call it.

        Memory is freed only once your own variables let go too. Objects that were given to
        `register_for_checkpointing` stay registered. `clear` is another name for this method.

        Args:
            *objects: The values of the variables that you will assign the result to.

        Returns:
            A list with one `None` for each of `objects`.

        Example:
            >>> model, optimizer = accelerator.free_memory(model, optimizer)
        """
        self._preparer.clear()
        return memory.release_memory(*objects)

    clear = free_memory

    # Steps

    def backward(
        self, loss: Tensor, *, weight: float | Tensor | None = None, **kwargs: Any
    ) -> None:
        """Backpropagate `loss`, scaled for mixed precision and accumulation.

        Every rank must call it, in place of `loss.backward()`.

        Args:
            loss: This rank's mean loss over one batch. Do not divide it by the accumulation steps.
            weight: How many tokens or samples `loss` is the mean of, if that varies. The gradient
                is then that of one mean over all ranks and all batches of the update. Give it for
                every batch of an update, or for none.
            **kwargs: Passed to `Tensor.backward`, such as `retain_graph=True`.

        Example:
            >>> accelerator.backward(loss, weight=(labels != -100).sum())
        """
        if not self._registry.is_settled:
            self._registry.settle()
        self.gradient_state.backward(loss, weight, **kwargs)

    def forward_backward(
        self,
        model: nn.Module,
        inputs: Any,
        target: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        weight: float | Tensor | None = None,
    ) -> Tensor:
        """Run a model on one batch, and backpropagate its loss. Every rank must call it.

        A pipeline can be trained only in this way. Under any other strategy it is
        `backward(loss_fn(model(inputs), target))`.

        Args:
            model: A prepared model.
            inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
            target: Whatever `loss_fn` needs beside the output, or `None`.
            loss_fn: Called as `loss_fn(output, target)`, it returns a mean. A pipeline calls it on
                the last stage for each microbatch, and weights the means by their rows.
            weight: As in `backward`.

        Returns:
            The batch's loss, detached. The ranks that share the batch get the same value.

        Example:
            >>> loss = accelerator.forward_backward(model, x, y, cross_entropy)
            >>> optimizer.step()
        """
        if not self._registry.is_settled:
            self._registry.settle()
        step = Step(*arguments.of_model(inputs), target, loss_fn, weight)
        backward = self.gradient_state.backward
        return self._strategy.forward_backward(self._as_prepared(model), step, backward)

    def maybe_context_parallel(
        self,
        buffers: Sequence[Tensor] | None = None,
        buffer_seq_dims: Sequence[int] | None = None,
        no_restore_buffers: Iterable[Tensor] | None = None,
    ) -> AbstractContextManager[None]:
        """Give this rank a part of each sequence in the block, if the mesh has a `cp_size`.

        Every rank must enter it. Make both the forward and the backward pass inside it.

        Args:
            buffers: The tensors that run along the sequence: inputs, labels, masks and positions.
                Each is cut in place, and is whole again afterwards.
            buffer_seq_dims: The dimension of the sequence in each.
            no_restore_buffers: Those of `buffers` that are to stay cut.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.maybe_context_parallel([tokens], [1]):
            ...     accelerator.backward(model(tokens, labels=tokens).loss)
        """
        given = (
            () if each is None else each for each in (buffers, buffer_seq_dims, no_restore_buffers)
        )
        return self._strategy.context_parallel(*map(list, given))  # type: ignore[arg-type]

    def accumulate(
        self, *models: nn.Module, last_batch: bool | None = None
    ) -> AbstractContextManager[None]:
        """Count the block as one batch. Optimizers and schedulers act only on an update's last.

        Every rank must enter it. An update ends after `gradient_accumulation_steps` batches and, by
        default, at a prepared loader's last batch. `sync_gradients` says when.

        Args:
            *models: The models that the block trains. Their gradients need not cross the ranks
                until the last batch.
            last_batch: Whether this block is its epoch's last, and so ends the update. By default
                the prepared loaders tell, with a warning if they turn out to have misled.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.accumulate(model):
            ...     accelerator.backward(loss_fn(model(x), y))
            ...     optimizer.step()
            ...     optimizer.zero_grad()
        """
        prepared = [self._as_prepared(model) for model in models]
        return self.gradient_state.accumulate(prepared, last_batch)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[object]:
        """Keep on this rank the gradients of the forward and backward passes in the block.

        Every rank must enter it for the same batches. `accumulate` does this by itself.

        Args:
            model: A prepared model.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.no_sync(model):
            ...     accelerator.backward(loss_fn(model(x), y))
        """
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
    def step(self) -> int:
        """How many batches `accumulate` has counted since a loader last ended.

        Assigning a multiple of `gradient_accumulation_steps` drops a half-finished update.
        """
        return self.gradient_state.step

    @step.setter
    def step(self, step: int) -> None:
        if step != self.step and step % self.gradient_accumulation_steps:
            raise ConfigError(
                f"accelerator.step={step} is in the middle of an update. Assign a multiple of "
                "gradient_accumulation_steps, or let load_state restore it."
            )
        if step != self.step and not self.sync_gradients:
            self.gradient_state.discard()
        self.gradient_state.step = step

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether fp16 overflow cancelled the last update of any optimizer."""
        return any(optimizer.step_was_skipped for optimizer in self._training.optimizers)

    def autocast(
        self, autocast_handler: options.AutocastKwargs | None = None
    ) -> AbstractContextManager[object]:
        """Use mixed precision in the block. A prepared model does so by itself.

        Any rank may enter it alone.

        Args:
            autocast_handler: Options for this block, in place of those in `kwargs_handlers`.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.autocast():
            ...     loss = perceptual_loss(model(x), y)
        """
        return self._strategy.precision.autocast(autocast_handler)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clip an update's gradients by their norm. Every rank must call it.

        Call it between `backward` and `optimizer.step()`. It undoes fp16's loss scale first. Before
        the last batch of an update it changes nothing.

        Args:
            parameters: The parameters whose gradients are measured and clipped together.
            max_norm: The largest norm that they may have.
            norm_type: The order of the norm, which may be `float("inf")`.

        Returns:
            The norm before clipping, as a tensor with one element.

        Example:
            >>> norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
        """
        return self.gradient_state.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        """Clip each element of an update's gradients. Every rank must call it.

        It undoes fp16's loss scale first. Before the last batch of an update it changes nothing.

        Args:
            parameters: The parameters whose gradients are clipped.
            clip_value: Elements are kept between `-clip_value` and `clip_value`.
        """
        self.gradient_state.clip_grad_value_(parameters, clip_value)

    def unscale_gradients(self, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> None:
        """Undo fp16's loss scale, so that gradients can be read or edited at their true size.

        Every rank must call it. It changes nothing before the last batch of an update, or when it
        is called again. Clipping and `optimizer.step()` do it by themselves.

        Args:
            optimizer: The optimizer, or several, whose gradients to unscale. By default all that
                were prepared.
        """
        chosen = self._training.optimizers if optimizer is None else optimizer
        listed = chosen if isinstance(chosen, Sequence) else [chosen]
        self.gradient_state.unscale(p for each in listed for p in wrappers.parameters_of(each))

    def join_uneven_inputs(
        self, joinables: Sequence[Any], even_batches: bool | None = None
    ) -> AbstractContextManager[None]:
        """Let the ranks take different numbers of steps in the block, under DDP.

        Every rank must enter it. At its end all ranks have the weights, optimizers and schedulers
        of the one that went on longest.

        Args:
            joinables: The prepared models that the block trains.
            even_batches: Overrides that setting of the prepared loaders in the block.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.join_uneven_inputs([model], even_batches=False):
            ...     for x, y in loader:
            ...         train_step(x, y)
        """
        prepared = [self._as_prepared(joinable) for joinable in joinables]
        return joining.uneven_inputs(self._training, prepared, self.dataloader_config, even_batches)

    def profile(
        self, profile_handler: options.ProfileKwargs | None = None
    ) -> AbstractContextManager[torch.profiler.profile]:
        """Run torch's profiler over the block. Any rank may enter it alone.

        Args:
            profile_handler: What to record, and where to write the trace. By default the
                `ProfileKwargs` in `kwargs_handlers`, if there is one.

        Returns:
            A context manager that gives the `torch.profiler.profile`.

        Example:
            >>> with accelerator.profile() as profiler:
            ...     model(x)
            >>> accelerator.print(profiler.key_averages().table())
        """
        chosen = profile_handler or options.find(self._handlers, options.ProfileKwargs)
        return profiling.profile(chosen, self.process_index)

    # Collectives

    def gather(self, tensor: Any, *, with_grad: bool = False) -> Any:
        """Join the ranks' tensors along the first dimension. Every rank must call it.

        To evaluate on a prepared loader, use `gather_for_metrics`, which drops its padding.

        Args:
            tensor: A tensor, array or number, or a nested list, tuple or dict of them. The first
                dimension may differ between ranks, and a scalar counts as one row.
            with_grad: Let gradients flow back to each rank's part, so that a loss which all compute
                from the result has the gradient of the unsplit batch.

        Returns:
            The same structure on every rank, each tensor holding the ranks' rows in rank order.

        Example:
            >>> accelerator.gather(torch.tensor([accelerator.process_index]))
            tensor([0, 1])
        """
        return collectives.gather(self._communicator, tensor, with_grad)

    def gather_for_metrics(
        self, input_data: Any, use_gather_object: bool = False, *, loader: Any = None
    ) -> Any:
        """`gather`, without the samples that pad a loader's last batch. It takes objects too.

        Every rank must call it: in the loader's loop for one batch, or after the loop for all of
        them. It warns if it cannot tell which entries are padding.

        Args:
            input_data: Tensors, arrays or lists with one entry for each sample, in any nesting.
            use_gather_object: Take every list for a list of samples, even a list of tensors.
            loader: The prepared loader that the values come from. By default it is told from their
                number of rows, with a warning if several loaders fit.

        Returns:
            The same structure, with each sample once and in the loader's order.

        Example:
            >>> for x, y in loader:
            ...     guesses, labels = accelerator.gather_for_metrics((model(x).argmax(1), y))
        """
        source = None if loader is None else identity(self._as_prepared(loader))
        self._strategy.require_whole_samples("gather_for_metrics()")
        return metrics.gather_for_metrics(self._data, input_data, use_gather_object, source)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Combine tensors across the ranks, element by element. Every rank must call it.

        Args:
            tensor: A tensor, array or number, or a nested list, tuple or dict of them, with the
                same shapes on every rank. It is not changed.
            reduction: `"sum"`, `"mean"`, `"max"` or `"min"`. `"none"` gives a copy of this rank's
                own.
            scale: A factor for the combined values.

        Returns:
            The same structure, with the same tensors on every rank.

        Example:
            >>> correct = accelerator.reduce((logits.argmax(1) == y).sum())
        """
        return collectives.reduce(self._communicator, tensor, reduction, scale)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
    ) -> Any:
        """Pad tensors to the largest size that any rank has. Every rank must call it.

        Args:
            tensor: A tensor, or a nested list, tuple or dict of tensors.
            dim: The dimension to pad. A tensor that lacks it is left as it is.
            pad_index: The value to pad with.
            pad_first: Pad at the start, not at the end.

        Returns:
            The same structure, with this rank's padded tensors.

        Example:
            >>> tokens = accelerator.gather(accelerator.pad_across_processes(tokens, dim=1))
        """
        return collectives.pad(self._communicator, tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every rank. Any rank may call it alone."""
        self._triggered = True

    def check_trigger(self) -> bool:
        """Ask whether any rank has called `set_trigger`. Every rank must call it.

        Returns:
            Whether one has since the last check. All ranks get the same answer.

        Example:
            >>> for x, y in loader:
            ...     if train_step(x, y).isnan():
            ...         accelerator.set_trigger()
            ...     if accelerator.check_trigger():
            ...         break
        """
        mine, self._triggered = self._triggered, False
        return any(self._communicator.exchange("check_trigger()", mine))

    # Checkpoints

    @overload
    def save_state(
        self,
        output_dir: _Path | None = None,
        safe_serialization: bool = True,
        *,
        blocking: Literal[False],
    ) -> Future[Path]: ...

    @overload
    def save_state(
        self, output_dir: _Path | None = None, safe_serialization: bool = True, **options: Any
    ) -> Path: ...

    def save_state(
        self,
        output_dir: _Path | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        **options: Any,
    ) -> Path | Future[Path]:
        """Save all that is needed to go on exactly. Call it on every rank, or on rank 0 alone.

        That is everything prepared or registered, the loss scaler, the random generators and a
        half-finished update. If it is cut short, the checkpoint that was there before still loads.
        Rank 0 alone cannot save the other ranks' random states, or a sharded model.

        Args:
            output_dir: The folder, which is the same on every rank. Leave it out if the
                `ProjectConfiguration` has `automatic_checkpoint_naming=True`.
            safe_serialization: Must be true: there is one format, and it holds any state.
            blocking: If false, the state is copied to host memory and a thread writes it. The next
                save, a load, and the end of the launch, cell or script wait for that.
            **options: None is supported, and each is refused by name.

        Returns:
            The folder that was written. With `blocking=False`, a `concurrent.futures.Future` whose
            `result()` gives it once the checkpoint is safe.

        Raises:
            CheckpointError: The checkpoint could not be written.

        Example:
            >>> accelerator.save_state("checkpoints/last")
        """
        return self._checkpointer.save_state(output_dir, safe_serialization, blocking, options)

    def load_state(
        self,
        input_dir: _Path | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Restore what `save_state` saved, loaders' positions included. Every rank must call it.

        First prepare and register what the saving run did, in the same order. The number of ranks
        may differ. It also reads Accelerate's checkpoints, unless they are sharded.

        Args:
            input_dir: The folder. With automatic naming, by default the latest checkpoint.
            load_kwargs: `{"weights_only": False}` also loads state that was saved by pickle, which
                runs code from the file.
            **options: `strict` and `assign`, as in a model's `load_state_dict`. `map_location` may
                be `"cpu"` or `"on_device"`, and has no effect.

        Raises:
            CheckpointError: The checkpoint is damaged, or does not fit what was prepared.

        Example:
            >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            >>> accelerator.load_state("checkpoints/last")
        """
        self._checkpointer.load_state(input_dir, load_kwargs, options)

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Include more objects in `save_state` and `load_state`.

        Every rank must call it, in the same order. Each rank gets its own state back.

        Args:
            *objects: Each has a `state_dict` and a `load_state_dict` method.

        Example:
            >>> accelerator.register_for_checkpointing(moving_average)
        """
        self._checkpointer.register_for_checkpointing(*objects)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Have `save_state` call a function before it writes. Every rank must register it.

        In a notebook, it replaces the hook of the same name that an earlier cell registered.

        Args:
            hook: Called on each rank that saves as `hook(models, weights, folder)`, with lists of
                the prepared models and of their state dicts. What it writes in `folder` becomes
                part of the checkpoint, and what it pops from `weights` is not saved.

        Returns:
            A handle whose `remove()` undoes this.
        """
        return self._checkpointer.save_hooks.add(hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Have `load_state` call a function before it loads. Every rank must register it.

        In a notebook, it replaces the hook of the same name that an earlier cell registered.

        Args:
            hook: Called on each rank as `hook(models, folder)`, with a list of the prepared models.
                It pops those that it loads by itself.

        Returns:
            A handle whose `remove()` undoes this.
        """
        return self._checkpointer.load_hooks.add(hook)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The whole state of a model. Under FSDP or ZeRO-3, every rank must call it.

        Args:
            model: A model, prepared or not.
            unwrap: Has no effect: the keys never have a wrapper's prefix.

        Returns:
            A state dict of whole tensors, which the unprepared model can load.
        """
        return self._strategy.full_state_dict(self._as_prepared(model))

    def save(self, obj: Any, f: _Path | BinaryIO, safe_serialization: bool = False) -> None:
        """Write an object to a file on rank 0, and do nothing on the other ranks.

        Rank 0 may call it alone, and the others do not wait for the file. With `save_on_each_node`,
        the first rank of each machine writes.

        Args:
            obj: What `torch.save` takes. For a sharded model, pass what `get_state_dict` returns.
            f: A path or an open binary file. A file that is replaced stays whole until the new one
                is.
            safe_serialization: Write safetensors, for which `obj` must be a dict of tensors.

        Example:
            >>> accelerator.save(accelerator.get_state_dict(model), "weights.pt")
        """
        self._checkpointer.save(obj, f, safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: _Path,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write a model's weights in the layout that `from_pretrained` opens.

        If the model is sharded, every rank must call it. Otherwise rank 0 writes, and the others do
        not wait for it. A Hugging Face model's config is written too.

        Args:
            model: A model, prepared or not.
            save_directory: The folder, which is made if need be.
            max_shard_size: Bytes, or text such as `"2GB"`. A larger model is split into several
                files with an index.
            safe_serialization: Write `model.safetensors`, not `pytorch_model.bin`.

        Example:
            >>> accelerator.save_model(model, "trained")
        """
        prepared = self._as_prepared(model)
        self._checkpointer.save_model(prepared, save_directory, max_shard_size, safe_serialization)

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
        """Start a run in each tracker of `log_with`, after finishing any earlier one.

        Call it on every rank. The built-in trackers start on rank 0 only, and no rank waits.

        Args:
            project_name: The name of the project, experiment or folder, as the tracker has it.
            config: Hyperparameters to record.
            init_kwargs: More arguments for each tracker, by its name.

        Example:
            >>> accelerator.init_trackers("mnist", {"lr": 1e-3}, {"wandb": {"tags": ["baseline"]}})
        """
        self._trackers.start(project_name, config, init_kwargs)

    def log(
        self,
        values: Mapping[str, Any],
        step: Any = None,
        log_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Send values to the notebook's live chart and to each tracker.

        Any rank may call it alone. The chart shows the mean of the ranks that log a name, and the
        built-in trackers record rank 0's values.

        Args:
            values: Values by name. Pass a tensor with one element as it is: it is read later, so
                that the loop does not wait for the device.
            step: The position on the x-axis. By default, one more than the last.
            log_kwargs: More arguments for each tracker's `log`, by the tracker's name.

        Example:
            >>> accelerator.log({"loss": loss}, step=step)
        """
        self._trackers.log(values, step, log_kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """Find a tracker that `init_trackers` has started. Any rank may call it alone.

        Args:
            name: Its name, such as `"wandb"`.
            unwrap: Give its library's own object, such as the `wandb.Run`.

        Returns:
            The tracker. On a rank where it does not write, a stand-in whose methods do nothing.
        """
        return self._trackers.get(name, unwrap)

    def end_training(self) -> None:
        """Finish the trackers' runs. Call it on every rank. The ranks can still work together."""
        self._trackers.finish()
