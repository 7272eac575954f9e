"""Each rank keeps a part of every weight, and a block is whole only while it computes.

Gradients are reduced after every batch, even within a window of accumulation: keeping them back
would give each rank a whole copy.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from nbaccel._engine import models
from nbaccel._engine.options import DistributedType
from nbaccel._engine.precision import Precision
from nbaccel._engine.strategy import Context
from nbaccel._runtime import nested, recovery, torch_compat, wrappers
from nbaccel._strategies import shards, unsharding
from nbaccel._strategies.fsdp import activations, blocks, filling, plugin, quantized
from nbaccel._strategies.sharding import Sharding, around_forward, has_statistics, load_in_place
from nbaccel._strategies.shards import Stored, is_dtensor, local
from nbaccel.errors import ConfigError


class _Precision(Precision):
    def unscale(self, optimizer: Optimizer) -> None:
        with implicit_replication():  # so that a fused operation takes sharded and whole alike
            super().unscale(optimizer)


class FullySharded(Sharding):
    name = "FSDP"
    kind = DistributedType.FSDP

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.precision = _Precision(self.settings.mixed_precision, self.device, context.handlers)
        self.plugin = context.plugin or plugin.FullyShardedDataParallelPlugin(fsdp_version=2)
        self._options = self._read_options()
        self._units: list[Any] = []
        self._whole: set[Tensor] = set()

    def _read_options(self) -> plugin.Options:
        me, config = self.communicator.topology, self.settings.fsdp_config
        return plugin.options(self.plugin, config, me.world_size, me.local_world_size)

    @cached_property
    def _mesh(self) -> DeviceMesh:
        group, size = self.world(), self._options.shard_size
        if size == group.size():
            mesh = DeviceMesh.from_group(group, self.device.type)
        else:
            shape, names = (group.size() // size, size), ("replicate", "shard")
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        recovery.cannot_regroup(mesh, self.name)  # Every shard refers to it.
        return mesh

    def prepare_model(self, model: nn.Module, place: bool) -> nn.Module:
        if not any(map(is_dtensor, model.parameters())):
            self._shard(model)
        elif not isinstance(model, FSDPModule):
            raise ConfigError(
                f"A part of this {type(model).__name__} is sharded already. Prepare the outermost "
                "model once, after wrapping it (with peft, say) and tying its weights."
            )
        for parameter in filter(is_dtensor, model.parameters()):
            self.gatherer.register(parameter, self.unshard)
        self._watch(model)
        return models.with_precision(model, self.precision)

    def track(self, prepared: Sequence[nn.Module]) -> None:
        self._units, self._whole = [], set()
        for model in prepared:
            self._watch(wrappers.plain(model))

    def _watch(self, model: nn.Module) -> None:
        self._units += [module for module in model.modules() if isinstance(module, FSDPModule)]
        # A block that is gathered shows ordinary parameters too, which no optimizer holds.
        self._whole.update(p for p in model.parameters() if not is_dtensor(p))

    def _shard(self, model: nn.Module) -> None:
        options = self._options = self._read_options()  # peft's recipes edit the plugin late.
        chosen = blocks.choose(model, options.wrapping)
        blocks.whole_parameters(model, options.ignored)  # A mistake is found before any change.
        quantized.check(model, self.device)
        quantized.take_apart(model, self.device)
        filler = self._filler(model)
        is_native = options.recompute and activations.recompute_natively(model)
        self.transform(model)
        with unsharding.reverted_on_return(model, _tidy):
            quantized.assemble_for_each_call(model)
            if options.recompute and not is_native:
                activations.recompute(chosen)
            if options.offload_activations:
                activations.offload(model, self.device)
            if self._casts:
                self.match_norms_to_weights(model)
            if self._casts and self.precision.dtype is not None:
                around_forward(model, self.precision.autocast)  # for calls after `unwrap_model`
            norms = [m for m in model.modules() if self._casts and has_statistics(m)]
            for block in (*blocks.separable(model, [*chosen, *norms]), model):
                filler.bring(block)
                whole = set(blocks.whole_parameters(model, options.ignored))
                self._shard_block(block, whole, block in norms, filler)
            is_offloaded = isinstance(self._offload, CPUOffloadPolicy)
            filler.allocate(torch.device("cpu") if is_offloaded else self.device)
            vars(model)["_nbaccel_load"] = partial(load_in_place, model, Stored.copy_to)
            self._finish(model, filler)
        if not chosen and options.wrapping.policy != "NO_WRAP" and self._is_large(model):
            warnings.warn(
                f"FSDP found no blocks in this {type(model).__name__}, so all of it is gathered "
                "at once. Name their class in transformer_cls_names_to_wrap.",
                stacklevel=1,
            )

    def _filler(self, model: nn.Module) -> filling.Filler:
        return filling.Filler(model, self.communicator, self._options.initialise)

    def _shard_block(
        self, block: nn.Module, whole: set[nn.Parameter], is_norm: bool, filler: filling.Filler
    ) -> None:
        block.register_forward_hook(_without_views)
        fully_shard(
            block,
            mesh=self._mesh,
            reshard_after_forward=self._options.reshard,
            mp_policy=MixedPrecisionPolicy() if is_norm else self._policy,
            offload_policy=self._offload,
            ignored_params=whole,
        )
        if self.device.type == "cpu" or self._mesh.size() == 1:
            # Asked for a mean, torch 2.8's gloo gives the sum, and NCCL errs on one rank.
            cast(FSDPModule, block).set_force_sum_reduction_for_comms(True)

    def _finish(self, model: nn.Module, filler: filling.Filler) -> None:
        if hasattr(model, "generate"):
            # peft's goes straight to the model inside, past the root's hooks.
            register_fsdp_forward_method(model, "generate")

    def _is_large(self, model: nn.Module) -> bool:
        size = sum(parameter.numel() for parameter in model.parameters())
        return size > self._options.wrapping.min_parameters

    @property
    def _policy(self) -> MixedPrecisionPolicy:
        given, dtype = self._options.precision, self.precision.dtype
        if given is None:
            given = {"param_dtype": dtype, "reduce_dtype": dtype and torch.float32}
        with self.precision.autocast():
            # Autocast narrows only what meets a weight. FSDP would round labels and timesteps too.
            inputs = {"cast_forward_inputs": not torch.is_autocast_enabled(self.device.type)}
        return MixedPrecisionPolicy(**{**inputs, **given})

    @property
    def _casts(self) -> bool:
        return self._policy.param_dtype not in (None, torch.float32)

    @property
    def _offload(self) -> OffloadPolicy:
        given = self._options.offload
        if isinstance(given, OffloadPolicy):
            return given
        return CPUOffloadPolicy(pin_memory=self.device.type != "cpu") if given else OffloadPolicy()

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        for gradient in _gradients(parameters):
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)

    def finish_gradients(self, optimizer: Optimizer) -> None:
        for unit in self._units:
            unit.reshard()  # One that an evaluation left whole would miss the update.
        ranks = self.communicator.topology.world_size
        for parameter in wrappers.parameters_of(optimizer):
            if is_dtensor(parameter):
                shard_state(optimizer.state.get(parameter, {}), parameter)
            elif parameter in self._whole and parameter.grad is not None:
                parameter.grad = self.communicator.all_reduce(parameter.grad) / ranks

    @torch.no_grad()
    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], max_norm: float, norm_type: float
    ) -> Tensor:
        order = float(norm_type)
        counted = [g for g in _gradients(filter(self._is_counted_here, parameters)) if g.numel()]
        mine = torch.nn.utils.get_total_norm(counted, order).to(self.device, torch.float32)
        norm: Tensor = torch.linalg.vector_norm(self.communicator.all_gather(mine), order)
        if max_norm != math.inf:
            self.scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _is_counted_here(self, parameter: Tensor) -> bool:
        if is_dtensor(parameter):
            return not shards.of_dtensor(parameter).is_replica
        return self.communicator.topology.rank == 0

    def clip_grad_value_(self, parameters: Sequence[Tensor], clip_value: float) -> None:
        for gradient in _gradients(parameters):
            gradient.clamp_(-clip_value, clip_value)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        with implicit_replication():  # as in `unscale`
            return super().step(optimizer, closure)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        whole = super().full_state_dict(model)
        quantized.assemble_in_state(wrappers.plain(model), whole)
        return whole

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        return {"gradients": [None if p.grad is None else local(p.grad) for p in parameters]}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        for parameter, gradient in zip(parameters, state["gradients"], strict=True):
            parameter.grad = None if gradient is None else torch.zeros_like(parameter)
            if parameter.grad is not None:
                local(parameter.grad).copy_(gradient)


def _gradients(parameters: Any) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def shard_state(moments: dict[str, Any], parameter: Tensor) -> None:
    """An optimizer may have whole state from before `prepare`: Adagrad always has."""
    for key, value in moments.items():
        if type(value) is Tensor and value.shape == parameter.shape:
            moments[key] = Stored.of(value).like(parameter)


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP hangs its backward hook on a block's output, and a view loses it if changed in place."""

    def own(leaf: Any) -> Any:
        is_view = isinstance(leaf, Tensor) and leaf.requires_grad and torch_compat.is_view(leaf)
        return leaf.clone() if is_view else leaf

    return nested.apply(own, output)


def _tidy(module: nn.Module, copy: nn.Module) -> None:
    if isinstance(module, FSDPModule):
        module.reshard()
    quantized.assemble_in_copy(copy)
