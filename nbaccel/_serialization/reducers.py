"""Reductions for everyday objects that cloudpickle cannot take, or would quietly change."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.optim.lr_scheduler import LRScheduler

from nbaccel._runtime import torch_compat

_Cached = type(functools.lru_cache(len))


def reduce_instance(value: Any) -> Any:
    """`None` for a value that needs no help."""
    kind = type(value)
    if kind is _Cached and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}  # it has a lock before Python 3.12
    # `torch.backends.cudnn`, for one.
    name = value.__name__ if kind is not ModuleType and issubclass(kind, ModuleType) else None
    if name and id(sys.modules.get(name)) == id(value):
        return importlib.import_module, (name,)
    if issubclass(kind, torch.nn.Module) and parametrize.is_parametrized(value):
        plain = parametrize.type_before_parametrizations(value)
        return _new, (plain,), vars(value), None, None, _fill_parametrized
    if issubclass(kind, LRScheduler) and not hasattr(kind, "__setstate__"):
        return _new, (kind,), vars(value), None, None, _fill_scheduler
    if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__:
        # Calling the class again fails unless `__init__` takes exactly its `args`.
        return _exception, (kind, value.args), vars(value)
    return None


def reduce_wrapper(function: Any) -> Any:
    """For a function that a decorator made, and that cannot be imported; else `None`."""
    if type(function) is not FunctionType:
        return None
    if function.__code__.co_filename == functools.__file__ and "registry" in vars(function):
        return _single_dispatch, (dict(vars(function)["registry"]),)
    if function.__globals__.get("__name__") == "torch.optim.optimizer" and "hooked" in vars(
        function
    ):
        # By value, it would call a copy of the list of hooks that every optimizer's step runs.
        return _hooked_step, (vars(function)["__wrapped__"],)
    if function.__globals__.get("__name__") == torch_compat.COMPILER_WRAPPERS:
        context = inspect.getclosurevars(function).nonlocals.get("self")
        if callable(context) and "__wrapped__" in vars(function):
            return _decorated, (context, vars(function)["__wrapped__"])
    return None


def _new(kind: Any) -> Any:
    return kind.__new__(kind)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _decorated(decorator: Callable[[Any], Any], function: Any) -> Any:
    return decorator(function)


def _hooked_step(step: Any) -> Any:
    hooked = torch.optim.Optimizer.profile_hook_step(step)
    vars(hooked)["hooked"] = True
    return hooked


def _single_dispatch(registry: Mapping[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


def _fill_parametrized(module: Any, state: dict[str, Any]) -> None:
    """`weight_norm` and its kin give a module a class of its own, which refuses to be pickled."""
    module.__setstate__(state)
    torch_compat.parametrize_again(module)


def _fill_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """A scheduler watches its optimizer's `step`, and warns when pickling has undone that."""
    vars(scheduler).update(state)
    if (optimizer := state.get("optimizer")) is not None:
        torch_compat.watch_steps(optimizer)


def _exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    try:
        # Built-in exceptions keep some fields, such as a SyntaxError's line, outside `__dict__`.
        error = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind)
    except TypeError:
        error = kind.__new__(kind, *args)
    error.args = args
    return error
