"""Lists a model's parameters and buffers, each once however many names it has."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nbaccel._runtime import torch_compat
from nbaccel.errors import ConfigError

DType = torch.dtype | str


@dataclass(frozen=True)
class Slot:
    """One place in a model that holds a tensor."""

    name: str
    module: nn.Module
    attribute: str
    block: str
    """The smallest part of the model around it that a device map may place."""


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer. One that is tied has several slots."""

    slots: list[Slot] = field(default_factory=list)
    is_parameter: bool = True
    is_saved: bool = False
    """Whether a state dict holds it."""

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots]

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.slots[0].module, self.slots[0].attribute)
        return tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """Its whole shape, also once ZeRO-3 has emptied it."""
        return tuple(getattr(self.tensor, "ds_shape", self.tensor.shape))

    def can_be_offloaded(self, offload_buffers: bool) -> bool:
        return self.is_parameter or (offload_buffers and self.is_saved)

    def assign(self, value: Tensor) -> None:
        """Put `value` in every slot."""
        old = self.tensor
        if type(old) is nn.Parameter and type(value) is Tensor and not old.is_meta:
            # An optimizer that was built earlier goes on working. Some devices refuse this.
            with suppress(RuntimeError):
                old.data, old.grad = value, None
                return
        self.replace(value)

    def replace(self, value: Tensor) -> None:
        """Put `value` in every slot as a new object, leaving the old one as it was."""
        if self.is_parameter:
            value = nn.Parameter(value, self.tensor.requires_grad)
        for slot in self.slots:
            setattr(slot.module, slot.attribute, value)


def list_weights(model: nn.Module, no_split: Collection[str] | None = None) -> list[Weight]:
    """`model`'s weights in order. `no_split` defaults to the classes that the model names."""
    whole = unsplittable(model) if no_split is None else no_split
    found: dict[int, Weight] = {}
    for slot, tensor in _slots(model, "", None, {whole} if isinstance(whole, str) else set(whole)):
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{slot.name} has no shape yet. Run its lazy module once first.")
        weight = found.setdefault(id(tensor), Weight(is_parameter=isinstance(tensor, nn.Parameter)))
        weight.slots.append(slot)
        weight.is_saved |= slot.attribute not in torch_compat.unsaved_buffers(slot.module)
    return list(found.values())


def unsplittable(model: nn.Module) -> set[str]:
    return declared(model, "_no_split_modules")


def declared(model: nn.Module, attribute: str) -> set[str]:
    """The names that the transformers models within `model` list under `attribute`."""
    lists = (getattr(module, attribute, None) or () for module in model.modules())
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _slots(
    module: nn.Module, path: str, block: str | None, whole: set[str]
) -> Iterator[tuple[Slot, Tensor]]:
    # `named_children` skips a module's second name, under which a checkpoint may hold it.
    children = {n: c for n, c in torch_compat.own_children(module).items() if c is not None}
    if block is None and (type(module).__name__ in whole or is_fused(module) or not children):
        block = path
    for attribute, tensor in (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ):
        name = _join(path, attribute)
        yield Slot(name, module, attribute, name if block is None else block), tensor
    for name, child in children.items():
        yield from _slots(child, _join(path, name), block, whole)


def is_fused(module: nn.Module) -> bool:
    """Whether `module` uses its children's weights without calling them."""
    is_parametrized = "parametrizations" in torch_compat.own_children(module)
    return is_parametrized or isinstance(module, nn.MultiheadAttention)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def parse_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ConfigError(
            f"dtype={dtype!r} is not a floating-point type such as torch.bfloat16 or 'float16'. "
            "For integer weights, pass quantization='int8' or 'int4'."
        )
    return found


def choose_dtypes(
    model: nn.Module,
    weights: list[Weight],
    dtype: DType | None,
    special: Mapping[str, DType] | None = None,
    keep_in_fp32: Collection[str] = (),
) -> dict[Weight, torch.dtype]:
    """The type that each weight has once `model` is loaded in `dtype`."""
    wanted = None if dtype is None else parse_dtype(dtype)
    kept = set(keep_in_fp32)
    if wanted in (torch.float16, torch.bfloat16):
        kept |= declared(model, "_keep_in_fp32_modules_strict")
    if wanted == torch.float16:
        kept |= declared(model, "_keep_in_fp32_modules")

    def choose(weight: Weight) -> torch.dtype:
        for name in weight.names:
            if special and name in special:
                return parse_dtype(special[name])
        if wanted is None or not weight.is_saved or not weight.tensor.is_floating_point():
            return weight.tensor.dtype
        return torch.float32 if any(f".{k}." in f".{weight.name}." for k in kept) else wanted

    return {weight: choose(weight) for weight in weights}
