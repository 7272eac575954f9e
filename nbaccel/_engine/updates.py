"""What happens to gradients between the backward pass and the optimizer's step."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._engine.options import MULTI_DEVICE, DistributedType
from nbaccel._engine.strategy import Strategy
from nbaccel._runtime import wrappers

_REPLICATED = (DistributedType.MULTI_CPU, *MULTI_DEVICE)


@dataclass(eq=False)
class Slot:
    """One optimizer, and the state of its parameters' gradients."""

    optimizer: Optimizer
    fresh: bool = False
    """There has been a backward pass since its last step."""
    finished: bool = False
    """They are reduced and unscaled, and wait for the step."""
    spent: bool = False
    """They have been applied, and not cleared since."""
    held: bool = False
    """They are part of a window, so `zero_grad` has to wait."""
    clearing_put_off: bool = False
    has_stepped: bool = False

    def parameters(self) -> list[Tensor]:
        return wrappers.parameters_of(self.optimizer)


def _distinct(parameters: Iterable[Tensor]) -> list[Tensor]:
    return list({id(parameter): parameter for parameter in parameters}.values())


class Updates:
    """Reduces, unscales, applies and clears the gradients of the prepared optimizers."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.models: list[nn.Module] = []
        self.slots: list[Slot] = []

    def parameters(self) -> list[Tensor]:
        owners: list[nn.Module | Slot] = [*self.models, *self.slots]
        return _distinct(parameter for owner in owners for parameter in owner.parameters())

    def before_backward(self, hold: bool) -> None:
        self._update_scale()  # If gradients were unscaled and have not been applied.
        for slot in self.slots:
            slot.fresh, slot.finished, slot.clearing_put_off = True, False, False
            slot.held |= hold

    def release(self) -> None:
        """A window is over. An optimizer that did not step at its end can now be cleared."""
        for slot in self.slots:
            slot.held = False
            if slot.clearing_put_off:
                self.zero_grad(slot)

    def zero_grad(self, slot: Slot, *args: Any, **kwargs: Any) -> None:
        slot.clearing_put_off = slot.held and not slot.spent
        if not slot.clearing_put_off:
            slot.optimizer.zero_grad(*args, **kwargs)
            slot.spent = False

    def discard(self) -> None:
        """Drop the gradients of a step that will not be finished."""
        self._strategy.discard_gradients(self.parameters())
        for slot in self.slots:
            vars(slot).update(vars(Slot(slot.optimizer, has_stepped=slot.has_stepped)))
        self._strategy.precision.forget()

    def finish(self, slot: Slot) -> None:
        if not slot.finished:
            self._strategy.finish_gradients(slot.optimizer)
            self._strategy.precision.unscale(slot.optimizer)
            slot.finished = True

    def finish_all(self, parameters: Iterable[Tensor]) -> None:
        """Finish the optimizers of `parameters`. Of two that share one, the newer counts."""
        waiting = set(map(id, parameters))
        for slot in (*(slot for slot in self.slots if slot.finished), *reversed(self.slots)):
            if not waiting.isdisjoint(own := set(map(id, slot.parameters()))):
                self.finish(slot)
                waiting -= own

    def unclipped_norm(self, parameters: list[Tensor], norm_type: float) -> Tensor:
        norm = self._strategy.clip_grad_norm_(parameters, math.inf, norm_type)
        return norm / self._strategy.precision.loss_scale()

    def step(self, slot: Slot, closure: Callable[[], Any] | None) -> Any:
        if not slot.has_stepped:
            slot.has_stepped = True
            self._warn_of_unprepared(slot)
        if closure is None:
            self.finish(slot)
        try:
            result = self._strategy.step(slot.optimizer, closure and self._agreeing(slot, closure))
        finally:
            slot.fresh = slot.finished = slot.held = slot.clearing_put_off = False
            slot.spent = True
            torch.clear_autocast_cache()  # Inside autocast, its copies of the weights are now old.
            if not any(other.finished for other in self.slots):
                self._update_scale()
        return result

    def _warn_of_unprepared(self, slot: Slot) -> None:
        kind = self._strategy.distributed_type(self._strategy.communicator)
        if kind not in _REPLICATED or not self.models:
            return
        known = {id(parameter) for model in self.models for parameter in model.parameters()}
        if others := [p for p in slot.parameters() if p.grad is not None and id(p) not in known]:
            warnings.warn(
                f"The optimizer trains {len(others)} parameter(s) of no prepared model, the first "
                f"of shape {tuple(others[0].shape)}. Their gradients are not averaged, so the "
                "ranks drift apart. Make them attributes of a module, and prepare that.",
                stacklevel=4,
            )

    def _agreeing(self, slot: Slot, closure: Callable[[], Any]) -> Callable[[], Any]:
        """`closure` with one loss for all ranks, so that a line search goes one way on all."""
        communicator = self._strategy.communicator

        def evaluate() -> Any:
            loss = closure()
            self.finish(slot)
            slot.finished = False
            if communicator.topology.world_size == 1 or loss is None:
                return loss
            if isinstance(loss, Tensor):
                return communicator.all_reduce(loss) / communicator.topology.world_size
            return sum(losses := communicator.exchange("optimizer.step()", loss)) / len(losses)

        return evaluate

    def _update_scale(self) -> None:
        if (change := self._strategy.precision.update_scale()) is None:
            return
        # Gradients that still wait for their step carry the old scale, or none, and need the new.
        unscaled = {id(p): p for slot in self.slots if slot.finished for p in slot.parameters()}
        waiting = (p for slot in self.slots if slot.fresh for p in slot.parameters())
        if scaled := _distinct(p for p in waiting if id(p) not in unscaled):
            self._strategy.scale_gradients(scaled, change)
        if unscaled:
            scale = self._strategy.precision.loss_scale()
            self._strategy.scale_gradients(list(unscaled.values()), scale)
