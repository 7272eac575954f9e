"""The process-wide state that makes a rank look like the kernel."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nbaccel._runtime import rng, torch_compat
from nbaccel._serialization import overrides, preferences


@dataclass(frozen=True, repr=False)  # the environment holds secrets
class ProcessState:
    environment: Mapping[str, str]
    directory: str | None
    path: tuple[str, ...]
    settings: Mapping[str, Any]
    preferences: preferences.Preferences
    overrides: overrides.Overrides
    is_remote: bool = False
    """Whether it is for another machine, whose ranks keep their own folder, path and variables."""

    def for_another_machine(self, environment: Mapping[str, str]) -> "ProcessState":
        """Without the kernel's secrets and paths."""
        handlers = tuple(each for each in self.preferences.handlers if not each.filename)
        kept = replace(self.preferences, handlers=handlers)
        return ProcessState(environment, None, (), self.settings, kept, self.overrides, True)


@dataclass(frozen=True, repr=False)
class Randomness:
    host: rng.GlobalStates
    seed: int


def capture(known: overrides.Overrides | None = None) -> ProcessState:
    """`known` saves reading the user's modules, where they cannot have changed."""
    environment = dict(os.environ)
    if "HF_TOKEN" not in environment and "google.colab" in sys.modules:
        with suppress(Exception):
            environment["HF_TOKEN"] = _colab_secret()
    settings, directory = {}, None
    for name, (read, _) in _SETTINGS.items():
        # One that this torch lacks, or refuses to read because its successor is in use.
        with suppress(AttributeError, RuntimeError):
            settings[name] = read()
    with suppress(FileNotFoundError):
        directory = os.getcwd()
    path = tuple(str(entry) for entry in sys.path)
    return ProcessState(
        environment, directory, path, settings, preferences.capture(), known or overrides.capture()
    )


def apply(now: ProcessState, before: ProcessState | None = None) -> None:
    """Become like `now`. Given `before`, take only the changes, and keep the rank's own."""
    become_environment(now.environment, before.environment if before else dict(os.environ))
    if now.directory and (before is None or now.directory != before.directory):
        os.chdir(now.directory)
    if not now.is_remote and (before is None or now.path != before.path):
        own = [entry for entry in sys.path if before and entry not in (*before.path, *now.path)]
        sys.path[:] = [*own, *now.path]
    importlib.invalidate_caches()
    for name, value in now.settings.items():
        read, write = _SETTINGS[name]
        with suppress(RuntimeError):
            if (before.settings.get(name) if before else read()) != value:
                write(value)
    preferences.apply(now.preferences, before.preferences if before else None)


def become_environment(now: Mapping[str, str], before: Mapping[str, str]) -> None:
    for name in before.keys() - now.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in now.items() if before.get(name) != value})


def capture_randomness() -> Randomness:
    # Reading a device's generator would initialise the device, so those get the seed instead.
    return Randomness(rng.GlobalStates.now(), torch.initial_seed())


def apply_randomness(randomness: Randomness, device: torch.device) -> None:
    if device.type != "cpu":
        torch.manual_seed(randomness.seed)
        rng.seed_xla(randomness.seed)
    randomness.host.restore()


@functools.cache
def _colab_secret() -> str:
    """Colab hands secrets only to the kernel, through its browser tab.

    Raises if there is none that this notebook may read, so that only a token is remembered.
    """
    if not (token := importlib.import_module("google.colab.userdata").get("HF_TOKEN")):
        raise LookupError("HF_TOKEN")
    return str(token).strip()


_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _backend_flag(path: str) -> _Setting:
    *owners, name = path.split(".")

    def owner() -> Any:
        return functools.reduce(getattr, owners, torch.backends)

    return lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value)


def _attention_kernel(name: str) -> _Setting:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")


_SETTINGS: dict[str, _Setting] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (lambda: torch.get_default_device().type, torch.set_default_device),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "torch printing": (
        lambda: dict(torch_compat.print_options()),
        torch_compat.print_options().update,
    ),
    "numpy printing": (
        lambda: {k: v for k, v in np.get_printoptions().items() if type(v) in (bool, int, str)},
        lambda options: np.set_printoptions(**options),
    ),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    **{name: _attention_kernel(name) for name in ("flash", "mem_efficient", "math", "cudnn")},
    **{
        path: _backend_flag(path)
        for path in (
            "cudnn.enabled",
            "cudnn.benchmark",
            "cudnn.deterministic",
            "cudnn.allow_tf32",
            "cudnn.conv.fp32_precision",
            "cudnn.rnn.fp32_precision",
            "cuda.matmul.fp32_precision",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "mkldnn.enabled",
        )
    },
}
