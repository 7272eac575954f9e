"""Turns Megatron-LM's degrees into a `parallelism_config`, and refuses its other options."""

from collections.abc import Mapping
from typing import Any

from nbaccel._config import values
from nbaccel._config.mesh_shape import PREFIX, REST

KEYS = {
    "tp_degree": "tp_size",
    "pp_degree": "pp_size",
    "context_parallel_size": "cp_size",
    "num_micro_batches": "num_microbatches",
}
_INSTEAD = {
    "gradient_clipping": " Call accelerator.clip_grad_norm_.",
    "recompute_activations": " Use the FSDP plugin's activation_checkpointing.",
    "use_distributed_optimizer": " Use ParallelismConfig's dp_shard_size.",
}


def to_parallelism(options: Mapping[Any, Any]) -> dict[str, Any]:
    """As in Megatron-LM, the ranks that the degrees leave over are replicas."""
    section = {f"{PREFIX}dp_replicate_size": REST}
    for typed, value in options.items():
        name = values.word(typed).removeprefix("megatron_lm_")
        if value is None or values.is_blank(value):
            continue
        if name in KEYS:
            try:
                section[PREFIX + KEYS[name]] = values.integer(1)(value)
            except values.Invalid as problem:
                raise values.Invalid(f"{name}: {problem}") from None
        elif values.word(value) not in ("false", "no", "off"):
            raise values.Invalid(
                f"Megatron-LM's {name} is not supported, only {', '.join(KEYS)}."
                + _INSTEAD.get(name, "")
            )
    return section
