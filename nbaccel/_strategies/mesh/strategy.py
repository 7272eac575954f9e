"""FSDP, over a model that is first split into stages and divided by a tensor-parallel plan."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from nbaccel._bigmodel.weights import list_weights
from nbaccel._data.feeding import Feed
from nbaccel._engine import compile, models
from nbaccel._engine.mesh import Mesh
from nbaccel._engine.parallelism import ParallelismConfig
from nbaccel._engine.strategy import Context, Parts, Step
from nbaccel._runtime import recovery, wrappers
from nbaccel._strategies import unsharding
from nbaccel._strategies.absent import Absent
from nbaccel._strategies.fsdp import filling, plugin, quantized
from nbaccel._strategies.fsdp.strategy import FullySharded, shard_state
from nbaccel._strategies.mesh import batches, optimizers, state, tensor
from nbaccel._strategies.mesh import model as on_mesh
from nbaccel._strategies.mesh.context import Sequences
from nbaccel._strategies.shards import Shards, is_dtensor, local
from nbaccel.errors import ConfigError

_sequences: weakref.WeakKeyDictionary[Any, Sequences] = weakref.WeakKeyDictionary()
"""By group: a model goes on dividing its sequences under a later `Accelerator`."""


class MeshParallel(FullySharded):
    name = "a mesh"
    mesh: Mesh
    parallelism_config: ParallelismConfig

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mesh = self.mesh
        if self.settings.mixed_precision == "fp8" and mesh.shape.tp > 1:
            raise ConfigError('mixed_precision="fp8" cannot be combined with tp_size.')
        self.precision = optimizers.MeshPrecision(context)
        # All groups are made now, while every rank is here.
        recovery.cannot_regroup(mesh.device_mesh, self.name)
        _ = mesh.of_weights
        mesh.model_copy()
        self.data, *_ = map(mesh.along, ("dp", "dp_cp", "tp", "pp"))
        self._sequences = None
        if mesh.shape.cp > 1:
            group = mesh.device_mesh["cp"].get_group()
            self._sequences = _sequences.setdefault(group, Sequences(group))
        self._models: list[on_mesh.OnMesh] = []
        self._stages: dict[Tensor, state.Stages] = {}
        self._counted: dict[Tensor, bool] = {}
        self._optimizers: list[weakref.ref[state.MeshOptimizerState]] = []

    def _read_options(self) -> plugin.Options:
        given = self.plugin.completed(self.settings.fsdp_config)
        named = given["sharding_strategy"], given["reshard_after_forward"]
        if given["shard_size"] is not None or "NO_SHARD" in named:
            raise ConfigError(
                "On a mesh, dp_shard_size says how many ranks share a copy. Leave shard_size and "
                "NO_SHARD out of the FSDP plugin."
            )
        options = super()._read_options()
        # Or a stage would be gathered twice for every microbatch.
        keeps_stage = self.mesh.shape.pp > 1 and named == (None, None)
        return dataclasses.replace(options, reshard=options.reshard and not keeps_stage)

    @property
    def _uses_fsdp(self) -> bool:
        options, shape = self._options, self.mesh.shape
        return shape.dp * shape.cp > 1 or bool(options.offload) or options.precision is not None

    @property
    def _policy(self) -> MixedPrecisionPolicy:
        return super()._policy if self._uses_fsdp else MixedPrecisionPolicy()

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        replicates = self.mesh.shape.dp_replicate > 1
        return self.mesh.of_weights[("dp_replicate", "dp_shard") if replicates else "dp_shard"]

    # Preparing

    def prepare(self, parts: Parts) -> Parts:
        if any(isinstance(optimizer, LBFGS) for optimizer in parts.optimizers):
            raise ConfigError("LBFGS needs all weights on one rank, so it cannot run on a mesh.")
        parts = super().prepare(parts)
        for optimizer in parts.optimizers:
            own = state.MeshOptimizerState(optimizer, self._stages_of, self.mesh)
            vars(optimizer)["_nbaccel_state"] = own
            self._optimizers.append(weakref.ref(own))
            fetch = self.gatherer.offer(own.whole)
            wrappers.set_reducer(optimizer, functools.partial(_whole_optimizer, optimizer, fetch))
        return parts

    def prepare_model(self, model: nn.Module, place: bool) -> nn.Module:
        if (done := on_mesh.of(model)) is None:
            if wrappers.plain(model) is not model:
                raise ConfigError(
                    "A mesh takes the model itself, without DDP or torch.compile around it. To "
                    "compile it, pass dynamo_backend to Accelerator."
                )
            if any(map(on_mesh.of, model.modules())):
                raise ConfigError(
                    "A part of this model is on a mesh already. Prepare it as a whole."
                )
            if self.mesh.shape.tp * self.mesh.shape.pp > 1 and (found := quantized.weights(model)):
                raise ConfigError(
                    f"{found[0].name} is quantised, which tp_size and pp_size do not support. "
                    "Shard it with dp_shard_size."
                )
            tensor.take_over_from_transformers(model, self.mesh.shape.tp)
            self._shard(model)
            done = vars(model)[on_mesh.ATTRIBUTE]
        if done.mesh.shape != self.mesh.shape:
            raise ConfigError(
                f"This model is on a mesh with {done.mesh.shape} already. Build it anew."
            )
        for weight, stages in done.weights:
            if isinstance(state.as_shards(weight, stages, self.mesh), Shards):
                self.gatherer.register(weight, functools.partial(self._joined, stages))
        self._watch(model)
        return models.with_precision(model, self.precision)

    def _joined(self, stages: state.Stages, weight: Tensor) -> Tensor:
        return self.unshard(state.as_shards(weight, stages, self.mesh))  # type: ignore[no-any-return]

    def transform(self, model: nn.Module) -> nn.Module:
        if self.mesh.shape.pp > 1:  # A stage ends in the middle of the model's `forward`.
            by_block = self.context.dynamo_plugin or compile.TorchDynamoPlugin()
            by_block = dataclasses.replace(by_block, use_regional_compilation=True)
            self.context = dataclasses.replace(self.context, dynamo_plugin=by_block)
        return super().transform(model)

    def _filler(self, model: nn.Module) -> filling.Filler:
        return on_mesh.Divider(model, self.mesh, self.parallelism_config, self._options)

    def _shard_block(
        self, block: nn.Module, whole: set[nn.Parameter], is_norm: bool, filler: Any
    ) -> None:
        is_here = block is filler.model or filler.elsewhere.isdisjoint(block.modules())
        if self._uses_fsdp and is_here:
            absent = {p for p in block.parameters() if isinstance(p, Absent)}
            super()._shard_block(block, whole | absent, is_norm, filler)

    def _finish(self, model: nn.Module, filler: Any) -> None:
        if isinstance(model, FSDPModule) and self.mesh.shape.pp == 1:
            super()._finish(model, filler)
        stages = {name: filler.stages_of(w) for w in list_weights(model) for name in w.names}
        vars(model)["_nbaccel_state"] = state.MeshModelState(model, stages, self.mesh)
        vars(model)[on_mesh.ATTRIBUTE] = on_mesh.OnMesh(
            model, filler, self._options, self._sequences
        )

    def _is_large(self, model: nn.Module) -> bool:
        return self._uses_fsdp and super()._is_large(model)

    def track(self, prepared: Sequence[nn.Module]) -> None:
        self._models, self._stages, self._counted = [], {}, {}
        super().track(prepared)

    def _watch(self, model: nn.Module) -> None:
        if (found := on_mesh.of(model)) is not None and found not in self._models:
            self._models.append(found)
            self._stages.update(found.weights)
            self._units += [module for module in model.modules() if isinstance(module, FSDPModule)]

    def _stages_of(self, parameter: Tensor) -> state.Stages:
        return self._stages.get(parameter) or tuple(range(self.mesh.shape.pp))

    # Batches

    def for_loader(self, loader: DataLoader[Any], feed: Feed) -> Feed:
        if self.mesh.shape.dp == self.communicator.topology.world_size:
            return feed
        batches.require_divided_by_copy(loader, self.mesh)
        return lambda loaded: feed(batches.of_first_rank(loaded, self.mesh))

    def context_parallel(
        self, buffers: Sequence[Tensor], dims: Sequence[int], kept: Sequence[Tensor]
    ) -> AbstractContextManager[None]:
        return self._sequences.divided(buffers, dims, kept) if self._sequences else nullcontext()

    def require_whole_samples(self, call: str) -> None:
        if self._sequences and self._sequences.is_divided:
            raise ConfigError(
                f"{call} takes whole samples, and inside maybe_context_parallel() a rank has a "
                "part of each. Evaluate outside it, or add up sums and counts with reduce()."
            )

    # Steps

    def forward_backward(
        self, model: nn.Module, step: Step, backward: Callable[..., None]
    ) -> Tensor:
        found = on_mesh.of(wrappers.plain(model))
        if found is None or not found.pipeline:
            return self._over_the_sequence(super().forward_backward(model, step, backward), step)
        if not torch.is_grad_enabled():
            raise ConfigError("forward_backward() needs gradients. To evaluate, call the model.")
        losses, most = [], self.parallelism_config.num_microbatches

        def through(factor: Tensor, last: bool) -> None:
            losses.append(
                found.train(step, self.precision, most, self.precision.scale(factor), last)
            )

        backward(torch.ones((), device=self.device), step.weight, through)
        return self._over_the_sequence(losses[0], step)

    def _over_the_sequence(self, loss: Tensor, step: Step) -> Tensor:
        if not (self._sequences and self._sequences.is_divided):
            return loss
        weight = torch.as_tensor(1 if step.weight is None else step.weight).to(loss).reshape(())
        sums = self._sequences.joined(
            torch.stack([loss.reshape(()) * weight, weight])[:, None]
        ).sum(1)
        return sums[0] / sums[1]

    def finish_gradients(self, optimizer: Optimizer) -> None:
        for unit in self._units:
            unit.reshard()
        unreduced = {parameter for model in self._models for parameter in model.unreduced}
        for model in self._models:
            model.sum_shared_gradients()
        peers = self.mesh.along("dp_cp")
        for parameter in wrappers.parameters_of(optimizer):
            if is_dtensor(parameter):
                shard_state(optimizer.state.get(parameter, {}), parameter)
            elif isinstance(parameter, Absent):
                optimizer.state.pop(parameter, None)
            if (gradient := parameter.grad) is None:
                continue
            if parameter not in self._stages:
                raise ConfigError(
                    f"The optimizer trains a parameter of shape {tuple(parameter.shape)} that no "
                    "prepared model has, so the ranks would drift apart. Make it an attribute of "
                    "the model."
                )
            if is_dtensor(gradient) and gradient.placements != parameter.placements:
                gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
            if parameter in unreduced and peers.topology.world_size > 1:
                mine = local(gradient)
                mine.copy_(peers.all_reduce(mine) / peers.topology.world_size)

    def _is_counted_here(self, parameter: Tensor) -> bool:
        if parameter.grad is None:
            return False
        if parameter not in self._counted:
            mine = state.as_shards(parameter, self._stages_of(parameter), self.mesh)
            is_first = self.communicator.topology.rank == 0
            self._counted[parameter] = not mine.is_replica if isinstance(mine, Shards) else is_first
        return self._counted[parameter]

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None and self.precision.scaler is None:
            with torch.enable_grad():  # First, since the groups follow the gradients.
                loss, closure = closure(), None
        with optimizers.grouped_by_mesh(optimizer):
            super().step(optimizer, closure)
        return loss

    # Checkpoints

    def before_save(self) -> None:
        alive = {n: found for n, ref in enumerate(self._optimizers) if (found := ref()) is not None}
        # Ranks do not collect their garbage at the same time.
        told = self.communicator.exchange("save_state()", set(alive))
        for number in sorted(set.intersection(*told)):
            alive[number].compare_stages()

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        return {**super().state_dict(parameters), "models": [m.state_dict() for m in self._models]}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        super().load_state_dict(state, parameters)
        for model, saved in zip(self._models, state["models"], strict=False):
            model.load_state_dict(saved)


def _whole_optimizer(optimizer: Optimizer, fetch: Callable[[], Any]) -> tuple[Any, ...]:
    whole = type(optimizer.state)(dict, fetch())
    return unsharding.rebuilt(type(optimizer), {**optimizer.__getstate__(), "state": whole})
