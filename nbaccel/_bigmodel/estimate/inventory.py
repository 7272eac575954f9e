"""Reduces a model, or a checkpoint's header, to the sizes that an estimate depends on."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from nbaccel._bigmodel.installing import is_composite
from nbaccel._bigmodel.quantizing import Matrix, linear_layers
from nbaccel._bigmodel.reader import Checkpoint
from nbaccel._bigmodel.weights import list_weights
from nbaccel.errors import ConfigError

_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.)")
_NOT_LINEAR = re.compile(r"embed|\b(wte|wpe|shared|lm_head)\b")
_BUFFER = re.compile(r"\b(running_mean|running_var|inv_freq|masked_bias|attn\.bias)$")


@dataclass(frozen=True)
class Entry:
    """One parameter or buffer."""

    count: int
    layer: str
    """The numbered layer around it, which is gathered as a whole when sharded; or else `""`."""
    fixed_itemsize: int | None = None
    """Its bytes per value, if the choice of precision does not apply to it."""
    is_parameter: bool = True
    is_trained: bool = True
    matrix: Matrix | None = None
    """Its size as a linear layer, if LoRA and quantisation apply to it."""
    is_divided: bool = False
    """Whether the model's own tensor-parallel plan divides it."""


def of_model(model: nn.Module) -> list[Entry]:
    weights = list_weights(model)
    if composite := next((weight for weight in weights if is_composite(weight.tensor)), None):
        raise ConfigError(
            f"{composite.name} is already sharded or quantised. Estimate the model as it is "
            "built, for example under init_empty_weights()."
        )
    matrices = linear_layers(model, weights)
    all_frozen = not any(weight.tensor.requires_grad for weight in weights)
    plan = getattr(model, "_tp_plan", None) or {}
    divided = [f"{name}.weight" for name, style in plan.items() if "wise" in str(style)]
    entries = []
    for weight in weights:
        tensor = weight.tensor
        is_float = tensor.is_floating_point()
        entries.append(
            Entry(
                tensor.numel(),
                _layer(weight.name),
                fixed_itemsize=None if is_float and weight.is_saved else tensor.element_size(),
                is_parameter=weight.is_parameter,
                is_trained=weight.is_parameter
                and is_float
                and (tensor.requires_grad or all_frozen),
                matrix=matrices.get(weight),
                is_divided=any(fnmatchcase(n, each) for n in weight.names for each in divided),
            )
        )
    return entries


def of_checkpoint(checkpoint: Checkpoint) -> list[Entry]:
    """A file does not say what its tensors are for, so their names and shapes have to."""
    entries = []
    for name, info in checkpoint.items():
        if info.is_alias:
            continue
        is_float = info.dtype.is_floating_point
        is_parameter = is_float and not _BUFFER.search(name)
        is_linear = (
            len(info.shape) == 2 and name.endswith("weight") and not _NOT_LINEAR.search(name)
        )
        entries.append(
            Entry(
                math.prod(info.shape),
                _layer(name),
                fixed_itemsize=None if is_float else info.dtype.itemsize,
                is_parameter=is_parameter,
                is_trained=is_parameter,
                matrix=Matrix(*info.shape) if is_parameter and is_linear else None,
            )
        )
    return entries


def _layer(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else ""
