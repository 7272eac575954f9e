"""Groups batches into windows, and weights their losses so that a window is one large batch."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._absent import Explained
from nbaccel._data import loops
from nbaccel._engine.epoch_ends import EpochEnds
from nbaccel._engine.options import GradientAccumulationPlugin
from nbaccel._engine.strategy import Strategy
from nbaccel._engine.updates import Updates
from nbaccel._runtime import recovery
from nbaccel.errors import ConfigError


@dataclass
class _Window:
    """The batches of one update."""

    batches: int = 0
    expected: int = 1
    """How many batches it will have, as far as could be told at its start."""
    divisor: Any = None
    """What its losses have been divided by; `None` before its first backward pass."""
    weight: Tensor | None = None
    """This rank's sum of their weights, if they have any."""


class Accumulation(Explained):
    """`Accelerator.gradient_state`: counts the batches of each update, which are its window."""

    def __init__(self, strategy: Strategy, plugin: GradientAccumulationPlugin) -> None:
        self._strategy = strategy
        self.updates = Updates(strategy)
        self.num_steps = strategy.settings.gradient_accumulation_steps
        self.sync_with_dataloader = plugin.sync_with_dataloader
        self._sync_each_batch = plugin.sync_each_batch
        self.sync_gradients = True
        """Whether the present batch ends its window."""
        self.step = 0
        """How many batches `accumulate` has counted since a loader last ended."""
        self._window = _Window()
        self._ends = EpochEnds()
        self._depth = 0
        self._time = loops.here().time
        self._entered: set[int] = set()
        recovery.on_failure(self.after_failure)
        recovery.on_failure(self.discard, in_a_step=True)

    @property
    def is_accumulating(self) -> bool:
        """Whether this is inside `accumulate`."""
        return self._depth > 0

    @property
    def in_dataloader(self) -> bool:
        return loops.here().current is not None

    @property
    def end_of_dataloader(self) -> bool:
        loop = loops.here().current
        return loop is not None and loop.at_end

    @contextmanager
    def accumulate(
        self, models: Sequence[nn.Module], is_last: bool | None = None
    ) -> Iterator[None]:
        before = dataclasses.replace(self._window), self.sync_gradients
        passes = loops.here().training_calls
        if is_new := self._is_new_batch(models):
            self._advance(is_last)
            self._time = loops.here().time
        self._depth += 1
        try:
            with ExitStack() as stack:
                if not (self.sync_gradients or self._sync_each_batch):
                    for model in models:
                        stack.enter_context(self._strategy.no_sync(model))
                yield
        except BaseException:
            if loops.here().training_calls == passes:
                self._window, self.sync_gradients = before  # The batch does not count.
                self._entered.clear()
                if is_new:
                    self._ends.undo()
            else:
                self.discard()
            raise
        finally:
            self._depth -= 1

    def _is_new_batch(self, models: Sequence[nn.Module]) -> bool:
        """False for a second block of one batch that trains other models, as in a GAN."""
        here, entering = loops.here(), set(map(id, models))
        is_same = self.in_dataloader and here.time == self._time and self._entered and entering
        if self._depth or (is_same and self._entered.isdisjoint(entering)):
            self._entered |= entering
            return False
        self._entered = entering
        return True

    def _advance(self, is_last: bool | None) -> None:
        batches = 1 if self.sync_gradients else self._window.batches + 1
        is_full, left = batches >= self.num_steps, None
        if is_last is None and self.sync_with_dataloader:
            is_last, left = self._ends.ends_now(is_full, self.num_steps), self._ends.blocks_left
        else:
            self._ends.forget()
        if self.sync_gradients:
            self.updates.release()
            self._window = _Window(expected=min(self.num_steps, left or self.num_steps))
        self._window.batches = batches
        self.sync_gradients = bool(is_last) or is_full
        self.step = 0 if is_last else self.step + 1

    def backward(
        self,
        loss: Tensor,
        weight: float | Tensor | None,
        through: Callable[[Tensor, bool], None] | None = None,
        /,
        **kwargs: Any,
    ) -> None:
        """`through` takes the place of the strategy's `backward`. A pipeline, whose losses are
        yet to come, passes 1 as `loss` and so learns what to multiply them by.
        """
        counted = None if weight is None else self._checked(weight, loss.dtype)
        last = self.sync_gradients
        window = self._window
        if (last or not window.batches) and (not self._depth or self.num_steps == 1):
            # Outside `accumulate` the caller keeps count of the window, so it is taken as full.
            self.updates.release()
            window = _Window(self.num_steps, self.num_steps)
        is_first = window.divisor is None
        if not is_first and (counted is None) != (window.weight is None):
            raise ConfigError("Give `weight` to every backward() of an update, or to none.")
        if counted is not None:
            window.weight = counted if window.weight is None else window.weight + counted
            loss = loss * counted
        if is_first:
            batches = window.batches if last else window.expected
            if last and counted is not None and window is self._window:
                batches = 1  # The earlier batches of this window had no backward pass.
            window.divisor = batches if counted is None else self._mean(counted) * batches
        self.updates.before_backward(hold=not last)
        loops.here().note_training()
        recovery.note_step()
        is_one = isinstance(window.divisor, int) and window.divisor == 1
        (through or self._strategy.backward)(
            loss if is_one else loss / window.divisor, last, **kwargs
        )
        if last and not is_first:
            self._correct(window)

    def _correct(self, window: _Window) -> None:
        if window.weight is None and window.divisor == window.batches:
            return
        actual = window.batches if window.weight is None else self._mean(window.weight)
        self._strategy.scale_gradients(self.updates.parameters(), window.divisor / actual)
        window.divisor = actual

    def _checked(self, weight: float | Tensor, loss_type: torch.dtype) -> Tensor:
        device, dtype = self._strategy.device, torch.promote_types(loss_type, torch.float32)
        if isinstance(weight, Tensor) and weight.numel() == 1:
            return weight.detach().reshape(()).to(device, dtype, non_blocking=True)
        if isinstance(weight, Tensor) or not 0 <= weight < float("inf"):
            raise ConfigError(f"weight is one count of tokens or samples, not {weight!r}.")
        return torch.full((), float(weight), dtype=dtype, device=device)

    def _mean(self, weight: Tensor) -> Tensor:
        """The ranks' mean `weight`, or 1 if all have none. It does not wait for the device."""
        communicator = self._strategy.communicator
        if weight.is_cpu:
            total = torch.full_like(weight, sum(communicator.exchange("backward()", weight.item())))
        else:
            total = communicator.all_reduce(weight)
        return torch.where(total > 0, total / communicator.topology.world_size, 1.0)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float
    ) -> Tensor:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not self.sync_gradients:
            return self.updates.unclipped_norm(listed, norm_type)
        self.updates.finish_all(listed)
        return self._strategy.clip_grad_norm_(listed, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.sync_gradients:
            self.updates.finish_all(listed)
            self._strategy.precision.keep_overflow(listed)
            self._strategy.clip_grad_value_(listed, clip_value)

    def unscale(self, parameters: Iterable[Tensor]) -> None:
        if self.sync_gradients:
            self.updates.finish_all(parameters)

    def discard(self) -> None:
        """Give up the present window."""
        self.updates.discard()
        self._window, self.sync_gradients = _Window(), True
        self._entered.clear()
        self._ends.forget()

    def after_failure(self) -> None:
        loops.here().leave_all()

    def clear(self) -> None:
        self.updates, self._ends = Updates(self._strategy), EpochEnds()
        self._window, self.sync_gradients = _Window(), True

    def state_dict(self) -> dict[str, Any]:
        """The window and its gradients so far, if one is open."""
        is_open = not self.sync_gradients
        return {
            "layout": self._layout(),
            "step": self.step,
            "window": dict(vars(self._window)) if is_open else None,
            "strategy": self._strategy.state_dict(self.updates.parameters() if is_open else []),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discard()
        self.step = state.get("step", 0)
        if state["layout"] != self._layout():
            return  # Each rank's half of a window means nothing to other ranks.
        window = state["window"]
        parameters = self.updates.parameters() if window else []
        self._strategy.load_state_dict(state["strategy"], parameters)
        if window:
            self._window, self.sync_gradients = _Window(**window), False
            self.updates.before_backward(hold=True)

    def _layout(self) -> list[Any]:
        strategy = self._strategy
        return [
            strategy.distributed_type(strategy.communicator).value,
            strategy.communicator.topology.world_size,
            strategy.precision.scaler is not None,
            len(self.updates.parameters()),
            *(strategy.mesh.shape if strategy.mesh and strategy.is_sharded else ()),
        ]
