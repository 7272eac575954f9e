"""Compiles a model in place, so that its class, its keys and its pickle stay the user's own."""

import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn

from nbaccel._config.schema import COMPILE_MODES
from nbaccel._config.settings import Settings
from nbaccel._runtime import torch_compat
from nbaccel.errors import ConfigError

_FIELD_OF_KEY = {
    "dynamo_backend": "backend",
    "dynamo_mode": "mode",
    "dynamo_use_fullgraph": "fullgraph",
    "dynamo_use_dynamic": "dynamic",
    "dynamo_use_regional_compilation": "use_regional_compilation",
}


class DynamoBackend(str, enum.Enum):
    """The usual back ends. Any name in `torch.compiler.list_backends()` is accepted too."""

    NO = "NO"
    EAGER = "EAGER"
    AOT_EAGER = "AOT_EAGER"
    INDUCTOR = "INDUCTOR"
    CUDAGRAPHS = "CUDAGRAPHS"


@dataclass
class TorchDynamoPlugin:
    """How `prepare` compiles models. A field left at `None` comes from `dynamo_config`."""

    backend: Any = None
    """A back end's name, in either case, or a compiler function. `"no"` compiles nothing."""
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: dict[str, Any] | None = None
    disable: bool = False
    use_regional_compilation: bool | None = None
    """Compile each repeated block by itself. They share one compilation, so starting is faster."""


def apply(
    model: nn.Module, settings: Settings, dynamo_plugin: TorchDynamoPlugin | None = None
) -> nn.Module:
    """Compile `model` as the settings and the plugin ask, if they do."""
    arguments = requested(settings, dynamo_plugin)
    if arguments is None or any(torch_compat.is_compiled(module) for module in model.modules()):
        return model
    regional = arguments.pop("use_regional_compilation", False)
    for module in (list(_repeated_blocks(model)) if regional else []) or [model]:
        _compile_in_place(module, arguments)
    return model


def requested(settings: Settings, plugin: TorchDynamoPlugin | None) -> dict[str, Any] | None:
    """The checked options, or `None` if nothing is to be compiled."""
    arguments = _from_config(settings.dynamo_config)
    if plugin is not None:
        arguments.update({key: value for key, value in vars(plugin).items() if value is not None})
    backend = arguments.get("backend") or "no"
    if isinstance(backend, str):
        backend = backend.lower()
    if arguments.pop("disable", False) or backend == "no":
        return None
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(sorted({"no", "eager", "aot_eager", *torch.compiler.list_backends()}))
        raise ConfigError(f"dynamo_backend={backend!r} is not known. Choose from {known}.")
    if (mode := arguments.get("mode", "default")) not in COMPILE_MODES:
        known = ", ".join(COMPILE_MODES)
        raise ConfigError(f"dynamo_mode={mode!r} is not known. Choose from {known}.")
    if mode == "default":
        arguments.pop("mode", None)
    elif arguments.get("options"):
        raise ConfigError("torch.compile takes a `mode` or `options`, not both.")
    return {**arguments, "backend": backend}


def _from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [key for key in config if key not in _FIELD_OF_KEY]:
        raise ConfigError(
            f"dynamo_config has no key {unknown[0]!r}. Its keys are {', '.join(_FIELD_OF_KEY)}."
        )
    return {_FIELD_OF_KEY[key]: value for key, value in config.items() if value is not None}


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    children = list(module.children())
    if (
        isinstance(module, nn.ModuleList | nn.Sequential)
        and len(children) > 1
        and len({type(child) for child in children}) == 1
        and not isinstance(children[0], nn.ModuleList | nn.ModuleDict)  # These are never called.
    ):
        yield from children
        return
    for child in children:
        yield from _repeated_blocks(child)


@functools.cache
def _call_for(kind: type) -> Any:
    """torch keeps only a few compilations for one piece of code, so each class gets its own."""
    code = torch_compat.call_uncompiled.__code__.replace(co_name=f"call_{kind.__name__}")
    return FunctionType(code, globals())


def _compile_in_place(module: nn.Module, arguments: Mapping[str, Any]) -> None:
    # `Module.compile` fills the same slot, but silently compiles nothing when the module is one
    # of torch's own, such as `nn.Sequential`: tracing has to start in a frame outside torch.
    kind: type = type(module)
    compiled = torch.compile(_call_for(kind), **arguments)
    torch_compat.set_compiled_call(module, compiled.__get__(module))
