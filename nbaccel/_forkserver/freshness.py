"""Tells whether the fork server's imports would have gone the same way in the kernel as it is now.

It imports nothing heavy, since it has to watch torch being imported.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nbaccel._runtime import sources

# Read by native code as it loads, where we cannot watch.
_NATIVE = (
    *("LD_", "DYLD_", "MALLOC_", "PYTHON", "OMP_", "GOMP_", "KMP_AFFINITY", "MKL_", "OPENBLAS_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_"),
)


class Freshness:
    """What the imports so far have depended on."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._accepted: dict[str, set[str | None]] = defaultdict(set)
        self._packages = _package_times()

    @contextmanager
    def watch(self) -> Iterator[set[str]]:
        """Note the variables that are read in this block, and give their names."""
        names: set[str] = set()
        listed: dict[int, str] = {}
        accepted, plain = self._accepted, type(os.environ)

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __iter__(self) -> Iterator[str]:
                # Copying the whole environment is no interest in any one variable.
                for name in super().__iter__():
                    yield listed.setdefault(id(name), name)

            def __getitem__(self, name: str) -> Any:
                if id(name) not in listed and name not in names:
                    names.add(name)
                    accepted[name].add(plain.get(self, name))
                return super().__getitem__(name)

        os.environ.__class__ = Watched
        try:
            yield names
        finally:
            os.environ.__class__ = plain
            # An import that sets a variable may or may not have run in the kernel as well.
            for name in names:
                accepted[name].add(os.environ.get(name))

    def holds_for(self, environment: Mapping[str, str]) -> bool:
        native = (name for name in {*environment, *self._at_start} if name.startswith(_NATIVE))
        return (
            all(environment.get(name) in values for name, values in self._accepted.items())
            and all(
                environment.get(name) == self._at_start.get(name)
                for name in native
                if name not in self._accepted
            )
            and _package_times() == self._packages
        )


def _package_times() -> dict[str, int]:
    """Installing or removing a package changes the time of its folder's parent."""
    times = {}
    for folder in sources.package_folders():
        with suppress(OSError):
            times[folder] = os.stat(folder).st_mtime_ns
    return times
