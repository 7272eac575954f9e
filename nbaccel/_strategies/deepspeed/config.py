"""Makes one DeepSpeed config from its JSON and our arguments, naming whatever they disagree on."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbaccel._config.settings import Settings
from nbaccel._strategies.deepspeed.plugin import DeepSpeedPlugin, DummyOptim, DummyScheduler, read
from nbaccel.errors import ConfigError

AUTO = "auto"

_ZERO = "zero_optimization"
_PATHS = {
    "zero_stage": f"{_ZERO}.stage",
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": f"{_ZERO}.offload_optimizer.device",
    "offload_param_device": f"{_ZERO}.offload_param.device",
    "offload_optimizer_nvme_path": f"{_ZERO}.offload_optimizer.nvme_path",
    "offload_param_nvme_path": f"{_ZERO}.offload_param.nvme_path",
    "zero3_save_16bit_model": f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
}
_UNSUPPORTED = {
    "tensor_parallel.autotp_size": "",
    "hybrid_engine.enabled": "",
    "compile.deepcompile": " Use dynamo_backend.",
    "amp.enabled": " Use mixed_precision.",
    "torch_autocast.enabled": " Use mixed_precision.",
}


@dataclass
class Config:
    """Edits `values` in place, by paths such as `zero_optimization.stage`."""

    values: dict[str, Any]

    def get(self, path: str, default: Any = None) -> Any:
        value: Any = self.values
        for key in path.split("."):
            if not isinstance(value, Mapping) or key not in value:
                return default
            value = value[key]
        return value

    def set(self, path: str, value: Any) -> None:
        *parents, last = path.split(".")
        section = self.values
        for key in parents:
            section = section.setdefault(key, {})
            if not isinstance(section, dict):
                raise ConfigError(f"In DeepSpeed's config, {key} must be an object, in braces.")
        section[last] = value

    def is_open(self, path: str) -> bool:
        return bool(self.get(path, AUTO) == AUTO)

    def default(self, path: str, value: Any) -> None:
        if self.is_open(path):
            self.set(path, value)

    def fill(self, path: str, value: Any) -> None:
        """Replace `"auto"` with `value`, if there is one."""
        if self.get(path) == AUTO and value is not None:
            self.set(path, value)

    def agree(self, wanted: Mapping[str, tuple[str, Any]]) -> None:
        """Give each path its `(name, value)`, unless the JSON has another value there."""
        conflicts = [
            f"  {path} is {self.get(path)!r} in the JSON, but {name} makes it {value!r}"
            for path, (name, value) in wanted.items()
            if not self.is_open(path) and self.get(path) != value
        ]
        if conflicts:
            headline = "DeepSpeed's config and the arguments disagree."
            advice = 'Make them equal, or write "auto" in the JSON.'
            raise ConfigError("\n".join([headline, *conflicts, advice]))
        for path, (_, value) in wanted.items():
            self.set(path, value)

    def copy(self) -> "Config":
        return Config(read(self.values))

    def left_open(self, prefix: str = "") -> Iterator[str]:
        for key, value in self.values.items():
            if isinstance(value, dict):
                yield from Config(value).left_open(f"{prefix}{key}.")
            elif value == AUTO:
                yield prefix + key

    def on_nvme(self) -> list[str]:
        """The paths of the sections that offload to files."""
        sections = f"{_ZERO}.offload_optimizer", f"{_ZERO}.offload_param"
        return [section for section in sections if self.get(f"{section}.device") == "nvme"]

    @property
    def stage(self) -> int:
        return int(self.get(_PATHS["zero_stage"]))


def begin(plugin: DeepSpeedPlugin, settings: Settings) -> tuple[Config, Settings]:
    """What is known before `prepare`, and `settings` with what only the config has said."""
    section = {**settings.deepspeed_config, **plugin.section()}
    has_json = plugin.hf_ds_config is not None or "deepspeed_config_file" in section
    if plugin.hf_ds_config is None and has_json:
        config = Config(read(section["deepspeed_config_file"]))
    else:
        config = Config(read(plugin.deepspeed_config))
    if "bfloat16" in config.values:
        config.values.setdefault("bf16", config.values.pop("bfloat16"))
    if has_json and _ZERO not in config.values and "zero_stage" not in section:
        config.set(_PATHS["zero_stage"], 0)

    wanted = {_PATHS[k]: (k, v) for k, v in section.items() if k in _PATHS and v != AUTO}
    steps = section.get("gradient_accumulation_steps") or settings.gradient_accumulation_steps
    if settings.gradient_accumulation_steps not in (1, steps):
        raise ConfigError(
            f"gradient_accumulation_steps is {settings.gradient_accumulation_steps}, but "
            f"{steps} in the DeepSpeedPlugin. Give one of them."
        )
    if steps != 1 or "gradient_accumulation_steps" in {*section, *settings.asked}:
        wanted["gradient_accumulation_steps"] = "gradient_accumulation_steps", steps
    if (precision := settings.mixed_precision) != "no" or "mixed_precision" in settings.asked:
        name = f"mixed_precision={precision!r}"
        wanted["fp16.enabled"] = name, precision == "fp16"
        wanted["bf16.enabled"] = name, precision in ("bf16", "fp8")
    config.agree(wanted)

    defaults = {
        _PATHS["zero_stage"]: 2,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0 if config.get("gradient_clipping") == AUTO else 0.0,
        "fp16.enabled": False,
        "bf16.enabled": False,
        # Otherwise DeepSpeed takes few optimizers but its own.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    for path, value in defaults.items():
        config.default(path, value)
    config.fill(_PATHS["offload_optimizer_device"], "none")
    config.fill(_PATHS["offload_param_device"], "none")
    config.fill(_PATHS["zero3_save_16bit_model"], False)
    check(config)
    if config.get(_PATHS["offload_param_device"]) == "cpu" and config.stage < 3:
        # `accelerate config` asks for it at stage 2 as well.
        warnings.warn("offload_param_device has no effect below zero_stage 3.", stacklevel=1)
        config.set(_PATHS["offload_param_device"], "none")
    if precision == "no" and config.get("fp16.enabled"):
        precision = "fp16"
    elif precision == "no" and config.get("bf16.enabled"):
        precision = "bf16"
    steps = config.get("gradient_accumulation_steps")
    return config, replace(settings, mixed_precision=precision, gradient_accumulation_steps=steps)


def begin_all(
    plugins: Mapping[str, DeepSpeedPlugin], settings: Settings
) -> tuple[dict[str, Config], Settings]:
    """`begin` for each plugin. What one says of precision or accumulation holds for all."""
    begun = {name: begin(plugin, settings) for name, plugin in plugins.items()}
    if len(begun) == 1:
        [(name, (config, settings))] = begun.items()
        return {name: config}, settings
    for option in ("mixed_precision", "gradient_accumulation_steps"):
        said = {name: getattr(own, option) for name, (_, own) in begun.items()}
        said = {name: value for name, value in said.items() if value != getattr(settings, option)}
        if len(set(said.values())) > 1:
            raise ConfigError(f"The DeepSpeed plugins must agree on {option}, but have {said}.")
        for value in set(said.values()):
            settings = replace(settings, **{option: value})
    return {name: begin(plugin, settings)[0] for name, plugin in plugins.items()}, settings


def check(config: Config) -> None:
    kinds: dict[str, tuple[str, Callable[[Any], bool]]] = {
        _PATHS["zero_stage"]: ("0, 1, 2 or 3", lambda v: type(v) is int and 0 <= v <= 3),
        "gradient_accumulation_steps": ("1 or more", lambda v: type(v) is int and v > 0),
        "gradient_clipping": ("a number", lambda v: type(v) in (int, float) and v >= 0),
        "fp16.enabled": ("true or false", lambda v: type(v) is bool),
        "bf16.enabled": ("true or false", lambda v: type(v) is bool),
    }
    for path, (kind, is_valid) in kinds.items():
        if not is_valid(value := config.get(path)):
            raise ConfigError(f"In DeepSpeed's config, {path} is {value!r}. It must be {kind}.")
    for path in ("train_batch_size", "train_micro_batch_size_per_gpu"):
        if not config.is_open(path) and not (type(size := config.get(path)) is int and size > 0):
            raise ConfigError(f"In DeepSpeed's config, {path} is {size!r}. It must be 1 or more.")
    if config.get("fp16.enabled") and config.get("bf16.enabled"):
        raise ConfigError("DeepSpeed's config enables both fp16 and bf16. Keep one.")
    for path, advice in _UNSUPPORTED.items():
        if config.get(path):
            raise ConfigError(f"In DeepSpeed's config, {path} is not supported.{advice}")
    for section in config.on_nvme():
        name = section.partition(".")[2]
        if config.stage < 3:
            raise ConfigError(f"{name}_device='nvme' needs zero_stage=3. Or offload to 'cpu'.")
        if config.get(f"{section}.nvme_path") in (None, "", "none", AUTO):
            raise ConfigError(f"{name}_device='nvme' needs a folder: give {name}_nvme_path.")
        if config.get(f"{section}.pipeline_read") or config.get(f"{section}.pipeline_write"):
            raise ConfigError(f"{section}: pipeline_read and pipeline_write are not supported.")
    if config.stage < 2 and config.get("data_types.grad_accum_dtype") == "fp32":
        raise ConfigError("data_types.grad_accum_dtype is supported from zero_stage 2 on.")


def size_batches(config: Config, batch_size: int | None, ranks: int) -> None:
    """`batch_size` is that of each rank's loader, if one has been prepared."""
    micro, total = "train_micro_batch_size_per_gpu", "train_batch_size"
    steps = config.get("gradient_accumulation_steps")
    if batch_size is not None:
        config.agree({micro: ("the loader's batch size", batch_size)})
    config.default(micro, 1 if config.is_open(total) else config.get(total) // (steps * ranks))
    source = f"{ranks} ranks with {steps} batches of {config.get(micro)} each"
    config.agree({total: (source, config.get(micro) * steps * ranks)})


def size_buckets(config: Config, width: int | None) -> None:
    """`width` is a transformer's hidden size. Without one, DeepSpeed's defaults hold."""
    sizes = {
        "reduce_bucket_size": width and width**2,
        "stage3_prefetch_bucket_size": width and int(0.9 * width**2),
        "stage3_param_persistence_threshold": width and 10 * width,
    }
    for key, size in sizes.items():
        config.fill(f"{_ZERO}.{key}", size)
    for key in list(Config(config.values[_ZERO]).left_open()):
        config.values[_ZERO].pop(key, None)


def describe_training(config: Config, optimizer: Any, scheduler: Any) -> None:
    """Fill the JSON's optimizer and scheduler from their stand-ins."""
    is_dummy = isinstance(optimizer, DummyOptim)
    if is_dummy != ("optimizer" in config.values):
        raise ConfigError(
            "A DummyOptim stands for the optimizer in DeepSpeed's JSON, which has none. Add one "
            "there, or pass a real optimizer."
            if is_dummy
            else "There is an optimizer in DeepSpeed's JSON, and another in the code. Remove it "
            "from the JSON, or pass DummyOptim(model.parameters())."
        )
    has_maker = getattr(scheduler, "lr_scheduler_callable", None) is not None
    if "scheduler" not in config.values:
        if isinstance(scheduler, DummyScheduler) and not has_maker:
            raise ConfigError(
                "A DummyScheduler stands for the scheduler in DeepSpeed's JSON, which has none. "
                "Add one there, or give it an lr_scheduler_callable."
            )
    elif has_maker or not isinstance(scheduler, DummyScheduler | None):
        raise ConfigError(
            "There is a scheduler in DeepSpeed's JSON, and another in the code. Remove it from "
            "the JSON, or pass DummyScheduler(optimizer)."
        )
    given = {"betas": [0.9, 0.999], "eps": 1e-8}
    if is_dummy:
        given |= {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay, **optimizer.kwargs}
    for key, value in given.items():
        config.fill(f"optimizer.params.{key}", value)
    peak = config.get("optimizer.params.lr") if is_dummy else optimizer.param_groups[0]["lr"]
    given = {"warmup_min_lr": 0, "warmup_max_lr": peak}
    if isinstance(scheduler, DummyScheduler):
        given |= {key: getattr(scheduler, key) for key in ("total_num_steps", "warmup_num_steps")}
        given |= scheduler.kwargs
    for key, value in given.items():
        config.fill(f"scheduler.params.{key}", value)


def finish(config: Config) -> dict[str, Any]:
    """What DeepSpeed is given."""
    check(config)
    if left := list(config.left_open()):
        raise ConfigError(
            f'In DeepSpeed\'s config, {", ".join(left)} is "auto", and nothing says what it '
            "should be. Write a value there, or give it to DummyOptim or DummyScheduler."
        )
    final = config.copy()
    # Stage 0 computes the same, with no fewer bytes sent, and keeps its state another way.
    final.set(_PATHS["zero_stage"], max(1, config.stage))
    return final.values
