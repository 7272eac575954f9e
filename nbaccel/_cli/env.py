"""`nbaccel env`: versions, devices and the settings in force, ready for a bug report."""

import json
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from typing import Any

import click
import psutil

from nbaccel import __version__
from nbaccel._cli import flags
from nbaccel._config import files
from nbaccel._config.settings import Settings
from nbaccel._runtime import slurm
from nbaccel._strategies.xla import chips

_PACKAGES = (
    *("torch", "numpy", "ipython", "ipykernel", "ipywidgets", "nbclient", "safetensors"),
    *("accelerate", "transformers", "peft", "deepspeed", "torch_xla", "torchao"),
)
# Only these are shown: a report is pasted in public, and others may hold secrets.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "PJRT_DEVICE"),
    *("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE"),
    *("NCCL_IB_DISABLE", "ASCEND_RT_VISIBLE_DEVICES", "RANK", "WORLD_SIZE"),
)

Row = tuple[str, ...]


@flags.takes(flags.CONFIG_FILE)
@click.command()
def env(config_file: str | None) -> None:
    """Show versions, devices, and where each setting comes from."""
    # Each part is printed when ready, so that a broken config file does not hide the rest.
    _table("Versions", _versions())
    _table("Machine", _machine())
    file = files.location(config_file)
    _table("Config file", [(str(file), "" if os.path.exists(file) else "(does not exist)")])
    explained = flags.explain({"config_file": config_file})
    detected = _detected(explained.settings)
    rows = (
        (name, _shown(detected[name]), "detected")
        if value is None and name in detected
        else (name, _shown(value), explained.origins.get(name, "default"))
        for name, value in asdict(explained.settings).items()
        if name != "asked"
    )
    _table("Settings", rows)


def _versions() -> Iterable[Row]:
    yield "nbaccel", __version__
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            continue


def _machine() -> Iterable[Row]:
    import torch

    from nbaccel._runtime import devices

    yield "system", platform.platform()
    yield "CPU", f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.1f} GiB"
    found = devices.detect()
    if cores := chips.on_bus().cores:
        yield "TPU", f"{cores} cores"
    elif not found.indices:
        yield "accelerators", "none"
    for index in found.indices:
        describe = getattr(torch.get_device_module(found.type), "get_device_name", None)
        yield f"{found.type}:{index}", describe(index) if describe else ""
    backends = ("gloo", "nccl", "xccl", "hccl")
    yield "back ends", ", ".join(filter(torch.distributed.is_backend_available, backends))
    if step := slurm.step():
        yield "SLURM", f"task {step.task} of {step.tasks}, node {step.node} of {len(step.nodes)}"
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _detected(settings: Settings) -> dict[str, Any]:
    from nbaccel._runtime import devices

    if chips.are_wanted(settings):
        return {"num_processes": chips.available().cores, "strategy": "xla"}
    gpus = settings.gpu_ids or devices.detect().indices
    return {
        "num_processes": (1 if settings.cpu else len(gpus) or 1) * settings.num_machines,
        "gpu_ids": () if settings.cpu else gpus,
        "strategy": "ddp",
    }


def _shown(value: Any) -> str:
    if value is None or value in ((), {}):
        return "-"
    return value if isinstance(value, str) else json.dumps(value)


def _table(title: str, rows: Iterable[Row]) -> None:
    table = list(rows)
    widths = [min(30, max(map(len, column))) for column in zip(*table, strict=True)]
    click.echo(title)
    for row in table:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    click.echo()
