"""Turns `max_memory` into bytes for each device, or finds what the machine has free."""

from collections.abc import Mapping
from typing import Any

import torch

from nbaccel._bigmodel.placement import Place
from nbaccel._bigmodel.sizes import parse_size
from nbaccel._runtime import devices
from nbaccel._runtime.capacity import available_memory
from nbaccel.errors import ConfigError

MaxMemory = Mapping[Any, int | str]

_LEAST_SPARE = 256 << 20  # Threads and kernels need some memory, however small the model is.


def get_max_memory(max_memory: MaxMemory | None = None) -> dict[Place, int]:
    """The memory that a model may take on each device.

    Args:
        max_memory: Budgets to convert, as in `{0: "10GiB", "cpu": "30GiB"}`. By default, what is
            free on each device, less a margin.

    Returns:
        Bytes, by a GPU's index, `"cpu"` or `"disk"`.
    """
    if max_memory is None:
        return {where: size - _spare(size) for where, size in _free().items()}
    if not isinstance(max_memory, Mapping):
        raise ConfigError(
            f"max_memory is {max_memory!r}. It must give a size for each device, "
            "as in {0: '10GiB', 'cpu': '30GiB'}."
        )
    return {
        _place(key): parse_size(size, f"max_memory[{key!r}]") for key, size in max_memory.items()
    }


def _spare(free: int) -> int:
    return max(free // 10, min(free // 2, _LEAST_SPARE))


def _free() -> dict[Place, int]:
    found = devices.detect()
    if found.type == "mps":  # It has no memory of its own.
        return {0: available_memory()}
    module = torch.get_device_module(found.type)
    gpus: dict[Place, int] = {index: module.mem_get_info(index)[0] for index in found.indices}
    return gpus | {"cpu": available_memory()}


def _place(key: object) -> Place:
    text = str(key)
    if text in ("cpu", "disk"):
        return text
    index = "0" if text in ("cuda", "xpu", "npu", "mps") else text.rpartition(":")[2]
    if not index.isdecimal():
        raise ConfigError(f"max_memory has the key {key!r}. Use a GPU's index, 'cpu' or 'disk'.")
    return int(index)
