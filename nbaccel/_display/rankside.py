"""Prepares a rank so that its progress bars reach the notebook as events."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from nbaccel._display import bar, fastprogress_bars, outlet

_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "tqdm.std": bar.patch_standard,
    "tqdm.notebook": bar.patch_notebook,
    "fastprogress.fastprogress": fastprogress_bars.patch,
}


class _ImportHook:
    """An import hook that patches a bar library's module once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_patch(module: ModuleType) -> None:
            run(module)
            _PATCHES[name](module)

        spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Call once the event sink is in place, and before any of the user's code is loaded."""
    if any(isinstance(finder, _ImportHook) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _ImportHook())
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


def catch_up(rank: int) -> None:
    """Call now and then from a side thread, while no other thread can send.

    Reports are rationed, so a rank that stalls would seem to have stopped earlier than it did.
    """
    outlet.send_overdue(rank)


def flush() -> None:
    """Call at the end of each call or cell, also a failed one, before its result is sent."""
    outlet.end_call()
