"""Trades time for the memory of activations, leaving a model's classes and keys as they are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbaccel.errors import ConfigError


def recompute_natively(model: nn.Module) -> bool:
    """Use a transformers model's own checkpointing, which knows to leave out its cache."""
    for module in model.modules():
        if getattr(type(module), "supports_gradient_checkpointing", False):
            owner: Any = module
            owner.gradient_checkpointing_enable({"use_reentrant": False})
            return True
    return False


def recompute(blocks: Sequence[nn.Module]) -> None:
    if not blocks:
        raise ConfigError(
            "activation_checkpointing works block by block, and FSDP found no blocks in this "
            "model. Name their class in transformer_cls_names_to_wrap."
        )
    inner = {module for block in blocks for module in block.modules() if module is not block}
    for block in blocks:
        if block not in inner:
            _wrap_forward(block, _recomputed)


def offload(model: nn.Module, device: torch.device) -> None:
    def on_host(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.save_on_cpu(device.type != "cpu", device.type):
            return forward(*args, **kwargs)

    _wrap_forward(model, on_host)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Bound first, since `checkpoint` has keywords of its own.
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    vars(module)["forward"] = functools.wraps(module.forward)(
        functools.partial(around, module.forward)
    )
