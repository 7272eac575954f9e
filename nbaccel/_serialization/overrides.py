"""Collects what has been changed in the user's own modules, which ranks import afresh."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from nbaccel._display import surface
from nbaccel._serialization import edits, imports
from nbaccel._serialization.fingerprints import Path, Reader

Place = tuple[str, Path]
"""A module's name, and the way from it to a part."""


@dataclass(frozen=True)
class Overrides:
    values: Mapping[Place, bytes | None]
    """Pickled, or `None` for a part that was removed."""
    unsure: Mapping[str, Mapping[Path, str]]
    """By module, the settings that may have been assigned before nbaccel could see it."""


_REMOVED = object()
_mentioned: set[Place] = set()


def capture() -> Overrides:
    """Only what differs from the import: the rest must come from the file, which may be newer."""
    values: dict[Place, bytes | None] = {}
    unsure, reader = {}, Reader()
    for name, imported in list(imports.own_modules().items()):
        own = _pickled_changes(name, imported, reader)
        values.update({(name, path): data for path, data in own.items()})
        if imported.unsure and imported.file_time == imports.file_time(imported.module):
            unsure[name] = {
                path: text
                for path, text in imported.unsure.items()
                if not any(path[:depth] in own for depth in range(len(path) + 1))
            }
    return Overrides(values, unsure)


def _pickled_changes(
    name: str, imported: imports.Imported, reader: Reader
) -> dict[Path, bytes | None]:
    changed = {
        path: _REMOVED if action == "remove" else edits.look_up(imported.module, path)
        for path, action in imported.changes(reader)
    }
    private = {p for p in changed if any(way == "attr" and key[0] == "_" for way, key in p)}
    # A module that has loaded a model or opened a connection must do all of that in each rank.
    if not all(changed[path] is _REMOVED or is_plain_data(changed[path]) for path in private):
        changed = {path: value for path, value in changed.items() if path not in private}
    pickled: dict[Path, bytes | None] = {}
    for path, value in changed.items():
        try:
            _Pickler(file := io.BytesIO()).dump(None if value is _REMOVED else value)
            pickled[path] = None if value is _REMOVED else file.getvalue()
        except Exception as error:
            if (name, path) not in _mentioned:
                _mentioned.add((name, path))
                surface.current().note(
                    f"`{edits.spell(name, path)}` has changed since `{name}` was imported, but "
                    f"cannot be pickled ({error}). The ranks have what the import gives."
                )
    return pickled


def inside(
    values: Mapping[Place, bytes | None], module: str, name: str
) -> dict[Place, bytes | None]:
    """Those of `values` that change the module's attribute `name`, or a part of it."""
    return {at: data for at, data in values.items() if (at[0], at[1][0][1]) == (module, name)}


def is_plain_data(value: Any, depth: int = 10) -> bool:
    if type(value) in (dict, list, tuple, set) and depth:
        parts = [*value, *value.values()] if type(value) is dict else value
        return all(is_plain_data(part, depth - 1) for part in parts)
    return bool(imports.show(value))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not (value.is_cpu or value.is_meta):
            return _on_own_device, (value.detach().cpu(), value.device.type, value.requires_grad)
        return super().reducer_override(value)


def _on_own_device(data: torch.Tensor, device_type: str, requires_grad: bool) -> torch.Tensor:
    return data.to(device_type).requires_grad_(requires_grad)
