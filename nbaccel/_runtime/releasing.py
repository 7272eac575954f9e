"""Frees a rank that is blocked in a collective."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from nbaccel._runtime import device_queue, groups

_UNUSED_TAG = 0x7E57AB1E
_CPU = torch.device("cpu")


def release(device: torch.device) -> None:
    """Make every pending and future call on this rank's groups fail. For the side thread."""
    device_queue.abort(device)
    for backend in list(groups.unregistered):
        _close_connections(backend)
    for group in groups.live():
        with suppress(RuntimeError):  # it has no back end for the CPU
            if (on_host := group._get_backend(_CPU)).name() == "gloo":
                _close_connections(on_host)


def _close_connections(backend: Any) -> None:
    # gloo ignores signals and `abort()`, but a receive that times out closes its connections.
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            nothing = torch.empty(1, device=_CPU)
            backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
