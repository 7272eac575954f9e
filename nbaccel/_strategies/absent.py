"""Stands for a tensor that only another stage of a pipeline has."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from nbaccel._runtime import nested, torch_compat
from nbaccel.errors import ConfigError

_aten = torch.ops.aten
_TAKE_ONLY_THE_SHAPE = (_aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.new_empty)
_OF_THE_SAME_SHAPE = (_aten.zeros_like, _aten.ones_like, _aten.full_like)


class Absent(Tensor):
    """It has a shape, a type and a device, and no memory. What is computed from it is absent too.

    So a model's own code can run on a stage, and shows which values that stage really needs.
    """

    sources: frozenset[Any]
    """What it comes from: the names of weights, and the keys of other stages' outputs."""
    on_demand: Callable[["Absent"], Tensor] | None = None
    """Set on the class while a stage runs, and asked for values that cannot be done without."""
    __torch_function__ = torch_compat.no_torch_function

    @staticmethod
    def __new__(cls, like: Any, device: torch.device, sources: frozenset[Any]) -> "Absent":
        made: Absent = torch_compat.wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=device
        )
        made.sources = sources
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} of shape {tuple(self.shape)}, on another stage>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise ConfigError(
            f"{min(map(str, self.sources))} is on another stage of the pipeline, so this rank "
            "has no values for it. Call the prepared model itself, or get the whole weights with "
            "accelerator.get_state_dict(model). If the model uses a weight without calling its "
            "module, name that module in ParallelismConfig's pp_shared_modules."
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, kwargs or {}
        absent = [leaf for leaf in nested.leaves(given) if isinstance(leaf, Absent)]
        sources = frozenset().union(*(each.sources for each in absent))
        if func.overloadpacket in (*_TAKE_ONLY_THE_SHAPE, *_OF_THE_SAME_SHAPE):
            blank = torch.empty((), dtype=args[0].dtype, device=args[0].device)
            return func(blank.expand(args[0].shape), *args[1:], **given[1])
        if not torch_compat.schema(func).is_mutable:
            device = given[1].get("device") or absent[0].device
            try:
                args, kwargs = nested.apply(_on_meta, given)
                result = func(*args, **kwargs)
            except RuntimeError:
                pass  # Its result depends on values, as that of `item` does.
            else:
                return nested.apply(
                    lambda leaf: cls(leaf, device, sources) if torch.is_tensor(leaf) else leaf,
                    result,
                )
        elif args and isinstance(args[0], Absent) and "out" not in given[1]:
            args[0].sources = sources
            return args[0]
        args, kwargs = nested.apply(present, given)
        return func(*args, **kwargs)


def present(value: Any) -> Any:
    """`value`, which is about to be used."""
    if not isinstance(value, Absent):
        return value
    return value.refuse() if Absent.on_demand is None else Absent.on_demand(value)


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf
