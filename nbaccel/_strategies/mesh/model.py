"""A model on a mesh: how its weights get to their ranks, and what happens when it is called."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from nbaccel._bigmodel.weights import Weight, list_weights
from nbaccel._engine.mesh import Mesh
from nbaccel._engine.models import Route
from nbaccel._engine.parallelism import ParallelismConfig
from nbaccel._engine.precision import Precision
from nbaccel._engine.strategy import Step
from nbaccel._runtime import nested, rng, torch_compat
from nbaccel._strategies.absent import Absent
from nbaccel._strategies.fsdp import blocks
from nbaccel._strategies.fsdp.filling import Filler
from nbaccel._strategies.fsdp.plugin import Options
from nbaccel._strategies.mesh import context, plans, tensor, validation
from nbaccel._strategies.mesh.pipeline import Pipeline
from nbaccel._strategies.mesh.stages import Split
from nbaccel._strategies.shards import local

ATTRIBUTE = "_nbaccel_on_mesh"


class Divider(Filler):
    """Gives a rank its stage's part of each weight. A bad plan is refused before any change."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, config: ParallelismConfig, options: Options
    ) -> None:
        self.mesh, shape = mesh, mesh.shape
        plan = plans.choose(model, config.tp_plan, shape.tp) if shape.tp > 1 else {}
        self.tensor = tensor.TensorParallel(plan, mesh.of_weights["tp"]) if plan else None
        self.is_own_plan = config.tp_plan is not None or context.text_model(model) is None
        if shape.cp > 1:
            context.check(model, shape.cp, plan, shape.tp)
        self.split, self.elsewhere = None, set[nn.Module]()
        if shape.pp > 1:
            points, shared = config.pp_split_points, config.pp_shared_modules
            self.split = Split(model, options.wrapping.class_names, shape.pp, points, shared or ())
            self.elsewhere = self.split.elsewhere(mesh.place.pp)
        super().__init__(model, mesh.communicator, options.initialise)

    def stages_of(self, weight: Weight) -> tuple[int, ...]:
        return self.split.stages_of(weight) if self.split else (0,)

    def bring(self, block: nn.Module) -> None:
        super().bring(block)
        if self.tensor is not None:
            self.tensor.apply_torch_styles(block, self.elsewhere)

    def _whole(self, given: Tensor) -> Tensor:
        return tensor.whole(given)

    def _kept(self, weight: Weight, values: Tensor) -> Tensor:
        if self.mesh.place.pp not in self.stages_of(weight):
            return Absent(values, self._communicator.device, frozenset([weight.name]))
        return values if self.tensor is None else self.tensor.part_of(weight, values)

    def _await_values(self) -> None:
        """Adds no hook for empty weights: stages reach hooks one by one, so `OnMesh` checks."""
        if isinstance(self.model, FSDPModule):
            torch_compat.apply_to_tensors(self.model, lambda tensor: tensor)


class OnMesh:
    """A model that is divided over a mesh. Its calls go through here, and are checked at first."""

    def __init__(
        self,
        model: nn.Module,
        divider: Divider,
        options: Options,
        sequences: context.Sequences | None,
    ) -> None:
        self.model, self.mesh, self.sequences = model, divider.mesh, sequences
        self._divider = divider
        self.weights = [(w.tensor, divider.stages_of(w)) for w in list_weights(model)]
        """Each parameter and buffer, and the stages that have it."""
        self.unreduced = blocks.whole_parameters(model, options.ignored)
        """The parameters whose gradients FSDP does not average."""
        self._shared: dict[tuple[int, ...], list[Tensor]] = {}
        for weight, stages in self.weights:
            if len(stages) > 1 and isinstance(weight, nn.Parameter):
                self.mesh.between_stages(stages)  # Every rank has to make the group.
                if self.mesh.place.pp in stages:
                    self._shared.setdefault(stages, []).append(weight)
        self._is_summed = self._is_checked = self._are_sequences_checked = False
        if divider.tensor is not None:
            divider.tensor.attach()
        if sequences is not None and (inner := context.text_model(model)) is not None:
            context.TransformersInputs(inner, sequences)
        self.pipeline = divider.split and Pipeline(model, divider.split, self.mesh, options.reshard)
        self._inner = torch_compat.inner_call(model)
        torch_compat.set_compiled_call(model, self._call)
        generate: Any = getattr(model, "generate", None)
        if self.pipeline and generate and context.text_model(model) is model:
            vars(model)["generate"] = functools.partial(generate, use_cache=False)
        # Wrappers such as peft's go straight to the model inside, so ranks would sample apart.
        elif generate:
            vars(model)["generate"] = functools.partial(self._drawing_alike, generate)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._enter(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        # The fused path of `nn.TransformerEncoderLayer` goes past its layers and its attention.
        was_fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self._calling():
                if self.pipeline:
                    return self.pipeline.infer(args, kwargs)
                return self._inner(*args, **kwargs)
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)

    def _calling(self) -> AbstractContextManager[None]:
        return self.sequences.in_a_model() if self.sequences else nullcontext()

    def _drawing_alike(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._draw_alike()
        return call(*args, **kwargs)

    def _draw_alike(self) -> None:
        """Ranks that compute the same values must draw the same dropout, and sample alike."""
        if self.mesh.shape.tp * self.mesh.shape.pp > 1:
            device = self.mesh.communicator.device
            peers = self.mesh.model_copy() if self.pipeline else self.mesh.along("tp")
            state = rng.capture(device, ["torch"])
            for part in nested.tensors(state):
                part.copy_(peers.broadcast(part))
            rng.restore(state, device)

    def _enter(self, args: Any, kwargs: Any) -> None:
        self._draw_alike()
        divider, call = self._divider, functools.partial(self._run, args, kwargs)
        if not self._is_checked:
            divider.refuse_empty()
            validation.require_same_inputs((args, kwargs), self.mesh)
            if divider.tensor and divider.is_own_plan and divider.tensor.can_run_whole:
                validation.check_plan(self.model, call, divider.tensor, self.mesh)
            self._is_checked = True
        if self.sequences and self.sequences.is_divided and not self._are_sequences_checked:
            validation.check_sequences(self.model, call, (args, kwargs), self.sequences, self.mesh)
            self._are_sequences_checked = True

    def train(
        self, step: Step, precision: Precision, most: int | None, factor: Tensor, last: bool
    ) -> Tensor:
        assert self.pipeline
        with precision.autocast():
            self._enter(step.args, step.kwargs)
        if self._is_summed:
            self._keep_one_sum()
        with self._calling():
            loss = self.pipeline.train(step, Route(self.model, precision), most, factor)
        if last:
            self.sum_shared_gradients()
        return loss

    @torch.no_grad()
    def sum_shared_gradients(self) -> None:
        """Each stage that has a tied weight has only its own part of the gradient."""
        if self._is_summed:
            return
        for stages, shared in self._shared.items():
            peers = self.mesh.between_stages(stages)
            told = peers.exchange("backward()", [p.grad is not None for p in shared])
            for parameter, has in zip(shared, zip(*told, strict=True), strict=True):
                if any(has):
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    mine = local(parameter.grad)
                    mine.copy_(peers.all_reduce(mine.to(peers.device)))
        self._is_summed = True

    def _keep_one_sum(self) -> None:
        """More is about to be added to gradients that may not have been cleared."""
        for stages, shared in self._shared.items():
            for parameter in shared if self.mesh.place.pp != stages[0] else ():
                parameter.grad = None
        self._is_summed = False

    def state_dict(self) -> list[Any]:
        return [self.pipeline.steps if self.pipeline else 0, self._is_summed]

    def load_state_dict(self, state: list[Any]) -> None:
        if self.pipeline:
            self.pipeline.steps, self._is_summed = state


def of(model: nn.Module) -> OnMesh | None:
    found: OnMesh | None = vars(model).get(ATTRIBUTE)
    return found
