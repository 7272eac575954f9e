"""The optimizer that `prepare` returns: it steps and clears only at the end of a window."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from nbaccel._data import loops
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.precision import Precision
from nbaccel._engine.updates import Slot
from nbaccel._runtime.wrappers import Proxy


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class PreparedOptimizer(Proxy, Optimizer):
    """Other attributes are those of the user's `optimizer`."""

    state = _forwarded("state")
    param_groups = _forwarded("param_groups")
    defaults = _forwarded("defaults")

    def __init__(
        self, optimizer: Optimizer, accumulation: Accumulation, precision: Precision
    ) -> None:
        self.optimizer = self._nbaccel_wrapped = optimizer
        self._slot, self._updates = Slot(optimizer), accumulation.updates
        self._accumulation, self._precision = accumulation, precision
        self.calls = 0
        """How often `step` has been called."""
        self.updates_made = 0
        self.last_loops: list[loops.Loop] = []
        """The loaders' loops that fed the last call of `step`."""
        self._time = loops.here().time

    def __repr__(self) -> str:
        return repr(self.optimizer)

    @property
    def step_was_skipped(self) -> bool:
        """Whether fp16 overflow cancelled the last update."""
        return self._precision.skipped(self.optimizer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.calls += 1
        here = loops.here()
        here.note_training()
        same = [loop for loop in self.last_loops if loop.running]
        self.last_loops, self._time = here.since(self._time) or same or here.running[-1:], here.time
        if self._accumulation.sync_gradients:
            self.updates_made += 1
            return self._updates.step(self._slot, closure)
        loss = None if closure is None else closure()
        self._slot.spent = False
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        given = {} if set_to_none is None else {"set_to_none": set_to_none}
        self._updates.zero_grad(self._slot, **given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
