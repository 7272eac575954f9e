"""Counts the collective calls that this rank has begun, finished or not, on each group.

The back ends count them, DDP's included. NCCL does so as a call is queued, so a rank that runs
ahead of its GPU has moved on. gloo also counts sends and receives, which are taken off again.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from nbaccel._attendance.verdicts import Counts
from nbaccel._runtime import debug, groups, sources, torch_compat

_CPU = torch.device("cpu")
_CONTROL, _MADE = "control", "groups made"

_transfers: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Start to note gloo's sends and receives, of which the ranks may make different numbers."""
    for name in ("send", "recv", "recv_anysource"):
        _discount(name, lambda group, tensors: int(_is_gloo(group, tensors[0].device)))
    # The first rank exchanges two messages with each other one. Two are left to stand for the call.
    _discount("monitored_barrier", lambda group, _: 0 if group.rank() else 2 * group.size() - 4)


def _discount(name: str, transfers: Callable[[dist.ProcessGroup, Any], int]) -> None:
    method = getattr(dist.ProcessGroup, name)

    @functools.wraps(method)
    def wrapper(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        made = transfers(group, next(iter([*args, *kwargs.values()]), None))
        _transfers[group] = _transfers.get(group, 0) + made  # First, so no count is ever too high.
        try:
            return method(group, *args, **kwargs)
        except RuntimeError:
            _transfers[group] -= made
            raise

    setattr(dist.ProcessGroup, name, wrapper)


def _is_gloo(group: dist.ProcessGroup, device: torch.device) -> bool:
    with suppress(RuntimeError):  # it has no back end for the device
        return bool(torch_compat.backend_on(group, device).name() == "gloo")
    return False


def _count(group: dist.ProcessGroup) -> int:
    if (checks := debug.checks_begun(group)) is not None:
        return checks  # A call waits in its check before the back end hears of it.
    return groups.sequence_number(group) - _transfers.get(group, 0)


def of_training() -> Counts:
    """On the default group and the control group, whose making counts as a call too."""
    world, control = torch_compat.default_group(), groups.existing_control()
    on_control = int(groups.has_begun_control()) if control is None else 1 + _count(control)
    return {world.group_name: _count(world), _CONTROL: on_control}


def of_all_groups() -> Counts:
    each: Counts = {group.group_name: _count(group) for group in groups.live()}
    return {**each, **of_training(), _MADE: dist.get_pg_count()}


def of_thread(thread: threading.Thread) -> Counts:
    """Those that say how far `thread` has come.

    Another thread, one that reports metrics say, keeps its own pace on a group of its own.
    """
    counts = dict(of_all_groups())
    stacks = {ident: sources.stack(top) for ident, top in sys._current_frames().items()}
    own = stacks.pop(thread.ident or 0, ())
    if any(f.filename == dist.distributed_c10d.__file__ for each in stacks.values() for f in each):
        return of_training()
    if all(frame.function != torch_compat.GROUP_MAKER for frame in own):
        del counts[_MADE]  # Programs get away with making a group on its members alone.
    return counts


def has_hung_up(rank: int) -> bool:
    """Whether gloo has lost its connection to `rank`, as it does when that process is killed."""
    if (control := groups.existing_control()) is not None:
        try:
            control.recv([torch.empty(1, device=_CPU)], rank, groups.UNUSED_TAG)
        except RuntimeError:
            return True
    return False
