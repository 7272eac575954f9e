"""Builds a model with its parameters on a chosen device, or with no memory behind them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from nbaccel._bigmodel.heap import OffTheHeap

# torch's hook is global. This confines it to the innermost context of the thread that opened it.
_innermost: ContextVar[object] = ContextVar("innermost")


def init_empty_weights(include_buffers: bool | None = None) -> AbstractContextManager[None]:
    """Build models whose parameters take no memory. Tied parameters stay tied.

    Example:
        >>> with init_empty_weights():
        ...     model = nn.Linear(100_000, 10_000)

    Args:
        include_buffers: Leave buffers empty too. Those that no checkpoint holds, such as a rotary
            embedding's frequencies, then cannot be loaded.

    Returns:
        A context manager.
    """
    return init_on_device("meta", include_buffers)


@contextmanager
def init_on_device(
    device: torch.device | str | int, include_buffers: bool | None = None
) -> Iterator[None]:
    """Build models with their parameters on a chosen device.

    Args:
        device: Where each parameter goes as soon as its module registers it.
        include_buffers: Make buffers, and every other new tensor, there too.

    Returns:
        A context manager.
    """
    target = torch.device(device)
    moved = WeakIdKeyDictionary()

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if _innermost.get(None) is not move or nn.parameter.is_lazy(parameter):
            return parameter
        if parameter not in moved:
            data = parameter.detach().to(target)
            if data.device == parameter.device:
                return parameter
            moved[parameter] = nn.Parameter(data, parameter.requires_grad)
            moved[parameter].__class__ = type(parameter)
            vars(moved[parameter]).update(vars(parameter))
        replacement: nn.Parameter = moved[parameter]
        return replacement

    token = _innermost.set(move)
    try:
        with (
            register_module_parameter_registration_hook(move),  # type: ignore[arg-type]
            target if include_buffers or target.type == "cpu" else OffTheHeap(),
        ):
            yield
    finally:
        _innermost.reset(token)
