"""A launch's arguments as short texts, which are equal where the values are."""

import dataclasses
import enum
import inspect
import numbers
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from nbaccel._serialization import fingerprints

_MOST_FIELDS = 200
_DEEPEST = 4
_LONGEST = 80


def arguments(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    with_defaults: bool = True,
) -> dict[str, str]:
    """By the parameters' names, and a config's fields as `config.lr`."""
    while isinstance(function, partial):
        args, kwargs = [*function.args, *args], {**function.keywords, **kwargs}
        function = function.func
    try:
        bound = inspect.signature(function).bind_partial(*args, **kwargs)
    except (TypeError, ValueError):
        return _flat({f"args[{index}]": value for index, value in enumerate(args)} | {**kwargs})
    if with_defaults:
        bound.apply_defaults()
    return _flat(bound.arguments)


def variables(used: Mapping[str, Any]) -> dict[str, str]:
    """Those of the notebook's that can be written out. An experiment often differs by one."""
    fields = (field for name, value in used.items() for field in _fields(name, value, 0))
    return {name: _text(value) for name, value in fields if _is_literal(value)}


def _flat(values: Mapping[str, Any]) -> dict[str, str]:
    return {n: _text(v) for name, value in values.items() for n, v in _fields(name, value, 0)}


def _fields(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    parts = _parts(value) if depth < _DEEPEST else None
    if parts is None or len(parts) > _MOST_FIELDS or not all(type(key) is str for key in parts):
        yield name, value
        return
    for key, part in parts.items():
        if not key.startswith("_"):
            yield from _fields(f"{name}.{key}", part, depth + 1)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, type):  # `class CFG: lr = 0.1`
        own = vars(value) if value.__module__ == "__main__" else {}
        return {k: v for k, v in own.items() if k[0] != "_" and not hasattr(v, "__get__")} or None
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    is_config = (
        isinstance(value, Namespace | SimpleNamespace) or type(value).__module__ == "__main__"
    )
    if is_config and not (callable(value) or hasattr(value, "__getitem__")):
        return getattr(value, "__dict__", None)
    return None


def _is_literal(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple):
        is_small = len(value) <= _MOST_FIELDS and depth < _DEEPEST
        return is_small and all(_is_literal(each, depth + 1) for each in value)
    is_of_torch = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    kinds = (numbers.Number, str, enum.Enum, os.PathLike, range, type(None))
    return is_of_torch or isinstance(value, kinds)


def _text(value: Any) -> str:
    if isinstance(value, ModuleType) or inspect.isclass(value) or inspect.isroutine(value):
        text = str(getattr(value, "__name__", value))
        if text != "<lambda>":
            return text
    elif _is_literal(value):
        text = str(value) if isinstance(value, numbers.Number | os.PathLike) else repr(value)
        if len(text) <= _LONGEST:
            return text
        text = f"{text[: _LONGEST // 2]}…"
    else:
        text = type(value).__name__
    return f"{text} #{fingerprints.Reader().take(value).summary() >> 40:06x}"
