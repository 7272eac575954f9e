"""Unwraps prepared objects, and says what is pickled in their place."""

import operator
from abc import ABC
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbaccel._runtime import torch_compat

REDUCER = "_nbaccel_reducer"


class Proxy:
    """A prepared object that has the attributes of the user's, and is pickled as that."""

    _nbaccel_wrapped: Any = None

    def _nbaccel_plain(self) -> Any:
        return self._nbaccel_wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._nbaccel_wrapped, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(self._nbaccel_wrapped)


class PreparedKind(ABC):  # noqa: B024
    """A subclass stands in `isinstance` for the prepared objects that are registered with it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"nbaccel's {type(self).__name__} is only for isinstance(). To get one, use "
            "accelerator.prepare()."
        )


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Those of all its groups, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def reduce_to(value: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns to have `value` pickled in the object's place."""
    return operator.getitem, ([value], 0)


def plain(value: Any) -> Any:
    """`value` without its wrappers. One of ours says what it wraps in `_nbaccel_plain`."""
    while (inner := _inside(value)) is not value:
        value = inner
    return value


def set_reducer(value: Tensor | nn.Module | Optimizer, reduce: Callable[[], Any]) -> None:
    """Send a sharded `value` to the kernel as `reduce()` says, in the form of `__reduce__`."""
    # A copy of `value` inherits its attributes, and must not pass for it.
    vars(value)[REDUCER] = id(value), reduce


def custom_reduction(value: Any) -> Any:
    """What `set_reducer` has said of `value`, or `None`. It may need every rank."""
    if not issubclass(type(value), Tensor | nn.Module | Optimizer):
        return None
    owner, reduce = vars(value).get(REDUCER, (None, None))
    return reduce() if owner == id(value) else None


def is_prepared(value: Any) -> bool:
    return any("_nbaccel_plain" in vars(base) for base in type(value).__mro__)


def _inside(value: Any) -> Any:
    kind = type(value)
    if is_prepared(value):
        return value._nbaccel_plain()
    if issubclass(kind, DistributedDataParallel):
        return value.module
    return torch_compat.uncompiled(value)


def unwrap(model: Any, keep_compiled: bool) -> Any:
    """`plain`, or with `keep_compiled` only as far as the user's own `torch.compile`."""
    while (inner := _inside(model)) is not model:
        is_compiled = not is_prepared(model) and not isinstance(model, DistributedDataParallel)
        if keep_compiled and is_compiled and _inside(inner) is inner:
            break
        model = inner
    return model


def unprepared(value: Any) -> Any:
    """`value` without the wrappers of any `Accelerator`, but with the user's own."""
    while is_prepared(value) and (inner := value._nbaccel_plain()) is not value:
        value = inner
    return value
