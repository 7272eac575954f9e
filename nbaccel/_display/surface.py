"""The two places to draw: a notebook's cell and a terminal."""

import logging
import os
import re
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from nbaccel._display.markup import quiet
from nbaccel._runtime import sources
from nbaccel._runtime.events import Display

_log = logging.getLogger("nbaccel.display")
_SURROGATE = re.compile("[\\ud800-\\udfff]")


@dataclass(frozen=True)
class Rendering:
    """What a slot holds, for front ends that draw HTML and for those that do not."""

    html: str = ""
    text: str = ""


class Surface(ABC):
    """Output that is appended, and named slots whose content can be replaced."""

    is_notebook = False
    can_redraw = True
    appended = 0
    """Grows with each new output, so a slot's owner can tell whether it is still the last."""

    _has_reported_failure = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in drawing is said once, and is no reason to end the training."""
        try:
            yield
        except Exception as error:
            _log.debug("drawing failed", exc_info=True)
            if not self._has_reported_failure:
                self._has_reported_failure = True
                with suppress(Exception):
                    self.note(f"Some output could not be drawn: {type(error).__name__}: {error}")

    def write(self, stream: str, text: str) -> None:
        file = sys.stderr if stream == "stderr" else sys.stdout
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "replace").decode(encoding))
        # The two streams are buffered apart, and would otherwise lose their order.
        file.flush()
        self.appended += 1

    @abstractmethod
    def show(self, display: Display) -> None: ...

    @abstractmethod
    def note(self, text: str) -> None: ...

    @abstractmethod
    def clear(self, wait: bool) -> None: ...

    @abstractmethod
    def draw(self, slot: str, rendering: Rendering) -> None:
        """Fill `slot`, which is placed at the end when it is first drawn."""

    @abstractmethod
    def settle(self, slot: str) -> None:
        """Keep what `slot` holds for good."""


class Notebook(Surface):
    """Slots are displays with an id: unlike widgets, they keep their state in a saved file."""

    is_notebook = True

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._drawn: dict[str, Rendering] = {}

    def show(self, display: Display) -> None:
        transient = {"display_id": display.display_id} if display.display_id else None
        with self.guarded():
            self._publisher.publish(
                encodable(dict(display.data)),
                encodable(dict(display.metadata)),
                transient=encodable(transient),
                update=display.update,
            )
        self.appended += not display.update

    def note(self, text: str) -> None:
        self.show(Display({"text/html": quiet(text), "text/plain": text}))

    def clear(self, wait: bool) -> None:
        self._publisher.clear_output(wait=wait)
        self._drawn.clear()

    def draw(self, slot: str, rendering: Rendering) -> None:
        if rendering != self._drawn.get(slot, Rendering()):
            data = (
                {"text/html": rendering.html, "text/plain": rendering.text}
                if rendering.html
                else {}
            )
            self.show(Display(data, display_id=slot, update=slot in self._drawn))
            self._drawn[slot] = rendering

    def settle(self, slot: str) -> None:
        """A display stays as it is, and can still be mended if a late rank reports."""


class Terminal(Surface):
    """Slots are lines of stderr below the rest. In a file or pipe they are written now and then."""

    _LOG_SECONDS = 30.0

    def __init__(self) -> None:
        self.can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._slots: dict[str, str] = {}
        self._height = 0
        self._logged = time.monotonic()

    def write(self, stream: str, text: str) -> None:
        self._paint([])
        super().write(stream, text)
        self._repaint()

    def show(self, display: Display) -> None:
        if text := display.data.get("text/plain"):
            self.write("stdout", f"{text}\n")

    def note(self, text: str) -> None:
        self.write("stderr", f"{text}\n")

    def clear(self, wait: bool) -> None:
        """A terminal's scrollback is not ours to erase."""

    def draw(self, slot: str, rendering: Rendering) -> None:
        self._slots[slot] = rendering.text
        self._repaint()
        if not self.can_redraw and time.monotonic() - self._logged > self._LOG_SECONDS:
            self._logged = time.monotonic()
            for text in filter(None, self._slots.values()):
                self.note(text)

    def settle(self, slot: str) -> None:
        if text := self._slots.pop(slot, ""):
            self.note(text)

    def _repaint(self) -> None:
        self._paint([line for text in self._slots.values() for line in text.splitlines()])

    def _paint(self, lines: list[str]) -> None:
        if self.can_redraw and (lines or self._height):
            # A line that wrapped or scrolled away could not be erased.
            columns, rows = shutil.get_terminal_size()
            lines = [line[: columns - 1] for line in lines[1 - rows :]]
            erase = "\r" + "\x1b[A" * (self._height - 1) + "\x1b[J"
            sys.stderr.write(erase + "\n".join(lines))
            sys.stderr.flush()
            self._height = len(lines)


class Text(Terminal):
    """Keeps the lines, and draws nothing."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def write(self, stream: str, text: str) -> None:
        self.parts.append(text)

    def draw(self, slot: str, rendering: Rendering) -> None:
        """Bars and charts are no text."""

    def settle(self, slot: str) -> None:
        """Nothing was drawn."""


def encodable(value: Any) -> Any:
    """`value` without lone surrogates, which UTF-8 cannot carry to the front end."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value


def kernel_shell() -> Any:
    """The IPython shell, if this process is a notebook's kernel."""
    shell = sources.ipython_shell()
    return shell if getattr(shell, "kernel", None) is not None else None


def current() -> Surface:
    shell = kernel_shell()
    return Terminal() if shell is None else Notebook(shell)


def new_slot() -> str:
    return f"nbaccel-{os.urandom(8).hex()}"
