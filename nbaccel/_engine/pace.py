"""Decides how many steps a prepared scheduler takes for one call of its `step`."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nbaccel._data import loops
from nbaccel._data.loops import Loop
from nbaccel._data.warn import warn
from nbaccel._engine.accumulation import Accumulation
from nbaccel._engine.optimizer import PreparedOptimizer

_ONCE_A_CALL = "pass step_scheduler_with_optimizer=False to Accelerator, or do not prepare it."
_NOW_AND_THEN = (
    "scheduler.step() is called only now and then in a loader's loop, where each call advances it "
    "{} times, once for each rank. If each should advance it once, as at the end of an epoch, "
    + _ONCE_A_CALL
)
_ONLY_CALL = (
    "scheduler.step() was called once in a loader's loop that then went no further, and was taken "
    "to follow each update. If it is meant for each epoch, "
    + _ONCE_A_CALL
    + " If not, call it inside accumulate()."
)
_IN_A_THREAD = (
    "Another thread reads a prepared loader, so scheduler.step() cannot see its loop, and advances "
    "once for each update where it would advance {} times. Read the loader in this thread, or pass "
    "step_scheduler_once_per_update=True and count the schedule in the prepared loader's batches."
)


class _CallPattern(enum.Enum):
    """Where a scheduler has been called so far."""

    UNKNOWN = enum.auto()
    FOLLOWS = enum.auto()
    """In a loop, after each update."""
    NOW_AND_THEN = enum.auto()
    """In a loop, after several."""
    EPOCHS = enum.auto()
    """After a loop."""


@dataclass(eq=False)
class Pace:
    """A scheduler follows updates if it is called in a loop and sits none of them out.

    A loop that `break` has left seems to run on while a bar or a variable holds it. So a call that
    has sat out updates advances once, and the rest is made up if the loop gives another batch.
    """

    find_optimizer: Callable[[], PreparedOptimizer | None]
    accumulation: Accumulation
    per_update: int | None
    """How many steps for an update in a loader's loop; `None`: one at each call."""
    _updates: int = 0
    """How many the optimizer had made at the last call. The next two are as of then too."""
    _training_calls: int = 0
    _trained: dict[Loop, int] = field(default_factory=dict)
    _pattern: _CallPattern = _CallPattern.UNKNOWN
    _only_calls: int = 0
    """How many loops in a row were left straight after their first call."""
    _has_followed: bool = False
    """Whether it has followed two updates of one loop, which no per-epoch scheduler does."""

    def steps(self, make_up: Callable[[int], None]) -> int:
        """For this call. `make_up` may be called later with more."""
        if self.per_update is None:
            return 1
        here, optimizer = loops.here(), self.find_optimizer()
        fed = optimizer.last_loops if optimizer and optimizer.calls else here.running[-1:]
        updates = (made := optimizer.updates_made if optimizer else 0) - self._updates
        has_trained, trained = here.training_calls != self._training_calls, self._trained
        self._updates, self._training_calls = made, here.training_calls
        self._trained = {loop: loop.trained.batches for loop in here.running}

        is_inside = self.accumulation.is_accumulating
        is_waiting = not self.accumulation.sync_gradients
        is_skipped = optimizer is not None and optimizer.step_was_skipped
        paced = 0 if is_waiting or is_skipped else self.per_update
        batches = max((loop.trained.batches - trained.get(loop, 0) for loop in fed), default=0)
        has_sat_out = updates > 1 or (batches > 1 and is_waiting and not is_inside)
        is_in_loop = bool(fed) and all(loop.running for loop in fed)
        if is_inside and here.current:
            self._note(_CallPattern.NOW_AND_THEN if has_sat_out else _CallPattern.FOLLOWS, batches)
            return paced
        if self._pattern is _CallPattern.FOLLOWS and not has_sat_out:
            if has_trained or here.current:
                # Even in no loop: behind a prefetcher, or as `itertools.cycle` replays a pass.
                self._has_followed |= has_trained and bool(fed) and trained.keys() >= set(fed)
                self._doubt_first_call([loop for loop in fed if loop not in trained], paced)
                return paced
        elif is_in_loop and has_sat_out and self._pattern is _CallPattern.NOW_AND_THEN:
            self._note(_CallPattern.NOW_AND_THEN, batches)
            return self.per_update
        elif is_in_loop and (
            has_sat_out or (self._pattern is _CallPattern.EPOCHS and not is_waiting)
        ):
            pattern = _CallPattern.NOW_AND_THEN if has_sat_out else _CallPattern.FOLLOWS
            self._if_it_goes_on(fed, pattern, partial(make_up, self.per_update - 1))
            return 1
        elif is_in_loop:
            self._pattern = _CallPattern.FOLLOWS
            self._doubt_first_call(fed, paced)
            return paced
        elif fed:
            self._note(_CallPattern.EPOCHS)
        elif here.elsewhere and updates == 1 and self.per_update > 1:
            warn(_IN_A_THREAD.format(self.per_update))
        return min(paced, 1) if is_inside else int(bool(fed) or not is_skipped)

    def _note(self, pattern: _CallPattern, batches: int = 0) -> None:
        if (
            pattern is self._pattern is _CallPattern.NOW_AND_THEN
            and batches > 1
            and self.per_update != 1
        ):
            warn(_NOW_AND_THEN.format(self.per_update))
        if pattern is _CallPattern.EPOCHS and self._only_calls:
            warn(_ONLY_CALL)
        self._pattern, self._only_calls = pattern, 0

    def _if_it_goes_on(
        self, fed: list[Loop], pattern: _CallPattern, make_up: Callable[[], None]
    ) -> None:
        """Take this call for an epoch's, unless the loops of `fed` give another batch."""

        def look() -> None:
            for loop in fed:
                loop.afterwards.pop(self, None)
            if all(loop.running for loop in fed):
                self._pattern = pattern
                make_up()

        self._note(_CallPattern.EPOCHS)
        if not any(loop.at_end for loop in fed):
            for loop in fed:
                loop.afterwards[self] = look

    def _doubt_first_call(self, begun: list[Loop], paced: int) -> None:
        """One loop that ends after it is no sign of much, as in a trial run. Two in a row are."""

        def look() -> None:
            for loop in begun:
                loop.afterwards.pop(self, None)
            is_only = any(not (loop.running or loop.is_exhausted) for loop in begun)
            self._only_calls = self._only_calls + 1 if is_only else 0
            if self._only_calls > 1:
                warn(_ONLY_CALL)

        if not begun or paced == 1 or self._has_followed:
            self._only_calls = 0
            return
        for loop in begun:
            loop.afterwards[self] = look
