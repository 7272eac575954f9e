"""Reads `log_with`, and builds the trackers that it names."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from nbaccel._tracking.base import GeneralTracker, LibraryTracker
from nbaccel._tracking.borrowed import BorrowedTracker
from nbaccel._tracking.jsonl import JSONLinesTracker
from nbaccel._tracking.mlflow import MLflowTracker
from nbaccel._tracking.tensorboard import TensorBoardTracker
from nbaccel._tracking.wandb import WandBTracker
from nbaccel.errors import ConfigError


class LoggerType(str, Enum):
    """The names that `log_with` takes."""

    ALL = "all"
    JSONL = "jsonl"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"
    AIM = "aim"
    CLEARML = "clearml"
    COMETML = "comet_ml"
    DVCLIVE = "dvclive"
    SWANLAB = "swanlab"
    TRACKIO = "trackio"


Choice = str | GeneralTracker
Chosen = type[LibraryTracker] | GeneralTracker
Directory = str | os.PathLike[str] | None

_ALL: list[type[LibraryTracker]] = [
    JSONLinesTracker,
    TensorBoardTracker,
    WandBTracker,
    MLflowTracker,
]
"""What `"all"` has always meant. Some of the others need an account as soon as they start."""
_BUILT_IN: dict[str, type[LibraryTracker]] = {
    kind.name: kind for kind in (*_ALL, *BorrowedTracker.__subclasses__())
}
KNOWN_NAMES = frozenset(_BUILT_IN)


def choose(log_with: Choice | Sequence[Choice] | None, logging_dir: Directory) -> list[Chosen]:
    """What `log_with` asks for, once each. What cannot work is refused now, before any training."""
    choices = log_with if isinstance(log_with, list | tuple) else [log_with]
    chosen: list[Chosen] = []
    for choice in choices:
        if choice == "all":
            chosen += [kind for kind in _ALL if not _obstacle(kind, logging_dir)]
        elif isinstance(choice, str):
            chosen.append(_built_in(getattr(choice, "value", choice), logging_dir))
        elif choice is not None:
            chosen.append(_own(choice))
    return list({id(one): one for one in chosen}.values())


def build(
    chosen: Chosen, project: str, logging_dir: Directory, options: Mapping[str, Mapping[str, Any]]
) -> GeneralTracker:
    if isinstance(chosen, type):
        return chosen.for_project(project, logging_dir, **options.get(chosen.name, {}))
    if options.get(chosen.name):
        raise ConfigError(f"init_kwargs cannot reach the {chosen.name!r} tracker: it is built.")
    return chosen


def _built_in(name: str, logging_dir: Directory) -> type[LibraryTracker]:
    if name not in _BUILT_IN:
        raise ConfigError(
            f"log_with={name!r} is not supported. Choose from {', '.join(map(repr, _BUILT_IN))} "
            "and 'all', or pass an instance of your own nbaccel.tracking.GeneralTracker."
        )
    if obstacle := _obstacle(_BUILT_IN[name], logging_dir):
        raise ConfigError(f"log_with={name!r} needs {obstacle}.")
    return _BUILT_IN[name]


def _obstacle(kind: type[LibraryTracker], logging_dir: Directory) -> str | None:
    if obstacle := kind.obstacle():
        return obstacle
    if kind.requires_logging_directory and logging_dir is None:
        return "a folder to write in: pass Accelerator(project_dir=...)"
    return None


def _own(tracker: Any) -> GeneralTracker:
    # Judged by its methods, so that a subclass of Accelerate's GeneralTracker serves too.
    methods = ("start", "store_init_configuration", "log", "finish")
    if isinstance(tracker, type) or not all(hasattr(tracker, method) for method in methods):
        raise ConfigError(f"log_with takes names and instances of GeneralTracker, not {tracker!r}.")
    if not isinstance(getattr(tracker, "name", None), str):
        raise ConfigError(
            f'{type(tracker).__name__} needs a class attribute such as name = "mine".'
        )
    own: GeneralTracker = tracker
    return own
