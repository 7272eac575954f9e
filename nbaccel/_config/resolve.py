"""Merges arguments, the widget's settings, the environment and the file, in that order."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbaccel._config import files, schema, values
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

_VARIABLES = {name: f"NBACCEL_{name.upper()}" for name in schema.SETTINGS}
_PLACE_IN_JOB = ("num_machines", "machine_rank", "main_process_ip", "main_process_port")
_ALSO_IN_DEEPSPEED = ("mixed_precision", "gradient_accumulation_steps")

Layer = tuple[str, dict[str, Any]]
"""Where some settings came from, and their values."""

_notebook: dict[str, Any] = {}


@dataclass(frozen=True)
class Explained:
    """Settings, and the source of each one that was given."""

    settings: Settings
    origins: Mapping[str, str]


def resolve(**arguments: Any) -> Settings:
    """The settings in force, where each of `arguments` that is not `None` wins.

    The file describes this machine only: its other machines count under `nbaccel launch` alone.
    """
    return explain(**arguments).settings


def explain(**arguments: Any) -> Explained:
    """`resolve`, with where each value came from."""
    given, variables = ("argument", schema.clean(arguments)), _environment()
    machines = _first("num_machines", [given, ("", _notebook), *variables], 1)
    saved = _spread(files.load(), machines)
    if machines == 1:
        saved = {name: value for name, value in saved.items() if name not in _PLACE_IN_JOB}
    widget = ("widget", _spread(_notebook, machines))
    return _merge([given, widget, *variables, (str(files.location()), saved)])


def for_command(
    flags: Mapping[str, Any],
    config_file: files.PathLike | None = None,
    scheduled: Mapping[str, Any] | None = None,
    saved: dict[str, Any] | None = None,
) -> Explained:
    """The settings of `nbaccel launch`.

    `scheduled` is what SLURM says of this job, and `saved` the file's, if it has been read.
    """
    layers = [("flag", schema.clean(flags)), *_environment()]
    saved = files.load(config_file) if saved is None else saved
    if scheduled and _first("num_machines", layers, None) not in (None, scheduled["num_machines"]):
        scheduled = None  # the user has laid out a job of another shape
    if scheduled:
        # Every node reads the same file, so it cannot know the nodes better than SLURM does.
        # It may know which port the firewall leaves open.
        place = {name: value for name, value in scheduled.items() if name != "main_process_port"}
        layers.append(("SLURM", place))
        saved = _spread(saved, _first("num_machines", layers, 1))
    layers += [(str(files.location(config_file)), saved), ("SLURM", dict(scheduled or {}))]
    return _merge(layers)


def stored(config_file: files.PathLike | None = None) -> Settings:
    """The settings in the file alone."""
    return _merge([(str(files.location(config_file)), files.load(config_file))]).settings


def set_notebook_defaults(**settings: Any) -> None:
    """Replace the widget's layer. `gpu_ids="all"` and `"auto"` override lower layers too."""
    global _notebook
    _notebook = schema.clean(settings)


def for_ranks(settings: Settings) -> dict[str, str]:
    """The environment that makes `resolve()` in a rank give `settings`.

    What was asked for counts there as asked for too.
    """
    asked = {name: getattr(settings, name) for name in settings.asked}
    # An empty variable is one not given, and masks what the rank would inherit.
    environment = dict.fromkeys(_VARIABLES.values(), "")
    for name, value in (settings.chosen() | asked).items():
        environment[_VARIABLES[name]] = value if isinstance(value, str) else json.dumps(value)
    return {**environment, files.VARIABLE: os.devnull}


def for_other_libraries(
    settings: Settings, device_type: str, local_world_size: int
) -> dict[str, str]:
    """What `transformers.Trainer` and Lightning must find in a rank to work as one group."""
    environment = {
        "ACCELERATE_MIXED_PRECISION": settings.mixed_precision,
        "LT_DEVICES": str(local_world_size),
    }
    if device_type == "cpu":
        # Without it, Trainer silently trains a separate copy in each rank.
        environment["ACCELERATE_USE_CPU"] = "true"
    return environment


def _environment() -> list[Layer]:
    for variable in os.environ:
        if variable.startswith("NBACCEL_"):
            _check_spelling(variable)
    return [
        (variable, schema.clean({name: os.environ[variable]}, f"{variable}: "))
        for name, variable in _VARIABLES.items()
        if os.environ.get(variable)
    ]


@functools.cache
def _check_spelling(variable: str) -> None:
    """Other variables share the prefix, so only a near miss of a setting is refused."""
    known = [name.upper() for name in (*_VARIABLES, "config_file")]
    typed = variable.removeprefix("NBACCEL_")
    if typed in known:
        return
    if match := "CPU" if typed == "USE_CPU" else values.nearest(typed, known, cutoff=0.85):
        raise ConfigError(f"{variable} is not a known variable. Did you mean NBACCEL_{match}?")


def _first(name: str, layers: list[Layer], default: Any) -> Any:
    return next((layer[name] for _, layer in layers if name in layer), default)


def _spread(layer: dict[str, Any], machines: int) -> dict[str, Any]:
    """`layer`, with as many processes on each of `machines` as it has on each of its own."""
    if not layer.get("num_processes"):
        return layer
    each = max(1, layer["num_processes"] // layer.get("num_machines", 1))
    same = machines == layer.get("num_machines", 1)
    return layer if same else {**layer, "num_processes": each * machines}


def _merge(layers: list[Layer]) -> Explained:
    """Earlier layers win. Sections merge key by key."""
    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    uses_deepspeed = _first("strategy", layers, None) == "deepspeed"
    for origin, layer in reversed(layers):
        # Accelerate keeps this one in DeepSpeed's section. Here it has one home.
        steps = layer.get("deepspeed_config", {}).get("gradient_accumulation_steps")
        lifted = {"gradient_accumulation_steps": steps} if steps and uses_deepspeed else {}
        for name, value in (lifted | layer).items():
            if name in schema.SECTIONS and not value:
                continue
            if name == "fsdp_config" and value.keys() & schema.FSDP_RIVALS:
                for key in schema.FSDP_RIVALS:
                    merged.get(name, {}).pop(key, None)
            merged[name] = merged.get(name, {}) | value if name in schema.SECTIONS else value
            origins[name] = origin
    merged.get("deepspeed_config", {}).pop("gradient_accumulation_steps", None)
    if merged.get("dynamo_config", {}).get("dynamo_backend") == "no":
        del merged["dynamo_config"]
    direct = ("argument", "flag", *_VARIABLES.values())
    asked = frozenset(name for name in _ALSO_IN_DEEPSPEED if origins.get(name) in direct)
    settings = Settings(**merged, asked=asked)
    if settings.machine_rank >= settings.num_machines:
        raise ConfigError(
            f"machine_rank is {settings.machine_rank} (from {origins['machine_rank']}), but "
            f"num_machines is {settings.num_machines}, and machines are numbered from 0."
        )
    return Explained(settings, origins)
