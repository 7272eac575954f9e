"""Tensor parallelism: weights are DTensors, and each layer computes with its rank's part.

Activations stay ordinary tensors, so the model's own code runs unchanged and at its usual speed.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from torch.nn.functional import linear

from nbaccel._bigmodel.quantizing import is_transposed
from nbaccel._bigmodel.weights import Weight
from nbaccel._runtime import torch_compat
from nbaccel._strategies import unsharding
from nbaccel._strategies.mesh import functional, plans
from nbaccel._strategies.shards import is_dtensor
from nbaccel.errors import ConfigError

_OF_TRANSFORMERS = ("transformers.distributed", "transformers.integrations.tensor_parallel")
_ITS_MARKS = (
    *("_device_mesh", "_mesh_manager", "_tp_size", "_fsdp_size", "_is_hooked", "_hf_tp_plan"),
    *("_hf_device_mesh", "_is_distributed_loading_by_transformers"),
)


class TensorParallel:
    def __init__(self, plan: plans.Plan, mesh: DeviceMesh) -> None:
        self._plan, self._mesh, self._group = plan, mesh, mesh.get_group()
        self._of_torch = {m: style for m, style in plan.items() if isinstance(style, ParallelStyle)}
        self.can_run_whole = not self._of_torch
        self._is_whole = False

    def part_of(self, weight: Weight, values: Tensor) -> Tensor:
        """What this rank keeps of `values`, which every rank has."""
        slot = weight.slots[0]
        dim = plans.cut_of(slot.module, self._plan.get(slot.module), slot.attribute)
        if dim is None:
            return values
        return distribute_tensor(values, self._mesh, [Shard(dim)], src_data_rank=None)

    def apply_torch_styles(self, block: nn.Module, elsewhere: set[nn.Module]) -> None:
        for module in block.modules():
            if (style := self._of_torch.pop(module, None)) and module not in elsewhere:
                parallelize_module(module, self._mesh, style, src_data_rank=None)

    def attach(self) -> None:
        for module, style in self._plan.items():
            if style in (plans.VOCABULARY, plans.WIDTH):
                run = functools.partial(self._embed, module, style, module.forward)
            elif style == plans.SUMMED:
                run = functools.partial(self._with_summed_gradients, module, module.forward)
            elif isinstance(style, str):
                run = functools.partial(self._multiply, module, style, is_transposed(module))
            else:
                continue
            vars(module)["forward"] = run

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Inside it no activation is divided, so the model computes what it did before."""
        self._is_whole = True
        try:
            yield
        finally:
            self._is_whole = False

    def _multiply(self, layer: Any, style: str, transposed: bool, input: Tensor) -> Tensor:
        group, weight, bias = self._group, layer.weight.to_local(), layer.bias
        weight = weight.T if transposed else weight
        if style in (plans.COLWISE, plans.GATHERED):
            bias = bias if bias is None else bias.to_local()
            output = linear(functional.enter(input, group), weight, bias)
            if style == plans.GATHERED or self._is_whole:
                return functional.gather(output, layer.weight.shape[transposed], group)
            return output
        if style == plans.SPLIT or self._is_whole:
            input = functional.split(input, group)
        output = functional.add_up(linear(input, weight), group)
        return output if bias is None else output + bias.to(output.dtype)

    def _embed(self, layer: Any, style: str, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        """Through the layer's own `forward`, which may scale what it looks up."""
        (words, width), part = layer.weight.shape, {"weight": layer.weight.to_local()}
        if style == plans.WIDTH:
            with _replaced(torch_compat.own_parameters(layer), part):
                return functional.gather(forward(ids), width, self._group)
        start, count = functional.span(words, self._group)
        # An id outside the vocabulary stays outside, so that it is refused as usual.
        foreign = ((ids < start) & (ids >= 0)) | ((ids >= start + count) & (ids < words))
        padding = layer.padding_idx
        padding = padding - start if padding in range(start, start + count) else None
        with (
            _replaced(torch_compat.own_parameters(layer), part),
            _replaced(vars(layer), {"padding_idx": padding}),
        ):
            found = forward((ids - start).masked_fill(foreign, 0))
        return functional.add_up(found.masked_fill(foreign.unsqueeze(-1), 0), self._group)

    def _with_summed_gradients(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """For a whole module that sees only this rank's heads."""
        own = module.named_parameters(recurse=False)
        entered = {name: functional.enter(parameter, self._group) for name, parameter in own}
        with _replaced(torch_compat.own_parameters(module), entered):
            return forward(*args, **kwargs)


@contextmanager
def _replaced(table: dict[str, Any], entries: dict[str, Any]) -> Iterator[None]:
    before = {name: table[name] for name in entries}
    table.update(entries)
    try:
        yield
    finally:
        table.update(before)


def take_over_from_transformers(model: nn.Module, ranks: int) -> None:
    """Remove what transformers' own tensor parallelism has added, apart from the DTensors.

    The model is then divided like any other, and so checkpoints and returns like any other.
    """
    marked = [module for module in model.modules() if vars(module).get("_tp_size")]
    sharded = next((name for name, p in model.named_parameters() if is_dtensor(p)), None)
    if not marked and sharded is None:
        return
    theirs = (
        getattr(getattr(marked[0], "config", None), "distributed_config", None) if marked else 0
    )
    if not marked or any((getattr(theirs, f"{n}_size", 1) or 1) > 1 for n in ("fsdp", "pp", "ep")):
        raise ConfigError(
            f"This {type(model).__name__} is sharded already. Of that, a mesh takes over only "
            "transformers' tensor parallelism: leave the rest to ParallelismConfig."
        )
    if (size := vars(marked[0])["_tp_size"]) not in (1, ranks):
        raise ConfigError(
            f"transformers has divided this model among {size} ranks, and the mesh has "
            f"tp_size={ranks}. Make them equal, or load it undivided and let prepare divide it."
        )
    for module in model.modules():
        own = vars(module)
        for table in (own, *(own[name] for name in unsharding.HOOKS)):
            for key in [key for key, value in table.items() if _is_theirs(value)]:
                del table[key]
        for name in _ITS_MARKS:
            own.pop(name, None)
    for module in marked:
        vars(module.config).pop("distributed_config", None)


def _is_theirs(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith(_OF_TRANSFORMERS)


@torch.no_grad()
def whole(weight: Tensor) -> Tensor:
    """`weight` gathered, if transformers has divided it, so that it can be divided anew."""
    return weight.full_tensor() if is_dtensor(weight) else weight
