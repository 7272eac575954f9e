"""Spreads or offloads a model that already has its weights."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from nbaccel._bigmodel import heap
from nbaccel._bigmodel.installing import Folder, Installer, backing_of
from nbaccel._bigmodel.layout import Device, DeviceMap, lay_out
from nbaccel._bigmodel.matching import require_values
from nbaccel._bigmodel.routing import route
from nbaccel._bigmodel.weights import Weight, list_weights
from nbaccel._runtime import devices
from nbaccel.errors import ConfigError


def dispatch_model(
    model: nn.Module,
    device_map: DeviceMap,
    main_device: Device | None = None,
    state_dict: Mapping[str, Tensor] | None = None,
    offload_dir: Folder | None = None,
    offload_index: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    skip_keys: str | list[str] | None = None,
    preload_module_classes: Collection[str] | None = None,
    force_hooks: bool = False,
) -> nn.Module:
    """Move `model`'s weights to the places in `device_map`, ready to run.

    Example:
        >>> dispatch_model(model, {"encoder": 0, "decoder": 1})

    Args:
        model: It may have been dispatched before.
        device_map: A GPU, `"cpu"` or `"disk"` for each module or weight, by name.
        main_device: Where offloaded weights run. By default the map's first GPU, or else the CPU.
        state_dict: Values to use in place of the model's own, which may then be empty.
        offload_dir: For weights that go to the disk and are not there yet.
        offload_index: Not supported: `load_checkpoint_and_dispatch` reads a checkpoint in place.
        offload_buffers: Offload buffers along with parameters.
        skip_keys: Keys of inputs and outputs that are not moved between devices.
        preload_module_classes: Has no effect: a weight is fetched wherever it is used.
        force_hooks: Move inputs to the model even if it lies on one device.

    Returns:
        `model`, which is changed in place.
    """
    if offload_index:
        raise ConfigError(
            "offload_index is not supported. load_checkpoint_and_dispatch offloads weights to the "
            "checkpoint's own files."
        )
    weights = list_weights(model)
    targets = lay_out(model, weights, device_map, main_device, offload_buffers)
    given = _given(weights, state_dict or {})
    require_values(model, [weight for weight in weights if weight not in given])
    installer = Installer(model, targets, offload_dir)
    for weight in weights:
        backing = backing_of(given.get(weight, weight.tensor))
        if backing is None or not backing.on_disk:
            installer.require_folder(weight, "it is only in memory", "offload_dir")
    for weight in weights:
        installer.install_tensor(weight, given.get(weight, weight.tensor))
    installer.finish()
    heap.trim()
    route(model, targets, skip_keys, force_hooks)
    vars(model)["hf_device_map"] = dict(device_map)
    return model


def cpu_offload(
    model: nn.Module,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: Collection[str] | None = None,
) -> nn.Module:
    """Keep a model's weights on the CPU, and bring each block to a device while it runs.

    Args:
        model: It is changed in place.
        execution_device: Where the blocks run. By default the device that the model is on.
        offload_buffers: Offload buffers along with parameters.
        state_dict: Values to use in place of the model's own, which may then be empty.
        preload_module_classes: Has no effect: a weight is fetched wherever it is used.

    Returns:
        `model`, ready to run.
    """
    device = _own_device(model) if execution_device is None else execution_device
    return dispatch_model(model, {"": "cpu"}, device, state_dict, offload_buffers=offload_buffers)


def disk_offload(
    model: nn.Module,
    offload_dir: Folder,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: Collection[str] | None = None,
) -> nn.Module:
    """Keep a model's weights on the disk, and bring each block to a device while it runs.

    Args:
        model: It is changed in place.
        offload_dir: The folder for the weights' files, which are removed once nothing needs them.
        execution_device: Where the blocks run. By default the device that the model is on.
        offload_buffers: Offload buffers along with parameters.
        preload_module_classes: Has no effect: a weight is fetched wherever it is used.

    Returns:
        `model`, ready to run.
    """
    device = _own_device(model) if execution_device is None else execution_device
    return dispatch_model(
        model, {"": "disk"}, device, offload_dir=offload_dir, offload_buffers=offload_buffers
    )


def _own_device(model: nn.Module) -> Device:
    held = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return next(held, devices.detect().for_rank(0))


def _given(weights: list[Weight], state: Mapping[str, Tensor]) -> dict[Weight, Tensor]:
    given = {
        weight: state[name]
        for weight in weights
        for name in weight.names
        if name in state and not state[name].is_meta
    }
    for weight, value in given.items():
        if value.shape != weight.tensor.shape:
            raise ConfigError(
                f"{weight.name} is {tuple(value.shape)} in state_dict and "
                f"{tuple(weight.tensor.shape)} in the model."
            )
    return given
