"""Lets FSDP shard frozen, quantised weights, as the plain tensors that they are made of."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._bigmodel.installing import backing_of, is_composite, parts_of
from nbaccel._bigmodel.quantizing import QuantizedLinear
from nbaccel._bigmodel.weights import Weight, list_weights
from nbaccel._runtime import torch_compat
from nbaccel._strategies import state
from nbaccel.errors import ConfigError

Assemble = Callable[[dict[str, Tensor]], Tensor]


class Parts(nn.Module):
    """Takes the place of a layer's `weight`. The integers are its one parameter, and so are
    sharded. The scales are buffers, which stay whole and which mixed precision does not round.
    """

    def __init__(self, weight: Tensor, parts: dict[str, Tensor], assemble: Assemble) -> None:
        super().__init__()
        self.dtype, self.shape, self.assemble = weight.dtype, weight.shape, assemble
        self.names = list(parts)
        largest = max(parts, key=lambda name: parts[name].nbytes)
        for name, part in parts.items():
            if name == largest:
                self.register_parameter(name, nn.Parameter(part, requires_grad=False))
            else:
                self.register_buffer(name, part)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.names}


def _is_of_bitsandbytes(weight: Tensor) -> bool:
    return type(weight).__module__.startswith("bitsandbytes.")


def weights(model: nn.Module) -> list[Weight]:
    found = list_weights(model)
    return [w for w in found if state.is_quantized(w.tensor) or _is_of_bitsandbytes(w.tensor)]


def check(model: nn.Module, device: torch.device) -> None:
    for weight in weights(model):
        if problem := _problem(weight, device):
            raise ConfigError(f"{weight.name} is quantised, and FSDP cannot shard it: {problem}.")


def _problem(weight: Weight, device: torch.device) -> str | None:
    slot, tensor = weight.slots[0], weight.tensor
    is_linear = isinstance(slot.module, nn.Linear) and slot.attribute == "weight"
    if tensor.requires_grad or len(weight.slots) > 1 or not is_linear:
        return "only the frozen, untied weight of a linear layer can be"
    if _is_of_bitsandbytes(tensor):
        return None if hasattr(tensor, "quant_state") else "of bitsandbytes, use load_in_4bit"
    if backing_of(tensor) or any(map(is_composite, parts_of(tensor).values())):
        return "it is offloaded, or not made of plain tensors"
    if "Int4" in type(tensor).__name__ and tensor.device.type != device.type:
        return f"its layout is for the {tensor.device.type}. Load it onto {device}"
    return None


def take_apart(model: nn.Module, device: torch.device) -> None:
    for weight in weights(model):
        layer, tensor = weight.slots[0].module, weight.tensor
        parts = _of_bitsandbytes(tensor, device) if _is_of_bitsandbytes(tensor) else _of_ao(tensor)
        del layer.weight
        layer.weight = parts


def _of_ao(weight: Any) -> Parts:
    outline = type(weight), weight.__tensor_flatten__()[1], weight.shape, weight.stride()
    return Parts(weight, parts_of(weight), functools.partial(_unflattened, *outline))


def _unflattened(kind: Any, context: Any, shape: Any, stride: Any, parts: Any) -> Any:
    return kind.__tensor_unflatten__(parts, context, shape, stride)


def _of_bitsandbytes(weight: Any, device: torch.device) -> Parts:
    weight = weight if weight.bnb_quantized else weight.to(device)
    scales = weight.quant_state
    parts = {"packed": weight.data.view(torch.uint8), "absmax": scales.absmax, "code": scales.code}
    if scales.nested:
        inner = scales.state2
        parts |= {"offset": scales.offset, "inner_absmax": inner.absmax, "inner_code": inner.code}
    options = {name: value for name, value in vars(weight).items() if name != "module"}
    return Parts(weight, parts, functools.partial(_four_bits, type(weight), options, weight.dtype))


def _four_bits(kind: Any, options: dict[str, Any], dtype: torch.dtype, parts: Any) -> Any:
    scales = copy.copy(options["quant_state"])
    scales.absmax, scales.code = parts["absmax"], parts["code"]
    if scales.nested:
        scales.offset, scales.state2 = parts["offset"], copy.copy(scales.state2)
        scales.state2.absmax, scales.state2.code = parts["inner_absmax"], parts["inner_code"]
    return kind(parts["packed"].detach().view(dtype), **{**options, "quant_state": scales})


def sharded_names(model: nn.Module) -> list[str]:
    return [f"{name}.weight".lstrip(".") for name in _layers(model)]


def _layers(model: nn.Module) -> dict[str, tuple[nn.Module, Parts]]:
    found = ((n, m, torch_compat.own_children(m).get("weight")) for n, m in model.named_modules())
    return {name: (layer, parts) for name, layer, parts in found if isinstance(parts, Parts)}


def assemble_for_each_call(model: nn.Module) -> None:
    """Nothing is copied, so the backward pass finds what FSDP has gathered again."""
    for layer, parts in _layers(model).values():
        forward = layer.forward
        if type(layer) is nn.Linear:  # torchao's own product would keep the weight in full.
            forward = functools.partial(QuantizedLinear.forward, layer)  # type: ignore[arg-type]
        vars(layer)["forward"] = functools.partial(_with_weight, layer, parts, forward)


def _with_weight(layer: nn.Module, parts: Parts, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    vars(layer)["weight"] = parts.assemble(parts.tensors())
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(layer)["weight"]


def assemble_in_state(model: nn.Module, whole: dict[str, Any]) -> None:
    """Put the weights themselves in the place of their parts, in a `whole` state dict."""
    for name, (_, parts) in _layers(model).items():
        key = f"{name}.weight".lstrip(".")
        weight = parts.assemble({n: whole.pop(f"{key}.{n}").cpu() for n in parts.names})
        whole[key] = weight
        if _is_of_bitsandbytes(weight):
            scales = vars(weight)["quant_state"].as_dict(packed=True)
            whole |= {key: weight.data, **{f"{key}.{n}": value for n, value in scales.items()}}


def assemble_in_copy(layer: nn.Module) -> None:
    """For a shallow copy of a layer that is on its way to the kernel."""
    children = dict(torch_compat.own_children(layer))
    if isinstance(children.get("weight"), Parts):
        parameters = {"weight": _Pickled(children.pop("weight"))}
        parameters.update(torch_compat.own_parameters(layer))
        vars(layer).update({torch_compat.CHILDREN: children, torch_compat.PARAMETERS: parameters})


class _Pickled:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _parameter, (self._parts.assemble, self._parts.tensors())


def _parameter(assemble: Assemble, parts: dict[str, Tensor]) -> Tensor:
    weight = assemble({name: part.detach() for name, part in parts.items()})
    return weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)
