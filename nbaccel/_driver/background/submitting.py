"""Turns a function and its arguments into background runs."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from nbaccel._display import surface
from nbaccel._driver import arguments, calls
from nbaccel._driver.background import agents, described, references
from nbaccel._driver.background.overview import Runs
from nbaccel._driver.background.run import Run
from nbaccel._driver.launch import Launch
from nbaccel._host import plan
from nbaccel._runs import claims, files, folder
from nbaccel._runs.folder import Description
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.call import Call
from nbaccel.errors import ConfigError

_MOST_ITEMS = 256


def launch(
    how: Launch,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name: str | None,
) -> Run:
    if name is not None and os.path.lexists(folder.path_of(name)):
        raise folder.taken(name)
    how, shared = (
        replace(how, plan=agents.detached(how.plan)),
        SharedObjects(not how.plan.is_remote),
    )
    packed = calls.pack(function, args, kwargs, shared, how.plan.ranks, in_background=True)
    given = described.variables(packed.used) | described.arguments(function, args, kwargs)
    names = default_names(function) if name is None else [name]
    wanted = agents.demand(how.plan)
    run = _start(how, function, given, names, wanted, Call(packed.payload, True, True), shared)
    if wanted.count and run.status == "queued":
        surface.current().note(claims.describe_wait(wanted, files.machine_folder()))
    return run


def map(
    function: Callable[..., Any],
    items: Iterable[Any],
    num_processes: int = 1,
    *,
    name: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    mixed_precision: str | None = None,
    max_restarts: int | None = None,
    results: Literal["main", "all"] = "main",
    timeout: float | None = None,
) -> Runs:
    """Queue a background run of `function(item)` for each item. They fill the free GPUs.

    One that fails does not stop the rest, and the queue outlives the kernel. Without GPUs, each
    rank takes a core.

    Example:
        >>> folds = nbaccel.map(train, range(5), name="fold")
        >>> scores = [run.result() for run in folds]

    Args:
        function: Any callable. It is pickled once, with the notebook's variables that it uses.
        items: At most 256.
        num_processes: The ranks of each run.
        name: The runs are called `name-0`, `name-1` and so on.
        kwargs: Keyword arguments for every call.
        mixed_precision: As for `notebook_launcher`.
        max_restarts: As for `notebook_launcher`.
        results: As for `notebook_launcher`.
        timeout: Seconds for each run, from when it has started.

    Returns:
        A list of the runs, in the order of `items`, which a notebook shows as a table.
    """
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise ConfigError(f"items must be a list or another iterable, and is {items!r:.80}.")
    listed, kwargs = list(itertools.islice(items, _MOST_ITEMS + 1)), kwargs or {}
    if len(listed) > _MOST_ITEMS:
        raise ConfigError(
            f"map takes at most {_MOST_ITEMS} items, since each run has a process while it waits. "
            "Give each run several."
        )
    arguments.check_call(function, [None], kwargs)
    arguments.check_results(results)
    if timeout is not None:
        arguments.check_seconds("timeout", timeout)
    settings = arguments.settings(
        num_processes, mixed_precision=mixed_precision, max_restarts=max_restarts
    )
    # Runs that are side by side cannot meet at one port.
    each = agents.detached(plan.for_settings(replace(settings, main_process_port=None)))
    wanted, shared = agents.demand(each, takes_cores=True), SharedObjects()
    together = max(1, min(len(listed), len(wanted.devices) // wanted.count))
    each = replace(each, threads_given=plan.threads_each(each.ranks * together))
    how, names = Launch(each, results == "all", timeout), _series(function, name, len(listed))
    packed = calls.pack(function, listed, kwargs, shared, each.ranks, in_background=True)
    # What all have in common is described once.
    common = described.variables(packed.used) | described.arguments(function, [], kwargs)
    runs = Runs()
    for index, item in enumerate(listed):
        given = common | described.arguments(function, [item], {}, with_defaults=False)
        call = Call(packed.payload, True, True, index)
        runs.append(_start(how, function, given, [names[index]], wanted, call, shared))
    return runs


def _start(
    how: Launch,
    function: Callable[..., Any],
    given: Mapping[str, str],
    names: Iterable[str],
    wanted: claims.Demand,
    call: Call,
    shared: SharedObjects,
) -> Run:
    ranks, device = how.plan.ranks, how.plan.where
    description = Description(
        name_of(function), ranks, device, given, how.all_results, how.prefix_template
    )
    made = agents.start(description, names, how.plan, wanted, call, how.timeout)
    references.remember(made, shared)
    return Run(made)


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")[:100]


def default_names(function: Callable[..., Any]) -> Iterable[str]:
    names = (f"{name_of(function)}-{number}" for number in itertools.count(1))
    return (n for n in names if not any(folder.path_of(m).exists() for m in (n, f"{n}-0")))


def _series(function: Callable[..., Any], name: str | None, count: int) -> list[str]:
    """All are checked before any run starts."""
    for stem in default_names(function) if name is None else [folder.check_name(name)]:
        names = [f"{stem}-{index}" for index in range(count)]
        if not (taken := [each for each in names if os.path.lexists(folder.path_of(each))]):
            return names
    raise folder.taken(taken[0])
