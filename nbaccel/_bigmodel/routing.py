"""Carries activations to the device of each module, and a model's output back to its caller."""

import threading
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nbaccel._bigmodel import hooking
from nbaccel._bigmodel.layout import CPU, Target
from nbaccel._bigmodel.weights import Weight, declared
from nbaccel._runtime import nested

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def route(
    model: nn.Module,
    targets: Mapping[Weight, Target],
    skip_keys: str | list[str] | None,
    force: bool,
) -> None:
    """Put on `model` the hooks that `targets` call for, which on one device may be none."""
    hooking.clear(model, "routing")
    _mark_encoders_as_hooked(model)
    if skip_keys is None:
        skip_keys = sorted(declared(model, "_skip_keys_device_placement"))
    is_spread = len({target.device for target in targets.values()}) > 1
    if is_spread or force or any(t.offload and t.device != CPU for t in targets.values()):
        trip = _RoundTrip(skip_keys)
        before = model.register_forward_pre_hook(trip.depart, with_kwargs=True)
        hooking.keep(model, "routing", before)
        hooking.keep(model, "routing", model.register_forward_hook(trip.come_back))
    if is_spread:
        for module in set(_modules_to_hook(model, parent_is_spread=True)) - {model}:
            before = module.register_forward_pre_hook(_Carry(skip_keys), with_kwargs=True)
            hooking.keep(module, "routing", before)


def _mark_encoders_as_hooked(model: nn.Module) -> None:
    # Given a device map, `generate` fits an encoder with a hook from Accelerate unless it seems to
    # have one, and fails if Accelerate is not installed.
    if find_spec("accelerate") is None:
        for module in model.modules():
            is_pair = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            if is_pair and callable(find_encoder := getattr(module, "get_encoder", None)):
                vars(find_encoder()).setdefault("_hf_hook", SimpleNamespace())


def _modules_to_hook(module: nn.Module, parent_is_spread: bool) -> Iterator[nn.Module]:
    """The largest modules that lie on one device, and all that have weights of their own."""
    devices = {tensor.device for tensor in chain(module.parameters(), module.buffers())}
    has_own = any(True for _ in chain(module.parameters(False), module.buffers(False)))
    if has_own or (parent_is_spread and len(devices) == 1):
        yield module
    is_never_called = isinstance(module, nn.ModuleList | nn.ModuleDict)
    for child in module.children():
        yield from _modules_to_hook(
            child, len(devices) > 1 or (parent_is_spread and is_never_called)
        )


class _Carry:
    """Asks for the device at each call, so it stays right if the model is moved."""

    def __init__(self, skip_keys: str | list[str]) -> None:
        self._skip_keys = {skip_keys} if isinstance(skip_keys, str) else set(skip_keys)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments:
        own = chain(module.parameters(False), module.buffers(False))
        first = next(chain(own, module.parameters(), module.buffers()), None)
        if first is None:
            return args, kwargs
        return self._send(args, first.device), self._send(kwargs, first.device)

    def _send(self, value: Any, device: torch.device) -> Any:
        def has_skipped(item: Any) -> bool:
            return isinstance(item, Mapping) and not self._skip_keys.isdisjoint(item)

        def is_whole(item: Any) -> bool:
            return isinstance(item, PackedSequence) or has_skipped(item)

        def send(item: Any) -> Any:
            if isinstance(item, Tensor | PackedSequence):
                return item.to(device)  # type: ignore[arg-type]
            if not has_skipped(item):
                return item
            sent = {key: self._send(item[key], device) for key in item.keys() - self._skip_keys}
            return nested.with_entries(item, {**item, **sent})

        # Only tensors move: a module passed as an argument has a place of its own.
        return nested.apply(send, value, is_whole)


class _RoundTrip(_Carry):
    def __init__(self, skip_keys: str | list[str]) -> None:
        super().__init__(skip_keys)
        self._origins: dict[int, torch.device | None] = {}

    def depart(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments:
        inputs = nested.tensors((args, kwargs))
        self._origins[threading.get_ident()] = inputs[0].device if inputs else None
        return self(module, args, kwargs)

    def come_back(self, module: nn.Module, args: Any, output: Any) -> Any:
        origin = self._origins.pop(threading.get_ident(), None)
        return output if origin is None else self._send(output, origin)
