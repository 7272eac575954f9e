"""Turns a config file's keys, ours or those of any Accelerate release, into settings."""

import warnings
from collections.abc import Mapping
from typing import Any

from nbaccel._config import megatron, schema, values
from nbaccel._config.mesh_shape import PREFIX, MeshShape
from nbaccel._config.values import Invalid, Reader, anything, choice, flag, integer, text, word

# These steer Accelerate's own ways of starting processes, or tune speed, and change no result.
_WITHOUT_EFFECT = (
    *("main_training_function", "same_network", "enable_cpu_affinity", "ipex_config"),
    *("tpu_env", "tpu_name", "tpu_zone", "tpu_vm", "tpu_use_sudo", "command_file", "commands"),
)
_DEEPSPEED_LAUNCHER = (
    *("deepspeed_multinode_launcher", "deepspeed_hostfile"),
    *("deepspeed_inclusion_filter", "deepspeed_exclusion_filter"),
)
_FP8_TUNING = (
    *("amax_compute_algorithm", "amax_compute_algo", "amax_history_length", "amax_history_len"),
    *("fp8_format", "interval", "margin", "override_linear_precision", "opt_level"),
    *("optimization_level", "use_autocast_during_eval", "pad_inner_dim"),
    "enable_fsdp_float8_all_gather",
)
_PARALLEL_TUNING = (
    *("cp_backend", "cp_comm_strategy", "sp_backend", "sp_seq_length"),
    *("sp_seq_length_is_variable", "sp_attn_implementation"),
)

_TYPES: Mapping[str, Mapping[str, Any]] = {
    "NO": {"num_processes": 1},
    "MULTI_CPU": {"cpu": True},
    "MULTI_GPU": {},
    "MULTI_XPU": {},
    "MULTI_NPU": {},
    "MPS": {"num_processes": 1},
    "FSDP": {"strategy": "fsdp"},
    "DEEPSPEED": {"strategy": "deepspeed"},
    "MEGATRON_LM": {},
    "XLA": {"strategy": "xla"},
    "TPU": {"strategy": "xla"},
}
_MISSING_TYPES = {
    "tp": "TP. Give parallelism_config a parallelism_config_tp_size",
    **{
        f"multi_{kind}": f"{kind.upper()} devices"
        for kind in ("mlu", "sdaa", "musa", "hpu", "neuron")
    },
}


def _parallelism(value: Any) -> Any:
    others = {PREFIX + key: anything for key in _PARALLEL_TUNING} | {f"{PREFIX}sp_size": integer(1)}
    found = schema.section({**schema.PARALLELISM, **others}, PREFIX)(value)
    if found.get(f"{PREFIX}sp_size", 1) > 1:
        raise Invalid("sp_size: DeepSpeed's sequence parallelism is not supported. Use cp_size.")
    return {key: size for key, size in found.items() if key in schema.PARALLELISM}


def _megatron(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise Invalid(f"{values.shown(value)} is not a mapping of keys to values.")
    return value and megatron.to_parallelism(value)


_READERS: Mapping[str, Reader] = {
    **schema.SETTINGS,
    **dict.fromkeys(_WITHOUT_EFFECT, anything),
    "compute_environment": choice("LOCAL_MACHINE"),
    "distributed_type": choice(*_TYPES, aliases={"false": "NO"}),
    "use_cpu": flag,
    "fp16": flag,
    "downcast_bf16": flag,
    "tpu_use_cluster": flag,
    "tpu_cluster": flag,
    "dynamo_backend": schema.DYNAMO["dynamo_backend"],
    "deepspeed_config": schema.section(
        {**schema.DEEPSPEED, **dict.fromkeys(_DEEPSPEED_LAUNCHER, text)}
    ),
    "fp8_config": schema.section(
        {"backend": choice("AO", "TE", "MSAMP"), **dict.fromkeys(_FP8_TUNING, anything)}
    ),
    "mpirun_config": schema.section({"mpirun_hostfile": text, "mpirun_ccl": anything}),
    "parallelism_config": _parallelism,
    "megatron_lm_config": _megatron,
}


def translate(document: Mapping[Any, Any]) -> dict[str, Any]:
    """The settings that a config file asks for."""
    _refuse_other_platforms({word(key): word(value) for key, value in document.items()})
    found = schema.read_keys(document, _READERS)
    _refuse_missing_features(found)

    settings = {key: value for key, value in found.items() if key in schema.SETTINGS}
    for key in _DEEPSPEED_LAUNCHER:
        settings.get("deepspeed_config", {}).pop(key, None)
    if found.get("fp16"):
        settings.setdefault("mixed_precision", "fp16")
    if "dynamo_backend" in found:
        compiler = settings.setdefault("dynamo_config", {})
        compiler.setdefault("dynamo_backend", found["dynamo_backend"])
    if "use_cpu" in found and settings.setdefault("cpu", found["use_cpu"]) != found["use_cpu"]:
        raise Invalid("cpu and use_cpu contradict each other. Keep one.")

    kind = found.get("distributed_type", "")
    _settle_mesh(settings, kind, found.get("megatron_lm_config"))
    implied = _TYPES.get(kind, {})
    strategy = settings.get("strategy")
    if strategy and strategy != implied.get("strategy", strategy):
        raise Invalid(f"distributed_type {kind} and strategy {strategy} disagree. Keep one.")
    if "num_processes" in implied and (settings.get("num_processes") or 1) > 1:
        warnings.warn(
            f"The config file has distributed_type {kind}, which means one process, so its "
            f"num_processes of {settings['num_processes']} is not used.",
            stacklevel=1,
        )
    # Accelerate writes `use_cpu: false` beside MULTI_CPU, and means the CPU.
    return {**settings, **implied}


def _settle_mesh(settings: dict[str, Any], kind: str, of_megatron: Any) -> None:
    section = settings.pop("parallelism_config", {})
    shape = MeshShape.asked(section)
    # A size that only repeats the file's type must not tie it to that number of processes.
    plain = MeshShape(dp_shard=shape.dp) if kind == "FSDP" else MeshShape(dp_replicate=shape.dp)
    if kind and shape == plain:
        section = {}
    if section and of_megatron:
        raise Invalid("parallelism_config and megatron_lm_config both describe the mesh. Keep one.")
    if section or of_megatron:
        settings["parallelism_config"] = section or of_megatron


def _refuse_other_platforms(words: Mapping[str, str]) -> None:
    """These files have keys of their own, so they are recognised before any key is checked."""
    if words.get("compute_environment") == "amazon_sagemaker":
        raise Invalid(
            "compute_environment: a file for Amazon SageMaker serves `nbaccel launch` alone. "
            "In a notebook, use `on=nbaccel.SageMaker(...)`."
        )
    if missing := _MISSING_TYPES.get(words.get("distributed_type", "")):
        raise Invalid(f"distributed_type: nbaccel does not support {missing}.")
    if words.keys() & {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}:
        raise Invalid("this is DeepSpeed's own config. Give it as deepspeed_config_file.")


def _refuse_missing_features(found: Mapping[str, Any]) -> None:
    kind = found.get("distributed_type")
    start_each = "Run `nbaccel launch` on each machine or under srun, or use on= in a notebook."
    if found.get("mpirun_config", {}).get("mpirun_hostfile"):
        raise Invalid(f"mpirun_config: mpirun_hostfile is not supported. {start_each}")
    if found.get("tpu_use_cluster") or found.get("tpu_cluster"):
        raise Invalid(f"tpu_use_cluster: the TPU pod launcher is not supported. {start_each}")
    launcher = word(found.get("deepspeed_config", {}).get("deepspeed_multinode_launcher", ""))
    if found.get("num_machines", 1) > 1 and launcher not in ("", "standard", "nossh", "slurm"):
        raise Invalid(
            f"deepspeed_multinode_launcher: {values.shown(launcher)} is not supported, "
            f"only 'standard'. {start_each}"
        )
    if found.get("downcast_bf16") and kind in ("XLA", "TPU"):
        raise Invalid("downcast_bf16 is not supported. Use mixed_precision: bf16.")
    backend = found.get("fp8_config", {}).get("backend", "AO")
    if found.get("mixed_precision") == "fp8" and backend != "AO":
        raise Invalid(f"fp8_config: backend {backend} is not supported, only AO (torchao).")
