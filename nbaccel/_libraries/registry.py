"""Which file looks after which library.

A file may have `patch(module)`, which a rank calls once it has imported one of `PATCHED`, and
`reduce(value, kinds, ranks)`, which is asked about each instance of the library's classes.
"""

import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

_FILES = {
    "accelerate": "accelerate",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "optuna": "optuna",
    "pytorch_lightning": "lightning",
    "transformers": "transformers",
}
PATCHED = (
    "accelerate.accelerator",
    "lightning.fabric.fabric",
    "lightning.pytorch.trainer.trainer",
    "lightning_fabric.fabric",
    "optuna",
    "pytorch_lightning.trainer.trainer",
    "transformers.trainer_callback",
)


def _file(package: str) -> ModuleType:
    return import_module(f"{__package__}.{_FILES[package]}")


def patch(module: ModuleType) -> None:
    package = module.__name__.partition(".")[0]
    try:
        _file(package).patch(module)
    except (AttributeError, ImportError, KeyError) as error:
        # Not an error, since the ranks may have no use for what the kernel has imported.
        warnings.warn(
            f"nbaccel does not know this version of {package} ({error!r}). Its logs may not be "
            "charted, and you must see to it that it trains on all the ranks.",
            stacklevel=1,
        )


def reduce(value: Any, ranks: int | None) -> Any:
    """What to pickle for a library's `value`, or `None` if it needs no help.

    Args:
        ranks: How many the job has, or `None` if the value is going to the kernel.

    Raises:
        TransferError: With the rest of a sentence that begins with the value's name.
    """
    kinds: dict[str, set[str]] = {}
    for base in type(value).__mro__:
        if (package := str(base.__module__).partition(".")[0]) in _FILES:
            kinds.setdefault(package, set()).add(base.__name__)
    reductions = (_file(package).reduce(value, names, ranks) for package, names in kinds.items())
    return next(filter(None, reductions), None)


def stays_in_kernel(value: Any) -> bool:
    """Whether the ranks get a stand-in that calls the kernel's object, and is never out of date."""
    kind = getattr(sys.modules.get("optuna"), "Trial", None)
    return kind is not None and issubclass(type(value), kind)


def tidy_model(model: Any, reduced: Any) -> Any:
    """`reduced`, a module's recipe, without what a library has added for one process's sake."""
    state = reduced[2] if type(reduced) is tuple and len(reduced) > 2 else None
    if type(state) is dict and state.keys() & {"_is_accelerate_prepared", "_original_forward"}:
        return *reduced[:2], _file("accelerate").unprepared(model, state), *reduced[3:]
    return reduced
