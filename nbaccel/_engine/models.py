"""A prepared model: the user's own to look at, with `forward` and its methods rerouted."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._engine.precision import Precision
from nbaccel._runtime import nested, wrappers

_OF_EVERY_MODULE = frozenset(dir(nn.Module))


class Route:
    """How calls reach a model. This one adds mixed precision; a strategy's may add more."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.model, self.precision = model, precision

    def forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `call`, which is the model or its `forward`."""
        return self.cast(call, *args, **kwargs)

    def method(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run another of the model's methods, which may or may not compute anything."""
        return self.cast(call, *args, **kwargs)

    def cast(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.precision.dtype is None:
            return call(*args, **kwargs)
        with self.precision.autocast():
            return nested.apply(_widened, call(*args, **kwargs))

    def attribute(self, name: str) -> Any:
        """What the prepared model has that the user's lacks. Raises `AttributeError` if nothing."""
        raise AttributeError(name)


def _widened(leaf: Any) -> Any:
    is_output = isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)
    return leaf.float() if is_output and leaf.dtype in (torch.float16, torch.bfloat16) else leaf


class _Prepared:
    """Mixed into a subclass of the model's class, whose one instance shares the model's `__dict__`.

    So types, attributes, hooks and keys are all the model's, and the model itself is not changed.
    """

    __slots__ = ("_nbaccel_route",)
    _nbaccel_route: Route

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # `type(model)(...)`, as in a slice of a `Sequential`, builds a model that is not prepared.
        return cls.__bases__[1](*args, **kwargs)

    def _nbaccel_plain(self) -> nn.Module:
        return self._nbaccel_route.model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route = self._nbaccel_route
        return route.forward(route.model, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        route = object.__getattribute__(self, "_nbaccel_route")
        try:
            value = getattr(route.model, name)
        except AttributeError as missing:
            try:
                return route.attribute(name)
            except AttributeError:
                raise missing from None
        # Wrappers such as peft's and `torch.compile`'s pass on the methods of the model inside.
        if inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
            return functools.wraps(value)(functools.partial(route.method, value))
        return value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return wrappers.reduce_to(self._nbaccel_plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._nbaccel_plain(), memo)


def routed(route: Route) -> nn.Module:
    """A stand-in for `route.model` whose calls go through `route`."""
    kind = type(route.model)
    members: dict[str, Any] = {
        name: _rerouted(name, function)
        for name, function in _functions(kind).items()
        if name == "forward"
        or not (name in _OF_EVERY_MODULE or name.startswith(("__", "_nbaccel")))
    }
    members.update(__module__=kind.__module__, __qualname__=kind.__qualname__, __doc__=kind.__doc__)
    prepared: nn.Module = object.__new__(type(kind)(kind.__name__, (_Prepared, kind), members))  # type: ignore[misc]
    object.__setattr__(prepared, "__dict__", vars(route.model))
    object.__setattr__(prepared, "_nbaccel_route", route)
    return prepared


def _functions(kind: type) -> dict[str, Callable[..., Any]]:
    members = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if inspect.isfunction(value)}


def _rerouted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(self: _Prepared, /, *args: Any, **kwargs: Any) -> Any:
        route = self._nbaccel_route
        run = route.forward if name == "forward" else route.method
        result = run(getattr(route.model, name), *args, **kwargs)
        return self if result is route.model else result

    return wrapper


def with_precision(model: nn.Module, precision: Precision) -> nn.Module:
    """`model`, computing in mixed precision and giving its outputs in fp32."""
    return model if precision.dtype is None else routed(Route(model, precision))


def route_of(model: object) -> Route | None:
    return model._nbaccel_route if isinstance(model, _Prepared) else None
