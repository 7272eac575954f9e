"""Takes `Accelerator.log` to the live chart and to each tracker."""

import math
import re
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

from nbaccel._display import outlet
from nbaccel._runtime import topology
from nbaccel._tracking import registry
from nbaccel._tracking.base import GeneralTracker, Idle, LibraryTracker
from nbaccel._tracking.charting import ChartFeed
from nbaccel._tracking.readings import Reading
from nbaccel.errors import ConfigError

Options = Mapping[str, Mapping[str, Any]]
"""Keyword arguments for each tracker, by its name."""


class Trackers:
    """One `Accelerator`'s trackers. Every rank makes the same calls; none is a collective."""

    def __init__(
        self, log_with: Any, logging_dir: registry.Directory, undrawn: re.Pattern[str] | None = None
    ) -> None:
        self._chosen = registry.choose(log_with, logging_dir)
        self._names = [chosen.name for chosen in self._chosen]
        self._logging_dir = logging_dir
        self.active: list[GeneralTracker] = []
        """The trackers that are started and that write on this rank."""
        self._started = False
        self._unread: deque[tuple[Reading, Options]] = deque()
        self._chart = ChartFeed(undrawn)
        self._call: outlet.Call | None = None

    def start(
        self, project_name: str, config: Mapping[str, Any] | None, init_kwargs: Options | None
    ) -> None:
        options = self._checked(init_kwargs, "init_kwargs")
        self.finish()
        self._started = True
        is_main = topology.current().rank == 0
        for chosen in self._chosen:
            if not is_main and getattr(chosen, "main_process_only", True):
                continue
            tracker = registry.build(chosen, project_name, self._logging_dir, options)
            tracker.start()
            self.active.append(tracker)
            if config is not None:
                tracker.store_init_configuration(dict(config))

    def log(self, values: Mapping[str, Any], step: Any, log_kwargs: Options | None) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f'log() takes a dict such as {{"loss": loss}}, not a {type(values).__name__}.'
            )
        if self._call is None or self._call.over:
            self._call = outlet.call()
            self._call.unsent[self._flush] = None
        self._unread.append((Reading(values, step), self._checked(log_kwargs, "log_kwargs")))
        while self._unread and self._unread[0][0].is_ready():
            self._write_next()

    def get(self, name: str, unwrap: bool) -> Any:
        """The tracker called `name`, or with `unwrap` the library's own object."""
        self._flush()
        for tracker in self.active:
            if tracker.name == name:
                return getattr(tracker, "tracker", tracker) if unwrap else tracker
        if name not in self._names:
            raise ConfigError(f"No tracker is called {name!r}; log_with has {self._names}.")
        if not self._started:
            raise ConfigError(f"The {name!r} tracker is not started: call init_trackers() first.")
        return Idle(name)

    def finish(self) -> None:
        # One tracker's failure must not leave the others unfinished.
        with ExitStack() as finishing:
            for tracker in reversed(self.active):
                finishing.callback(tracker.finish)
            try:
                self._flush()
            finally:
                self.active, self._started = [], False

    def _checked(self, options: Options | None, argument: str) -> Options:
        for name in options or ():
            # Scripts carry options for trackers that this run happens not to use.
            if name not in self._names and name not in registry.KNOWN_NAMES:
                raise ConfigError(
                    f"{argument} is keyed by tracker, as in {{'wandb': {{...}}}}, "
                    f"and no tracker is called {name!r}."
                )
        return options or {}

    def _write_next(self) -> None:
        reading, options = self._unread.popleft()
        values, step = reading.read()
        if step is not None and not (isinstance(step, float | int) and abs(step) < math.inf):
            raise TypeError(f"log() takes a number as its step, not {step!r}.")
        self._chart.add(values, step)
        for tracker in self.active:
            tracker.log(values, step=cast(Any, step), **options.get(tracker.name, {}))

    def _flush(self) -> None:
        while self._unread:
            self._write_next()
        self._chart.send()
        for tracker in self.active:
            if isinstance(tracker, LibraryTracker):
                tracker.flush()
