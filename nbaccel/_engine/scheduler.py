"""The scheduler that `prepare` returns: it keeps pace with updates, alike on every rank."""

from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from nbaccel._engine.pace import Pace
from nbaccel._runtime import torch_compat
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.wrappers import Proxy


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
        if args or kwargs:  # `step(epoch)` names its place outright.
            self._advance(min(self._pace.steps(lambda _: None), 1), *args, **kwargs)
        else:
            self._advance(self._pace.steps(self._advance))

    def _advance(self, times: int, /, *args: Any, **kwargs: Any) -> None:
        for _ in range(times):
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
