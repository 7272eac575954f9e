"""Takes a batch through the stages: in microbatches to train, and whole without gradients."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from nbaccel._config.mesh_shape import MICROBATCHES_PER_STAGE
from nbaccel._data.warn import warn
from nbaccel._engine.mesh import GroupCommunicator, Mesh
from nbaccel._engine.models import Route
from nbaccel._engine.strategy import Step
from nbaccel._runtime import nested, rng, torch_compat
from nbaccel._strategies.absent import Absent
from nbaccel._strategies.mesh.links import Links
from nbaccel._strategies.mesh.stage import Key, Message, Stage
from nbaccel._strategies.mesh.stages import Split
from nbaccel.errors import ConfigError

_CACHES = ("cache", "past_key_values")
_FROM_INSIDE_BLOCKS = ("output_attentions", "output_router_logits")
_SEEDS_PER_MICROBATCH = 1 << 16


class _InFlight(NamedTuple):
    """A microbatch between its forward and its backward pass."""

    inputs: list[Tensor]
    outputs: list[Tensor]


def microbatches(value: Any, rows: int, count: int) -> list[Any]:
    """`value` in `count` parts. A tensor without that many `rows` is given to each part whole."""

    def cut(leaf: Any) -> Any:
        has_rows = isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == rows
        return leaf.tensor_split(count) if has_rows else [leaf] * count

    parts = [cut(leaf) for leaf in nested.leaves(value)]
    return [nested.with_leaves(value, (each[n] for each in parts)) for n in range(count)]


def _rows(inputs: Any) -> int:
    sizes = (len(tensor) for tensor in nested.tensors(inputs) if tensor.ndim)
    return next((size for size in sizes if size != 1), 1)  # One row may be there to broadcast.


class Pipeline:
    """Runs this rank's stage of one model, and passes microbatches to and from its neighbours."""

    def __init__(self, model: nn.Module, split: Split, mesh: Mesh, reshards: bool) -> None:
        self._model, self._mesh, self._device = model, mesh, mesh.communicator.device
        self._stage = Stage(model, split, mesh.place.pp, mesh.shape.pp, self._device)
        self._call = torch_compat.inner_call(model)
        defers = isinstance(model, FSDPModule) and not reshards
        self._kept_gathered = [m for m in model.modules() if defers and isinstance(m, FSDPModule)]
        self._configs = list({id(c): c for m in model.modules() if (c := _config(m))}.values())
        self._wanted: dict[Any, set[Key]] = {}
        """For each form of call, the outputs that later stages need."""
        self.steps = 0

    @functools.cached_property
    def _links(self) -> Links:
        stages = self._mesh.along("pp")
        assert isinstance(stages, GroupCommunicator)
        return Links(stages)

    def infer(self, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(p.requires_grad for p in self._model.parameters()):
            raise ConfigError(
                "A model in a pipeline cannot be called with gradients. Train it with "
                "accelerator.forward_backward(model, inputs, target, loss_fn), and evaluate it "
                "under torch.no_grad()."
            )
        with torch.no_grad(), self._running(kwargs) as seed:
            call = functools.partial(self._call, *args, **kwargs)
            wanted = self._find_wanted((args, kwargs), call)
            output = self._stage.run(call, self._links.with_previous(receive=True), wanted, seed)
            self._links.with_next(output)
            return self._links.from_last(output if self._stage.is_last else None)

    def train(self, step: Step, route: Route, most: int | None, factor: Tensor) -> Tensor:
        """Backpropagate `factor` times the loss, and return the loss."""
        rows = _rows((step.args, step.kwargs))
        most = most or MICROBATCHES_PER_STAGE * self._mesh.shape.pp
        # FSDP's ranks must make equally many passes.
        count = min(most, *self._mesh.along("dp").exchange("forward_backward()", rows)) or 1
        parts = microbatches((step.args, step.kwargs, step.target), rows, count)
        total = torch.zeros((), device=self._device)

        def call(number: int) -> Any:
            args, kwargs, _ = parts[number]
            if self._stage.is_last:
                return route.cast(self._call, *args, **kwargs)
            with route.precision.autocast():
                return self._call(*args, **kwargs)

        def forward(number: int, received: Message) -> tuple[Message | None, _InFlight]:
            own_seed = seed + number * _SEEDS_PER_MICROBATCH
            output = self._stage.run(functools.partial(call, number), received, wanted, own_seed)
            inputs = _differentiable(received)
            if not self._stage.is_last:
                if self.steps == 1 and not number:
                    _warn_of_stranded_losses(self._model)
                return output, _InFlight(inputs, _differentiable(output))
            share = (rows // count + (number < rows % count)) / max(rows, 1)
            loss = step.loss(output, parts[number][2]).reshape(()) * share
            total.add_(loss.detach())
            return None, _InFlight(inputs, [loss * factor])

        self.steps += 1
        with self._running(step.kwargs) as seed:
            wanted = self._find_wanted(parts[0][:2], functools.partial(call, 0))
            with self._gathered():
                self._one_forward_one_backward(count, forward, total)
        return total

    def _one_forward_one_backward(
        self,
        count: int,
        forward: Callable[[int, Message], tuple[Message | None, _InFlight]],
        loss: Tensor,
    ) -> None:
        """A stage holds the activations of as many microbatches as there are stages from it on.

        `loss` goes back with the last gradients. A broadcast would hold every stage's optimizer up
        until the first stage had finished.
        """
        links, flying = self._links, deque[_InFlight]()
        ahead = min(self._mesh.shape.pp - 1 - self._stage.index, count)
        received = links.with_previous(receive=True)
        for turn in range(count + ahead):
            message, back = None, []
            if turn < count:
                message, started = forward(turn, received)
                flying.append(started)
                del started
            beside = [loss] * (is_final := turn + 1 == count + ahead)
            gradients = links.with_next(
                message, flying[0].outputs + beside if turn >= ahead else ()
            )
            if is_final and gradients:
                loss.copy_(gradients.pop())
            if turn >= ahead:
                if is_final and self._stage.is_first:
                    self._reduce_in_backward(True)
                back = _backward(flying.popleft(), gradients)
            received = links.with_previous(back + beside, receive=turn + 1 < count)
        if self._kept_gathered and not self._stage.is_first:
            # Only now, while it would be idle, so that the stage before does not wait for it.
            self._reduce_in_backward(True)
            torch_compat.finish_fsdp_backward(self._model)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """Also through the last backward pass, whose prefetch would gather a block once more."""
        for unit in self._kept_gathered:
            unit.set_reshard_after_backward(False, recurse=False)
            if not self._stage.is_first:  # It has nothing else to do until a microbatch comes.
                unit.unshard()
        self._reduce_in_backward(False)
        try:
            yield
        finally:
            self._reduce_in_backward(True)
            for unit in self._kept_gathered:
                unit.reshard()

    def _reduce_in_backward(self, does: bool) -> None:
        for unit in self._kept_gathered:
            unit.set_requires_gradient_sync(does, recurse=False)
        for root in self._kept_gathered[:1]:
            root.set_is_last_backward(does)

    def _find_wanted(self, inputs: Any, call: Callable[[], Any]) -> set[Key]:
        """At the first call of each form, one more pass shows what each stage needs."""
        leaves = nested.by_path(inputs).items()
        form = (
            self._model.training,
            *((path, leaf if isinstance(leaf, bool) else type(leaf)) for path, leaf in leaves),
        )
        if form not in self._wanted:
            needs: set[Key] = set()
            with torch.no_grad(), _buffers_restored(self._model):
                received = self._links.with_previous(receive=True)
                self._links.with_next(self._stage.run(call, received, (), 0, needs))
            told = self._mesh.along("pp").exchange("forward()", needs)
            self._wanted[form] = set().union(*told[self._stage.index + 1 :])
        return self._wanted[form]

    @contextmanager
    def _running(self, kwargs: dict[str, Any]) -> Iterator[int]:
        """Gives a seed that the stages share. Their generators are left as they were."""
        asked = {**(vars(self._configs[0]) if self._configs else {}), **kwargs}
        refused = [name for name in _FROM_INSIDE_BLOCKS if asked.get(name)]
        refused += [name for name in _CACHES if kwargs.get(name) is not None]
        if refused := refused + ["use_cache"] * bool(kwargs.get("use_cache")):
            raise ConfigError(
                f"A pipeline does not support {refused[0]}: each stage would have only its own "
                "blocks' part. Turn it off, as with use_cache=False."
            )
        place, state = self._mesh.place, rng.capture(self._device, ["torch"])
        salt = self.steps, place.dp_replicate, place.dp_shard, place.cp
        caching = [config for config in self._configs if getattr(config, "use_cache", False)]
        for config in caching:
            config.use_cache = False
        try:
            yield rng.seed_from(state, *salt)
        finally:
            rng.restore(state, self._device)
            for config in caching:
                config.use_cache = True


def _warn_of_stranded_losses(model: nn.Module) -> None:
    """A scalar that a block keeps with its graph is most likely a term of the loss."""
    for name, module in model.named_modules():
        for attribute, value in vars(module).items():
            if any(each.grad_fn and each.numel() == 1 for each in nested.tensors(value)):
                warn(
                    f"{name or 'model'}.{attribute} looks like an auxiliary loss. Only its own "
                    "stage of the pipeline has it, so it is no part of the loss, and trains "
                    "nothing. Have the block return it, or detach it if it is only to be read."
                )
                return


def _config(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if hasattr(config, "save_pretrained") else None


def _differentiable(message: Message) -> list[Tensor]:
    return [tensor for tensor in message.tensors.values() if tensor.requires_grad]


def _backward(microbatch: _InFlight, gradients: list[Tensor]) -> list[Tensor]:
    if microbatch.outputs:
        torch.autograd.backward(microbatch.outputs, gradients or None)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in microbatch.inputs]


@contextmanager
def _buffers_restored(model: nn.Module) -> Iterator[None]:
    before = [
        (b, b.clone()) for b in model.buffers() if model.training and not isinstance(b, Absent)
    ]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.copy_(values)
