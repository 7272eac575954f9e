"""Reads and writes the state of models and optimizers, wherever a strategy keeps it.

The state always has the keys and shapes that it would have in one plain process, which is what
lets a checkpoint move between strategies. A strategy that keeps it elsewhere than in ordinary
tensors or DTensors gives its wrappers an `_nbaccel_state`.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._bigmodel.installing import backing_of, is_composite, parts_of
from nbaccel._bigmodel.streaming import StreamedTensor
from nbaccel._runtime import wrappers
from nbaccel._strategies.shards import Index, Stored, is_dtensor


class ModelState:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def get(self) -> dict[str, Any]:
        """The state dict, without copies or collective calls. Tied keys hold the same object.

        A quantised weight appears as the plain tensors that it is made of.
        """
        state: dict[str, Any] = self.module.state_dict()
        # Each key gets a detached tensor of its own, and these kinds have no address to compare.
        first: dict[int, str] = {}
        for key, value in self.module.named_parameters(remove_duplicate=False):
            if (value.device.type == "xla" or is_dtensor(value)) and key in state:
                state[key] = state[first.setdefault(id(value), key)]
            elif is_quantized(value) and state.pop(key, None) is not None:
                for name, part in _plain_parts(key, value):
                    state[name] = part.backing.read() if isinstance(part, StreamedTensor) else part
        return state

    def _live(self) -> dict[str, Tensor]:
        live: dict[str, Tensor] = dict(self.module.named_buffers(remove_duplicate=False))
        for key, value in self.module.named_parameters(remove_duplicate=False):
            live.update(_plain_parts(key, value))
        return live

    def unwritable(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """The keys of offloaded weights that cannot be changed, and differ in `saved`."""
        for key, target in self._live().items():
            is_fixed = isinstance(target, StreamedTensor) and isinstance(saved.get(key), Stored)
            if is_fixed and not _holds(target, saved[key]):
                yield key

    def put(self, saved: dict[str, Any], **options: Any) -> None:
        """Load `saved`, whose tensors are `Stored`, and which is known to fit."""
        targets, state = self.module.state_dict(), copy.copy(saved)
        live = self._live()
        for key, value in saved.items():
            if not isinstance(value, Stored):
                continue
            if key in live and backing_of(live[key]) and _is_current(live[key], value):
                del state[key]  # Writing to a mapped file's pages would bring them into memory.
            elif key in live and key not in targets:
                state.pop(key).copy_to(live[key])  # a part of a quantised weight
            elif is_dtensor(target := targets.get(key)):
                state[key] = value.like(target) if key not in live else _filled(live[key], value)
            elif key not in live or options.get("assign"):
                state[key] = value.read()  # The module may keep this very tensor.
            elif _is_expanded(live[key]) and live[key].shape == value.shape:
                state[key] = _filled(live[key], value)
            else:
                state[key] = value.view()
        if len(state) < len(saved):
            options["strict"] = False
        self.module.load_state_dict(state, **options)


def is_quantized(tensor: Tensor) -> bool:
    return is_composite(tensor) and not is_dtensor(tensor)


def _plain_parts(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if is_quantized(tensor):
        for name, part in parts_of(tensor).items():
            yield from _plain_parts(f"{key}.{name}", part)
    else:
        yield key, tensor


def _is_current(offloaded: Tensor, value: Stored) -> bool:
    # One that is streamed has been compared already, by `unwritable`.
    return isinstance(offloaded, StreamedTensor) or _holds(offloaded, value)


def _holds(offloaded: Tensor, value: Stored) -> bool:
    held = offloaded.backing.read() if isinstance(offloaded, StreamedTensor) else offloaded
    return torch.equal(held.to(offloaded.dtype), value.view().to(offloaded.dtype))


def _is_expanded(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_sparse and 0 in tensor.stride()


def _filled(target: Tensor, value: Stored) -> Tensor:
    """`target` with its new values, so that `load_state_dict` copies it onto itself: a no-op."""
    if is_dtensor(target):
        value.copy_to(target)
    else:
        # `copy_` refuses a target in which several elements share one address.
        once = tuple(slice(None) if step else slice(1) for step in target.stride())
        target.detach()[once].copy_(value.view()[once])
    return target


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def shapes(self) -> list[list[Index]]:
        """The whole shape of each parameter, by group."""
        return [[tuple(p.shape) for p in group["params"]] for group in self.optimizer.param_groups]

    def get(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def put(self, saved: dict[str, Any]) -> None:
        """Load `saved`, whose per-parameter tensors are `Stored`, and which is known to fit."""
        parameters = wrappers.parameters_of(self.optimizer)
        owners = dict(zip(parameter_numbers(saved), parameters, strict=False))
        self.optimizer.load_state_dict(_read(saved, owners))


def parameter_numbers(saved: Mapping[str, Any]) -> list[Any]:
    """The keys that an optimizer's state dict gives its parameters, in order."""
    return [number for group in saved.get("param_groups", ()) for number in group["params"]]


def _read(value: Any, owners: Mapping[Any, Tensor], owner: Tensor | None = None) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _read(item, owners, owners.get(key) if owner is None else owner)
        return result
    if not isinstance(value, Stored):
        return value
    if not is_dtensor(owner) or not value.shape:
        # Straight to the parameter's device, so that the host never holds all of the state.
        return value.read(owner.device if owner is not None and value.shape else None)
    if value.shape == owner.shape:
        return value.like(owner)
    replicated = owner.detach().new_empty(value.shape, dtype=value.dtype)  # A factored moment.
    value.copy_to(replicated)
    return replicated


def of_model(prepared: nn.Module) -> ModelState:
    plain = wrappers.plain(prepared)
    return (vars(plain) | vars(prepared)).get("_nbaccel_state") or ModelState(plain)


def of_optimizer(optimizer: Optimizer) -> OptimizerState:
    return vars(optimizer).get("_nbaccel_state") or OptimizerState(optimizer)
