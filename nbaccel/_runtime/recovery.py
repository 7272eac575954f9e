"""What the engine registers so that training can go on after a failed `%%distributed` cell."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakMethod

from torch.optim import Optimizer


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


_companions: WeakKeyDictionary[Optimizer, list[Stateful]] = WeakKeyDictionary()
_resets: list[WeakMethod[Callable[[], None]]] = []
_bound: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def keep_in_step(optimizer: Optimizer, companion: Stateful) -> None:
    """Copy `companion` (a loss scaler, say) with the plain `optimizer` when replicas are realigned.

    `companion` must not refer to `optimizer`. torch's schedulers are found without this.
    """
    _companions.setdefault(optimizer, []).append(companion)


def companions(optimizer: Optimizer) -> list[Stateful]:
    return list(_companions.get(optimizer, ()))


def on_failure(method: Callable[[], None]) -> None:
    """Call `method`, while its object lives, on each rank after a failed cell.

    It drops what a half-finished step left behind, and makes no collective call.
    """
    _resets[:] = [reference for reference in _resets if reference() is not None]
    _resets.append(WeakMethod(method))


def reset_after_failure() -> None:
    for reference in list(_resets):
        if method := reference():
            method()


def cannot_regroup(model: Any, strategy: str) -> None:
    """Record that `model` does not survive new process groups, so that the user is told."""
    _bound[model] = strategy


def strategies_that_cannot_regroup() -> set[str]:
    return set(_bound.values())
