"""Sorts the arguments of `prepare`, hands them to the strategy, and wraps what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from nbaccel._bigmodel.preparing import keeps_its_placement
from nbaccel._data.loader import PreparedLoader, compare_datasets
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine import models
from nbaccel._engine.optimizer import PreparedOptimizer
from nbaccel._engine.pace import Pace
from nbaccel._engine.prepared import PreparedRegistry
from nbaccel._engine.scheduler import PreparedScheduler
from nbaccel._engine.strategy import Parts
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import recovery, wrappers

_ROLES: dict[str, Any] = {
    "models": nn.Module,
    "optimizers": Optimizer,
    "schedulers": LRScheduler,
    "loaders": DataLoader,
}


def _role(value: Any) -> str | None:
    named = getattr(type(value), "_nbaccel_role", None)
    return named or next((role for role, kind in _ROLES.items() if isinstance(value, kind)), None)


@dataclass
class Preparer:
    """Does the work of `Accelerator.prepare`, and records each result in `registry`."""

    training: TrainingState
    registry: PreparedRegistry
    loading: DataLoaderConfiguration
    scheduler_steps: int | None
    """How far a scheduler advances for each update; `None`: once for each call."""
    on_epoch_start: Callable[[], None] | None = None
    _successors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    """The parameter that a strategy has put in the place of each one that it replaced."""

    def prepare(
        self, values: Sequence[Any], placements: Sequence[bool], role: str | None = None
    ) -> list[Any]:
        new: dict[str | None, dict[int, tuple[Any, bool]]] = {role: {} for role in (*_ROLES, None)}
        known = [self.prepared(value) for value in values]
        for value, done, place in zip(values, known, placements, strict=True):
            if done is None:
                plain = wrappers.unprepared(value)
                new[role or _role(plain)].setdefault(id(plain), (plain, place))
        if roles := [role for role in _ROLES if new[role]]:
            self.registry.expect(roles)
        for loader, place in new["loaders"].values():
            self.registry.add("loaders", loader, self._loader(loader, place))
        if new["models"] or new["optimizers"] or new["schedulers"]:
            given = {role: [value for value, _ in each.values()] for role, each in new.items()}
            place = all(place for _, place in new["models"].values())
            self._prepare_parts(given["models"], given["optimizers"], given["schedulers"], place)
        if new["models"]:  # For a model, all ranks are here.
            compare_datasets(self.training.loaders, self.training.communicator)
        return [value if (done := self.prepared(value)) is None else done for value in values]

    def prepared(self, value: Any) -> Any:
        """What `value` has been prepared as here, or `None`."""
        if (found := self.registry.find(value)) is None:
            found = self.registry.find(plain := wrappers.unprepared(value))
        if found is None:  # A strategy may have replaced the optimizer that it was given.
            found = next((o for o in self.training.optimizers if o.optimizer is plain), None)
        return found

    def for_inference(self, model: nn.Module, place: bool) -> nn.Module:
        """`model` on the device and in mixed precision, with nothing to reduce its gradients."""
        strategy, plain = self.training.strategy, wrappers.unprepared(model)
        if (done := self.prepared(model)) is None:
            self.registry.expect(["models"])
            if place and not keeps_its_placement(plain, 1):
                plain.to(strategy.device)
            done = models.with_precision(strategy.transform(plain), strategy.precision)
            self.registry.add("models", plain, done)
        return done  # type: ignore[no-any-return]

    def clear(self) -> None:
        self._successors.clear()
        self.registry.clear()

    def _loader(self, loader: DataLoader[Any], place: bool) -> PreparedLoader:
        strategy = self.training.strategy
        feed = partial(strategy.feed, non_blocking=self.loading.non_blocking)
        return PreparedLoader(
            loader,
            strategy.data,
            self.loading,
            strategy.for_loader(loader, feed if place else iter),
            self.on_epoch_start,
        )

    def _prepare_parts(
        self, given: list[nn.Module], optimizers: list[Any], schedulers: list[Any], place: bool
    ) -> None:
        training, ranks = self.training, self.training.communicator.topology.world_size
        placed = [keeps_its_placement(model, ranks) for model in given]
        if place and any(placed):
            for model, is_placed in zip(given, placed, strict=True):
                if not is_placed:
                    model.to(training.device)
        before = [dict(model.named_parameters(remove_duplicate=False)) for model in given]
        sizes = (loader.total_batch_size for loader in training.loaders)
        size = next(
            (size // training.strategy.data.topology.world_size for size in sizes if size), None
        )
        parts = Parts([*given], [*optimizers], [*schedulers], place and not any(placed), size)
        parts = training.strategy.prepare(parts)
        self._successors.update(_replaced(before, given))
        for model, prepared in zip(given, parts.models, strict=True):
            self.registry.add("models", model, prepared)
        for optimizer, inner in zip(optimizers, parts.optimizers, strict=True):
            wrapped = PreparedOptimizer(inner, training.accumulation, training.strategy.precision)
            self.registry.add("optimizers", optimizer, wrapped)
            if training.scaler is not None:
                recovery.keep_in_step(inner, training.scaler)
        for each in training.optimizers:
            _follow_parameters(each.optimizer, self._successors)
        for scheduler, inner in zip(schedulers, parts.schedulers, strict=True):
            find = partial(self._optimizer_of, inner)
            pace = Pace(find, training.accumulation, self.scheduler_steps)
            paced = PreparedScheduler(inner, pace, training.communicator)
            self.registry.add("schedulers", scheduler, paced)

    def _optimizer_of(self, scheduler: Any) -> PreparedOptimizer | None:
        found: PreparedOptimizer | None = self.prepared(getattr(scheduler, "optimizer", None))
        return found


def _replaced(before: list[dict[str, Any]], given: list[nn.Module]) -> dict[Tensor, Tensor]:
    return {
        old[name]: new
        for old, model in zip(before, given, strict=True)
        for name, new in model.named_parameters(remove_duplicate=False)
        if name in old and old[name] is not new
    }


def _follow_parameters(optimizer: Optimizer, successors: WeakIdKeyDictionary) -> None:
    """Point `optimizer` at the parameters that train, and move its state to where they are."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = successors.get(old, old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
    misplaced = (
        isinstance(value, Tensor) and value.ndim and value.device != parameter.device
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, Tensor) and isinstance(state, dict)
        for value in state.values()
    )
    if any(misplaced):
        optimizer.load_state_dict(optimizer.state_dict())  # This knows which entries stay behind.
