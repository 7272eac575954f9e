"""Adds the ranks' names to what Tab offers in a `%%distributed` cell."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from nbaccel.magics._session import Session
from nbaccel.magics._tasks.cells import Complete

_DOTTED_NAME = re.compile(r"(?<![\w.])[^\W\d][\w.]*$")
_TYPES = "_jupyter_types_experimental"


def install(shell: Any, session: Callable[[], Session | None]) -> None:
    """IPython's own hooks see one line, and only the kernel knows how the cell begins."""
    if (kernel := getattr(shell, "kernel", None)) is None:
        return
    plain = kernel.do_complete

    def do_complete(code: str, cursor_pos: int | None) -> Any:
        reply, running = plain(code, cursor_pos), session()
        if running is None or not code.lstrip().startswith("%%distributed"):
            return reply
        if not inspect.isawaitable(reply):
            return _extend(reply, code[:cursor_pos], running)

        async def later() -> dict[str, Any]:
            return _extend(await reply, code[:cursor_pos], running)

        return later()

    kernel.do_complete = do_complete


def _extend(reply: dict[str, Any], before: str, session: Session) -> dict[str, Any]:
    if not (typed := _DOTTED_NAME.search(before.rpartition("\n")[2])):
        return reply
    answers = session.group.ask_quietly(Complete(typed[0]), 0.5)
    names = sorted({name for each in answers.values() for name in each})
    if not names:
        return reply
    word = len(before) - len(typed[0].rpartition(".")[2])
    start = min(reply["cursor_start"], word) if reply["matches"] else word
    own = [before[start : reply["cursor_start"]] + match for match in reply["matches"]]
    matches = list(dict.fromkeys([*(before[start:word] + name for name in names), *own]))
    kinds = {each["text"]: each for each in reply.get("metadata", {}).get(_TYPES, ())}
    place = {"start": start, "end": len(before)}
    types = [{"type": "instance", **kinds.get(each, {}), **place, "text": each} for each in matches]
    return {
        **reply,
        "matches": matches,
        "cursor_start": start,
        "cursor_end": len(before),
        "metadata": {_TYPES: types},
    }
