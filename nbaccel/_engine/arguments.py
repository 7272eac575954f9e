"""Checks the arguments of `Accelerator`, and refuses by name those that would have no effect."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from nbaccel._config.resolve import resolve
from nbaccel._config.settings import Settings
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine import parallelism
from nbaccel._engine.fp8 import AORecipeKwargs
from nbaccel._engine.options import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    KwargsHandler,
    ProjectConfiguration,
    find,
)
from nbaccel.errors import ConfigError

_ABSENT = ("torch_tp_plugin",)
PLUGINS = ("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins")
_OF_LOADERS = [field.name for field in dataclasses.fields(DataLoaderConfiguration)]


def refuse_others(others: Mapping[str, Any], known: Iterable[str]) -> None:
    for name, value in others.items():
        if name in _ABSENT:
            if value is not None:
                raise ConfigError(
                    f"Accelerator({name}=...) is not supported. Use parallelism_config."
                )
        elif name in _OF_LOADERS:
            raise ConfigError(f"Pass {name} as `dataloader_config=DataLoaderConfiguration(...)`.")
        else:
            close = difflib.get_close_matches(name, list(known), 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"Accelerator() has no argument {name!r}.{hint}")


def typed(name: str, value: Any, kind: type) -> Any:
    """`value`, or a `kind` with its defaults for `None`."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        given = f"{type(value).__module__}.{type(value).__name__}"
        raise ConfigError(f"{name} takes a nbaccel.utils.{kind.__name__}, not a {given}.")
    return value


def handlers(given: Iterable[object] | None) -> tuple[object, ...]:
    if isinstance(given, KwargsHandler):
        raise ConfigError("kwargs_handlers takes a list, as in `kwargs_handlers=[handler]`.")
    found = tuple(given or ())
    for handler in found:
        kind = type(handler)
        if (
            not isinstance(handler, KwargsHandler | AORecipeKwargs)
            or kind is GradientAccumulationPlugin
        ):
            raise ConfigError(
                f"kwargs_handlers does not support a {kind.__module__}.{kind.__name__}. "
                "It takes the classes of nbaccel.utils whose names end in Kwargs."
            )
        if sum(type(other) is kind for other in found) > 1:
            raise ConfigError(f"kwargs_handlers has more than one {kind.__name__}.")
    return found


def for_ranks(given: tuple[object, ...], ranks: int) -> tuple[object, ...]:
    """The `given` handlers, with the default that depends on the number of `ranks` filled in."""
    ddp = find(given, DistributedDataParallelKwargs)
    if ddp.gradient_as_bucket_view is not None:
        return given
    # DDP divides a view by `ranks`, and multiplies any other gradient, such as one from a
    # checkpoint, by the inverse. The two round alike only for a power of two.
    filled = dataclasses.replace(ddp, gradient_as_bucket_view=ranks.bit_count() == 1)
    return (*(handler for handler in given if handler is not ddp), filled)


def settings(given: Mapping[str, Any], plugin: GradientAccumulationPlugin) -> Settings:
    """The settings in force, where the `given` arguments of `Accelerator` win."""
    steps = given["gradient_accumulation_steps"]
    if plugin.num_steps is not None and steps not in (None, 1, plugin.num_steps):
        raise ConfigError(
            f"gradient_accumulation_steps={steps} and the plugin's num_steps={plugin.num_steps} "
            "disagree. Give one of them."
        )
    if not plugin.adjust_scheduler:
        raise ConfigError(
            "adjust_scheduler=False is not supported. To step a scheduler at every batch, pass "
            "step_scheduler_with_optimizer=False."
        )
    chosen = [name for name in PLUGINS if given[name] is not None]
    if len(chosen) > 1:
        raise ConfigError(f"Give {chosen[0]} or {chosen[1]}, not both.")
    backend = given["dynamo_backend"]
    if backend is not None and given["dynamo_plugin"] is not None:
        raise ConfigError("Give dynamo_backend or dynamo_plugin, not both.")
    restores = given["restore_loader_position"]
    if restores is None and getattr(given["dataloader_config"], "use_stateful_dataloader", False):
        restores = True  # Accelerate restores such a loader too.
    return resolve(
        parallelism_config=_mesh(given),
        restore_loader_position=restores,
        mixed_precision=_plain(given["mixed_precision"]),
        cpu=given["cpu"] or None,
        gradient_accumulation_steps=steps if plugin.num_steps is None else plugin.num_steps,
        strategy=chosen[0].partition("_")[0] if chosen else None,
        dynamo_config=None if backend is None else {"dynamo_backend": _plain(backend)},
    )


def _mesh(given: Mapping[str, Any]) -> dict[str, Any] | None:
    kinds = {
        "parallelism_config": parallelism.ParallelismConfig,
        "megatron_lm_plugin": parallelism.MegatronLMPlugin,
    }
    chosen = [typed(n, given[n], kind) for n, kind in kinds.items() if given[n] is not None]
    if len(chosen) > 1:
        raise ConfigError("Give parallelism_config or megatron_lm_plugin, not both.")
    return parallelism.as_setting(chosen[0]) if chosen else None


def _plain(choice: Any) -> Any:
    return getattr(choice, "value", choice)


def of_model(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords that the `inputs` of `forward_backward` stand for."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def project(config: ProjectConfiguration | None, folder: Any) -> ProjectConfiguration:
    found: ProjectConfiguration = typed("project_config", config, ProjectConfiguration)
    if folder is not None and found.project_dir is None:
        found.set_directories(folder)
    return found


def loading(config: DataLoaderConfiguration | None, split: bool) -> DataLoaderConfiguration:
    found: DataLoaderConfiguration = typed("dataloader_config", config, DataLoaderConfiguration)
    if found.data_seed is not None and not found.use_seedable_sampler:
        raise ConfigError("data_seed has no effect without use_seedable_sampler=True.")
    return dataclasses.replace(found, split_batches=found.split_batches or split)
