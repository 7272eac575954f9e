"""Frees a rank that is blocked in a collective."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from nbaccel._runtime import device_queue, groups, torch_compat

_CPU = torch.device("cpu")
_FATAL = 3

_log_levels: list[int] = []


def release(device: torch.device) -> None:
    """Make every pending and future call on this rank's groups fail. For the side thread."""
    if not _log_levels and "TORCH_CPP_LOG_LEVEL" not in os.environ:
        # torch's threads would report each call that we break, with a page of C++ frames.
        _log_levels.append(torch_compat.set_native_log_level(_FATAL))
    device_queue.abort(device)
    for backend in list(groups.unregistered):
        _close_connections(backend)
    for group in groups.live():
        with suppress(RuntimeError):  # it has no back end for the CPU
            if (on_host := torch_compat.backend_on(group, _CPU)).name() == "gloo":
                _close_connections(on_host)


def restore_logging() -> None:
    """For when the groups that `release` broke are gone."""
    if _log_levels:
        torch_compat.set_native_log_level(_log_levels.pop())


def _close_connections(backend: Any) -> None:
    # gloo ignores signals and `abort()`, but a receive that times out closes its connections.
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            nothing = torch.empty(1, device=_CPU)
            backend.recv([nothing], peer, groups.UNUSED_TAG).wait(timedelta(milliseconds=1))
