"""Lets a sharded model go back to the kernel as the ordinary model that it was."""

import copyreg
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from nbaccel._runtime import recovery, wrappers
from nbaccel._runtime.communicator import Communicator

Join = Callable[[Any], Tensor]
"""Makes a parameter whole, with every rank's help."""

_CALL = "return"
HOOKS = [name for name, value in vars(nn.Module()).items() if "hooks" in name and value == {}]


@dataclass
class _Launch:
    keeps_result: bool
    gatherer: "ParameterGatherer | None" = None


_launch: _Launch | None = None


@contextmanager
def in_launch(keeps_result: bool) -> Iterator[None]:
    """Around a launched function and the packing of its result. A rank that returns no model
    stays to help those that do, as after `if accelerator.is_main_process: return model`.
    """
    global _launch
    _launch = launch = _Launch(keeps_result)
    try:
        yield
        if launch.gatherer is not None:
            launch.gatherer.help_others()
    finally:
        _launch = None


@contextmanager
def in_pause(keeps_result: bool) -> Iterator[None]:
    """The same, around the packing of a value in the middle of a launch."""
    assert _launch is not None
    before, _launch.keeps_result = _launch.keeps_result, keeps_result
    try:
        yield
        if _launch.gatherer is not None:
            _launch.gatherer.help_others()
    finally:
        _launch.keeps_result = before


class ParameterGatherer:
    """Numbers the sharded parameters of one `Accelerator`, so that any rank can ask for one."""

    def __init__(self, communicator: Communicator, strategy: str) -> None:
        self._communicator = communicator
        self._numbers = itertools.count()
        self._joins: WeakValueDictionary[int, Callable[[], Tensor]] = WeakValueDictionary()
        self._kept: list[object] = []
        """In a launch, a rank has to keep its shards until the others have returned."""
        recovery.cannot_regroup(self, strategy)

    def offer(self, own: Callable[[], Any]) -> Callable[[], Any]:
        """A function with which any rank has all ranks run their `own`, and gets its result."""
        number = next(self._numbers)
        self._joins[number] = own
        if _launch is not None:
            _launch.gatherer = self
            self._kept.append(own)
        return lambda: self._round(number, own)[number]

    def register(self, parameter: Tensor, join: Join) -> None:
        fetch = self.offer(partial(join, parameter))

        def reduce() -> tuple[Any, ...]:
            values = fetch()
            values = values if _launch is None or _launch.keeps_result else torch.empty(0)
            if not isinstance(parameter, nn.Parameter):
                return wrappers.reduce_to(values)  # a buffer of one stage
            return nn.Parameter, (values, parameter.requires_grad)

        wrappers.set_reducer(parameter, reduce)

    def clear(self) -> None:
        self._kept.clear()

    def help_others(self) -> None:
        while self._kept and self._round(None, None):
            pass

    def _round(self, wanted: int | None, own: Callable[[], Tensor] | None) -> dict[int, Tensor]:
        """Join what any rank asks for. `own` joins the parameter that this one has `wanted`."""
        asked = {n for n in self._communicator.exchange(_CALL, wanted) if n is not None}
        return {n: own() if own and n == wanted else self._joins[n]() for n in sorted(asked)}


@contextmanager
def reverted_on_return(
    model: nn.Module, tidy: Callable[[nn.Module, nn.Module], None] | None = None
) -> Iterator[None]:
    """The classes, attributes and hooks that `model` gains inside this are not sent to the kernel.

    `tidy(module, copy)` can put right what a library changes later.
    """
    before = {module: (type(module), _members(module)) for module in model.modules()}
    yield
    for module, (kind, members) in before.items():
        _pickle_without(module, kind, _members(module) - members, tidy)


def _members(module: nn.Module) -> set[Any]:
    """The names of its attributes, and the numbers of its hooks."""
    return {*vars(module), *(number for name in HOOKS for number in getattr(module, name))}


def _pickle_without(
    module: nn.Module,
    kind: type[nn.Module],
    added: set[Any],
    tidy: Callable[[nn.Module, nn.Module], None] | None,
) -> None:
    def without(mapping: Any) -> Any:
        return type(mapping)((key, value) for key, value in mapping.items() if key not in added)

    def users_hooks(name: str) -> Any:
        hooks = without(getattr(module, name))
        return type(hooks)((key, hook) for key, hook in hooks.items() if not _is_late(hook))

    def reduce() -> tuple[Any, ...]:
        copy = object.__new__(kind)
        vars(copy).update(without(vars(module)))
        vars(copy).update({name: users_hooks(name) for name in HOOKS})
        del vars(copy)[wrappers.REDUCER]
        if tidy is not None:
            tidy(module, copy)
        copy = wrappers.plain(copy)
        return rebuilt(type(copy), copy.__getstate__())

    wrappers.set_reducer(module, reduce)


def _is_late(hook: object) -> bool:
    """These libraries add some of their hooks only at the first forward pass."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.", "deepspeed."))


def rebuilt(kind: type, state: Any) -> tuple[Any, ...]:
    """Tells pickle to make a `kind` first and its `state` after, which may refer back to it."""
    return vars(copyreg)["_reconstructor"], (kind, object, None), state
