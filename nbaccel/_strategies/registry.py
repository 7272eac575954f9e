"""Which strategies there are, and which one the settings choose.

A new back end is one file with a subclass of `Strategy`, and one entry in `_BACKENDS`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from nbaccel._config.mesh_shape import MeshShape
from nbaccel._config.resolve import resolve
from nbaccel._config.settings import Settings
from nbaccel._engine.options import InitProcessGroupKwargs
from nbaccel._engine.strategy import Strategy
from nbaccel._runtime import topology
from nbaccel._runtime.communicator import Communicator
from nbaccel._strategies.xla import chips
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Backend:
    home: str
    """`module.Class` in this package. It is imported only when chosen."""
    detect: Callable[[Settings], bool] | None = None
    """Whether to choose it when the settings name none. It must be quick."""


_BACKENDS = {
    "ddp": Backend("ddp.DataParallel"),
    "fsdp": Backend("fsdp.strategy.FullySharded"),
    "deepspeed": Backend("deepspeed.strategy.DeepSpeed"),
    "xla": Backend("xla.strategy.Xla", detect=chips.are_wanted),
}
_DEFAULT = "ddp"
_ON_A_MESH = Backend("mesh.strategy.MeshParallel")

_thread = threading.local()


def choose(settings: Settings) -> type[Strategy]:
    detected = (name for name, each in _BACKENDS.items() if each.detect and each.detect(settings))
    name = next(detected, _DEFAULT) if settings.strategy is None else settings.strategy
    if name not in _BACKENDS:
        raise ConfigError(f"strategy={name!r} is not one of {', '.join(_BACKENDS)}.")
    backend, shape = _BACKENDS[name], MeshShape.asked(settings.parallelism_config)
    if not shape.only_replicates and name not in ("ddp", "fsdp"):
        raise ConfigError(f"A mesh with {shape} cannot be combined with the strategy {name!r}.")
    if not shape.only_replicates or (name == "fsdp" and shape != MeshShape()):
        backend = _ON_A_MESH
    module, _, kind = backend.home.rpartition(".")
    strategy: type[Strategy] = getattr(import_module(f"{__package__}.{module}"), kind)
    return strategy


def connect(
    kind: type[Strategy], settings: Settings, group: InitProcessGroupKwargs
) -> Communicator:
    communicator = _thread.latest = kind.connect(settings, group)
    return communicator


def communicator() -> Communicator:
    """That of this rank's newest `Accelerator` or `PartialState`, for functions given neither."""
    latest: Communicator | None = getattr(_thread, "latest", None)
    if latest is not None and latest.topology == topology.current():
        return latest
    settings = resolve()
    return connect(choose(settings), settings, InitProcessGroupKwargs())
