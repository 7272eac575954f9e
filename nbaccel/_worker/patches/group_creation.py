"""Makes `init_process_group` in a rank meet the other ranks, whoever calls it and however."""

import functools
import inspect
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from nbaccel._ipc import descriptors
from nbaccel._rendezvous import network
from nbaccel._rendezvous.store import Address
from nbaccel._runtime import groups, store_barrier, topology, torch_compat
from nbaccel.errors import ConfigError, DeadlockError

_torch_init = c10d.init_process_group
_torch_new_group = c10d.new_group


@dataclass
class _Place:
    address: Address
    device: torch.device
    groups_made: int = 0


_place: _Place | None = None
_subgroups: WeakKeyDictionary[dist.ProcessGroup, Counter[tuple[int, ...]]] = WeakKeyDictionary()


def install() -> None:
    """Take torch's place, before any library keeps a reference to its functions."""
    for module in (dist, c10d, device_mesh):
        vars(module).update(init_process_group=_init_process_group, new_group=_new_group)


def meet_at(address: Address, device: torch.device) -> None:
    global _place
    _place = _Place(address, device)
    os.environ["MASTER_PORT"] = str(address.port)
    if address.skips_name_server:
        dist.PrefixStore.clone = dist.TCPStore.clone = _clone_offline  # type: ignore[attr-defined]


def _clone_offline(store: dist.Store) -> Any:
    """A clone is one more connection."""
    with network.without_name_server(offline=True):
        return dist.Store.clone(store)  # type: ignore[attr-defined]


@functools.wraps(_torch_init)
def _init_process_group(*args: Any, **kwargs: Any) -> None:
    given = inspect.signature(_torch_init).bind(*args, **kwargs).arguments
    method = given.get("init_method") or "env://"
    if _place is None:
        return _torch_init(**given)
    me = topology.current()
    if (size := given.get("world_size", -1)) not in (-1, me.world_size):
        raise ConfigError(
            f"init_process_group was given world_size={size}, but {me.world_size} ranks run. "
            "Leave out `rank` and `world_size`: they are known."
        )
    given["world_size"] = me.world_size
    if given.get("rank", -1) == -1:
        given["rank"] = me.rank
    if dist.is_initialized() and str(given.get("backend") or "") in dist.get_backend_config():
        return None  # an Accelerator, or an earlier run of this cell, has made the same group
    given["timeout"] = given.get("timeout") or groups.TIMEOUT
    is_ours = given.get("store") is None and method.startswith(("env://", "tcp://"))
    if is_ours:
        # Whatever MASTER_PORT has been set to, ours is the one port known to be free and private.
        given.pop("init_method", None)
        given["store"] = _fresh_store(_place, given["timeout"])
    with _without_gloo_banner():
        _torch_init(**given)
    if is_ours:
        _await_connected(given["store"], me.world_size)
    return groups.connect(groups.live()[0], _place.device)


def groups_begun() -> tuple[int, int]:
    """The counts from which a new group takes its keys in the store. Ranks must agree on them."""
    return _place.groups_made if _place else 0, torch_compat.groups_named()


def meeting_store() -> dist.Store:
    """A new connection to the store at which the ranks meet. It needs no process group."""
    assert _place is not None
    return _place.address.connect()


def _fresh_store(place: _Place, timeout: Any) -> dist.Store:
    client = meeting_store()
    client.set_timeout(timeout)
    store = dist.PrefixStore(f"groups/{place.groups_made}", client)
    await_everyone(store, timeout.total_seconds())
    place.groups_made += 1
    return store


def await_everyone(store: dist.Store, seconds: float) -> None:
    """torch would wait in C, from which only a noisy closing of the store could free a rank."""
    me = topology.current()
    keys = [f"here/{rank}" for rank in range(me.world_size)]
    store.set(keys[me.rank], "")
    try:
        if not store_barrier.wait_for_keys(store, keys, seconds):
            raise TimeoutError(f"Not every rank called init_process_group in {seconds:g} s.")
    except (KeyboardInterrupt, TimeoutError):
        store.delete_key(keys[me.rank])
        raise


@functools.wraps(_torch_new_group)
def _new_group(ranks: Any = None, timeout: Any = None, *args: Any, **kwargs: Any) -> Any:
    def make() -> Any:
        with _without_gloo_banner():
            return _torch_new_group(ranks, timeout or groups.TIMEOUT, *args, **kwargs)

    if members := _members_to_meet(ranks):
        # torch would wait for them at the store, in C.
        made = _subgroups.setdefault(groups.live()[0], Counter())
        made[members] += 1
        store = groups.store(f"nbaccel/group {made[members]} of {members}")
        given = inspect.signature(_torch_new_group).bind(ranks, timeout, *args, **kwargs).arguments
        if not given.get("use_local_synchronization"):
            _require_one_name(store)
        group = store_barrier.together(store, len(members), make)
        _await_connected(store, len(members))
    else:
        group = make()
    if _place is not None and isinstance(group, dist.ProcessGroup):
        groups.connect(group, _place.device)
    return group


def _await_connected(store: dist.Store, members: int) -> None:
    """gloo lets one rank go on before another has accepted it, which fails if the first closes."""
    if store.add("connected", 1) >= members:
        store.set("all connected", "")
    else:
        store_barrier.wait_for_keys(store, ["all connected"])


def _require_one_name(store: dist.Store) -> None:
    """Members that give a group different names would wait for each other in C, for ever."""
    mine = str(torch_compat.groups_named())
    if (theirs := store.compare_set("name", "", mine).decode()) != mine:
        raise DeadlockError(
            f"This rank has made {mine} process groups, and another has made {theirs}.\n"
            "Every rank must call `new_group` for each group, even one that it is not in."
        )


def _members_to_meet(ranks: Any) -> tuple[int, ...]:
    """The members of a new group, if this rank is one and torch will not refuse them."""
    if _place is None or not dist.is_initialized() or dist.get_backend() in ("fake", "xla"):
        return ()
    everyone = range(dist.get_world_size())
    members = tuple(everyone if ranks is None else sorted(map(int, ranks)))
    is_valid = len(set(members) & set(everyone)) == len(members)
    return members if is_valid and dist.get_rank() in members else ()


@contextmanager
def _without_gloo_banner() -> Iterator[None]:
    """In older releases of torch, gloo prints a line for each group on each rank."""
    if torch.__version__ >= "2.11" or threading.current_thread() is not threading.main_thread():
        yield
        return
    stdout, held = os.dup(1), descriptors.anonymous_file()
    os.dup2(held.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        text = os.pread(held.fileno(), os.fstat(held.fileno()).st_size, 0)
        os.write(1, re.sub(rb"\[Gloo\] Rank \d+ is connected to .*\n", b"", text))
