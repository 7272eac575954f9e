"""Hugging Face Accelerate, on which `transformers.Trainer` and TRL run."""

import copyreg
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from nbaccel._libraries.refusal import refuse_for_several
from nbaccel._runtime import topology, torch_compat, wrappers
from nbaccel._runtime.communicator import TorchCommunicator

_AUTOCAST = "ConvertOutputsToFp32"
_WRAPPERS = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}


def reduce(value: Any, kinds: set[str], ranks: int | None) -> Any:
    if _AUTOCAST in kinds:  # It refuses to be pickled, and other wrappers may hold it.
        return wrappers.reduce_to(_without_autocast(value.model_forward.__wrapped__))
    if "PartialState" in kinds and ranks is not None:
        return _state_in_rank, (type(value), vars(value).get("_cpu", False))
    if kinds & {"PartialState", "AcceleratorState", "GradientState"} and ranks is None:
        return vars(copyreg)["__newobj__"], (type(value),), _state_in_kernel(vars(value))
    if kinds & {"Accelerator", "AcceleratorState"}:
        refuse_for_several(value, ranks, "create the Accelerator")
    if kinds & {"DataLoaderShard", "DataLoaderDispatcher", *_WRAPPERS}:
        refuse_for_several(value, ranks, "call prepare on the plain object")
    inner = [getattr(value, name) for kind, name in _WRAPPERS.items() if kind in kinds]
    return wrappers.reduce_to(inner[0]) if inner and ranks is None else None


def _state_in_rank(kind: Any, cpu: bool) -> Any:
    from accelerate.utils import parse_flag_from_env

    # Unlike its other classes, this one would miss the variable, and leave CPU ranks apart.
    return kind(cpu=cpu or parse_flag_from_env("ACCELERATE_USE_CPU"))


def _state_in_kernel(state: dict[str, Any]) -> dict[str, Any]:
    """Or a trainer that is brought back would go on seeing only its rank's share of the data."""
    from accelerate import DistributedType

    alone = {
        "num_processes": 1,
        "process_index": 0,
        "local_process_index": 0,
        "distributed_type": DistributedType.NO,
        "backend": None,
        "_dataloader_references_ref": [None],
    }
    return {name: alone.get(name, value) for name, value in state.items()}


def unprepared(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """The model's `state` as before `prepare`, which would skip a model that still had its mark."""
    state = {k: v for k, v in state.items() if k != "_is_accelerate_prepared"}
    if state.pop("_original_forward", None) is not None and "forward" in state:
        forward = state["forward"] = _without_autocast(state["forward"])
        if forward == MethodType(type(model).forward, model):
            del state["forward"]
    return state


def _without_autocast(forward: Any) -> Any:
    """Each `prepare` of a model adds a layer."""
    if type(forward) is MethodType:
        return MethodType(_without_autocast(forward.__func__), forward.__self__)
    layer: Any = getattr(forward, "__wrapped__", None)
    if type(layer).__name__ == _AUTOCAST:
        return _without_autocast(layer.model_forward.__wrapped__)
    return forward


def patch(module: ModuleType) -> None:
    plain = module.Accelerator.prepare

    @functools.wraps(plain)
    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as sharding:
            if getattr(self, "is_fsdp2", False):
                for model in (each for each in args if isinstance(each, nn.Module)):
                    sharding.enter_context(_whole_on_return(wrappers.plain(model), self.device))
            return plain(self, *args, **kwargs)

    module.Accelerator.prepare = prepare


@contextmanager
def _whole_on_return(model: nn.Module, device: Any) -> Iterator[None]:
    """Around the sharding of `model`, which then reaches the kernel as ours do."""
    from torch.distributed.fsdp import FSDPModule

    from nbaccel._strategies import shards, unsharding

    if isinstance(model, FSDPModule):
        yield
        return
    children = {(m, name): child for m in model.modules() for name, child in m.named_children()}
    unwrapped: dict[Any, nn.Module] = {}

    def tidy(module: nn.Module, copy: nn.Module) -> None:
        if isinstance(module, FSDPModule):
            module.reshard()
        table = vars(copy)[torch_compat.CHILDREN]
        vars(copy)[torch_compat.CHILDREN] = {k: unwrapped.get(v, v) for k, v in table.items()}
        for name in [name for name, value in vars(copy).items() if _is_fsdp_method(value)]:
            del vars(copy)[name]

    with unsharding.reverted_on_return(model, tidy):
        yield
    # Activation checkpointing puts a module around each block.
    unwrapped.update({m.get_submodule(name): child for (m, name), child in children.items()})
    communicator = TorchCommunicator(topology.current(), device)
    gatherer = unsharding.ParameterGatherer(communicator, "FSDP")
    for parameter in filter(shards.is_dtensor, model.parameters()):
        gatherer.register(parameter, lambda p: shards.whole(shards.of_dtensor(p), communicator))


def _is_fsdp_method(value: Any) -> bool:
    """Trainer has `generate` wrapped, after `prepare`."""
    home = getattr(value, "__globals__", {}).get("__name__", "")
    return type(value) is MethodType and home.startswith("torch.distributed.")
