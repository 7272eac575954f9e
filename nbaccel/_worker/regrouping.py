"""Gives a rank working process groups again, after its own were broken to free it."""

import functools
import gc
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbaccel._runtime import device_queue, groups, torch_compat
from nbaccel._runtime.releasing import release, restore_logging


@dataclass(frozen=True)
class Group:
    """A process group as one rank has it. Its name is the same on every member."""

    name: str
    ranks: tuple[int, ...]
    backend: str
    calls: int
    is_default: bool


def calls_made() -> int:
    return sum(map(groups.sequence_number, groups.live()))


def describe() -> list[Group]:
    """This rank's groups, oldest first."""
    return [
        Group(
            group.group_name,
            tuple(dist.get_process_group_ranks(group)),
            str(dist.get_backend(group)),
            groups.sequence_number(group),
            group is dist.group.WORLD,
        )
        for group in groups.live()
    ]


def rebuild(plan: Iterable[Group], device: torch.device, namespace: dict[str, Any]) -> None:
    """Replace this rank's groups with those of `plan`, which every rank must be given.

    DDP modules, their hooks and the user's variables are pointed at the new groups.
    """
    old = {str(group.group_name): group for group in groups.live()}
    control = groups.existing_control()
    release(device)
    device_queue.drain(device)
    if dist.is_initialized():
        dist.destroy_process_group()
    restore_logging()
    # Groups are named by a count, which an `init_process_group` that failed has moved on.
    torch_compat.restart_group_names()
    successors: dict[int, Any] = {}
    for each in plan:
        backend = None if each.backend == "undefined" else each.backend
        if each.is_default:
            group = groups.world(device, backend)
        else:
            group = dist.new_group(list(each.ranks), backend=backend)
        if each.name in old:
            successors[id(old[each.name])] = group
    if control is not None and id(control) in successors:
        groups.adopt_control(successors[id(control)])
    namespace.update({k: successors[id(v)] for k, v in namespace.items() if id(v) in successors})
    for module in replicated_modules():
        if id(module.process_group) in successors:
            _renew_reducer(module, successors)


_creation_order: WeakKeyDictionary[DistributedDataParallel, None] = WeakKeyDictionary()


def track_replicated_modules() -> None:
    """Note each DDP module as it is made: all ranks make them in the same order."""

    def note(parent: torch.nn.Module, _name: str, _child: Any) -> None:
        if isinstance(parent, DistributedDataParallel):
            _creation_order[parent] = None

    torch.nn.modules.module.register_module_module_registration_hook(note)


def replicated_modules(collect: bool = True) -> list[DistributedDataParallel]:
    if collect:
        gc.collect()  # ranks must agree on which are alive, and DDP modules are in cycles
    return [module for module in _creation_order if "reducer" in vars(module)]


def has_unfinished_step(module: DistributedDataParallel) -> bool:
    try:
        torch_compat.check_reducer_finalized(module)
    except RuntimeError:
        return True
    return False


def _renew_reducer(module: Any, successors: Mapping[int, Any]) -> None:
    """A reducer keeps its group and its hook for life, so build another as unpickling would."""
    hooks = torch_compat.take_comm_hooks(module)
    torch_compat.remove_autograd_hooks(module)
    torch_compat.set_rebuilt_buckets(module, False)
    module.require_backward_grad_sync = True
    DistributedDataParallel.__setstate__(
        module, {"process_group": successors[id(module.process_group)]}
    )
    for hook, state in hooks:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module.register_comm_hook(_redirect(state, successors), _redirect(hook, successors))


def _redirect(value: Any, successors: Mapping[int, Any]) -> Any:
    if isinstance(value, functools.partial):
        value.keywords.update({k: _redirect(v, successors) for k, v in value.keywords.items()})
    for cell in getattr(value, "__closure__", None) or ():
        cell.cell_contents = successors.get(id(cell.cell_contents), cell.cell_contents)
    if isinstance(value, dict):
        value.update({k: successors[id(v)] for k, v in value.items() if id(v) in successors})
    for name in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
        if id(held := getattr(value, name, None)) in successors:
            setattr(value, name, successors[id(held)])
    return successors.get(id(value), value)
