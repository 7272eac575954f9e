"""Keeps the ranks' imports in line with the kernel's."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

from nbaccel._serialization import inventory


class ReloadCounter:
    """Counts the times that the kernel has reloaded each of the user's modules."""

    def __init__(self, extensions: Collection[str]) -> None:
        self._extensions = extensions
        self._seen: dict[str, tuple[object, int, int]] = {}

    def now(self) -> dict[str, int]:
        # `%autoreload` may patch a module's functions without reloading it.
        follows_files = any(name.endswith("autoreload") for name in self._extensions)
        for name, file in inventory.take().own.items():
            spec, time = getattr(sys.modules.get(name), "__spec__", None), 0
            with suppress(OSError):
                time = os.stat(file).st_mtime_ns
            last_spec, last_time, count = self._seen.get(name, (spec, time, 0))
            is_new = spec is not last_spec or (follows_files and time != last_time)
            self._seen[name] = (spec, time, count + is_new)
        return {name: count for name, (_, _, count) in self._seen.items() if count}
