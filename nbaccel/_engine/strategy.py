"""What the engine asks of a way to spread training over ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbaccel._config.mesh_shape import MeshShape
from nbaccel._config.settings import Settings
from nbaccel._data import feeding
from nbaccel._engine import fp8, models, parallelism
from nbaccel._engine.mesh import Mesh
from nbaccel._engine.options import DistributedType, InitProcessGroupKwargs
from nbaccel._engine.precision import Precision
from nbaccel._runtime import debug, devices, topology, wrappers
from nbaccel._runtime.communicator import Communicator, LocalCommunicator, TorchCommunicator
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Context:
    """What a strategy is built from."""

    settings: Settings
    communicator: Communicator
    handlers: tuple[object, ...] = ()
    """The user's `kwargs_handlers`."""
    plugin: Any = None
    """The user's `fsdp_plugin` or `deepspeed_plugin`."""
    dynamo_plugin: Any = None
    parallelism_config: parallelism.ParallelismConfig | None = None


@dataclass(frozen=True)
class Step:
    """One call of `forward_backward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    loss_fn: Callable[[Any, Any], Any]
    weight: float | Tensor | None

    def loss(self, output: Any, target: Any) -> Tensor:
        loss = self.loss_fn(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            kind = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise ConfigError(
                f"loss_fn must return a mean, as a tensor of one element, not {kind}."
            )
        return loss


@dataclass
class Parts:
    """The objects of one `prepare` call, free of our wrappers.

    An object of another type counts as one of these if its class names the list in
    `_nbaccel_role`, as in `_nbaccel_role = "optimizers"`.
    """

    models: list[nn.Module]
    optimizers: list[Any]
    schedulers: list[Any]
    place: bool = True
    """Whether to move the models to the rank's device."""
    batch_size: int | None = None
    """Samples per rank and step, if a prepared loader says."""


class Strategy:
    """The methods' defaults are those of one process; a strategy overrides what differs."""

    kind = DistributedType.NO
    is_sharded = False
    """Whether a rank may hold only a part of a model or of an optimizer's state."""

    @classmethod
    def distributed_type(cls, communicator: Communicator) -> DistributedType:
        return cls.kind

    @classmethod
    def connect(cls, settings: Settings, group: InitProcessGroupKwargs) -> Communicator:
        """Take this rank's device. The ranks meet later, at their first collective call."""
        me = topology.current()
        device = devices.usable(settings).for_rank(me.local_rank)
        if me.world_size > 1 or device.index:  # A kernel that only launches needs no GPU context.
            devices.activate(device)
        if me.world_size == 1:
            return LocalCommunicator(me, device)
        if settings.debug or debug.is_on_in_torch():
            debug.enable()
        return TorchCommunicator(me, device, group.backend, group.timeout)

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.settings
        self.communicator = context.communicator
        self.device = context.communicator.device
        self.precision = Precision(context.settings.mixed_precision, self.device, context.handlers)
        if context.settings.mixed_precision == "fp8":
            fp8.require(self.device, context.handlers)
        self.data = context.communicator
        """The ranks whose batches differ from this one's, and this one."""
        self.mesh: Mesh | None = None
        self.parallelism_config: parallelism.ParallelismConfig | None = None
        given, section = context.parallelism_config, context.settings.parallelism_config
        if given is not None or MeshShape.asked(section) != MeshShape():
            shape = MeshShape.asked(section).fitted(self.communicator.topology.world_size)
            self.mesh = Mesh(shape, self.communicator)
            self.parallelism_config = parallelism.in_force(given, section, shape)

    def prepare(self, parts: Parts) -> Parts:
        """Replace each of `parts` by what trains in its place. The engine wraps the optimizers
        and schedulers afterwards, and points optimizers at parameters that were replaced.
        """
        parts.models = [self.prepare_model(model, parts.place) for model in parts.models]
        return parts

    def prepare_model(self, model: nn.Module, place: bool) -> nn.Module:
        if place:
            model.to(self.device)
        return models.with_precision(self.transform(model), self.precision)

    def transform(self, model: nn.Module) -> nn.Module:
        """`model` converted to fp8 and compiled, where the settings ask for that."""
        if self.settings.mixed_precision == "fp8":
            model = fp8.convert(model, self.device, self.context.handlers)
        if self.settings.dynamo_config or self.context.dynamo_plugin is not None:
            from nbaccel._engine import compile

            model = compile.apply(model, self.settings, self.context.dynamo_plugin)
        return model

    def for_loader(self, loader: DataLoader[Any], feed: feeding.Feed) -> feeding.Feed:
        """What the batches of a loader that is being prepared go through. It ends with `feed`."""
        return feed

    def context_parallel(
        self, buffers: Sequence[Tensor], dims: Sequence[int], kept: Sequence[Tensor]
    ) -> AbstractContextManager[None]:
        """Divide the sequences of `buffers` inside it, and those that are `kept` for good."""
        return nullcontext()

    def require_whole_samples(self, call: str) -> None:
        """Refuse `call` inside `context_parallel`."""

    def forward_backward(
        self, model: nn.Module, step: Step, backward: Callable[..., None]
    ) -> Tensor:
        """`backward` is that of the accumulation."""
        loss = step.loss(model(*step.args, **step.kwargs), step.target)
        backward(loss, step.weight)
        return loss.detach()

    def feed(self, batches: Iterator[Any], non_blocking: bool) -> Iterator[Any]:
        """`batches`, one for one, on the device. It may read ahead."""
        return feeding.to_device(batches, self.device, non_blocking)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[object]:
        """Keep the gradients of the forward and backward passes inside it on this rank."""
        return nullcontext()

    def join(self, prepared: Sequence[Any]) -> AbstractContextManager[object]:
        """Let ranks take different numbers of steps with the `prepared` models inside it."""
        if self.communicator.topology.world_size > 1:
            raise ConfigError("join_uneven_inputs works only with DDP. Use even_batches=True.")
        return nullcontext()

    def backward(self, loss: Tensor, last: bool, **kwargs: Any) -> None:
        """`loss` is already weighted for its window, of which this may be the `last` batch."""
        self.precision.scale(loss).backward(**kwargs)

    def scale_gradients(self, parameters: Sequence[Tensor], factor: float | Tensor) -> None:
        """Correct what a window has accumulated, once its true length or count is known."""
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def discard_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give up a window. It makes no collective call."""
        for parameter in parameters:
            parameter.grad = None

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Called once per update, before the gradients are unscaled, clipped or applied."""

    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], max_norm: float, norm_type: float
    ) -> Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Sequence[Tensor], clip_value: float) -> None:
        torch.nn.utils.clip_grad_value_(parameters, clip_value)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        """Apply one update. If overflow skips it, `precision.skipped(optimizer)` must say so."""
        return self.precision.step(optimizer, closure)

    def before_save(self) -> None:
        """Make the collective calls that `state_dict` may not. Skipped if one rank saves alone."""

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        """What this rank needs to go on exactly. `parameters` hold half a window's gradients."""
        return {"gradients": [parameter.grad for parameter in parameters]}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        """Undo `state_dict`, which was called on as many ranks and with the same strategy."""
        for parameter, gradient in zip(parameters, state["gradients"], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def track(self, prepared: Sequence[nn.Module]) -> None:
        """Hold on to these prepared models and no others. A later call may name one again."""

    def clear(self) -> None:
        """Let go of every prepared object."""

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The whole state of a prepared model under its own keys. Every rank calls this."""
        state: dict[str, Any] = wrappers.plain(model).state_dict()
        return state
