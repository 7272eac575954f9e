"""Gives every rank the state of rank 0's random generators."""

from collections.abc import Iterable
from typing import Any

from nbaccel._engine.options import Choice
from nbaccel._runtime import rng
from nbaccel._runtime.communicator import Communicator
from nbaccel.errors import ConfigError


class RNGType(Choice):
    """A random generator that ranks can share."""

    TORCH = "torch"
    CUDA = "cuda"
    XPU = "xpu"
    XLA = "xla"
    GENERATOR = "generator"
    PYTHON = "python"
    NUMPY = "numpy"


def checked(rng_types: Iterable[str]) -> list[str]:
    names = [str(rng_types)] if isinstance(rng_types, str) else [str(name) for name in rng_types]
    known = RNGType.list()
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"rng_types has {unknown[0]!r}. Choose from {', '.join(known)}.")
    return names


def synchronize(communicator: Communicator, names: list[str], generator: Any = None) -> None:
    device = communicator.device if communicator.device.type in names else None
    mine = rng.capture(device, [name for name in names if name in rng.HOST])
    if generator is not None and "generator" in names:
        mine["generator"] = rng.state_of(generator)
    if mine:
        state = communicator.share("synchronize_rng_states()", mine)
        rng.restore(state, device)
        if "generator" in mine:
            rng.set_state(generator, state["generator"])
