"""Runs a model's linear layers in 8-bit floating point, through torchao."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._engine.options import find
from nbaccel.errors import ConfigError

_ALIGNMENT = 16  # The fp8 matrix kernels take only dimensions that this divides.
_FIRST_NVIDIA = (8, 9)
_FIRST_AMD = (9, 4)


@dataclass
class AORecipeKwargs:
    """Options for `mixed_precision="fp8"`, passed in `Accelerator(kwargs_handlers=[...])`."""

    config: Any = None
    """A `torchao.float8.Float8LinearConfig`. By default, one scale for each tensor."""
    module_filter_func: Callable[[nn.Module, str], bool] | None = None
    """Given a linear layer and its name, whether to convert it. By default, all but the first
    and the last, if 16 divides their dimensions."""
    pad_inner_dim: bool | None = None
    """Pad products whose inner dimension 16 does not divide. By default, yes."""
    enable_fsdp_float8_all_gather: bool | None = None
    """Not supported: FSDP gathers weights in their own precision."""
    emulate: bool = False
    """Round to fp8 but multiply in fp32. It is slow, and runs on any device."""


class Fp8Linear(nn.Linear):
    """What an `nn.Linear` becomes in place, so that its parameters, hooks and keys all stay."""

    _torchao_forward: Callable[[nn.Linear, Tensor], Tensor]
    _added: tuple[str, ...]

    def forward(self, input: Tensor) -> Tensor:
        # torchao follows only CUDA's autocast by itself.
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return self._torchao_forward(self, input)

    def _nbaccel_plain(self) -> nn.Linear:
        plain: nn.Linear = copy.copy(self)
        for name in self._added:
            delattr(plain, name)
        plain.__class__ = nn.Linear
        return plain


def require(device: torch.device, handlers: Iterable[object] | None) -> None:
    """Refuse fp8 before training starts, where it cannot run."""
    recipe = find(handlers or (), AORecipeKwargs)
    emulated = recipe.emulate or getattr(recipe.config, "emulate", False)
    if not emulated and not has_units(device):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        raise ConfigError(
            f'mixed_precision="fp8" cannot run on this device ({name}). It needs an NVIDIA GPU of '
            'compute capability 8.9 or more (L4, RTX 4090, H100) or an AMD MI300. Use "bf16", or '
            "try fp8's rounding with `kwargs_handlers=[AORecipeKwargs(emulate=True)]`."
        )
    if recipe.enable_fsdp_float8_all_gather or getattr(
        recipe.config, "enable_fsdp_float8_all_gather", False
    ):
        raise ConfigError("enable_fsdp_float8_all_gather is not supported. Leave it unset.")
    if find_spec("torchao") is None:
        raise ConfigError('mixed_precision="fp8" needs torchao: pip install "nbaccel[torchao]"')


def convert(model: nn.Module, device: torch.device, handlers: Iterable[object] | None) -> nn.Module:
    """Make the chosen linear layers of `model` multiply in fp8. Its weights keep their dtype."""
    handlers = list(handlers or ())
    require(device, handlers)
    if any(isinstance(module, Fp8Linear) for module in model.modules()):
        return model
    recipe = find(handlers, AORecipeKwargs)
    layers = _chosen(model, recipe.module_filter_func)
    if not layers:
        warnings.warn(
            f"No layer of this {type(model).__name__} runs in fp8. By default only `nn.Linear` "
            f"layers whose sizes are multiples of {_ALIGNMENT} do, and never the first or the "
            "last. `AORecipeKwargs(module_filter_func=...)` chooses others.",
            stacklevel=2,
        )
    config = _config(recipe)
    for layer in layers:
        _adopt(layer, config)
    return model


def has_units(device: torch.device) -> bool:
    first = _FIRST_AMD if torch.version.hip else _FIRST_NVIDIA
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= first


def _chosen(model: nn.Module, wanted: Callable[[nn.Module, str], bool] | None) -> list[nn.Linear]:
    # A subclass has a forward of its own, which conversion would lose.
    linears = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    if wanted is not None:
        return [layer for name, layer in linears.items() if wanted(layer, name)]
    # Rounding costs the most accuracy where data enters and where logits leave.
    inner = list(linears.values())[1:-1]
    return [layer for layer in inner if all(size % _ALIGNMENT == 0 for size in layer.weight.shape)]


def _config(recipe: AORecipeKwargs) -> Any:
    from torchao.float8 import Float8LinearConfig

    config = recipe.config or Float8LinearConfig(pad_inner_dim=True)
    pad = config.pad_inner_dim if recipe.pad_inner_dim is None else recipe.pad_inner_dim
    return dataclasses.replace(config, emulate=config.emulate or recipe.emulate, pad_inner_dim=pad)


def _adopt(layer: nn.Linear, config: Any) -> None:
    from torchao.float8 import convert_to_float8_training

    # Building torchao's layer draws no random numbers: it is made on the meta device.
    theirs = convert_to_float8_training(layer, config=config)
    added = {name: value for name, value in vars(theirs).items() if name not in vars(layer)}
    added["_torchao_forward"] = type(theirs).forward
    vars(layer).update(added, _added=(*added, "_added"))
    layer.__class__ = Fp8Linear
