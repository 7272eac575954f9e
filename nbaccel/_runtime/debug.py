"""Turns on torch's own check that the ranks' raw collective calls agree.

torch compares each call on a gloo group that it keeps to itself. We make that group in its place,
since a rank that waits in a check has to be seen and freed like one that waits in a call.
"""

import functools
import math
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbaccel._runtime import groups, torch_compat


@dataclass(frozen=True)
class _Checker:
    """The group on which one back end's calls are compared."""

    gloo: Any
    start: int
    steps: int
    """How far one check moves its sequence number on this rank."""

    @property
    def checks(self) -> float:
        return (int(torch_compat.sequence_number(self.gloo)) - self.start) / self.steps


_checkers: dict[str, list[_Checker]] = {}
"""By the name of the process group."""


def is_on_in_torch() -> bool:
    """Whether it is asked for in torch's way. A forked rank's torch has not read the variable."""
    is_asked = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    return is_asked or dist.get_debug_level() == dist.DebugLevel.DETAIL


@functools.cache
def enable() -> None:
    """Make groups created from now on compare each call's name, shapes and dtypes first."""
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    torch_compat.check_backends_with(_with_checks)
    groups.before_shutdown(lambda group: _checkers.pop(group.group_name, None))
    # This takes a checked gloo back end for a plain one and crashes. It only collects statistics.
    dist.Logger.set_construction_data_and_log = lambda *_: None  # type: ignore[method-assign]


def _with_checks(
    wrapped_pg: Any,
    store_prefix: str,
    store: dist.Store,
    rank: int,
    world_size: int,
    timeout: timedelta,
) -> Any:
    gloo = dist.ProcessGroupGloo(
        dist.PrefixStore("nbaccel/checks", store), rank, world_size, timeout
    )
    groups.unregistered.add(gloo)
    torch_compat.checked_backend(gloo, gloo).barrier().wait()  # One check and one call, to count.
    start = torch_compat.sequence_number(gloo)
    _checkers.setdefault(store_prefix, []).append(_Checker(gloo, start, max(start - 1, 1)))
    return torch_compat.checked_backend(wrapped_pg, gloo)


def checks_begun(group: dist.ProcessGroup) -> int | None:
    """How many of the group's calls have got as far as their check, or `None` if it has none."""
    checkers = _checkers.get(group.group_name)
    return sum(math.ceil(each.checks) for each in checkers) if checkers else None


def is_checking() -> bool:
    """Whether a call is in the middle of its check."""
    return any(each.checks % 1 for some in list(_checkers.values()) for each in some)
