"""Packs a launch's function with its arguments, and words what its ranks did to their copies."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch

from nbaccel._libraries import registry as libraries
from nbaccel._serialization import lengthy
from nbaccel._serialization.packing import ToRanks
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.call import Returned
from nbaccel._worker.writes import may_hold_results
from nbaccel.errors import TransferError

LOST_TRAINING = (
    "The ranks trained their own copies of the model, and the kernel's copy is unchanged. "
    "To get the trained one, end the function with `return model`, and write "
    "`model = notebook_launcher(...){}`."
)


@dataclass(frozen=True)
class Packed:
    payload: Payload
    used: Mapping[str, Any]
    """The notebook's variables that the function reaches."""
    watched: Mapping[str, Any]
    """By name, the values into which it may write its results."""


def pack(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shared: SharedObjects,
    ranks: int,
    in_background: bool = False,
) -> Packed:
    kind = _WithoutKernel if in_background else _Noting
    packer = kind(vars(sys.modules["__main__"]), shared, ranks)
    packer.keeps_copies = shared.shares_files and not in_background
    given = {f"args[{i}]": v for i, v in enumerate(args)} | {**kwargs}
    if isinstance(function, partial):
        given |= {f"function.args[{i}]": v for i, v in enumerate(function.args)} | function.keywords
    elif isinstance(function, MethodType):
        given["self"] = function.__self__
    if not shared.shares_files:
        for name, value in lengthy.among(function, given, packer).items():
            packer.add(name, value)
            packer.cut()
    name = getattr(function, "__name__", "")
    packer.add(name if name.isidentifier() else "function", function)
    packer.add("args", tuple(args))
    packer.add("kwargs", dict(kwargs))
    variables = {id(v): name for name, v in list(packer.namespace.items()) if name[0] != "_"}
    candidates = packer.used | {variables.get(id(v), name): v for name, v in given.items()}
    watched = {name: value for name, value in candidates.items() if may_hold_results(value)}
    packer.add("variables", watched)
    return Packed(packer.finish(), packer.used, watched)


class _Noting(ToRanks):
    """Notes the models that it packs, and counts what the cells' functions enclose as used."""

    def reduce_definition(self, value: Any) -> Any:
        if type(value) is FunctionType and value.__globals__ is self.namespace:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    self.used.setdefault(name, cell.cell_contents)
        return super().reduce_definition(value)

    def unwrapped(self, value: Any) -> Any:
        inner = super().unwrapped(value)
        if inner is value and issubclass(type(value), torch.nn.Module):
            self.introduce(value)
        return inner


class _WithoutKernel(_Noting):
    def reduce_instance(self, value: Any) -> Any:
        if libraries.stays_in_kernel(value):
            raise TransferError(
                "lives in the kernel, which a background run does not depend on. Pass the values "
                "that you have taken from it."
            )
        return super().reduce_instance(value)


def lost_writes(returned: Mapping[int, Returned]) -> set[str]:
    """The kernel's variables that the ranks wrote into, and did not return."""
    written = {name for each in returned.values() for name in each.written}
    return written - {name for each in returned.values() if each.payload for name in each.brought}


def describe_lost_writes(names: Collection[str]) -> str:
    return (
        f"The ranks wrote into their own copies of {', '.join(f'`{n}`' for n in sorted(names))}, "
        "and the kernel's are unchanged. Return what you need from the function: "
        "`notebook_launcher` gives rank 0's value, or every rank's with `results=\"all\"`."
    )
