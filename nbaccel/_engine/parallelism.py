"""The options that describe a mesh."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbaccel._config import megatron, schema
from nbaccel._config.mesh_shape import PREFIX, MeshShape
from nbaccel._config.values import Invalid
from nbaccel.errors import ConfigError


def _enabled(name: str) -> Any:
    return property(
        lambda self: getattr(self, f"{name}_size") != 1, doc=f"Whether `{name}_size` is not 1."
    )


@dataclass
class ParallelismConfig:
    """How the ranks share the work. The sizes must multiply to the number of ranks.

    If none is given, they come from the widget, the environment or the config file.

    Example:
        >>> config = ParallelismConfig(dp_shard_size=2, tp_size=2)
        >>> accelerator = Accelerator(parallelism_config=config)
    """

    dp_replicate_size: int = 1
    """Copies of the model, each with its own batches. -1 takes the ranks that are left."""
    dp_shard_size: int = 1
    """Ranks with their own batches, over which FSDP shards each copy. It can be -1 too."""
    tp_size: int = 1
    """Ranks that each compute a part of every layer."""
    cp_size: int = 1
    """Ranks that each take a part of every sequence, in `maybe_context_parallel`."""
    _: dataclasses.KW_ONLY
    pp_size: int = 1
    """Stages of the pipeline, which `forward_backward` runs."""
    tp_plan: Mapping[str, Any] | None = None
    """A style for each module to divide, as in `{"blocks.*.up": "colwise"}`. By default the plan
    that the model declares."""
    pp_split_points: Sequence[str] | None = None
    """The names of the blocks that begin the stages after the first. By default the stages get
    equally many blocks."""
    pp_shared_modules: Sequence[str] = ()
    """The names of modules outside the blocks that every stage keeps."""
    num_microbatches: int | None = None
    """Into how many parts a pipeline cuts a batch, if it has that many rows. By default four for
    each stage."""
    cp_backend: str | None = None
    """`"torch"`, the only one."""
    sp_size: int | None = None
    """Must be 1: use `cp_size`."""

    dp_replicate_enabled, dp_shard_enabled = _enabled("dp_replicate"), _enabled("dp_shard")
    tp_enabled, cp_enabled, pp_enabled = _enabled("tp"), _enabled("cp"), _enabled("pp")

    def __post_init__(self) -> None:
        given = {key: getattr(self, key.removeprefix(PREFIX)) for key in schema.PARALLELISM}
        section = schema.clean({"parallelism_config": given})["parallelism_config"]
        vars(self).update({f"{name}_size": 1 for name in MeshShape._fields})
        vars(self).update({key.removeprefix(PREFIX): value for key, value in section.items()})
        if self.sp_size not in (None, 1) or self.cp_backend not in (None, "torch"):
            raise ConfigError("sp_size and other cp_backends are not supported. Use cp_size alone.")
        if not isinstance(self.tp_plan, Mapping | None):
            raise ConfigError('tp_plan takes a dict, as in {"blocks.*.up": "colwise"}.')
        for name in ("pp_split_points", "pp_shared_modules"):
            names = getattr(self, name) or ()
            if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
                raise ConfigError(f'{name} takes a list of modules\' names, as in ["blocks.2"].')

    @property
    def data_parallel_size(self) -> int:
        """How many different batches there are in a step."""
        return self.dp_replicate_size * self.dp_shard_size

    @property
    def non_data_parallel_size(self) -> int:
        """How many ranks work on each batch."""
        return math.prod((self.tp_size, self.cp_size, self.pp_size))

    @property
    def total_size(self) -> int:
        """How many ranks the mesh has."""
        return self.data_parallel_size * self.non_data_parallel_size


class MegatronLMPlugin:
    """Megatron-LM's degrees, as a mesh. The ranks that they leave over are replicas.

    Args:
        tp_degree: `ParallelismConfig`'s `tp_size`.
        pp_degree: Its `pp_size`.
        num_micro_batches: Its `num_microbatches`.
        context_parallel_size: Its `cp_size`.
        **unsupported: Megatron-LM's other options, which are refused by name unless they are off.
    """

    def __init__(
        self,
        tp_degree: int | None = None,
        pp_degree: int | None = None,
        *,
        num_micro_batches: int | None = None,
        context_parallel_size: int | None = None,
        **unsupported: Any,
    ) -> None:
        self.tp_degree, self.pp_degree = tp_degree, pp_degree
        self.num_micro_batches = num_micro_batches
        self.context_parallel_size = context_parallel_size
        _of_megatron(vars(self) | unsupported)


def _of_megatron(options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return megatron.to_parallelism(options)
    except Invalid as problem:
        raise ConfigError(f"MegatronLMPlugin: {problem}") from None


def as_setting(config: ParallelismConfig | MegatronLMPlugin) -> dict[str, Any]:
    """The `parallelism_config` that it stands for. One size overrides all those of a file."""
    if isinstance(config, MegatronLMPlugin):
        section = _of_megatron(vars(config))
    else:
        section = {key: getattr(config, key.removeprefix(PREFIX)) for key in schema.PARALLELISM}
    sizes = MeshShape.asked(section)._asdict()
    section = {key: value for key, value in section.items() if not key.endswith("_size")}
    if set(sizes.values()) != {1}:
        section.update({f"{PREFIX}{name}_size": size for name, size in sizes.items()})
    return section


def in_force(
    given: ParallelismConfig | None, section: Mapping[str, Any], shape: MeshShape
) -> ParallelismConfig:
    """`given`, completed by the settings."""
    sizes: dict[str, Any] = {f"{name}_size": size for name, size in shape._asdict().items()}
    microbatches = section.get(f"{PREFIX}num_microbatches")
    return dataclasses.replace(given or ParallelismConfig(), num_microbatches=microbatches, **sizes)
