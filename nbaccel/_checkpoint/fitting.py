"""Says why saved state does not fit a model or an optimizer, before any of it is loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from nbaccel._display.columns import listed
from nbaccel._runtime import torch_compat
from nbaccel._strategies.shards import Stored
from nbaccel._strategies.state import ModelState, OptimizerState, parameter_numbers


def model_problems(
    model: ModelState, saved: Mapping[str, Any], *, strict: bool = True, assign: bool = False
) -> Iterator[str]:
    current = model.get()
    if strict and (missing := [key for key in current if key not in saved]):
        yield f"it lacks {listed(missing)}"
    if strict and (extra := [key for key in saved if key not in current]):
        yield f"the model has no {listed(extra)}"
    resizable = set(_resizable_buffers(model.module))
    misshapen, empty = [], []
    for key, value in saved.items():
        target: Any = current.get(key)
        if not isinstance(value, Stored) or not hasattr(target, "shape") or is_lazy(target):
            continue
        if key not in resizable and not key.endswith(torch_compat.EXTRA_STATE):
            if value.shape != (shape := tuple(target.shape)):
                misshapen.append(f"{key} is {list(value.shape)} there and {list(shape)} here")
            if getattr(target, "is_meta", False) and not assign:
                empty.append(key)
    if misshapen:
        yield listed(misshapen)
    if empty:
        yield f"the model has no memory for {listed(empty)} (they are on the meta device)"
    if not misshapen and (fixed := list(model.unwritable(saved))):
        yield f"it has other values for {listed(fixed)}, which are offloaded and cannot be changed"


def _resizable_buffers(model: nn.Module) -> Iterator[str]:
    """Observers and caches take the size of what they load, in a loader of their own."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if torch_compat.has_own_loader(module):
            yield from (name for name, _ in module.named_buffers(prefix, recurse=False))


def optimizer_problems(
    optimizer: OptimizerState, saved: Mapping[str, Any], about: Mapping[str, Any] | None
) -> Iterator[str]:
    if "param_groups" not in saved:
        return
    shapes = optimizer.shapes()
    there = [len(group["params"]) for group in saved["param_groups"]]
    if there != (here := [len(group) for group in shapes]):
        yield f"its groups hold {there} parameters, and the optimizer's hold {here}"
        return
    if about is None:
        return
    now = describe(optimizer)
    unset = set(optimizer.optimizer.defaults).difference(*saved["param_groups"])
    if about["class"] != now["class"] and unset:
        yield f"it was saved from {about['class']}, and this one is {now['class']}"
    for number, was, shape in zip(
        parameter_numbers(saved), about["shapes"], now["shapes"], strict=True
    ):
        if was != shape:
            yield f"parameter {number} is {was} there and {shape} here"
            return


def describe(optimizer: OptimizerState) -> dict[str, Any]:
    """What an optimizer's own state dict does not say of it."""
    shapes = [list(shape) for group in optimizer.shapes() for shape in group]
    return {"class": type(optimizer.optimizer).__name__, "shapes": shapes}
