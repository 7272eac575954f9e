"""Sees which of the kernel's arrays and containers a launch has written into, in its own copies."""

from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from nbaccel._serialization import edits, fingerprints, memory
from nbaccel._serialization.fingerprints import Path, is_a

_CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray, torch.Tensor)
# They change as a side effect of use.
_TRAINING_OBJECTS = (
    *(torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer),
    *(torch.optim.lr_scheduler.LRScheduler, torch.utils.data.Dataset),
    *(torch.utils.data.DataLoader, torch.utils.data.Sampler),
)


def _is_container(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) or any(
        is_a(value, "pandas", name) for name in ("DataFrame", "Series")
    )


def may_hold_results(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _TRAINING_OBJECTS):
        return False
    if issubclass(kind, type):
        return bool(value.__module__ == "__main__") and not issubclass(value, _TRAINING_OBJECTS)
    is_own = kind.__module__ in ("__main__", "types", "argparse") and fingerprints.is_plain(value)
    return is_own or kind is tuple or _is_container(value)


class _Reader(fingerprints.Reader):
    def label(self, value: Any) -> Hashable:
        is_element = issubclass(type(value), np.generic) or is_a(
            value, "pandas.api.extensions", "ExtensionArray"
        )
        return None if is_element or may_hold_results(value) else "not read"

    def elements(self, value: Any) -> Hashable:
        return memory.unwritten_digest(value) or super().elements(value)


class Writes:
    def __init__(self, values: Mapping[str, Any]) -> None:
        reader = _Reader()
        self._before = {name: (value, reader.take(value)) for name, value in values.items()}

    def found(self) -> dict[str, list[Any]]:
        """For each variable that has been written into, the containers that were."""
        reader, found = _Reader(), dict[str, list[Any]]()
        for name, (value, before) in self._before.items():
            for path, action in fingerprints.differences(before, reader.take(value), False):
                place = path if action == "refill" else path[:-1]
                if _is_public(path) and _is_container(written := _container(value, place)):
                    found.setdefault(name, []).append(written)
        return found


def _is_public(path: Path) -> bool:
    return not any(way == "field" or (way == "attr" and key[0] == "_") for way, key in path)


def _container(value: Any, path: Path) -> Any:
    for step in path:
        if step[0] == "data" or is_a(value, "pandas", "DataFrame"):
            break
        value = edits.look_up(value, (step,))
    return value
