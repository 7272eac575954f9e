"""Checks `notebook_launcher`'s arguments, and turns torchrun's into settings."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from nbaccel._config import resolve, values
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

_TIMEOUTS = ("join_timeout", "timeout")


def check_call(function: object, args: object, kwargs: object) -> None:
    if not callable(function):
        raise ConfigError(
            f"notebook_launcher needs a function, and was given {_kind(function)}. "
            "Write `notebook_launcher(train, args)`, not `notebook_launcher(train(...))`."
        )
    if not isinstance(args, tuple | list):
        raise ConfigError(
            f"args must be a tuple or a list, and is {_kind(args)}. "
            "For one argument, write `args=(value,)` with its comma."
        )
    if not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise ConfigError(f"kwargs must be a dict with names as keys, and is {_kind(kwargs)}.")
    name = getattr(function, "__name__", "the function")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(
            f"Calling {name} would run none of it, since it is a generator or `async`. "
            "Launch a plain function that runs it to its end."
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # some built-in functions have none
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"args and kwargs do not fit {name}: {error}.") from None


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def check_results(results: object) -> None:
    if not isinstance(results, str) or results not in ("main", "all"):
        raise ConfigError(f'results is {results!r}. It can be "main" or "all".')


def check_seconds(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds > 0):
        raise ConfigError(f"{name} is {seconds!r}. It must be a positive number of seconds.")


def settings(
    per_machine: int | None,
    endpoint: str = "",
    conf: Mapping[str, Any] | None = None,
    **given: Any,
) -> Settings:
    """`given` has the settings' own names. `endpoint` and `conf` are torchrun's."""
    if per_machine == -1:  # in a config file, that means "detect"
        raise ConfigError("num_processes is -1. Give 1 or more, or leave it out.")
    if endpoint:
        host, colon, port = str(endpoint).rpartition(":")
        given["main_process_ip"] = host if colon else port
        given["main_process_port"] = port if colon else given.get("main_process_port")
    if not isinstance(conf or {}, Mapping):
        raise ConfigError(f"rdzv_conf must be a dict, and is {_kind(conf)}.")
    for key, value in (conf or {}).items():
        if key in _TIMEOUTS:
            check_seconds(f"rdzv_conf[{key!r}]", value)
            given["rdzv_timeout"] = math.ceil(value)
        elif key == "rank":
            given["machine_rank"] = value
        else:
            hint = values.suggestion(str(key), [*_TIMEOUTS, "rank"])
            raise ConfigError(f"rdzv_conf has {key!r}, which nbaccel does not use.{hint}")
    if str(given.get("main_process_port")) == "0":
        given["main_process_port"] = None
    found = resolve.resolve(num_processes=per_machine, **given)
    if found.rdzv_backend not in ("static", "c10d"):
        raise ConfigError(
            f'rdzv_backend is {found.rdzv_backend!r}. In a notebook it can be "static" or "c10d".'
        )
    if per_machine is None or found.num_machines == 1:
        return found
    assert found.num_processes is not None
    return resolve.resolve(num_processes=found.num_processes * found.num_machines, **given)
