"""Runs a function as soon as a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Watcher:
    """A hook may import nbaccel's modules, so it waits while one of those is half imported."""

    def __init__(self) -> None:
        self.hooks: dict[str, Callable[[ModuleType], None]] = {}
        self._running, self._due = 0, list[str]()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks and not name.startswith("nbaccel."):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_call(module: ModuleType) -> None:
            self._running += 1
            try:
                run(module)
            finally:
                self._running -= 1
            self._due += [name] * (name in self.hooks)
            while self._due and not self._running:
                due = self._due.pop()
                self.hooks[due](sys.modules[due])

        spec.loader.exec_module = run_and_call  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.hooks[name] = hook
    if name in sys.modules:
        hook(sys.modules[name])
