"""Cuts a stream's text into whole lines, as a terminal would leave them."""

import re
import time

# Moving the cursor or erasing would damage other ranks' lines. Colours (`m`) are kept.
_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BACKSPACES = re.compile("(\b+)")
_LONGEST = 1 << 26
"""A line is broken here, so that a stream with no newline cannot fill the kernel's memory."""
_UNFINISHED = re.compile(r"\x1b(\[[0-9?]*)?\Z")
_CONTROL = re.compile(r"(\x1b\[(?:\?25[lh]|\d{0,4}A|2K))")
_HIDE, _SHOW, _ERASE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"
_TALLEST = 50


class LineBuffer:
    """While the cursor is hidden, as rich hides it, lines are held back: they may be redrawn."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self._held: list[str] | None = None
        self._has_erased = False
        self._cut = ""
        """The start of a control sequence whose end has not arrived."""
        self.begun = 0.0
        """When the unfinished line was begun."""

    def feed(self, text: str) -> list[str]:
        """The lines that `text` makes final."""
        text, self._cut = self._cut + text, ""
        if "\x1b" not in text:
            return self._write(text)
        if cut := _UNFINISHED.search(text[-8:]):
            text, self._cut = text[: -len(cut[0])], cut[0]
        lines = []
        for index, part in enumerate(_CONTROL.split(text)):
            lines += self._control(part) if index % 2 else self._write(part)
        return lines

    def finish(self) -> list[str]:
        """The lines that are held or unfinished, as though they had ended."""
        line, lines = _settle(self._take()), self._release()
        return [*lines, line] if line.strip() else lines

    def peek(self, width: int) -> str:
        """The lines that are held, and the end of the unfinished one."""
        recent = "".join(piece[-8 * width :] for piece in self._pieces[-4 * width :])
        lines = [*(self._held or ()), _settle(recent)]
        return "\n".join(without_colour(line)[-width:].rstrip() for line in lines).rstrip()

    def _control(self, code: str) -> list[str]:
        if code == _HIDE:
            self._held = self._held or []
        elif code == _SHOW:
            lines, self._held = self._release(), None
            return lines
        elif self._held is not None:
            # Programs that go up first and then erase line by line start from an empty one.
            self._has_erased |= bool(self._take().strip("\r")) or code != _ERASE
            if code != _ERASE:
                del self._held[-int(code[2:-1] or 1) :]
        return []

    def _release(self, but: int = 0) -> list[str]:
        if not self._held or len(self._held) <= but:
            return []
        count = len(self._held) - but
        lines, self._held = self._held[:count], self._held[count:]
        return lines

    def _write(self, text: str) -> list[str]:
        above = []
        if self._has_erased and text.strip("\r"):
            self._has_erased, above = False, self._release()  # the redrawing starts below them
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = self._take() + lines[0]
        if rest:
            if not self._pieces and self._held is None:
                self.begun = time.monotonic()
            if "\r" in rest:
                whole = self._take() + rest
                rest = whole[whole.rstrip("\r").rfind("\r") + 1 :]
            self._pieces.append(rest)
            self._length += len(rest)
            if self._length > _LONGEST:
                lines.append(self._take())
        lines = [_settle(line) for line in lines]
        if self._held is None:
            return lines
        self._held += lines
        return above + self._release(but=_TALLEST)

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
