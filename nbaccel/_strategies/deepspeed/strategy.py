"""ZeRO: DeepSpeed's engine trains one model and its optimizer behind the usual loop."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._engine import models
from nbaccel._engine.options import DistributedType
from nbaccel._engine.precision import Precision
from nbaccel._engine.strategy import Context, Parts
from nbaccel._runtime import torch_compat, wrappers
from nbaccel._strategies import unsharding
from nbaccel._strategies.deepspeed import config, nvme, partitions
from nbaccel._strategies.deepspeed.optimizer import (
    ONE_OPTIMIZER,
    SelfStepping,
    ZeroOptimizer,
    as_local_rank,
)
from nbaccel._strategies.deepspeed.plugin import (
    DeepSpeedPlugin,
    DummyOptim,
    DummyScheduler,
    announce,
    by_name,
)
from nbaccel._strategies.sharding import Sharding, around_forward, has_statistics
from nbaccel.errors import ConfigError

# On flat partitions these would run, and compute something else.
_NEED_SHAPES = ("Adafactor", "Muon", "LBFGS", "SparseAdam")
_OF_TRAINING = ("optimizer", "scheduler", "train_batch_size", "train_micro_batch_size_per_gpu")
_LATER_ATTRIBUTES = ("ds_", "applied_pre_backward", "_original_parameters", "_external_params")


class _Precision(Precision):
    """DeepSpeed scales the loss by itself."""

    def skipped(self, optimizer: Optimizer) -> bool:
        return isinstance(optimizer, ZeroOptimizer) and optimizer.overflowed


class _ThroughEngine(models.Route):
    engine: Any
    optimizer: ZeroOptimizer | None = None

    def forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None:
            self.optimizer.before_forward()
        output = self.engine(*args, **kwargs)
        return self.cast(lambda: output)

    def attribute(self, name: str) -> Any:
        return self.model if name == "module" else getattr(self.engine, name)


class DeepSpeed(Sharding):
    name = "DeepSpeed"
    kind = DistributedType.DEEPSPEED

    def __init__(self, context: Context) -> None:
        self._given = by_name(context.plugin)
        self._configs, settings = config.begin_all(self._given, context.settings)
        self.plugins = {name: _in_force(self._given[name], c) for name, c in self._configs.items()}
        super().__init__(replace(context, settings=settings))
        self.precision = _Precision(settings.mixed_precision, self.device, context.handlers)
        self.precision.scaler = None
        self._optimizer: ZeroOptimizer | None = None
        self._library = self._import()
        self.select(next(iter(self.plugins)))

    def select(self, name: str) -> None:
        """Build and prepare models as the plugin of this `name` says, from now on."""
        self.plugin, self._config = self.plugins[name], self._configs[name]
        self._section = {**self.settings.deepspeed_config, **self._given[name].section()}
        self._announcement = None
        self.plugin.zero3_init_flag = self._config.stage == 3 and self._wants_early_shards()
        if self.plugin.zero3_init_flag:
            self._shard_while_building()

    def _import(self) -> Any:
        if find_spec("deepspeed") is None:
            raise ConfigError('DeepSpeed is not installed: pip install "nbaccel[deepspeed]"')
        if self.settings.mixed_precision == "fp16" and self.device.type == "cpu":
            raise ConfigError('DeepSpeed has no fp16 on the CPU. Use mixed_precision="bf16".')
        os.environ.setdefault("DS_ACCELERATOR", self.device.type)
        library = import_module("deepspeed")
        # On a CPU it would spend minutes compiling a shared-memory stand-in for gloo.
        library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        uses_files = any(each.on_nvme() for each in self._configs.values())
        if uses_files and not library.ops.__compatible_ops__.get("async_io"):
            raise ConfigError(
                "NVMe offload needs libaio and a C++ compiler: apt-get install libaio-dev g++"
            )
        return library

    def _wants_early_shards(self) -> bool:
        """As in Accelerate, `zero3_init_flag` is on by default: here, wherever it can help."""
        obstacle = None
        if find_spec("transformers") is None:
            obstacle = "needs transformers: pip install transformers"
        elif self.device.index not in (None, int(os.environ.get("LOCAL_RANK", "0"))):
            obstacle = "needs rank N on GPU N: use CUDA_VISIBLE_DEVICES, and no share_gpus."
        elif "zero_optimization.offload_param" in self._config.on_nvme():
            # DeepSpeed would empty the folder at each `from_pretrained`.
            obstacle = "is not supported with offload_param_device='nvme'."
        if (asked := self._section.get("zero3_init_flag")) is None:
            return not obstacle and self.communicator.topology.world_size > 1
        if asked and obstacle:
            raise ConfigError(f"zero3_init_flag {obstacle}")
        return bool(asked)

    def _shard_while_building(self) -> None:
        os.environ.setdefault("LOCAL_RANK", "0")
        self.world()
        self._library.init_distributed()
        early = self._without_training()
        config.size_batches(early, None, self.communicator.topology.world_size)
        config.size_buckets(early, None)
        self._announcement = announce(config.finish(early))

    def _without_training(self) -> config.Config:
        values = self._config.copy().values
        values.get("zero_optimization", {}).pop("offload_optimizer", None)
        return config.Config({k: v for k, v in values.items() if k not in _OF_TRAINING})

    def prepare(self, parts: Parts) -> Parts:
        trained = self._trained_model(parts)
        for index, model in enumerate(parts.models):
            if model is trained:
                parts.models[index] = self._train(model, parts)
            elif self._config.stage == 3:
                route, _ = self._start(model, self._without_training(), parts)
                parts.models[index] = models.routed(route)
            else:
                parts.models[index] = self.prepare_model(model, parts.place)
        if any(isinstance(scheduler, DummyScheduler) for scheduler in parts.schedulers):
            raise ConfigError("Prepare one DummyScheduler, in the same call as its optimizer.")
        return parts

    def _trained_model(self, parts: Parts) -> nn.Module | None:
        if not parts.optimizers:
            return None
        if len(parts.optimizers) > 1:
            raise ConfigError(ONE_OPTIMIZER)
        [optimizer] = parts.optimizers
        if (kind := type(optimizer).__name__) in _NEED_SHAPES:
            raise ConfigError(f"{kind} needs each weight's shape, which ZeRO flattens. Use FSDP.")
        wanted = {p for _, parameters in _groups(optimizer) for p in parameters}
        for model in parts.models:
            if wanted <= set(model.parameters()):
                return model
        raise ConfigError(
            "DeepSpeed needs the optimizer in the same call to prepare as one model that holds "
            "all of its parameters: `model, optimizer = accelerator.prepare(model, optimizer)`."
        )

    def _train(self, model: nn.Module, parts: Parts) -> nn.Module:
        [optimizer], scheduler = parts.optimizers, next(iter(parts.schedulers), None)
        chosen = self._config.copy()
        config.describe_training(chosen, optimizer, scheduler)
        groups, earlier = _groups(optimizer), None
        arguments = {"lr_scheduler": getattr(scheduler, "lr_scheduler_callable", None)}
        if "scheduler" in chosen.values:
            arguments["lr_scheduler"] = partial(self._scheduler, chosen)
        active = [options for options, own in groups if any(p.requires_grad for p in own)]
        if not active:
            raise ConfigError("DeepSpeed has nothing to train: the optimizer's weights are frozen.")
        if isinstance(optimizer, DummyOptim):
            arguments["model_parameters"] = active
        else:
            arguments["optimizer"] = optimizer
            earlier = optimizer.state_dict() if optimizer.state else None
        every = getattr(optimizer, "param_groups", [])
        before, every[:] = list(every), active
        try:
            route, layout = self._start(model, chosen, parts, **arguments)
        except BaseException:
            every[:] = before
            raise
        self.plugin.deepspeed_config = chosen.values
        if self._optimizer is not None:
            self._optimizer.is_replaced = True  # as when a cell is run again
        self._optimizer = parts.optimizers[0] = ZeroOptimizer(layout, groups, self.communicator)
        route.optimizer = self._optimizer
        if earlier is not None:
            self._optimizer.load_state_dict(earlier)
        if isinstance(scheduler, DummyScheduler):
            parts.schedulers[0] = SelfStepping(layout.engine.lr_scheduler)
        return models.routed(route)

    def _scheduler(self, chosen: config.Config, optimizer: Optimizer) -> Any:
        # DeepSpeed would build it on its own wrapper, which torch's schedulers refuse.
        name = str(chosen.get("scheduler.type"))
        for home in (self._library.runtime.lr_schedules, torch.optim.lr_scheduler):
            if isinstance(kind := getattr(home, name, None), type):
                return kind(optimizer, **chosen.get("scheduler.params", {}))
        raise ConfigError(f"Neither DeepSpeed nor torch has a scheduler of type {name!r}.")

    def _start(
        self, model: nn.Module, chosen: config.Config, parts: Parts, **arguments: Any
    ) -> tuple[_ThroughEngine, partitions.Layout]:
        me = self.communicator.topology
        config.size_batches(chosen, parts.batch_size, me.world_size)
        config.size_buckets(chosen, getattr(getattr(model, "config", None), "hidden_size", None))
        final = config.finish(chosen)
        if empty := next((name for name, p in model.named_parameters() if p.is_meta), None):
            raise ConfigError(f"{empty} is empty. Load the model first, or use zero3_init_flag.")
        self.refuse_quantized(model)
        tensors = (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))
        dtypes = {name: tensor.dtype for name, tensor in tensors}
        self.world()
        self.transform(model)
        with unsharding.reverted_on_return(model, _tidy), as_local_rank(self.device):
            if names := self._section.get("deepspeed_moe_layer_cls_names"):
                self._library.utils.set_z3_leaf_modules(model, names)
            if self.precision.dtype is not None:
                self.match_norms_to_weights(model)
                for norm in filter(has_statistics, model.modules()):
                    norm.to(self.precision.dtype)
            route = _ThroughEngine(model, self.precision)
            folders = nvme.own_folders(config.Config(final))
            route.engine = self._library.initialize(model=model, config=final, **arguments)[0]
            if self.precision.dtype is not None:
                # Inside the engine, which turns off any autocast that it finds around it.
                around_forward(model, self.precision.autocast)
            if chosen.stage == 3:
                around_forward(model, partial(as_local_rank, self.device))
            layout = partitions.Layout(route.engine, me.rank, folders)
            layout.take_over_loading(model)
            view = vars(model)["_nbaccel_state"] = partitions.ZeroModelState(model, layout, dtypes)
        for name, parameter in model.named_parameters():
            self.gatherer.register(parameter, partial(self._join, view, name))
        for name, buffer in model.named_buffers():
            buffer.data = self.communicator.broadcast(buffer)  # DeepSpeed shares only parameters.
            if buffer.dtype != dtypes[name]:
                wrappers.set_reducer(buffer, partial(_converted, buffer, dtypes[name]))
        return route, layout

    def _join(self, view: partitions.ZeroModelState, name: str, parameter: Tensor) -> Any:
        return self.unshard(view.value(name, parameter))

    def _training(self) -> ZeroOptimizer:
        if self._optimizer is None:
            raise ConfigError(
                "DeepSpeed has nothing to train yet: "
                "`model, optimizer = accelerator.prepare(model, optimizer)`."
            )
        return self._optimizer

    def backward(self, loss: Tensor, last: bool, **kwargs: Any) -> None:
        self._training().backward(loss, last, **kwargs)

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        self._training().scale(float(factor))

    def discard_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self._optimizer is not None:
            self._optimizer.give_up()

    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], max_norm: float, norm_type: float
    ) -> Tensor:
        optimizer = self._clipped(parameters)
        if float(norm_type) != 2:
            raise ConfigError(f"DeepSpeed clips by the 2-norm only, not by norm_type={norm_type}.")
        norm = optimizer.norm()
        if math.isfinite(value := float(norm)):
            optimizer.scale(min(1.0, max_norm / (value + 1e-6)))
        return norm.to(self.device)

    def clip_grad_value_(self, parameters: Sequence[Tensor], clip_value: float) -> None:
        self._clipped(parameters).clamp(clip_value)

    def _clipped(self, parameters: Iterable[Tensor]) -> ZeroOptimizer:
        optimizer = self._training()
        if not optimizer.trained <= set(parameters):
            raise ConfigError("DeepSpeed clips all gradients together. Pass model.parameters().")
        return optimizer

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        if parameters:
            warnings.warn(
                "This checkpoint is taken in the middle of an update, whose gradients so far "
                "DeepSpeed cannot save. To resume exactly, save when accelerator.sync_gradients.",
                stacklevel=1,
            )
        if self._optimizer is None or self.settings.mixed_precision != "fp16":
            return {}
        scaler = vars(self._optimizer.engine.optimizer.loss_scaler)
        return {key: value for key, value in scaler.items() if type(value) in (int, float)}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        if self._optimizer is not None and self.settings.mixed_precision == "fp16":
            vars(self._optimizer.engine.optimizer.loss_scaler).update(state)

    def clear(self) -> None:
        super().clear()
        self._optimizer = None


def _in_force(given: DeepSpeedPlugin, chosen: config.Config) -> DeepSpeedPlugin:
    plugin = replace(given, hf_ds_config=None, zero_stage=chosen.stage)
    plugin.hf_ds_config, plugin.deepspeed_config = given.hf_ds_config, chosen.values
    return plugin


def _groups(optimizer: Any) -> list[partitions.Group]:
    if not isinstance(optimizer, DummyOptim):
        return [(group, list(group["params"])) for group in optimizer.param_groups]
    if not all(isinstance(each, dict) for each in optimizer.params):
        optimizer.params = [{"params": optimizer.params}]
    for group in optimizer.params:
        group["params"] = list(group["params"])
    return [({**group}, list(group["params"])) for group in optimizer.params]


def _tidy(_module: nn.Module, copy: nn.Module) -> None:
    for name in [name for name in vars(copy) if name.startswith(_LATER_ATTRIBUTES)]:
        del vars(copy)[name]
    vars(copy)[torch_compat.PARAMETERS] = dict(dict.items(torch_compat.own_parameters(copy)))


def _converted(buffer: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return wrappers.reduce_to(buffer.to(dtype))
