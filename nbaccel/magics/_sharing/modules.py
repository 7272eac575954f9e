"""Keeps the ranks' imports in line with the kernel's, or says where they are not."""

import sys
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

from nbaccel._serialization import imports, inventory, overrides


class Reloads:
    """Sees which of the user's modules the kernel reloads."""

    def __init__(self) -> None:
        self._specs: dict[str, object] = {}
        self.take()

    def take(self) -> frozenset[str]:
        """Those since the last call."""
        before = self._specs
        self._specs = {
            n: getattr(sys.modules.get(n), "__spec__", None) for n in inventory.take().own
        }
        return frozenset(name for name, spec in before.items() if self._specs[name] is not spec)


class Settings:
    """Says, once, when a kernel's cell uses `config.LR` and the ranks have another value."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str]] = set()
        self.compared: set[tuple[str, str]] = set()
        """Those that the ranks have been asked about since their last cell."""

    def used(
        self, values: Iterable[Any], attributes: Collection[str]
    ) -> dict[tuple[str, str], Any]:
        """The plain `attributes` of the user's modules among `values`, if no file is newer."""
        addresses = {id(value) for value in values if issubclass(type(value), ModuleType)}
        known = self._told | self.compared
        found = {
            (module, name): value
            for module, each in (imports.own_modules().items() if addresses and attributes else ())
            if id(each.module) in addresses and each.file_time == imports.file_time(each.module)
            for name, value in vars(each.module).items()
            if name in attributes and name[0] != "_" and (module, name) not in known
            if overrides.is_plain_data(value)
        }
        self.compared.update(found)
        return found

    def notes(self, answers: Iterable[Mapping[tuple[str, str], object]]) -> Iterable[str]:
        """From the answers to `CompareSettings`. A change that has yet to be sent is no news."""
        differing = {place: had for answer in answers for place, had in answer.items()}
        now = overrides.capture().values if differing else {}
        for (module, name), had in sorted(differing.items()):
            if had == overrides.inside(now, module, name):
                self._told.add((module, name))
                yield (
                    f"This cell used the kernel's `{module}.{name}`, and the ranks have another "
                    "value. Theirs holds there until the kernel gives it new content. To read or "
                    "reset theirs, use a %%distributed cell."
                )
