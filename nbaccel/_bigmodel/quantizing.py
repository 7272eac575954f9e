"""Stores the weights of linear layers as int8 or int4, through torchao."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.torch_version import TorchVersion

from nbaccel._bigmodel.weights import Weight
from nbaccel.errors import ConfigError

Quantization = Literal["int8", "int4"]

_GROUPS = (128, 64, 32)  # How many int4 values may share a scale.
_INT4_ROWS = 16
_INT4_GPU_COLUMNS = 1024
_DEQUANTIZE_AT_ONCE = 1024


class Matrix(NamedTuple):
    """The size of a linear layer."""

    outputs: int
    inputs: int

    def can_take(self, quantization: Quantization) -> bool:
        return quantization == "int8" or not (
            self.inputs % _GROUPS[-1] or self.outputs % _INT4_ROWS
        )

    @property
    def group(self) -> int:
        return next(group for group in _GROUPS if self.inputs % group == 0)


class QuantizedLinear(nn.Linear):
    """A linear layer with a frozen, quantised weight, through which gradients still pass."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _Product.apply(input, self.weight)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Product(torch.autograd.Function):
    # torchao's int4 kernels have no derivative, and its int8 product saves the weight in full
    # precision for the backward pass, which would undo the saving.

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        if weight.dtype == torch.float16 and type(weight).dequantize is not Tensor.dequantize:
            # torchao multiplies by the integers before it scales, which overflows fp16.
            weight = weight.dequantize().half()
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.to(weight.dtype).contiguous(), weight).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ _dequantize(ctx.weight).to(gradient.dtype), None


def _dequantize(weight: Tensor) -> Tensor:
    if type(weight).dequantize is not Tensor.dequantize:
        return weight.dequantize()
    # A packed layout is known only to its kernel, which gives it back when applied to the identity.
    columns = torch.arange(weight.shape[1], device=weight.device)
    parts = [
        functional.linear((some[:, None] == columns).to(weight.dtype), weight)
        for some in columns.split(_DEQUANTIZE_AT_ONCE)
    ]
    return torch.cat(parts).T


def linear_layers(model: nn.Module, weights: list[Weight]) -> dict[Weight, Matrix]:
    """The weights of `model`'s linear layers, apart from tied ones and a language model's head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    found = {}
    for weight in weights:
        slot = weight.slots[0]
        if len(weight.slots) == 1 and slot.attribute == "weight" and slot.module is not head:
            if type(slot.module) is nn.Linear:
                found[weight] = Matrix(*weight.tensor.shape)
            elif is_transposed(slot.module):
                found[weight] = Matrix(*reversed(weight.tensor.shape))
    return found


def is_transposed(module: nn.Module) -> bool:
    """Whether this is GPT-2's kind of linear layer."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def choose(
    model: nn.Module, weights: list[Weight], quantization: Quantization
) -> dict[Weight, Matrix]:
    """The weights that `quantization` applies to."""
    if quantization not in get_args(Quantization):
        raise ConfigError(f"quantization is {quantization!r}. It must be 'int8', 'int4' or None.")
    chosen = {w: m for w, m in linear_layers(model, weights).items() if m.can_take(quantization)}
    if not chosen:
        raise ConfigError(
            f"{type(model).__name__} has no linear layer that can be stored as {quantization}. "
            f"Tied layers and a language model's head are left alone, and int4 needs inputs that "
            f"{_GROUPS[-1]} divides and outputs that {_INT4_ROWS} divides."
        )
    return chosen


def size(matrix: Matrix, quantization: Quantization, itemsize: int, on_gpu: bool) -> int:
    """The bytes of a quantised weight, with its scales and zero points."""
    if quantization == "int8":
        return matrix.outputs * (matrix.inputs + torch.float32.itemsize + torch.int8.itemsize)
    inputs = matrix.inputs + (-matrix.inputs % _INT4_GPU_COLUMNS if on_gpu else 0)
    return matrix.outputs * (inputs // 2 + inputs // matrix.group * 2 * itemsize)


def quantizer(
    matrix: Matrix, quantization: Quantization, device: torch.device, dtype: torch.dtype
) -> Callable[[Weight, Tensor], Tensor]:
    """Refuses what torchao cannot do. The result converts a layer, and gives its new weight."""
    if find_spec("torchao") is None:
        raise ConfigError(f"{quantization} weights need torchao: pip install 'nbaccel[torchao]'.")
    if TorchVersion(found := version("torchao")) < "0.18":
        raise ConfigError(
            f"{quantization} weights need torchao 0.18 or later, and this is {found}. "
            "That release needs a torch later than 2.8: pip install --upgrade torch torchao."
        )
    torchao = import_module("torchao.quantization")
    if quantization == "int8":
        config = torchao.Int8WeightOnlyConfig(set_inductor_config=False)
    else:
        config = _int4_config(torchao, device, dtype, matrix.group)

    def quantize(weight: Weight, values: Tensor) -> Tensor:
        layer = weight.slots[0].module
        values = (values.T if is_transposed(layer) else values).to(device, dtype).contiguous()
        holder = nn.Linear(matrix.inputs, matrix.outputs, bias=False, device="meta")
        holder.weight = nn.Parameter(values, requires_grad=False)
        torchao.quantize_(holder, config)
        layer.__class__ = QuantizedLinear
        vars(layer).update(in_features=matrix.inputs, out_features=matrix.outputs)
        weight.tensor.requires_grad_(False)
        return holder.weight.detach()

    return quantize


def _int4_config(torchao: Any, device: torch.device, dtype: torch.dtype, group: int) -> Any:
    options = {"group_size": group, "set_inductor_config": False}
    if device.type == "cpu":
        try:
            prototype = import_module("torchao.prototype.quantization.int4")
            return prototype.PrototypeInt4WeightOnlyConfig(**options)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                "This version of torchao has no int4 weights for the CPU. Use torchao 0.18, "
                "or quantization='int8'."
            ) from error
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError(
            f"torchao cannot run int4 weights on {device}: they need a CPU, or a GPU of compute "
            "capability 8.0 or more. Use quantization='int8'."
        )
    if dtype != torch.bfloat16:
        raise ConfigError("On a GPU, int4 weights need dtype=torch.bfloat16.")
    return torchao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", **options)
