"""Remembers the hooks put on a model, so that placing it again replaces them."""

from torch import nn
from torch.utils.hooks import RemovableHandle


def keep(module: nn.Module, purpose: str, handle: RemovableHandle) -> None:
    # On the module itself, so that a copy of it has handles to its own hooks.
    vars(module).setdefault(f"_nbaccel_{purpose}_hooks", []).append(handle)


def clear(model: nn.Module, purpose: str, *, below: bool = True) -> None:
    for module in model.modules() if below else [model]:
        for handle in vars(module).pop(f"_nbaccel_{purpose}_hooks", ()):
            handle.remove()
