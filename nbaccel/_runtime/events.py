"""What a rank tells the notebook, and the sink through which it does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    """Something to show. Events travel by plain `pickle`, so they hold only built-in types."""


@dataclass(frozen=True)
class Output(Event):
    """Text from a rank's file descriptor, cut anywhere."""

    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class Display(Event):
    """`display`, `update_display`, or the value of a cell's last expression."""

    data: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False
    is_result: bool = False


@dataclass(frozen=True)
class ClearOutput(Event):
    """`clear_output`."""

    wait: bool = False


@dataclass(frozen=True)
class Note(Event):
    """A message from nbaccel itself. However many ranks send it, a cell shows it once."""

    text: str


Sink = Callable[[Event], None]

_sink: Sink | None = None


def install_sink(sink: Sink | None) -> None:
    """Send this process's events to `sink`, which may be called from any thread."""
    global _sink
    _sink = sink


def has_sink() -> bool:
    """Whether anything listens: false alone in the kernel, under torchrun and in loader workers."""
    return _sink is not None


def emit(event: Event) -> None:
    if _sink is not None:
        _sink(event)
