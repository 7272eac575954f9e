"""Follows the memory of a forward and a backward pass, on tensors that have no values."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbaccel._bigmodel.quantizing import linear_layers
from nbaccel._bigmodel.weights import list_weights
from nbaccel._runtime import nested, torch_compat
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Trace:
    """The bytes of activations and of finished gradients, at each moment that may be a peak."""

    moments: tuple[tuple[int, int], ...] = ()

    def peak(self, gradient_share: float = 0) -> int:
        """The most that is held at once by a device that keeps that share of the gradients."""
        return int(max((a + g * gradient_share for a, g in self.moments), default=0))


def trace(
    model: nn.Module,
    batch: Any,
    dtype: torch.dtype,
    *,
    train: bool,
    autocast: bool = False,
    lora_rank: int | None = None,
) -> Trace:
    """Run `batch` through a stand-in for `model` on the CPU. `model` itself is not touched."""
    try:
        return _trace(model, batch, dtype, train, autocast, lora_rank)
    except ConfigError:
        if autocast or dtype == torch.float32:
            raise
    # A model that makes fp32 tensors of its own runs with 16-bit weights only under autocast.
    return _trace(model, batch, dtype, train, True, lora_rank)


def _trace(
    model: nn.Module,
    batch: Any,
    dtype: torch.dtype,
    train: bool,
    autocast: bool,
    lora_rank: int | None,
) -> Trace:
    # Meta tensors would not do: autocast skips them, and they choose other kernels.
    fake, tracker = torch_compat.FakeTensorMode(allow_non_fake_inputs=True), _MemoryTracker()
    stand_in = _stand_in(model, fake, dtype).train(train)
    with _explained(model), fake, torch.inference_mode(False), torch.set_grad_enabled(train):
        trained = _trained(stand_in, lora_rank) if train else []
        tracker.ignore([*stand_in.parameters(), *stand_in.buffers(), *trained])
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(tracker.count_gradient)
        with tracker:
            inputs = nested.apply(partial(_blank, dtype=dtype), batch)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                output = _call(stand_in, inputs)
            if train:
                loss = _loss(output)
                del output
                loss.backward()
    return Trace(tuple(tracker.moments))


class _MemoryTracker(torch_compat.TorchDispatchMode):  # type: ignore[misc]
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.moments: list[tuple[int, int]] = []
        self._sizes: dict[int, int] = {}
        self._activations = self._gradients = 0

    def ignore(self, tensors: list[Tensor]) -> None:
        self._sizes.update({id(tensor.untyped_storage()): 0 for tensor in tensors})

    def count_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        key = id(parameter.grad.untyped_storage())
        self._free(key)
        self._sizes[key] = 0
        self._gradients += parameter.numel() * parameter.element_size()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in nested.tensors(result):
            storage = tensor.untyped_storage()
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._activations += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
                self.moments.append((self._activations, self._gradients))
        return result

    def _free(self, key: int) -> None:
        self._activations -= self._sizes.pop(key, 0)


def _stand_in(model: nn.Module, fake: Any, dtype: torch.dtype) -> nn.Module:
    copies: dict[int, Any] = {}
    with fake, torch.inference_mode(False):
        for weight in list_weights(model):
            real = weight.tensor
            blank = _blank(real, dtype if weight.is_saved else real.dtype)
            copies[id(real)] = (
                nn.Parameter(blank, real.requires_grad) if weight.is_parameter else blank
            )
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor):
                    copies.setdefault(id(value), _blank(value, value.dtype))
    return copy.deepcopy(model, copies)


def _blank(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    kind = dtype if value.is_floating_point() else value.dtype
    return torch.empty(value.shape, dtype=kind, device="cpu")


def _trained(model: nn.Module, lora_rank: int | None) -> list[Tensor]:
    floating = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    if lora_rank is None:
        trained = [parameter for parameter in floating if parameter.requires_grad] or floating
        return [parameter.requires_grad_() for parameter in trained]
    model.requires_grad_(False)
    adapters = []
    for weight, matrix in linear_layers(model, list_weights(model)).items():
        down = torch.empty(lora_rank, matrix.inputs, device="cpu", requires_grad=True)
        up = torch.empty(matrix.outputs, lora_rank, device="cpu", requires_grad=True)
        weight.slots[0].module.register_forward_hook(partial(_adapt, down, up))
        adapters += [down, up]
    return adapters


def _adapt(down: Tensor, up: Tensor, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    """LoRA as peft computes it, with adapters in fp32."""
    change = functional.linear(functional.linear(args[0].to(down.dtype), down), up)
    return (output + change * 1.0).to(output.dtype)


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss.sum()
    for tensor in nested.tensors(output):
        if tensor.requires_grad:
            return tensor.float().sum()
    raise ValueError("none of its outputs depends on a trained weight")


@contextmanager
def _explained(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ConfigError(
            f"The sample batch could not be traced through {type(model).__name__} ({reason}). "
            "A batch is a tensor, a tuple of arguments or a dict of keyword arguments, and is "
            "traced without values. If the model branches on values, leave the batch out."
        ) from error
