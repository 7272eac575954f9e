"""Train PyTorch models on several GPUs or TPU cores from a notebook.

The public names load on first use, so `import nbaccel` imports no torch and starts nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nbaccel.errors import ConfigError as ConfigError
    from nbaccel.errors import DeadlockError as DeadlockError
    from nbaccel.errors import LaunchTimeoutError as LaunchTimeoutError
    from nbaccel.errors import NbaccelError as NbaccelError
    from nbaccel.errors import RankDiedError as RankDiedError
    from nbaccel.errors import RankError as RankError
    from nbaccel.errors import TransferError as TransferError

_HOMES = {
    "ConfigError": "errors",
    "DeadlockError": "errors",
    "LaunchTimeoutError": "errors",
    "NbaccelError": "errors",
    "RankDiedError": "errors",
    "RankError": "errors",
    "TransferError": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbaccel' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"nbaccel.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
