"""Builds exceptions from their parts, since a class's own constructor may take any arguments."""

import functools
import types
from contextlib import suppress
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def attributes_of(error: BaseException) -> dict[str, Any]:
    """With those kept outside `__dict__`: `args`, slots, and fields such as `errno`."""
    found = {}
    for base in type(error).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, _FIELDS) and not name.startswith("__") and hasattr(error, name):
                value = getattr(error, name)
                # A built-in field reads as None until it is set, and `str` knows the difference.
                if value is not None or base.__module__ != "builtins":
                    found[name] = value
    return found | vars(error)


def assemble(kind: type[E], attributes: dict[str, Any]) -> E:
    """An instance of `kind`, for which none of its Python code has run."""
    native: Any = kind
    while not isinstance(vars(native).get("__new__"), types.BuiltinFunctionType):
        native = native.__base__
    error: E = native.__new__(kind)
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
    return error


@functools.lru_cache(maxsize=256)
def combined(ours: type[E], theirs: type[BaseException], *own: str) -> type[E]:
    """A subclass of both, named as `ours` is. Its `own` attributes hide any of `theirs`."""
    if issubclass(ours, theirs):
        return ours
    members = {
        **dict.fromkeys(own),
        "__module__": ours.__module__,
        "__doc__": ours.__doc__,
        "__setstate__": BaseException.__setstate__,
        "__setattr__": BaseException.__setattr__,  # `theirs` may be a frozen dataclass
        "__bool__": lambda _: True,  # or have a length of 0
    }
    return types.new_class(ours.__name__, (ours, theirs), exec_body=lambda ns: ns.update(members))


class InParts:
    """Is unpickled as `error`. Python would call its class with its `args`, which may not fit."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind, attributes = type(self._error), attributes_of(self._error)
        if getattr(kind.__reduce__, "__objclass__", kind).__module__ == "builtins":
            with suppress(TypeError, AttributeError):
                assemble(kind, attributes)
                return assemble, (kind, attributes)
        return self._error.__reduce_ex__(protocol)
