"""DeepSpeed's options, and the stand-ins for an optimizer and a scheduler that its JSON defines."""

import copy
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from nbaccel._config import schema
from nbaccel.errors import ConfigError

_KEYS = {"transformer_moe_cls_names": "deepspeed_moe_layer_cls_names"}
_NOT_KEYS = ("hf_ds_config", "is_train_batch_min", "deepspeed_config")
_TRANSFORMERS = "transformers.integrations.deepspeed"

_announced: Callable[[], Any] = lambda: None  # noqa: E731


@dataclass
class DeepSpeedPlugin:
    """How `prepare` uses DeepSpeed. A field left at `None` comes from `deepspeed_config`.

    Example:
        >>> accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
    """

    hf_ds_config: Any = None
    """DeepSpeed's own config, as a dict or a JSON file. Its `"auto"` values are filled in."""
    gradient_accumulation_steps: int | None = None
    gradient_clipping: float | None = None
    """The largest norm of the gradients. By default they are not clipped."""
    zero_stage: int | None = None
    """Shard the optimizer's state (1), also gradients (2, the default), or also weights (3)."""
    is_train_batch_min: bool = True
    """Has no effect: nothing that DeepSpeed computes here depends on the size of a batch."""
    offload_optimizer_device: str | None = None
    """`"cpu"`, `"none"`, or for stage 3 `"nvme"`."""
    offload_param_device: str | None = None
    """`"cpu"`, `"nvme"` or `"none"`, for stage 3."""
    offload_optimizer_nvme_path: str | None = None
    """The folder in which `"nvme"` keeps the optimizer's state."""
    offload_param_nvme_path: str | None = None
    """The folder in which `"nvme"` keeps the weights."""
    zero3_init_flag: bool | None = None
    """Under stage 3, transformers' `from_pretrained` shards a model as it builds it. On by
    default, if there are several ranks."""
    zero3_save_16bit_model: bool | None = None
    """Has no effect: the whole model can always be saved."""
    transformer_moe_cls_names: str | None = None
    """Classes that stage 3 gathers as one, because ranks call different parts of them."""
    deepspeed_config: dict[str, Any] = field(init=False, default_factory=dict)
    """DeepSpeed's config. It can be edited until `prepare`, which fills in the rest."""

    def __post_init__(self) -> None:
        self.section()
        if self.hf_ds_config is not None:
            self.deepspeed_config = read(self.hf_ds_config)

    def section(self) -> dict[str, Any]:
        """The fields that were given, as the keys of `deepspeed_config` in a config file."""
        names = [each.name for each in fields(self) if each.name not in _NOT_KEYS]
        given = {_KEYS.get(name, name): getattr(self, name) for name in names}
        section: dict[str, Any] = schema.clean({"deepspeed_config": given})["deepspeed_config"]
        return section

    @contextmanager
    def zero3_init_context_manager(self, enable: bool = False) -> Iterator[None]:
        """Override `zero3_init_flag` in the block, as for a frozen model that is never prepared.

        Args:
            enable: Whether `from_pretrained` shards a model as it builds it.

        Returns:
            A context manager.
        """
        if (announcement := _announced()) is None:
            if enable and self.zero_stage == 3:
                raise ConfigError("enable=True needs an Accelerator with zero3_init_flag=True.")
            yield
            return
        integration = import_module(_TRANSFORMERS)

        def switch(on: bool) -> None:
            integration.unset_hf_deepspeed_config()
            if on:
                integration.set_hf_deepspeed_config(announcement)

        before = integration.is_deepspeed_zero3_enabled()
        switch(enable)
        try:
            yield
        finally:
            switch(before)


def announce(config: dict[str, Any]) -> Any:
    """Have transformers shard models as it builds them, for as long as the result lives."""
    global _announced
    announcement = import_module(_TRANSFORMERS).HfDeepSpeedConfig(config)
    _announced = weakref.ref(announcement)
    return announcement


def get_active_deepspeed_plugin(state: Any) -> DeepSpeedPlugin:
    """The plugin that `prepare` would use now.

    Args:
        state: An `Accelerator`'s `state`.

    Returns:
        Its `deepspeed_plugin`.
    """
    if not isinstance(plugin := state.deepspeed_plugin, DeepSpeedPlugin):
        raise ConfigError("This Accelerator does not use DeepSpeed: pass it a deepspeed_plugin.")
    return plugin


def by_name(given: object) -> dict[str, DeepSpeedPlugin]:
    """The plugins in an `Accelerator`'s argument, which may be one, a dict of them or `None`."""
    plugins = given if isinstance(given, Mapping) else {"default": given or DeepSpeedPlugin()}
    if not plugins:
        raise ConfigError("deepspeed_plugins is empty. Give a DeepSpeedPlugin for each name.")
    for plugin in plugins.values():
        if not isinstance(plugin, DeepSpeedPlugin):
            kind = type(plugin)
            raise ConfigError(
                f"deepspeed_plugin is a {kind.__module__}.{kind.__name__}. "
                "Give a DeepSpeedPlugin, imported from nbaccel, or a dict of them by name."
            )
    return dict(plugins)


def read(source: Any) -> dict[str, Any]:
    """A DeepSpeed config from a dict, a file, or an object that has one as its `config`."""
    source = getattr(source, "config", source)
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source))
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"hf_ds_config takes a dict or a path, not a {type(source).__name__}.")
    try:
        config = json.loads(Path(source).expanduser().read_bytes(), object_pairs_hook=_distinct)
    except OSError as error:
        raise ConfigError(
            f"DeepSpeed's config {source} cannot be read: {error.strerror}."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(
            f"DeepSpeed's config {source} cannot be decoded as text. Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"DeepSpeed's config {source} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"DeepSpeed's config {source} must hold an object, in braces.")
    return config


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)


class DummyOptim:
    """Stands in `prepare` for the optimizer of DeepSpeed's JSON, and fills its `"auto"` values.

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate, where the JSON has `"auto"`.
        weight_decay: The weight decay, likewise.
        **kwargs: Values for its other `"auto"` parameters.
    """

    _nbaccel_role = "optimizers"

    def __init__(
        self, params: Iterable[Any], lr: float = 0.001, weight_decay: float = 0, **kwargs: Any
    ) -> None:
        self.params, self.lr, self.weight_decay = list(params), lr, weight_decay
        self.kwargs = kwargs


class DummyScheduler:
    """Stands in `prepare` for the scheduler of DeepSpeed's JSON, and fills its `"auto"` values.

    Without one there, `lr_scheduler_callable(optimizer)` makes it. It advances once with each
    update, by itself, so calling its `step` changes nothing.

    Args:
        optimizer: The optimizer, or the `DummyOptim`, that it is prepared with.
        total_num_steps: The length of the schedule in updates, where the JSON has `"auto"`.
        warmup_num_steps: The length of the warm-up, likewise.
        lr_scheduler_callable: Builds the scheduler if the JSON defines none.
        **kwargs: Values for its other `"auto"` parameters.
    """

    _nbaccel_role = "schedulers"

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer, self.lr_scheduler_callable = optimizer, lr_scheduler_callable
        self.total_num_steps, self.warmup_num_steps = total_num_steps, warmup_num_steps
        self.kwargs = kwargs
