"""A rank's IPython shell, whose displays become events."""

import sys
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbaccel._runtime import events

_WIDGET = "application/vnd.jupyter.widget-view+json"


class _Publisher(DisplayPublisher):
    def publish(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        source: Any = None,
        *,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **_: Any,
    ) -> None:
        display_id = (transient or {}).get("display_id")
        events.emit(events.Display(_portable(data), _portable(metadata or {}), display_id, update))

    def clear_output(self, wait: bool = False) -> None:
        events.emit(events.ClearOutput(wait))


def _portable(value: Any) -> Any:
    """Built-in types only. A widget's view is dropped: the front end cannot reach its model."""
    if isinstance(value, dict):
        return {str(key): _portable(item) for key, item in value.items() if key != _WIDGET}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    kinds: tuple[Any, ...] = (bool, int, float, bytes)
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else str.__str__(str(value))


class RankShell(InteractiveShell):
    """Gives a rank `display`, magics and inline figures, without making it look interactive."""

    def init_prompts(self) -> None:
        """Leave `sys.ps1` unset: Lightning refuses DDP where it finds one."""

    def init_virtualenv(self) -> None:
        """The search path is the kernel's."""

    def init_sys_modules(self) -> None:
        """`__main__` is the worker's to set."""

    def enable_gui(self, gui: Any = None) -> None:
        """Inline figures need no event loop."""

    def ask_exit(self) -> None:
        sys.exit()

    def atexit_operations(self) -> None:
        """There is no history to save."""

    def show_result(self, value: Any) -> None:
        """Show the value of a cell's last expression."""
        data, metadata = self.display_formatter.format(value)  # type: ignore[union-attr]
        if data:
            events.emit(events.Display(_portable(data), _portable(metadata), is_result=True))


def create(module: ModuleType) -> RankShell:
    """A shell on `module`. The first of a process is the one that `get_ipython()` gives."""
    config = Config({"HistoryManager": {"enabled": False}})
    options = {
        "config": config,
        "user_module": module,
        "display_pub_class": _Publisher,
        "display_page": True,
    }
    shell: RankShell = (RankShell if RankShell.initialized() else RankShell.instance)(**options)
    assert shell.display_formatter is not None
    shell.display_formatter.active_types = shell.display_formatter.format_types
    return shell
