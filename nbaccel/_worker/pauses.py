"""Pauses a rank between two updates, at the same update as the others, with no collective call."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbaccel._protocol.messages import Paused, Promised


@dataclass
class _Pause:
    number: int
    update: float = 0
    """The one that this rank will not pass."""
    is_agreed: bool = False
    has_begun: bool = False


class Pauses:
    """For the thread that makes it. The side thread calls `restart`, `hold`, `agree` and `end`.

    Args:
        serve: Takes tasks until the pause has ended.
    """

    def __init__(self, send: Callable[[object], None], serve: Callable[[], None]) -> None:
        self._send, self._serve, self._thread = send, serve, threading.get_ident()
        self._changed = threading.Condition()
        self._updates = 0
        self._pause: _Pause | None = None
        self.is_paused = False

    def count_updates(self) -> None:
        register_optimizer_step_post_hook(self._after_step)

    def restart(self) -> None:
        """For a new cell: an earlier one may have left the ranks with different counts."""
        self._updates, self._pause = 0, None

    def hold(self, number: int) -> None:
        with self._changed:
            # In this order, an update that the count misses is sure to see the pause.
            self._pause = pause = _Pause(number)
            pause.update = update = self._updates + 1
        self._send(Promised(number, update))

    def agree(self, update: int) -> None:
        with self._changed:
            if self._pause is not None:
                self._pause.update, self._pause.is_agreed = update, True
            self._changed.notify()

    def end(self) -> bool:
        """Returns whether the rank had begun to take tasks."""
        with self._changed:
            pause, self._pause = self._pause, None
            self._changed.notify()
        return pause is not None and pause.has_begun

    def _after_step(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or self.is_paused or threading.get_ident() != self._thread:
            return
        self._updates += 1
        if (pause := self._pause) is None:
            return
        with self._changed:
            self._changed.wait_for(
                lambda: self._pause is not pause or pause.is_agreed or self._updates < pause.update
            )
            if self._updates != pause.update:
                return
        if (step := _outermost_step()) is None:
            self._begin(pause)
        else:
            _on_return(step, lambda: self._begin(pause))

    def _begin(self, pause: _Pause) -> None:
        with self._changed:
            if self._pause is not pause:
                return
            pause.has_begun = self.is_paused = True
        try:
            self._send(Paused(pause.number))
            self._serve()
        finally:
            self.is_paused = False


def _outermost_step() -> FrameType | None:
    """A loss scaler, ZeRO or another wrapper has more to do after its inner optimizer's step."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "step":
            kinds = type(frame.f_locals.get("self")).__mro__
            is_deepspeed = any(kind.__module__.startswith("deepspeed.") for kind in kinds)
            if is_deepspeed or Optimizer in kinds or torch.amp.GradScaler in kinds:
                found = frame
        frame = frame.f_back
    return found


def _on_return(frame: FrameType, action: Callable[[], None]) -> None:
    profiler = sys.getprofile()

    def after_step(current: FrameType, event: str, _: object) -> None:
        if event == "return" and current is frame:
            sys.setprofile(profiler)
            action()

    if profiler is None or callable(profiler):
        sys.setprofile(after_step)
    else:  # One that is written in C could not be put back.
        action()
