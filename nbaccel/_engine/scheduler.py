"""The scheduler that `prepare` returns: it keeps pace with updates, alike on every rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from nbaccel._data import loops
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.optimizer import PreparedOptimizer
from nbaccel._runtime import torch_compat
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.wrappers import Proxy


@dataclass
class Pace:
    """Decides how many steps a scheduler takes for one call of its `step`."""

    find_optimizer: Callable[[], PreparedOptimizer | None]
    accumulation: Accumulation
    per_update: int | None
    """How many for an update in a loader's loop; `None`: one at each call."""
    _last_call: tuple[loops.Loop | None, int] = (None, 0)
    """The loop that it was in, and how many updates the optimizer had made."""

    def steps(self) -> int:
        if self.per_update is None:
            return 1
        optimizer, loop = self.find_optimizer(), loops.here().current
        if optimizer is not None and optimizer.last_loop is not None:
            if self._ends_epoch(optimizer.last_loop, optimizer.updates_made):
                return 1
        elif optimizer is not None and optimizer.calls:
            loop = None
        is_waiting = not self.accumulation.sync_gradients
        if is_waiting and (loop is not None or self.accumulation.is_accumulating):
            return 0
        if optimizer is not None and optimizer.step_was_skipped:
            return 0
        return 1 if loop is None else self.per_update

    def _ends_epoch(self, loop: loops.Loop, updates: int) -> bool:
        (last_loop, last_updates), self._last_call = self._last_call, (loop, updates)
        # An iterator that has given its last batch runs on until it is asked for another.
        has_sat_out = last_loop is not loop and updates > last_updates + 1
        is_over = not loop.running or (has_sat_out and loop.steps[-1].last)
        return is_over and not self.accumulation.is_accumulating


class PreparedScheduler(Proxy):
    """Other attributes are those of the user's `scheduler`."""

    scheduler: Any
    _pace: Pace
    _communicator: Communicator

    def __init__(self, scheduler: Any, pace: Pace, communicator: Communicator) -> None:
        vars(self).update(
            _nbaccel_wrapped=scheduler, scheduler=scheduler, _pace=pace, _communicator=communicator
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.scheduler, name, value)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._step_on_metric(*args, **kwargs)
            return
        times = self._pace.steps()
        # `step(epoch)` names its place outright.
        for _ in range(min(times, 1) if args or kwargs else times):
            # A `SequentialLR` ends as its last part does.
            last = torch_compat.last_scheduler(self.scheduler)
            if isinstance(last, OneCycleLR):
                _step_within_cycle(self.scheduler, last, *args, **kwargs)
            else:
                self.scheduler.step(*args, **kwargs)

    def _step_on_metric(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        told = self._communicator.exchange("scheduler.step()", float(metrics))
        mean = told[0] if len(set(told)) == 1 else sum(told) / len(told)
        self.scheduler.step(mean, *args, **kwargs)


def _step_within_cycle(scheduler: Any, cycle: OneCycleLR, *args: Any, **kwargs: Any) -> None:
    """Padding gives the ranks together a few more steps than the cycle was made for."""
    if cycle.last_epoch < cycle.total_steps:
        scheduler.step(*args, **kwargs)
    if cycle.last_epoch >= cycle.total_steps:
        # This is one step past the last rate, where a linear cycle has gone below zero.
        for group in scheduler.optimizer.param_groups:
            group["lr"] = group["min_lr"] if group["lr"] < 0 else group["lr"]
        torch_compat.set_last_lr(scheduler, [g["lr"] for g in scheduler.optimizer.param_groups])
