"""What the engine registers so that training can go on after a failed `%%distributed` cell."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakMethod

from torch.optim import Optimizer


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


_companions: WeakKeyDictionary[Optimizer, list[Stateful]] = WeakKeyDictionary()
_resets: list[tuple[WeakMethod[Callable[[], None]], bool]] = []
_has_stepped = False
_checkpoint: str | None = None
_bound: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def keep_in_step(optimizer: Optimizer, companion: Stateful) -> None:
    """Copy `companion` (a loss scaler, say) with the plain `optimizer` when replicas are realigned.

    `companion` must not refer to `optimizer`. torch's schedulers are found without this.
    """
    _companions.setdefault(optimizer, []).append(companion)


def companions(optimizer: Optimizer) -> list[Stateful]:
    return list(_companions.get(optimizer, ()))


def on_failure(method: Callable[[], None], in_a_step: bool = False) -> None:
    """Call `method`, while its object lives, on each rank after a failed cell.

    It drops what was left half finished, and makes no collective call. With `in_a_step` it is
    called only if some rank had begun a backward pass, so that a typo costs no gradients.
    """
    _resets[:] = [entry for entry in _resets if entry[0]() is not None]
    _resets.append((WeakMethod(method), in_a_step))


def note_step(has_begun: bool = True) -> None:
    global _has_stepped
    _has_stepped = has_begun


def has_stepped() -> bool:
    return _has_stepped


def reset_after_failure(in_a_step: bool = True) -> None:
    for reference, only_in_a_step in list(_resets):
        if (in_a_step or not only_in_a_step) and (method := reference()):
            method()


def note_checkpoint(folder: object) -> None:
    global _checkpoint
    _checkpoint = str(folder)


def last_checkpoint() -> str | None:
    """The folder that this process last saved its state to, or loaded it from."""
    return _checkpoint


def cannot_regroup(model: Any, strategy: str) -> None:
    """Record that `model` does not survive new process groups, so that the user is told."""
    _bound[model] = strategy


def strategies_that_cannot_regroup() -> set[str]:
    return set(_bound.values())
