"""Runs torch's profiler as `ProfileKwargs` asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from nbaccel._engine.options import ProfileKwargs
from nbaccel.errors import ConfigError


@contextmanager
def profile(options: ProfileKwargs, rank: int) -> Iterator[profiler.profile]:
    arguments = options.to_kwargs()
    folder = arguments.pop("output_trace_dir", None)
    if options.activities is not None:
        arguments["activities"] = [_activity(name) for name in options.activities]
    if schedule := arguments.pop("schedule_option", None):
        arguments["schedule"] = profiler.schedule(**schedule)
    with profiler.profile(**arguments) as running:
        yield running
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        running.export_chrome_trace(str(Path(folder) / f"profile_{rank}.json"))


def _activity(name: str) -> profiler.ProfilerActivity:
    known = profiler.ProfilerActivity.__members__
    if name.upper() not in known:
        raise ConfigError(f"activities has {name!r}. Choose from {', '.join(known).lower()}.")
    activity: profiler.ProfilerActivity = known[name.upper()]
    return activity
