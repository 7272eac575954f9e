"""Says where inside a value the part that cannot be pickled is, and what to do about it."""

import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from nbaccel._serialization.functions import is_local, names_in
from nbaccel.errors import TransferError

_SEARCH_LIMIT = 200_000


def explain(path: str, value: Any, error: Exception) -> str:
    if isinstance(error, TransferError):
        return f"`{path}` {error}"
    return (
        f"`{path}` cannot be pickled, so it cannot travel to another process. "
        f"It is a {type(value).__name__} ({type(error).__name__}: {error}).\n"
        "Create it in the code that the ranks run, or remove it from the object that holds it."
    )


def path_to(target: Any, roots: Mapping[str, Any]) -> str:
    """The shortest expression that leads from one of the named `roots` to `target`."""
    seen, waiting = set(map(id, roots.values())), deque(roots.items())
    while waiting and len(seen) < _SEARCH_LIMIT:
        path, value = waiting.popleft()
        if value is target:
            return path
        with suppress(Exception):
            for child_path, child in _parts(path, value):
                if id(child) not in seen:
                    seen.add(id(child))
                    waiting.append((child_path, child))
    return f"a part of {', '.join(roots)}"


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, ModuleType) or (isinstance(value, type) and not is_local(value)):
        return
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType) and is_local(value):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield from ((f"{path}.__self__", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{key}", getattr(value, key)) for key in ("func", "args", "keywords"))
    elif isinstance(value, torch.nn.Module):
        yield from ((f"{path}.{name}", child) for name, child in value.named_children())
    yield from ((f"{path}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
    for slot in getattr(type(value), "__slots__", ()):
        yield f"{path}.{slot}", getattr(value, slot, None)
    yield type(value).__name__, type(value)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, known = function.__code__, function.__globals__
    yield from ((name, known[name]) for name in sorted(names_in(code)) if name in known)
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        yield name, parameter.default
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents
