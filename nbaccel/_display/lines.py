"""Cuts a stream's text into whole lines, as a terminal would leave them."""

import re
import time

# Moving the cursor or erasing would damage other ranks' lines. Colours (`m`) are kept.
_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BACKSPACES = re.compile("(\b+)")
_LONGEST = 1 << 26
"""A line is broken here, so that a stream with no newline cannot fill the kernel's memory."""


class LineBuffer:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self.begun = 0.0
        """When the unfinished line was begun."""

    def feed(self, text: str) -> list[str]:
        """The lines that `text` completes."""
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = self._take() + lines[0]
        if rest:
            if not self._pieces:
                self.begun = time.monotonic()
            if "\r" in rest:
                whole = self._take() + rest
                rest = whole[whole.rstrip("\r").rfind("\r") + 1 :]
            self._pieces.append(rest)
            self._length += len(rest)
            if self._length > _LONGEST:
                lines.append(self._take())
        return [_settle(line) for line in lines]

    def finish(self) -> list[str]:
        """The unfinished line, if there is one, as though it had ended."""
        line = _settle(self._take())
        return [line] if line.strip() else []

    def peek(self, width: int) -> str:
        """The end of the unfinished line."""
        recent = "".join(piece[-4 * width :] for piece in self._pieces[-4 * width :])
        return _settle(recent)[-width:]

    def _take(self) -> str:
        text = "".join(self._pieces)
        self._pieces, self._length = [], 0
        return text


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def _settle(line: str) -> str:
    if "\r" in line:
        line = line.rstrip("\r").rpartition("\r")[2]
    if "\x1b" in line:
        line = _CURSOR.sub("", line)
    if "\b" in line:
        parts, line = _BACKSPACES.split(line), ""
        for part in parts:
            line = line[: -len(part)] if part.startswith("\b") else line + part
    return line
