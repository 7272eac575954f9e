"""Keeps the ranks' imports in line with the kernel's."""

import sys

from nbaccel._serialization import inventory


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
