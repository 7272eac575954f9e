"""Loads a checkpoint into a model one tensor at a time, straight to where each belongs."""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import nn

from nbaccel._bigmodel import heap, offload_storage, quantizing
from nbaccel._bigmodel.budgets import MaxMemory
from nbaccel._bigmodel.installing import Folder, Installer, is_composite
from nbaccel._bigmodel.layout import CPU, Device, DeviceMap, Target, lay_out
from nbaccel._bigmodel.mapping import get_balanced_memory, infer_auto_device_map
from nbaccel._bigmodel.matching import match
from nbaccel._bigmodel.quantizing import Quantization
from nbaccel._bigmodel.reader import Checkpoint
from nbaccel._bigmodel.routing import route
from nbaccel._bigmodel.weights import DType, Weight, choose_dtypes, list_weights
from nbaccel._display.bar import tqdm
from nbaccel.errors import ConfigError

_POLICIES = ("auto", "balanced", "balanced_low_0", "sequential")


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: Folder,
    device_map: DeviceMap | Device | None = None,
    max_memory: MaxMemory | None = None,
    no_split_module_classes: Collection[str] | None = None,
    offload_folder: Folder | None = None,
    offload_buffers: bool = False,
    dtype: DType | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: str | list[str] | None = None,
    preload_module_classes: Collection[str] | None = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
    *,
    quantization: Quantization | None = None,
) -> nn.Module:
    """Load `checkpoint` into `model` across GPUs, the CPU and the disk, ready to run.

    Example:
        >>> with init_empty_weights():
        ...     model = AutoModelForCausalLM.from_config(config)
        >>> model = load_checkpoint_and_dispatch(model, "checkpoint/", device_map="auto")

    Args:
        model: Usually built under `init_empty_weights`. It is changed in place, and returned.
        checkpoint: A safetensors, `.bin` or `.pth` file, an index of shards, or a folder.
        device_map: `"auto"` or `"balanced"` (evenly over the GPUs), `"balanced_low_0"` (sparing
            the first), `"sequential"` (filling each in turn), one device, or a dict of places.
        max_memory: The budget of each device, as in `{0: "10GiB", "cpu": "30GiB"}`.
        no_split_module_classes: Names of classes to keep on one device.
        offload_folder: For weights on the disk that cannot be read from the checkpoint itself.
        offload_buffers: Offload buffers along with parameters.
        dtype: The type of floating-point weights. By default, the one that the model has.
        offload_state_dict: Has no effect: no state dict is ever held.
        skip_keys: Keys of inputs and outputs that are not moved between devices.
        preload_module_classes: Has no effect: a weight is fetched wherever it is used.
        force_hooks: Move inputs to the model even if it lies on one device.
        strict: Raise, instead of warning, if the checkpoint has weights that the model lacks.
        full_state_dict: Must be true.
        broadcast_from_rank0: Must be false: each process reads the checkpoint itself.
        quantization: Store linear layers as `"int8"` or `"int4"`. It needs torchao.

    Returns:
        `model`. Its `hf_device_map` says where the weights went, if a `device_map` was given.
    """
    if _load_into_shards(model, checkpoint, strict, device_map, dtype, quantization):
        return model
    _require_plain_loading(full_state_dict, broadcast_from_rank0)
    opened, classes = Checkpoint(checkpoint), no_split_module_classes
    if device_map in _POLICIES:
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            max_memory = get_balanced_memory(
                model, max_memory, classes, dtype, low_zero=low_zero, quantization=quantization
            )
        device_map = infer_auto_device_map(
            model,
            max_memory,
            classes,
            dtype,
            offload_buffers=offload_buffers,
            quantization=quantization,
        )
    elif device_map is not None and not isinstance(device_map, Mapping):
        device_map = {"": _one_place(device_map)}
    weights = list_weights(model, classes)
    targets = _targets(model, weights, device_map, offload_buffers)
    dtypes = choose_dtypes(model, weights, dtype)
    _load(model, opened, targets, dtypes, offload_folder, quantization, strict)
    if device_map is not None:
        route(model, targets, skip_keys, force_hooks)
        vars(model)["hf_device_map"] = dict(device_map)
    return model


def load_checkpoint_in_model(
    model: nn.Module,
    checkpoint: Folder,
    device_map: DeviceMap | None = None,
    offload_folder: Folder | None = None,
    dtype: DType | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: Collection[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
    *,
    quantization: Quantization | None = None,
) -> None:
    """Load `checkpoint` into `model`. To run it on several devices, call `dispatch_model` next.

    Args:
        model: It is changed in place, and its weights may be empty.
        checkpoint: A safetensors, `.bin` or `.pth` file, an index of shards, or a folder.
        device_map: A GPU, `"cpu"` or `"disk"` for each module or weight, by name. Without it
            weights stay where they are, and empty ones go to the CPU.
        offload_folder: For weights on the disk that cannot be read from the checkpoint itself.
        dtype: The type of floating-point weights. By default, the one that the model has.
        offload_state_dict: Has no effect: no state dict is ever held.
        offload_buffers: Offload buffers along with parameters.
        keep_in_fp32_modules: Names of modules that get fp32 in place of `dtype`.
        offload_8bit_bnb: Has no effect.
        strict: Raise, instead of warning, if the checkpoint has weights that the model lacks.
        full_state_dict: Must be true.
        broadcast_from_rank0: Must be false: each process reads the checkpoint itself.
        quantization: Store linear layers as `"int8"` or `"int4"`. It needs torchao.
    """
    if _load_into_shards(model, checkpoint, strict, device_map, dtype, quantization):
        return
    _require_plain_loading(full_state_dict, broadcast_from_rank0)
    opened, weights = Checkpoint(checkpoint), list_weights(model)
    targets = _targets(model, weights, device_map, offload_buffers)
    dtypes = choose_dtypes(model, weights, dtype, keep_in_fp32=keep_in_fp32_modules or ())
    _load(model, opened, targets, dtypes, offload_folder, quantization, strict)


def _load_into_shards(model: nn.Module, checkpoint: Folder, strict: bool, *options: object) -> bool:
    """Whether FSDP or DeepSpeed has prepared `model`, and so has loaded it in its own way."""
    if (load := vars(model).get("_nbaccel_load")) is None:
        return False
    if any(option is not None for option in options):
        raise ConfigError("A sharded model takes no device_map, dtype or quantization.")
    load(checkpoint, strict)
    return True


def _load(
    model: nn.Module,
    checkpoint: Checkpoint,
    targets: dict[Weight, Target],
    dtypes: dict[Weight, torch.dtype],
    folder: Folder | None,
    quantization: Quantization | None,
    strict: bool,
) -> None:
    weights = list(targets)
    if composite := next((weight for weight in weights if is_composite(weight.tensor)), None):
        raise ConfigError(
            f"{composite.name} is already sharded or quantised. Load the checkpoint into a newly "
            "built model, and prepare it afterwards."
        )
    sources = match(model, weights, checkpoint, strict=strict)
    quantizers = {}
    if quantization:
        for weight, matrix in quantizing.choose(model, weights, quantization).items():
            device, dtype = targets[weight].device, dtypes[weight]
            quantizers[weight] = quantizing.quantizer(matrix, quantization, device, dtype)
    installer = Installer(model, targets, folder)
    loaded = set(sources.values())
    unloaded = [weight for weight in weights if weight not in loaded]
    for weight in unloaded:
        installer.require_folder(weight, "the checkpoint lacks it", "offload_folder")
    for key, weight in sources.items():
        if weight in quantizers:
            installer.require_folder(weight, "it is quantised", "offload_folder")
        elif not (shard := checkpoint.shard(key)).lazy:
            installer.require_folder(weight, f"{shard.path} cannot be mapped", "offload_folder")

    total = sum(checkpoint[key].nbytes for key in sources)
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        for key, weight in sources.items():
            shard = checkpoint.shard(key)
            if weight in quantizers:
                installer.install_tensor(weight, quantizers[weight](weight, checkpoint.tensor(key)))
            elif shard.lazy and targets[weight].offload == "disk":
                installer.install(
                    weight, offload_storage.in_checkpoint(shard, key), dtypes[weight], copy=True
                )
            else:
                source = offload_storage.BackingStore(partial(checkpoint.tensor, key))
                installer.install(weight, source, dtypes[weight], copy=True)
            if checkpoint[key].nbytes >= heap.LARGE:
                heap.trim()
            bar.update(checkpoint[key].nbytes)
    for weight in unloaded:
        installer.install_tensor(weight, weight.tensor)
    installer.finish()


def _targets(
    model: nn.Module, weights: list[Weight], device_map: DeviceMap | None, offload_buffers: bool
) -> dict[Weight, Target]:
    if device_map is None:
        device_map = vars(model).get("hf_device_map")
    if device_map is None:
        return {w: Target(CPU if w.tensor.is_meta else w.tensor.device) for w in weights}
    return lay_out(model, weights, device_map, offload_buffers=offload_buffers)


def _one_place(where: Device) -> Device:
    if isinstance(where, str) and where != "disk":
        try:
            torch.device(where)
        except RuntimeError:
            raise ConfigError(
                f"device_map is {where!r}. It must be one of {', '.join(map(repr, _POLICIES))}, "
                "a device, or a dict from names to places."
            ) from None
    return where


def _require_plain_loading(full_state_dict: bool, broadcast_from_rank0: bool) -> None:
    if not full_state_dict or broadcast_from_rank0:
        raise ConfigError(
            "full_state_dict=False and broadcast_from_rank0=True are not supported. Load a whole "
            "checkpoint in each process, or resume a sharded run with accelerator.load_state."
        )
