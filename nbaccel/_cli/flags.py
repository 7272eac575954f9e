"""The flags that choose settings, under Accelerate's names, and what they come to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import click

from nbaccel._config import megatron, resolve, schema
from nbaccel._config.resolve import Explained
from nbaccel._config.values import Invalid
from nbaccel._runtime import slurm
from nbaccel.errors import ConfigError

Command = TypeVar("Command", bound=click.Command)

_STRATEGIES = {"use_fsdp": "fsdp", "use_deepspeed": "deepspeed", "tpu": "xla"}


def _value(name: str, metavar: str, help: str = "") -> click.Option:
    """The value stays text: the schema reads it, as it reads the file and the environment."""
    return click.Option([f"--{name.replace('_', '-')}"], metavar=metavar, help=help)


def _switch(name: str, help: str = "") -> click.Option:
    return click.Option([f"--{name.replace('_', '-')}"], is_flag=True, help=help)


CONFIG_FILE = _value("config_file", "FILE", "Read this in place of your own config file.")
MIXED_PRECISION = _value("mixed_precision", "no|fp16|bf16|fp8")
HARDWARE = (
    CONFIG_FILE,
    _value("num_processes", "N", "Ranks over all machines. Default: one per GPU, one on a CPU."),
    _switch("cpu", "Train on the CPU."),
    _value("gpu_ids", "IDS", "Which GPUs to use, such as 0,1. Default: all."),
    _switch("share_gpus", "Allow more ranks than GPUs, to rehearse a larger job."),
    MIXED_PRECISION,
)
TRAINING = (
    _value("gradient_accumulation_steps", "N"),
    _switch("multi_gpu", "Use the GPUs, whatever the config file says."),
    _switch("tpu", "Use the TPU."),
    _switch("use_fsdp", "Shard with FSDP. Each key of fsdp_config is a flag too."),
    _switch("use_deepspeed", "Shard with DeepSpeed. Each key of deepspeed_config is a flag too."),
    _value("zero_stage", "0|1|2|3"),
    _value("deepspeed_config_file", "FILE", "DeepSpeed's own JSON."),
    _value("dynamo_backend", "NAME", "Compile the model. Each key of dynamo_config is a flag too."),
    _value(
        "parallelism_config_tp_size",
        "N",
        "Ranks that share each layer. Each key of parallelism_config is a flag too.",
    ),
    _switch("debug", "Check that collectives agree across ranks."),
)
MACHINES = (
    _value("num_machines", "N"),
    _value("machine_rank", "N", "This machine's number, from 0."),
    _value("main_process_ip", "HOST", "The address of machine 0."),
    _value("main_process_port", "PORT", "Default: 29500, and a free one on one machine."),
    _value("rdzv_backend", "static|c10d", "With c10d, machines are numbered as they arrive."),
    _value("rdzv_timeout", "SECONDS", "How long to wait for the other machines. Default: 900."),
    _value("max_restarts", "N", "Start all ranks again after a failure, up to N times."),
)


def _section_flags() -> list[click.Option]:
    listed = {option.name for option in TRAINING}
    options = [
        _switch(key) if key.startswith("dynamo_use_") else _value(key, "VALUE")
        for section in schema.SECTIONS.values()
        for key in section
        if key not in listed
    ]
    for option in options:
        option.hidden = True
    return options


SECTIONS = (
    *_section_flags(),
    *(
        click.Option([f"--megatron-lm-{key.replace('_', '-')}"], hidden=True)
        for key in megatron.KEYS
    ),
    click.Option(["--fp8-backend"], type=click.Choice(["ao"], case_sensitive=False), hidden=True),
)
# These steer Accelerate's own launcher and change no result.
WITHOUT_EFFECT = tuple(
    click.Option(names, is_flag=is_flag, hidden=True, expose_value=False)
    for names, is_flag in (
        (["--quiet", "-q"], True),
        (["--same-network"], True),
        (["--enable-cpu-affinity"], True),
        (["--monitor-interval"], False),
        (["--use-parallelism-config"], True),
        (["--use-megatron-lm"], True),
        (["--parallelism-config-cp-backend"], False),
        (["--parallelism-config-cp-comm-strategy"], False),
    )
)


def takes(*options: click.Option) -> Callable[[Command], Command]:
    """Put `options` ahead of a command's own."""

    def add(command: Command) -> Command:
        command.params[:0] = options
        return command

    return add


def explain(flags: Mapping[str, Any], saved: dict[str, Any] | None = None) -> Explained:
    """The settings in force under `flags`, in a SLURM step or out of one."""
    given = {name: value for name, value in flags.items() if value not in (None, False)}
    asked = _as_settings(given)
    scheduled = _scheduled() if saved is None else None
    found = resolve.for_command(asked, given.get("config_file"), scheduled, saved)
    settings = found.settings
    for strategy in ("fsdp", "deepspeed"):
        if asked[f"{strategy}_config"] and settings.strategy != strategy:
            flag = next(iter(asked[f"{strategy}_config"]))
            raise ConfigError(f"--{flag} has no effect without --use_{strategy}.")
    if given.get("multi_gpu") and "num_processes" not in given and settings.num_processes == 1:
        return replace(found, settings=replace(settings, num_processes=None))
    return found


def _as_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    for rivals in (_STRATEGIES, ("cpu", "multi_gpu", "tpu"), ("cpu", "gpu_ids")):
        # `--gpu_ids all` asks for nothing.
        if len(clash := [name for name in rivals if given.get(name, "all") != "all"]) > 1:
            raise ConfigError(f"--{clash[0]} and --{clash[1]} cannot be used together.")
    asked = {name: value for name, value in given.items() if name in schema.SETTINGS}
    for name, keys in schema.SECTIONS.items():
        asked[name] = {key: given[key] for key in keys if key in given and key not in asked}
    if degrees := {name: given[name] for name in given if name.startswith("megatron_lm_")}:
        try:
            asked["parallelism_config"] |= megatron.to_parallelism(degrees)
        except Invalid as problem:
            raise ConfigError(f"--megatron_lm_{problem}") from None
    if "multi_gpu" in given:
        asked.update(cpu=False, strategy="ddp")
    asked.update(("strategy", name) for flag, name in _STRATEGIES.items() if flag in given)
    return asked


def _scheduled() -> dict[str, Any] | None:
    """What SLURM says of the machines."""
    step = slurm.step()
    if step is None:
        return None
    if len(step.nodes) == 1:
        return {"num_machines": 1, "machine_rank": 0}
    return {
        "num_machines": len(step.nodes),
        "machine_rank": step.node,
        "main_process_ip": step.address,
        "main_process_port": step.port,
    }
