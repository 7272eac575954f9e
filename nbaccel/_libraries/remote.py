"""Lets a rank use an object that has to stay in the kernel."""

import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import cloudpickle

from nbaccel.errors import TransferError

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class Kernel:
    """A rank's ways to its kernel."""

    request: Callable[[bytes], bytes]
    """Takes bytes to `respond`, and returns its answer."""
    store: Callable[[], "Store"]
    """Connects to the store that the kernel hosts."""


_numbers = itertools.count()
_served: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_kernel: Kernel | None = None


def serve(value: Any) -> int:
    """In the kernel: the number by which ranks can reach `value`, for as long as it lives."""
    return _served.setdefault(value, next(_numbers))


def served(number: int) -> Any:
    for value, its_number in list(_served.items()):
        if its_number == number:
            return value
    raise TransferError("This stands for an object of the kernel's, which has since been deleted.")


def respond(request: bytes) -> bytes:
    """In the kernel: run what a rank has asked for."""
    try:
        number, function = pickle.loads(request)
        return bytes(cloudpickle.dumps((function(served(number)), None)))
    except Exception as error:
        try:
            return bytes(cloudpickle.dumps((None, error)))
        except Exception:
            return pickle.dumps((None, RuntimeError(f"{type(error).__name__}: {error}")))


def install(kernel: Kernel | None) -> None:
    global _kernel
    _kernel = kernel


def kernel() -> Kernel:
    if _kernel is None:
        raise TransferError(
            "This stands for an object of the kernel's, which only a rank's own process can "
            "reach. Pass plain values to a DataLoader's workers and other child processes."
        )
    return _kernel


def call(number: int, function: Callable[[Any], Any]) -> Any:
    """In a rank: `function(value)`, run in the kernel on the `value` that has this `number`."""
    result, error = pickle.loads(kernel().request(cloudpickle.dumps((number, function))))
    if error is not None:
        raise error
    return result
