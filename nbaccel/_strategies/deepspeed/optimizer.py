"""Makes DeepSpeed's one-piece update fit a loop that clips, steps and clears by itself."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbaccel._runtime import wrappers
from nbaccel._runtime.communicator import Communicator
from nbaccel._strategies import shards, unsharding
from nbaccel._strategies.deepspeed.partitions import Group, Layout, ZeroOptimizerState
from nbaccel._strategies.shards import Stored
from nbaccel.errors import ConfigError

ONE_OPTIMIZER = (
    "DeepSpeed trains with one optimizer, the last that was prepared. Put the parameters in "
    "groups of one, or use FSDP."
)


@contextmanager
def as_local_rank(device: torch.device) -> Iterator[None]:
    """DeepSpeed needs this variable, and takes it for the number of its device."""
    before = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = (before or "0") if device.index is None else str(device.index)
    try:
        yield
    finally:
        del os.environ["LOCAL_RANK"]
        os.environ.update({} if before is None else {"LOCAL_RANK": before})


class ZeroOptimizer(Optimizer):
    """Its groups are those of the optimizer inside, whose parameters are now flat partitions.

    ZeRO keeps gradients where only its own step can reach them. So changes to them are noted here,
    and made at the moment it hands them to that optimizer.
    """

    def __init__(self, layout: Layout, groups: list[Group], communicator: Communicator) -> None:
        self.engine, self._layout, self._communicator = layout.engine, layout, communicator
        self.inner: Optimizer = self.engine.optimizer.optimizer
        self.defaults, self.state = self.inner.defaults, self.inner.state
        self.param_groups = self.inner.param_groups
        self._active = list(self.param_groups)
        """DeepSpeed knows only the groups with something to train. A scheduler counts them all."""
        self.param_groups[:] = [options for options, _ in groups]
        for options in self.param_groups:
            options.update(self.defaults | options)
        self._nbaccel_state = ZeroOptimizerState(self.inner, layout, groups)
        self.trained = set(layout.masters)
        self.overflowed = self.is_replaced = self._has_gradients = self._is_given_up = False
        self._is_reduced = True
        self._factor = 1.0
        self._bound: float | None = None
        self.inner.register_step_pre_hook(self._adjust_gradients)
        wrappers.set_reducer(self.inner, self._reduce)
        wrappers.set_reducer(self, partial(wrappers.reduce_to, self.inner))

    def __repr__(self) -> str:
        return repr(self.inner)

    @contextmanager
    def _in_deepspeed(self) -> Iterator[None]:
        every, self.param_groups[:] = list(self.param_groups), self._active
        try:
            with as_local_rank(self._communicator.device):
                yield
        finally:
            self.param_groups[:] = every

    def backward(self, loss: Tensor, last: bool, **kwargs: Any) -> None:
        if unknown := set(kwargs) - {"retain_graph"}:
            raise ConfigError(f"DeepSpeed's backward does not support {min(unknown)}.")
        self.engine.set_gradient_accumulation_boundary(last)
        self._has_gradients, self._is_reduced = True, last
        with self._in_deepspeed():
            self.engine.backward(loss / self._factor, scale_wrt_gas=False, **kwargs)

    def give_up(self) -> None:
        """Drop the gradients at the next forward pass: doing it takes every rank."""
        self._is_given_up = self._has_gradients

    def before_forward(self) -> None:
        if self._is_given_up:
            self.zero_grad()

    def norm(self) -> Tensor:
        """That of the gradients, or NaN before the window's last batch has reduced them."""
        if not (self._has_gradients and self._is_reduced):
            return torch.tensor(torch.nan if self._has_gradients else 0.0)
        return self._layout.gradient_norm() * self._factor

    def scale(self, factor: float) -> None:
        self._factor *= factor
        if self._bound is not None:
            self._bound *= factor

    def clamp(self, bound: float) -> None:
        self._bound = bound if self._bound is None else min(bound, self._bound)

    def _adjust_gradients(self, _optimizer: Optimizer, _args: Any, kwargs: Any) -> None:
        later = float(kwargs.get("grad_scale") or 1.0)  # DeepSpeed's CPU Adam unscales by itself.
        for group in self.inner.param_groups:
            for gradient in (flat.grad for flat in group["params"] if flat.grad is not None):
                if self._factor != 1.0:
                    gradient.mul_(self._factor)
                if self._bound is not None:
                    gradient.clamp_(-self._bound * later, self._bound * later)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.is_replaced:
            raise ConfigError(ONE_OPTIMIZER)
        if closure is not None:
            raise ConfigError("DeepSpeed does not support step(closure).")
        if self._has_gradients and not self._is_given_up:
            zero, limit = self.engine.optimizer, self.engine.gradient_clipping()
            # It clips before the factor is applied.
            zero.clip_grad = limit / self._factor if self._factor else 0.0
            self._finish(self.engine.step)
            self.overflowed = bool(zero.overflow)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """A step clears the gradients, and nothing else does: so take one that changes nothing."""
        if not self._has_gradients:
            return
        if not self._is_reduced:
            self.engine.set_gradient_accumulation_boundary(True)
            if self.engine.zero_optimization_partition_gradients():
                self.engine.optimizer.finalize_gradient_accumulation_boundary()
            else:
                self.engine.allreduce_gradients()
        own = vars(self.inner).get("step")
        vars(self.inner)["step"] = lambda *_args, **_kwargs: None
        try:
            self._finish(self.engine.optimizer.step)
        finally:
            del vars(self.inner)["step"]
            vars(self.inner).update({"step": own} if own else {})

    def _finish(self, step: Callable[[], Any]) -> None:
        try:
            with self._in_deepspeed():
                step()
        finally:
            self._has_gradients = self._is_given_up = False
            self._factor, self._bound = 1.0, None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError("DeepSpeed cannot add parameters to an optimizer after prepare.")

    def state_dict(self) -> dict[str, Any]:
        """The state as one plain process would have it. Every rank calls this."""
        self._communicator.barrier("optimizer.state_dict()")
        state, join = (
            self._nbaccel_state.get(),
            partial(shards.whole, communicator=self._communicator),
        )
        state["state"] = {n: shards.all_whole(each, join) for n, each in state["state"].items()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        moments = {
            number: {k: Stored.of(v) if isinstance(v, Tensor) else v for k, v in each.items()}
            for number, each in state_dict["state"].items()
        }
        self._nbaccel_state.put({**state_dict, "state": moments})

    def _reduce(self) -> tuple[Any, ...]:
        view = self._nbaccel_state
        moments = {view.parameters[n]: each for n, each in self.state_dict()["state"].items()}
        state = {
            "defaults": self.defaults,
            "state": defaultdict(dict, moments),
            "param_groups": [{**options, "params": list(own)} for options, own in view.groups],
        }
        return unsharding.rebuilt(type(self.inner), state)


class SelfStepping:
    """A scheduler that DeepSpeed advances with each update."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def _nbaccel_plain(self) -> Any:
        return self.scheduler

    def step(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)
