"""Turns logged tensors into numbers without making the training loop wait for its device."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class Reading:
    """The arguments of one `log` call, whose tensors may still be on their way to the CPU."""

    def __init__(self, values: Mapping[str, Any], step: Any) -> None:
        self._copies: list[torch.cuda.Event] = []
        self._due = 0.0
        self._waits = False
        self._values, self._step = self._capture(values), self._capture(step)

    def is_ready(self) -> bool:
        if not self._waits:
            return True
        return time.monotonic() >= self._due and all(copy.query() for copy in self._copies)

    def read(self) -> tuple[dict[str, Any], Any]:
        """The values and the step. This waits for the device unless `is_ready()`."""
        if not self._waits:
            return self._values, self._step
        for copy in self._copies:
            if not copy.query():
                copy.synchronize()
        return _to_numbers(self._values), _to_numbers(self._step)

    def _capture(self, value: Any) -> Any:
        if isinstance(value, float | int | None) and not isinstance(value, np.generic):
            return value
        if isinstance(value, Mapping):
            return {key: self._capture(inner) for key, inner in value.items()}
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return value.item() if value.is_cpu else self._start_copy(value.detach())
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            return value.item()
        return value

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._waits = True
        if tensor.is_cuda:
            copy = tensor.to("cpu", non_blocking=True)
            self._copies.append(torch.cuda.current_stream(tensor.device).record_event())
            return copy
        # Other devices cannot say when a value is there, so a second's values are read together.
        self._due = math.floor(time.monotonic()) + 2
        return tensor.clone()


def _to_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_numbers(inner) for key, inner in value.items()}
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
