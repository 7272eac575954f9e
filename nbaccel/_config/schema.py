"""The name of every setting, and how its value is read."""

import json
from collections.abc import Callable, Mapping
from typing import Any, get_args

from nbaccel._config import mesh_shape, values
from nbaccel._config.settings import MixedPrecision, StrategyName
from nbaccel._config.values import Invalid, Reader, choice, flag, integer, or_auto, text, word
from nbaccel.errors import ConfigError


def read_keys(
    given: Mapping[Any, Any], readers: Mapping[str, Reader], canonical: Callable[[str], str] = word
) -> dict[str, Any]:
    """`given` under its keys' proper names, with each value read and blank ones left out."""
    result: dict[str, Any] = {}
    for typed, value in given.items():
        key = canonical(typed)
        if key not in readers:
            hint = values.suggestion(key, readers)
            raise Invalid(f"{values.shown(typed)} is not a known key.{hint}")
        # For an offload device, `none` is a choice that overrides a lower layer's.
        if values.is_blank(value) and not (readers[key] is _offload_device and value == "none"):
            continue
        try:
            cleaned = readers[key](value)
        except Invalid as problem:
            raise Invalid(f"{key}: {problem}") from None
        if result.setdefault(key, cleaned) != cleaned:
            raise Invalid(f"{key} is given twice, with different values.")
    return result


def section(
    readers: Mapping[str, Reader], prefix: str = "", renamed: Mapping[str, str] | None = None
) -> Reader:
    """A reader for a nested mapping, whose keys may leave out `prefix` or have an older name."""

    def canonical(typed: str) -> str:
        key = prefix + word(typed).removeprefix(prefix)
        return (renamed or {}).get(key, key)

    def read(value: Any) -> dict[str, Any]:
        try:
            # A variable holds a section as JSON.
            given = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, Mapping):
            raise Invalid(f"{values.shown(value)} is not a mapping of keys to values.")
        return read_keys(given, readers, canonical)

    return read


_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_NUMBERED = {str(number): name for number, name in enumerate(_SHARDING, start=1)}
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

FSDP: Mapping[str, Reader] = {
    "fsdp_version": integer(1, 2),
    "fsdp_sharding_strategy": choice(*_SHARDING, aliases=_NUMBERED),
    "fsdp_reshard_after_forward": choice(
        "true", "false", *_SHARDING, aliases={**_NUMBERED, **_SWITCH, "0": False}
    ),
    "fsdp_auto_wrap_policy": choice("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    "fsdp_transformer_layer_cls_to_wrap": values.names,
    "fsdp_min_num_params": integer(0),
    "fsdp_ignored_modules": text,
    "fsdp_offload_params": flag,
    "fsdp_activation_checkpointing": flag,
    "fsdp_activation_checkpointing_offload": flag,
    "fsdp_cpu_ram_efficient_loading": flag,
    "fsdp_state_dict_type": choice("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"),
    "fsdp_backward_prefetch": choice("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
    "fsdp_forward_prefetch": flag,
    "fsdp_sync_module_states": flag,
    "fsdp_use_orig_params": flag,
}
FSDP_RIVALS = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")
"""Two names for one choice: a source that gives either overrides both of a weaker source."""

_offload_device = choice("none", "cpu", "nvme", aliases={"no": "none", "false": "none"})

DEEPSPEED: Mapping[str, Reader] = {
    "deepspeed_config_file": text,
    "zero_stage": integer(0, 3),
    "gradient_accumulation_steps": or_auto(integer(1)),
    "gradient_clipping": or_auto(values.number, "auto"),
    "offload_optimizer_device": _offload_device,
    "offload_param_device": _offload_device,
    "offload_optimizer_nvme_path": text,
    "offload_param_nvme_path": text,
    "zero3_init_flag": flag,
    "zero3_save_16bit_model": flag,
    "deepspeed_moe_layer_cls_names": values.names,
}

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_COMPILERS = ("no", "eager", "aot_eager", "inductor", "cudagraphs", "openxla", "tensorrt", "tvm")


def _compiler(value: Any) -> str:
    name = "no" if word(value) in ("false", "off") else word(value)
    # Any package may register a back end, so only a near miss can be refused before torch loads.
    if name not in _COMPILERS and (match := values.nearest(name, _COMPILERS, cutoff=0.8)):
        raise Invalid(f"{values.shown(value)} is not a known back end. Did you mean {match!r}?")
    return name


DYNAMO: Mapping[str, Reader] = {
    "dynamo_backend": _compiler,
    "dynamo_mode": choice(*COMPILE_MODES),
    "dynamo_use_fullgraph": flag,
    "dynamo_use_dynamic": flag,
    "dynamo_use_regional_compilation": flag,
}


def _size_or_rest(value: Any) -> int:
    return mesh_shape.REST if str(value).strip() == "-1" else int(integer(1)(value))


PARALLELISM: Mapping[str, Reader] = {
    mesh_shape.PREFIX + key: _size_or_rest if key.startswith("dp_") else integer(1)
    for key in (*(f"{name}_size" for name in mesh_shape.MeshShape._fields), "num_microbatches")
}

SECTIONS = {
    "fsdp_config": FSDP,
    "deepspeed_config": DEEPSPEED,
    "dynamo_config": DYNAMO,
    "parallelism_config": PARALLELISM,
}


def _processes(value: Any) -> int | None:
    # -1 is how Accelerate leaves it to the command line.
    return None if str(value).strip() == "-1" else int(integer(1, 2**20)(value))


SETTINGS: Mapping[str, Reader] = {
    "num_processes": or_auto(_processes),
    "cpu": flag,
    "gpu_ids": values.gpu_ids,
    "share_gpus": flag,
    "mixed_precision": choice(*get_args(MixedPrecision), aliases={"false": "no", "off": "no"}),
    "gradient_accumulation_steps": integer(1),
    "strategy": or_auto(choice(*get_args(StrategyName), aliases={"tpu": "xla"})),
    "fsdp_config": section(
        FSDP, "fsdp_", {"fsdp_backward_prefetch_policy": "fsdp_backward_prefetch"}
    ),
    "deepspeed_config": section(DEEPSPEED),
    "dynamo_config": section(DYNAMO, "dynamo_"),
    "parallelism_config": section(PARALLELISM, mesh_shape.PREFIX),
    "num_machines": integer(1, 2**16),
    "machine_rank": integer(0),
    "main_process_ip": values.host,
    "main_process_port": integer(0, 65535),
    "rdzv_backend": choice("static", "c10d"),
    "rdzv_timeout": integer(1, 10**7),
    "max_restarts": integer(0),
    "debug": flag,
    "restore_loader_position": flag,
}


def clean(given: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """The settings in `given`, read; `where` starts the message if one is wrong."""
    try:
        return read_keys(given, SETTINGS)
    except Invalid as problem:
        raise ConfigError(f"{where}{problem}") from None
