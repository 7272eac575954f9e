"""`nbaccel config`: writes the config file, from a few answers or from what is detected."""

import os
import sys
import warnings
from dataclasses import replace
from typing import Any

import click

from nbaccel._cli import flags
from nbaccel._config import files, resolve, schema
from nbaccel._config.settings import Settings
from nbaccel._config.values import Invalid, Reader
from nbaccel.errors import ConfigError

_FILE = click.option("--config-file", metavar="FILE", help="Write this, not your own config file.")


@click.group(invoke_without_command=True)
@_FILE
@click.pass_context
def config(context: click.Context, config_file: str | None) -> None:
    """Answer a few questions, and save the answers as your defaults."""
    if context.invoked_subcommand:
        return
    try:
        settings = _interview(_stored(config_file))
    except click.Abort:
        hint = "" if sys.stdin.isatty() else " `nbaccel config default` asks no questions."
        raise ConfigError(f"Nothing was saved.{hint}") from None
    click.echo(f"Saved {files.save(settings, config_file)}")


@flags.takes(flags.MIXED_PRECISION)
@config.command()
@_FILE
@click.option("--force", is_flag=True, help="Replace a file that exists.")
@click.pass_context
def default(
    context: click.Context, config_file: str | None, mixed_precision: str | None, force: bool
) -> None:
    """Save what is detected, and ask nothing."""
    assert context.parent is not None
    file = files.location(config_file or context.parent.params["config_file"])
    asked = schema.clean({"mixed_precision": mixed_precision})
    if os.path.exists(file) and not force:
        if asked:
            raise ConfigError(f"{file} exists. Replace it with --force, or run `nbaccel config`.")
        click.echo(f"{file} exists, and is unchanged. --force replaces it.")
        return
    # A count of one, saved on a login node, would hold every GPU node to one rank.
    settings = Settings(num_processes=_gpus() or None, **asked)
    click.echo(f"Saved {files.save(settings, file)}")


def _gpus() -> int:
    from nbaccel._runtime import devices

    return len(devices.detect().indices)


def _stored(path: str | None) -> Settings:
    """What the file holds now: the defaults of the questions, and kept where none is asked."""
    try:
        return resolve.stored(path) if os.path.exists(files.location(path)) else Settings()
    except ConfigError as error:
        warnings.warn(str(error), stacklevel=1)
        click.confirm("Replace that file?", abort=True)
        return Settings()


def _interview(old: Settings) -> Settings:
    gpus = _gpus()
    click.echo(f"Found {gpus or 'no'} GPU{'' if gpus == 1 else 's'}. Enter keeps what is shown.")
    new = _ask(old, "num_machines", "Machines (1 under SLURM, which knows)")
    if new.num_machines > 1:
        new = _ask(new, "machine_rank", "This machine's number, from 0")
        while new.machine_rank >= new.num_machines:
            click.echo(f"Error: the machines are numbered from 0 to {new.num_machines - 1}.")
            new = _ask(replace(new, machine_rank=0), "machine_rank", "This machine's number")
        new = _ask(new, "main_process_ip", "Address of machine 0", unset=None)
        new = _ask(new, "main_process_port", "Port on machine 0", unset="29500")
    else:
        new = replace(new, machine_rank=0, main_process_ip=None)
    if gpus:
        new = _ask(new, "gpu_ids", "GPUs to use, such as 0,1", unset="all")
    each = _answer(
        "Processes on each machine (auto: one per GPU, one on a CPU)",
        schema.SETTINGS["num_processes"],
        max(1, old.num_processes // old.num_machines) if old.num_processes else "auto",
    )
    new = replace(new, num_processes=each and each * new.num_machines)
    new = _ask(new, "mixed_precision", "Mixed precision (no, fp16, bf16, fp8)")
    new = _ask(new, "gradient_accumulation_steps", "Batches for each update")
    new = _ask(new, "strategy", "Strategy (auto, ddp, fsdp, deepspeed, xla)")
    if new.strategy == "deepspeed" and "deepspeed_config_file" not in new.deepspeed_config:
        stage = new.deepspeed_config.get("zero_stage", 2)
        stage = _answer("ZeRO stage (0 to 3)", schema.DEEPSPEED["zero_stage"], stage)
        new = replace(new, deepspeed_config={**new.deepspeed_config, "zero_stage": stage})
    return new


def _ask(settings: Settings, name: str, question: str, unset: str | None = "auto") -> Settings:
    now = getattr(settings, name)
    shown = ",".join(map(str, now)) if isinstance(now, tuple) else unset if now is None else now
    return replace(settings, **{name: _answer(question, schema.SETTINGS[name], shown)})


def _answer(question: str, reader: Reader, default: Any) -> Any:
    """Ask until `reader` accepts the answer."""

    def read(typed: str) -> Any:
        try:
            return reader(typed)
        except Invalid as problem:
            raise click.UsageError(str(problem)) from None

    return click.prompt(question, default=default, value_proc=read)
