"""The save or load hooks of an accelerator, of which a cell that runs again replaces its own."""

import functools
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.hooks import RemovableHandle

from nbaccel._runtime import sources

Hook = Callable[..., None]


@dataclass(frozen=True)
class _Entry:
    hook: Hook
    place: int
    cell: str
    text: list[str]
    """The cell's lines, which are the same when it is run again unchanged."""


class Hooks(dict[int, _Entry]):
    """By the ids of their handles. A script is one cell, so there no hook is ever replaced."""

    def in_order(self) -> list[Hook]:
        return [entry.hook for entry in sorted(self.values(), key=lambda entry: entry.place)]

    def add(self, hook: Hook) -> RemovableHandle:
        handle, cell = RemovableHandle(self), sources.running_cell()
        files = (frame.filename for frame in sources.stack(sys._getframe()))
        text = next((linecache.getlines(f) for f in files if sources.label(f) == cell), [])
        replaced = self._replaced_by(hook, cell, text)
        place = handle.id if replaced is None else self.pop(replaced).place
        self[handle.id] = _Entry(hook, place, cell, text)
        return handle

    def _replaced_by(self, hook: Hook, cell: str, text: list[str]) -> int | None:
        name, bound = _parts(hook)
        earlier = {k: e for k, e in self.items() if e.cell != cell and _parts(e.hook)[0] == name}
        own = {k: [v for v in _parts(e.hook)[1] if _lacks(bound, v)] for k, e in earlier.items()}
        for key, entry in earlier.items():
            if entry.text == text or not own[key]:
                return key
        # One function may serve two objects, as in `first.save` and `second.save`.
        for key, entry in earlier.items():
            if not any(map(_is_in_use, own[key])):
                warnings.warn(
                    f"This hook replaces the {name[0]} that {entry.cell} registered, whose "
                    f"{type(own[key][0]).__name__} no variable holds any more. To keep both, "
                    "register them in one cell.",
                    stacklevel=4,
                )
                return key
        return None


def _parts(hook: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """What names the hook's function, and the values to which the hook binds it."""
    if isinstance(hook, functools.partial):
        name, bound = _parts(hook.func)
        return name, [*bound, *hook.args, *hook.keywords.values()]
    if inspect.ismethod(hook):
        return _parts(hook.__func__)[0], [hook.__self__]
    if not inspect.isfunction(hook):
        return (type(hook).__qualname__, type(hook).__module__), [hook]
    name, code = (hook.__qualname__, hook.__module__), hook.__code__
    if hook.__name__ == "<lambda>":
        return (*name, code.co_code, code.co_consts, code.co_names), _captured(hook)
    # A function that the notebook defines again is the same hook, whatever it now holds.
    return name, _captured(hook) if "<locals>" in hook.__qualname__ else []


def _captured(function: Any) -> list[Any]:
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            values.append(cell.cell_contents)
    return values


def _is_constant(value: Any) -> bool:
    return isinstance(value, str | int | float | os.PathLike)


def _lacks(values: list[Any], value: Any) -> bool:
    return not any(
        v is value or (_is_constant(v) and _is_constant(value) and v == value) for v in values
    )


def _is_in_use(value: Any) -> bool:
    variables = list(vars(sys.modules["__main__"]).items())
    return _is_constant(value) or any(v is value and name[:1] != "_" for name, v in variables)
