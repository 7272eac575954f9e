"""The trackers that Accelerate has and nbaccel does not, through Accelerate's own classes."""

import functools
import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from nbaccel._tracking.base import LibraryTracker


class _Logger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Accelerate's refuses to log before there is a `PartialState`, which takes every rank."""

    @functools.cache  # noqa: B019
    def warning_once(self, message: str) -> None:
        self.warning(message)


class BorrowedTracker(LibraryTracker):
    """Takes the arguments of Accelerate's class of the same name, and has its methods."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        theirs = import_module("accelerate.tracking")
        vars(theirs)["logger"] = _Logger(logging.getLogger(theirs.__name__))
        [kind] = (base for base in type(self).__mro__ if BorrowedTracker in base.__bases__)
        self._inner = getattr(theirs, kind.__name__)(*args, **kwargs)
        self._inner.main_process_only = False  # or it too would ask for a `PartialState`

    @classmethod
    def obstacle(cls) -> str | None:
        if absent := [name for name in (cls.name, "accelerate") if find_spec(name) is None]:
            return f"what is not installed: pip install {' '.join(absent)}"
        return None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._inner, attribute)

    def start(self) -> None:
        self._inner.start()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self._inner.store_init_configuration(values)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self._inner.log(values, step=step, **kwargs)

    def finish(self) -> None:
        self._inner.finish()


class AimTracker(BorrowedTracker):
    """Starts a run in the Aim repository at `logging_dir`. `kwargs` go to `aim.Run`."""

    name = "aim"
    requires_logging_directory = True


class ClearMLTracker(BorrowedTracker):
    """Starts a ClearML task. `kwargs` go to `Task.init`."""

    name = "clearml"


class CometMLTracker(BorrowedTracker):
    """Starts a Comet experiment. `kwargs` go to `comet_ml.start`."""

    name = "comet_ml"


class DVCLiveTracker(BorrowedTracker):
    """Logs with DVCLive. `kwargs` go to `dvclive.Live`."""

    name = "dvclive"


class SwanLabTracker(BorrowedTracker):
    """Starts a SwanLab run. `kwargs` go to `swanlab.init`."""

    name = "swanlab"


class TrackioTracker(BorrowedTracker):
    """Starts a Trackio run. `kwargs` go to `trackio.init`."""

    name = "trackio"
