"""The process groups that nbaccel uses, made when first needed.

Ask for a group at each use and never keep one: after a fault in a notebook they are replaced.
"""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from nbaccel._runtime import store_barrier, topology, torch_compat

# NCCL's default of ten minutes would end a long evaluation or a breakpoint.
TIMEOUT = timedelta(days=7)
UNUSED_TAG = 0x7E57AB1E
"""For a receive that nothing answers."""

_control: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()
_control_begun: WeakSet[dist.ProcessGroup] = WeakSet()
_connected: WeakSet[dist.ProcessGroup] = WeakSet()

on_world: list[Callable[[dist.ProcessGroup], None]] = []
"""Each is given the default group whenever nbaccel is about to use it."""

unregistered: WeakSet[dist.ProcessGroupGloo] = WeakSet()
"""Groups that torch does not know of, whose ranks have to be freed after a fault too."""


def world(
    device: torch.device, backend: str | None = None, timeout: timedelta | None = None
) -> dist.ProcessGroup:
    """The default group: the user's own if they made one, else one that suits `device`."""
    if not dist.is_initialized():
        me = topology.current()
        dist.init_process_group(
            backend or backend_for(device),
            rank=me.rank,
            world_size=me.world_size,
            timeout=timeout or TIMEOUT,
        )
        connect(torch_compat.default_group(), device)
    announce_world()
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def announce_world() -> None:
    """Call `on_world`, if there is a default group."""
    if (default := dist.group.WORLD) is not None:
        for listener in on_world:
            listener(default)


def before_shutdown(listener: Callable[[dist.ProcessGroup], object]) -> None:
    """Give `listener` each group that is about to be destroyed, whoever destroys it."""
    shutdown = dist.ProcessGroup.shutdown

    @functools.wraps(shutdown)
    def wrapper(group: dist.ProcessGroup) -> None:
        listener(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = wrapper  # type: ignore[method-assign,assignment]


def live() -> list[dist.ProcessGroup]:
    """This rank's groups, oldest first."""
    return torch_compat.live_groups() if dist.is_initialized() else []


def sequence_number(group: dist.ProcessGroup) -> int:
    """How many calls its back ends have been given. gloo's include sends and receives."""
    backends = [torch_compat.backend_on(group, each) for each in torch_compat.devices_of(group)]
    count = 0
    for backend in {id(each): each for each in backends}.values():
        with suppress(RuntimeError):
            count += torch_compat.sequence_number(backend)
    return count


def device_backend(group: dist.ProcessGroup) -> Any:
    """The group's NCCL, or another vendor's equivalent, if it has one."""
    for device in torch_compat.devices_of(group):
        native = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        if native not in ("gloo", "fake", "xla"):
            backend = torch_compat.backend_on(group, device)
            backend = getattr(backend, "wrapped_pg", backend)  # by torch's debug mode
            if backend.name() == native:
                return backend
    return None


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """Start the communicator of a new group. Every member calls this.

    Left to the first call, the start would block the host until all members came, leave no record,
    and ignore both interrupts and aborts. torch's `device_id=` has the same faults, and also makes
    `new_group` a collective of the parent group.
    """
    if device.type == "cpu" or group in _connected or group.size() == 1:
        return
    if device_backend(group) is not None:
        _connected.add(group)
        token = [torch.zeros(1, device=device)]
        store_barrier.together(
            store_of(group, "start"), group.size(), lambda: group.allreduce(token).wait()
        )


def store_of(group: dist.ProcessGroup, name: str) -> Store:
    return PrefixStore(f"nbaccel/{name}", torch_compat.store_of(group))


def make_on_demand(make: Callable[[], dist.ProcessGroup]) -> None:
    """Have a raw `torch.distributed` call that finds no default group `make` one.

    Code written for Accelerate counts on a group as soon as it has an `Accelerator`.
    """

    owner = os.getpid()  # A loader's worker must not pass for its rank.

    def default_group() -> dist.ProcessGroup:
        if not dist.is_initialized() and os.getpid() == owner and topology.current().world_size > 1:
            return make()
        group: dist.ProcessGroup = torch_compat.default_group()
        return group

    torch_compat.find_default_group_with(default_group)


def control(device: torch.device) -> dist.ProcessGroup:
    """A CPU group of all ranks, whose calls never pair with the gradient traffic."""
    default = world(device)
    if default not in _control:
        _control_begun.add(default)
        _control[default] = dist.new_group(backend="gloo", timeout=TIMEOUT)
    return _control[default]


def existing_control() -> dist.ProcessGroup | None:
    default = dist.group.WORLD
    return None if default is None else _control.get(default)


def has_begun_control() -> bool:
    """Whether this rank has started to make the control group, which waits for the others."""
    return dist.group.WORLD in _control_begun


def adopt_control(group: dist.ProcessGroup) -> None:
    """Use `group` as the control group of the present default group."""
    assert dist.group.WORLD is not None
    _control[dist.group.WORLD] = group


def wait(work: dist.Work) -> None:
    """For a call on an unregistered group: a rank whose stack ends here is known to be waiting."""
    work.wait()


def backend_for(device: torch.device) -> str:
    native = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    # With gloo beside it, a raw collective on a CPU tensor works too.
    return native if native == "gloo" else f"cpu:gloo,{device.type}:{native}"


def store(name: str) -> Store:
    """The default group's store, with `name` as the prefix of each key."""
    return PrefixStore(name, torch_compat.store_of(torch_compat.default_group()))


def replace(fresh: Store, device: torch.device) -> None:
    """Give up every group, and meet again on `fresh`. Every rank calls this."""
    backend, rank, size = dist.get_backend_config(), dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=TIMEOUT)
    connect(torch_compat.default_group(), device)
