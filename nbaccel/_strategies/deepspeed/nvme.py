"""Reaches the weights and optimizer state that ZeRO-3 keeps in files.

The files hold raw values. Mapped, they can be read and written like tensors, and take no memory.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbaccel._strategies.deepspeed.config import Config
from nbaccel.errors import ConfigError


def own_folders(config: Config) -> list[tempfile.TemporaryDirectory[str]]:
    """Give `config` new folders inside its own, which last as long as the returned objects.

    DeepSpeed names its files alike for every model and every job, and empties the folder first.
    """
    folders = []
    for section in config.on_nvme():
        root = os.path.expanduser(config.get(f"{section}.nvme_path"))
        try:
            os.makedirs(root, exist_ok=True)
            folders.append(
                tempfile.TemporaryDirectory(prefix="nbaccel-", dir=os.path.abspath(root))
            )
        except OSError as error:
            raise ConfigError(f"{section}.nvme_path cannot be written to: {error}.") from None
        config.set(f"{section}.nvme_path", folders[-1].name)
    return folders


def _mapped(path: str, size: int, dtype: torch.dtype) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=dtype, device="cpu")


def partitions_of(parameter: Any) -> list[Tensor]:
    """Each copy of this rank's part of a weight: that in memory, and that in a file."""
    part, swapper = parameter.ds_tensor, parameter.nvme_swapper
    if swapper is None or part.final_location != "nvme":
        return [part]
    swapper.synchronize_writes()
    swapper.synchronize_reads()
    stored = _mapped(swapper.get_path(parameter, must_exist=True), part.ds_numel, swapper.dtype)
    return [part, stored] if part.status.name == "AVAILABLE" else [stored]


class SwappedState:
    """The fp32 weights and the moments of `zero`, DeepSpeed's optimizer, wherever they are."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        swapper = getattr(zero, "optimizer_swapper", None)
        self._groups: dict[str, Any] = swapper.swap_params_info if swapper else {}

    def values(self, flat: Tensor) -> Tensor:
        """`flat` itself, unless it is an empty shell for a file."""
        for group in () if flat.numel() else self._groups.values():
            for each in group.tensors:
                if each.compute_tensor is flat:
                    return _mapped(each.swap_path, group.numel(), group.dtype())
        return flat

    def forget_moments(self) -> None:
        for group in self._groups.values():
            group.tensors, group.has_state_tensors = group.tensors[:1], False

    @contextmanager
    def in_memory(self, flat: Tensor) -> Iterator[None]:
        """Moments that `flat` gains in the block go to files, as they do at the first step."""
        if not any(group.tensors[0].compute_tensor is flat for group in self._groups.values()):
            yield
            return
        number = [id(each) for each in self._zero.fp32_partitioned_groups_flat].index(id(flat))
        self._zero._optimizer_states_and_gradient_swap_in(number)
        try:
            yield
        finally:
            self._zero._optimizer_states_and_gradient_swap_out(number)
