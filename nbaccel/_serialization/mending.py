"""Keeps a returned model working when some part of it has been replaced by a placeholder."""

import gc
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from nbaccel._runtime import torch_compat
from nbaccel._strategies.unsharding import HOOKS
from nbaccel.errors import TransferError


class MissingLayer(nn.Module):
    """Stands for a layer that could not be pickled. The rest can still be moved and saved."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TransferError(f"This layer could not be brought from its rank: {self.reason}")


def mend(objects: Iterable[Any], placeholders: Iterable[Any]) -> dict[int, str]:
    """Among `objects`, rid each module of the hooks and patched methods that need a placeholder.

    Returns:
        By the address of each such placeholder, what was removed for it.
    """
    by_address = {id(each): each for each in placeholders}
    removed: dict[int, dict[str, None]] = {}
    for module in {id(each): each for each in objects if isinstance(each, nn.Module)}.values():
        own, kind = vars(module), type(module).__name__
        hooks = [(own[table], key, "a hook") for table in HOOKS for key in own.get(table, ())]
        patched = [name for name in own if callable(getattr(type(module), name, None))]
        for table, key, what in (*hooks, *((own, n, f"the patch of `{n}`") for n in patched)):
            if held := _held_by(table[key], by_address):
                del table[key]
                for each in held:
                    removed.setdefault(id(each), {})[f"{what} on a {kind}"] = None
        children = own.get(torch_compat.CHILDREN, {})
        children.update(
            {k: MissingLayer(str(v)) for k, v in children.items() if id(v) in by_address}
        )
    return {address: " and ".join(whats) for address, whats in removed.items()}


def _held_by(root: Any, wanted: Mapping[int, Any]) -> list[Any]:
    """Those of `wanted` to which `root` leads, other than through a model or a Python module."""
    seen, waiting = {id(root)}, [root]
    for value in waiting:
        if not isinstance(value, type | ModuleType | nn.Module | Tensor) and not _is_global(value):
            parts = {id(part): part for part in gc.get_referents(value) if id(part) not in seen}
            seen.update(parts)
            waiting += parts.values()
    return [part for address, part in wanted.items() if address in seen]


def _is_global(value: Any) -> bool:
    name = value.get("__name__") if type(value) is dict else None
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is value
