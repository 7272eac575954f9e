"""FSDP's options, from the plugin, from `fsdp_config`, and under the names that FSDP1 used."""

import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from nbaccel._config import schema
from nbaccel.errors import ConfigError

_KEYS = {
    "cpu_offload": "fsdp_offload_params",
    "transformer_cls_names_to_wrap": "fsdp_transformer_layer_cls_to_wrap",
    "fsdp_version": "fsdp_version",
}
_POLICY_FUNCTIONS = {
    "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "size_based_auto_wrap_policy": "SIZE_BASED_WRAP",
}
_DTYPES = {"no": None, "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class FullyShardedDataParallelPlugin:
    """How `prepare` shards models. A field left at `None` comes from `fsdp_config`.

    Example:
        >>> accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    """

    fsdp_version: int | None = None
    """1 or 2. Both run on `fully_shard`."""
    sharding_strategy: Any = None
    """`FULL_SHARD`, `SHARD_GRAD_OP`, `NO_SHARD`, `HYBRID_SHARD` or `HYBRID_SHARD_ZERO2`."""
    reshard_after_forward: Any = None
    """Whether to free a block's whole weights between its forward and backward passes. True by
    default. It also takes the names of `sharding_strategy`."""
    backward_prefetch: Any = None
    """Has no effect: the next block is always fetched early."""
    mixed_precision_policy: Any = None
    """A `MixedPrecisionPolicy`, a dict of its arguments, or `"bf16"` or `"fp16"`. By default
    weights are gathered in the type of `mixed_precision`, and gradients are reduced in fp32."""
    auto_wrap_policy: Any = None
    """Which modules are gathered as one: `"transformer_based_wrap"` (the repeated blocks, and the
    default), `"size_based_wrap"`, `"no_wrap"`, or a policy from `torch.distributed.fsdp.wrap`."""
    cpu_offload: Any = None
    """Keep shards, gradients and optimizer state in host memory."""
    ignored_modules: Iterable[nn.Module] | str | None = None
    """Modules, or a pattern for their names, that every rank keeps whole."""
    state_dict_type: Any = None
    """Has no effect, nor have the next four: `save_state` is sharded and `save_model` whole."""
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool | None = None
    use_orig_params: bool | None = None
    param_init_fn: Callable[[nn.Module], None] | None = None
    """Called with each module whose own parameters are empty, to fill them before sharding."""
    sync_module_states: bool | None = None
    """Has no effect: every rank starts from the weights of rank 0."""
    forward_prefetch: bool | None = None
    """Has no effect."""
    activation_checkpointing: bool | None = None
    """Compute each block's activations again in the backward pass, instead of keeping them."""
    activation_checkpointing_offload: bool | None = None
    """Keep what is still saved for the backward pass in host memory."""
    cpu_ram_efficient_loading: bool | None = None
    """Has no effect: ranks other than 0 may always pass a model with empty weights."""
    transformer_cls_names_to_wrap: list[str] | str | None = None
    """The classes of the blocks."""
    min_num_params: int | None = None
    """The smallest block that `"size_based_wrap"` makes. By default, 100 million parameters."""
    shard_size: int | None = None
    """How many ranks share one copy of the model. By default all, and under the hybrid
    strategies those of one machine."""

    def __post_init__(self) -> None:
        self.completed({})  # so that a mistake is reported where it is made

    def completed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Each field's value in its simplest form, with `config` for those that are `None`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if values["sharding_strategy"] is not None or values["reshard_after_forward"] is not None:
            config = {k: v for k, v in config.items() if k not in schema.FSDP_RIVALS}
        for name, value in values.items():
            key = _KEYS.get(name, f"fsdp_{name}")
            values[name] = config.get(key) if value is None else _read(name, key, value)
        return values


def _read(name: str, key: str, value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.name.lstrip("_")
    if name == "cpu_offload":
        value = getattr(value, "offload_params", value)  # FSDP1's CPUOffload
    if name == "auto_wrap_policy":
        value = _POLICY_FUNCTIONS.get(getattr(value, "__name__", ""), value)
    if name == "mixed_precision_policy":
        return _precision_arguments(value)
    if name == "reshard_after_forward" and isinstance(value, bool):
        return value
    if name == "transformer_cls_names_to_wrap" and isinstance(value, set):
        value = sorted(value, key=str)
    is_object = name in ("ignored_modules", "cpu_offload", "auto_wrap_policy")
    if key not in schema.FSDP or (is_object and not isinstance(value, str | bool)):
        return value
    return schema.clean({"fsdp_config": {key: value}})["fsdp_config"].get(key)


def _precision_arguments(policy: Any) -> dict[str, Any]:
    names = ("param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs")
    if isinstance(policy, str) and policy in _DTYPES:
        return {"param_dtype": _DTYPES[policy], "reduce_dtype": _DTYPES[policy]}
    if isinstance(policy, Mapping) and set(policy) <= {*names, "buffer_dtype"}:
        return {name: policy[name] for name in names if name in policy}
    if hasattr(policy, "param_dtype"):
        # FSDP1's MixedPrecision has no output_dtype, and its default casts only the root's inputs.
        known = names if hasattr(policy, "output_dtype") else names[:2]
        return {name: getattr(policy, name) for name in known}
    raise ConfigError(
        f"mixed_precision_policy={policy!r} is not 'bf16', 'fp16', a MixedPrecisionPolicy, or a "
        f"dict with the keys {', '.join(names)}."
    )


@dataclass(frozen=True)
class Wrapping:
    """How a model is cut into blocks."""

    policy: Any = "TRANSFORMER_BASED_WRAP"
    class_names: tuple[str, ...] = ()
    min_parameters: int = 100_000_000


@dataclass(frozen=True)
class Options:
    """What the settings and the plugin come to."""

    wrapping: Wrapping
    shard_size: int
    reshard: bool
    precision: Mapping[str, Any] | None
    offload: Any
    ignored: Iterable[nn.Module] | re.Pattern[str]
    initialise: Callable[[nn.Module], None] | None
    recompute: bool
    offload_activations: bool


def options(
    plugin: FullyShardedDataParallelPlugin | None,
    config: Mapping[str, Any],
    world_size: int,
    local_world_size: int,
) -> Options:
    if plugin is not None and not isinstance(plugin, FullyShardedDataParallelPlugin):
        raise ConfigError(
            f"fsdp_plugin is a {type(plugin).__module__}.{type(plugin).__name__}. "
            "Import FullyShardedDataParallelPlugin from nbaccel."
        )
    given = (plugin or FullyShardedDataParallelPlugin()).completed(config)
    strategy, reshard = given["sharding_strategy"], given["reshard_after_forward"]
    if isinstance(reshard, str):
        strategy, reshard = strategy or reshard, None
    strategy = strategy or "FULL_SHARD"
    usual = local_world_size if strategy.startswith("HYBRID") else world_size
    size = given["shard_size"]
    if size is None:
        size = 1 if strategy == "NO_SHARD" else usual
    if not isinstance(size, int) or size < 1 or world_size % size:
        raise ConfigError(f"shard_size={size!r} does not divide the {world_size} ranks.")
    return Options(
        _wrapping(given),
        size,
        strategy in ("FULL_SHARD", "HYBRID_SHARD") if reshard is None else reshard,
        given["mixed_precision_policy"],
        given["cpu_offload"],
        _ignored(given["ignored_modules"]),
        given["param_init_fn"],
        bool(given["activation_checkpointing"] or given["activation_checkpointing_offload"]),
        bool(given["activation_checkpointing_offload"]),
    )


def _wrapping(given: Mapping[str, Any]) -> Wrapping:
    names = given["transformer_cls_names_to_wrap"] or ()
    names = names.split(",") if isinstance(names, str) else names
    wrapping = Wrapping(class_names=tuple(name.strip() for name in names))
    if given["min_num_params"]:
        wrapping = replace(wrapping, min_parameters=given["min_num_params"])
        if not names:
            wrapping = replace(wrapping, policy="SIZE_BASED_WRAP")
    return replace(wrapping, policy=given["auto_wrap_policy"] or wrapping.policy)


def _ignored(modules: Iterable[nn.Module] | str | None) -> Iterable[nn.Module] | re.Pattern[str]:
    if not isinstance(modules, str):
        return list(modules or ())
    try:
        return re.compile(modules)
    except re.error as error:
        raise ConfigError(f"ignored_modules={modules!r} is not a valid pattern: {error}.") from None
