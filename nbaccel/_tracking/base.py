"""What a tracker must provide."""

import functools
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from nbaccel._runtime import topology


class GeneralTracker:
    """Base class for a tracker of your own. Pass an instance in `Accelerator(log_with=...)`.

    Example:
        >>> class Lines(GeneralTracker):
        ...     name = "lines"
        ...     def log(self, values, step=None):
        ...         print(step, values)
    """

    name: str
    """What `get_tracker`, `init_kwargs` and `log_kwargs` call it."""
    requires_logging_directory = False
    main_process_only = True
    """If false, it is started and given values on every rank."""

    def __init__(self, _blank: bool = False) -> None:
        """`_blank` is accepted for subclasses that were written for Accelerate."""

    def start(self) -> None:
        """Open whatever the tracker writes to. Called by `init_trackers`."""

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """Record the run's hyperparameters."""

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record `values`, in which one-element tensors have become Python numbers."""

    def finish(self) -> None:
        """Close it. Called by `end_training`."""


def on_main_process(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a tracker's method run only on rank 0, unless its `main_process_only` is false.

    Args:
        function: A method of a `GeneralTracker`.

    Returns:
        A method that does nothing, and returns `None`, on the other ranks.
    """

    @functools.wraps(function)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_idle = getattr(self, "main_process_only", False) and topology.current().rank != 0
        return None if is_idle else function(self, *args, **kwargs)

    return wrapper


class LibraryTracker(GeneralTracker):
    """A tracker that `log_with` can name."""

    package: str | None = None
    """What must be installed."""

    @classmethod
    def obstacle(cls) -> str | None:
        """What it needs and lacks on this machine."""
        if cls.package and find_spec(cls.package) is None:
            return f"a package that is not installed: pip install {cls.package}"
        return None

    @classmethod
    def for_project(cls, name: str, logging_dir: Any, /, **options: Any) -> "LibraryTracker":
        build: Callable[..., LibraryTracker] = cls
        if cls.requires_logging_directory:
            return build(name, logging_dir, **options)
        return build(name, **options)

    def flush(self) -> None:
        """Write what is buffered: a rank may end without `end_training`."""


class Idle(GeneralTracker):
    """Stands in for a tracker on the ranks that do not write: every method does nothing."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def tracker(self) -> "Idle":
        return self

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a/b": 1}`."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def to_builtin(value: Any) -> Any:
    """Arrays as lists, and anything else that JSON lacks as text."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return str(value)
