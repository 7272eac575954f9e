"""`nbaccel launch`: checks what is asked for, then runs a script, a module or a notebook."""

import os
import shutil
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from nbaccel._cli import flags, sagemaker
from nbaccel._config.resolve import Explained
from nbaccel._config.settings import Settings
from nbaccel._protocol.script import Command, Kind
from nbaccel._runtime import logs, slurm
from nbaccel.errors import ConfigError


@flags.takes(
    *flags.HARDWARE, *flags.TRAINING, *flags.MACHINES, *flags.SECTIONS, *flags.WITHOUT_EFFECT
)
@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--num-cpu-threads-per-process", type=click.IntRange(1), metavar="N")
@click.option("-m", "--module", is_flag=True, help="TARGET is a module, as for `python -m`.")
@click.option("--no-python", is_flag=True, help="TARGET is a program of any kind.")
@click.argument("target")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(
    target: str,
    arguments: tuple[str, ...],
    module: bool,
    no_python: bool,
    num_cpu_threads_per_process: int | None,
    **given: Any,
) -> None:
    """Run a script, a module or a notebook on every rank.

    Everything after TARGET is the script's own. Flags may be spelt with hyphens or underscores.
    """
    logs.configure()
    kind = _kind(target, module, no_python)
    if document := sagemaker.read(given["config_file"]):
        sys.exit(sagemaker.launch(document, given, kind, target, arguments))
    explained = flags.explain(given)
    _check_allocation(explained)
    settings = _reachable(explained.settings)
    if num_cpu_threads_per_process:
        os.environ["OMP_NUM_THREADS"] = str(num_cpu_threads_per_process)

    # These import torch, which a mistake in the flags should not have to wait for.
    from nbaccel._cli import attempts
    from nbaccel._host import script
    from nbaccel._runtime import devices

    if given["multi_gpu"] and not devices.detect().indices:
        raise ConfigError(
            "--multi_gpu was given, but torch sees no GPU here. "
            "For several ranks on the CPU, use --cpu --num_processes N."
        )
    if kind is None:
        from nbaccel._host import notebook

        start = partial(notebook.NotebookHost, notebook.load(Path(target), arguments), settings)
        program = attempts.Program(start, 1, notebook.hold_port)
    else:
        layout = script.lay_out(settings)
        run = partial(script.ScriptHost, Command(kind, target, arguments), layout)
        program = attempts.Program(run, layout.processes)
    sys.exit(attempts.run(program, settings))


def _kind(target: str, module: bool, no_python: bool) -> Kind | None:
    """`None` for a notebook."""
    if module and no_python:
        raise ConfigError("--module and --no_python cannot be used together.")
    if module:
        if target.endswith((".py", ".ipynb")) and os.path.isfile(target):
            raise ConfigError(f"{target} is a file, not a module's name. Leave out -m.")
        return "module"
    if no_python:
        if not shutil.which(target):
            raise ConfigError(f"{target}: no such program, or it is not executable.")
        return "program"
    if not os.path.isfile(target):
        raise ConfigError(f"{target}: no such file. For a module, use -m.")
    return None if target.lower().endswith(".ipynb") else "script"


def _check_allocation(explained: Explained) -> None:
    step = slurm.step()
    if step is None:
        if slurm.idle_nodes() and "num_machines" not in explained.origins:
            warnings.warn(
                "This SLURM job has several nodes, but only this one is used. "
                "To use them all, put `srun` before `nbaccel launch`.",
                stacklevel=1,
            )
        return
    # With `--num_machines 1`, the tasks are meant as runs of their own.
    apart = explained.settings.num_machines == 1 and explained.origins["num_machines"] != "SLURM"
    placed = explained.origins.get("machine_rank") == "SLURM"
    if step.tasks > len(step.nodes) and placed and not apart:
        raise ConfigError(
            f"srun started {step.tasks} tasks on {len(step.nodes)} node(s), and each would start "
            "ranks for a whole node. Give srun --ntasks-per-node=1, or, for one task per GPU, "
            "run `srun python train.py`."
        )


def _reachable(settings: Settings) -> Settings:
    """`settings`, once it is clear that the machines can find each other."""
    if settings.num_machines == 1:
        return replace(settings, main_process_ip=None)
    if not settings.main_process_ip:
        raise ConfigError(
            f"{settings.num_machines} machines need --main_process_ip, the address of machine 0."
        )
    if settings.main_process_port == 0:
        raise ConfigError("main_process_port 0 picks any port, which other machines cannot find.")
    return settings
