"""Guesses which `accumulate` block is an epoch's last, and warns when it turns out wrong."""

from typing import NamedTuple

from nbaccel._data import loops
from nbaccel._data.loops import Loop
from nbaccel._data.warn import warn

_REMEDY = (
    " Say which block is an epoch's last, with `accumulate(model, last_batch=...)`, or let updates "
    "run on across epochs with `GradientAccumulationPlugin(sync_with_dataloader=False)`."
)
_MORE_BLOCKS = "accumulate() ended an update at a loader's last batch, which then had more blocks."
_READ_AHEAD = (
    "accumulate() ended an epoch's last update too early: the loader's last batch had been read "
    "ahead, as by a prefetcher."
)
_OTHER_LOADER = (
    "accumulate() cut an update short at one loader's last batch, and the loop went on with "
    "another's."
)
_LEFT_OPEN = (
    "A loop over a loader has ended, and accumulate() did not see that coming, so the gradients of "
    "its last blocks have not been applied."
)
_IN_A_THREAD = "accumulate() cannot see the last batch of a loader that another thread reads."


class _Blocks(NamedTuple):
    """How many blocks a loop's batches have had."""

    batch: int
    present: int = 1
    fewest: int | None = None

    @property
    def usual(self) -> int:
        return self.fewest or 1

    def after_block(self, batch: int) -> "_Blocks":
        if batch == self.batch:
            return self._replace(present=self.present + 1)
        return _Blocks(batch, 1, min(self.present, self.fewest or self.present))


class _End(NamedTuple):
    """A block that was taken for the last of a loop."""

    loop: Loop
    batch: int
    beside: set[object]
    """The other loaders that fed it."""
    cut_short: bool


class EpochEnds:
    """An epoch is a pass over the loader that is drawn from first in each step.

    Loaders that `zip` opened with that one end it too. Others may start again at any time. A batch
    that is cut into pieces is expected to have as many blocks as those before it.
    """

    def __init__(self) -> None:
        self._time = loops.here().time
        self._seniority: list[object] = []
        """Loaders, in the order in which they first fed a block."""
        self._regulars: set[object] = set()
        """Those that have fed twice in a pass or in a row, unlike one that was looked at."""
        self._have_fed: set[Loop] = set()
        self._feeding: list[Loop] = []
        self._blocks: dict[Loop, _Blocks] = {}
        self._blocks_before = self._blocks
        self._end: _End | None = None
        self._should_stop: dict[Loop, int] = {}
        """Loops that would show the last end to be none by going on from these batches."""
        self._passed: list[Loop] = []
        """Loops whose last batch the latest block had, without ending its window."""

    def ends_now(self, is_full: bool, steps: int) -> bool:
        """Count a block, whose window of `steps` may be full anyway. Is it an epoch's last?"""
        here = loops.here()
        new, self._time = here.since(self._time), here.time
        self._find_feeding(here, new)
        self._blocks_before, self._blocks = self._blocks, {}
        for loop in here.running:
            before, batch = self._blocks_before.get(loop), len(loop.steps)
            self._blocks[loop] = before.after_block(batch) if before else _Blocks(batch)
        self._check(here, new, steps)
        at_end = [loop for loop in self._deciding() if loop.at_end]
        ending = next((e for e in at_end if self._blocks[e].present == self._blocks[e].usual), None)
        if ending is not None:
            beside = {loop.loader for loop in self._feeding if loop is not ending}
            self._end = _End(ending, len(ending.steps), beside, not is_full)
            if not is_full:
                self._should_stop = {
                    o: len(o.steps) for o in here.running if self._leads(o, ending)
                }
        elif not is_full and (passed := [loop for loop in self._feeding if loop.at_end]):
            self._passed = passed
            self._feeding[0].afterwards[self] = self._check_passed
        return ending is not None

    @property
    def blocks_left(self) -> int | None:
        """In the epoch, counting the present one, if that can be told."""
        left = (
            loop.remaining * self._blocks[loop].usual - self._blocks[loop].present + 1
            for loop in self._deciding()
            if loop.remaining
        )
        return min((count for count in left if count > 0), default=None)

    def undo(self) -> None:
        """The latest block does not count."""
        self._blocks = self._blocks_before
        self.forget()

    def forget(self) -> None:
        """There is no guess left to check."""
        self._end, self._should_stop, self._passed = None, {}, []

    def _find_feeding(self, here: loops.Loops, new: list[Loop]) -> None:
        earlier = [loop for loop in self._feeding if loop in here.running]
        before = {loop.loader for loop in self._feeding}
        self._regulars.update(e.loader for e in new if e.loader in before or e in self._have_fed)
        self._have_fed = {loop for loop in here.running if loop in self._have_fed or loop in new}
        feeding = new or earlier or [e for e in here.running[-1:] if not e.was_gathered]
        known = self._seniority if earlier else []
        self._seniority = known + [loop.loader for loop in feeding if loop.loader not in known]
        self._feeding = sorted(feeding, key=self._precedence)

    def _precedence(self, loop: Loop) -> tuple[bool, bool, int]:
        is_new = loop.loader not in self._regulars
        return is_new, is_new and loop.at_end, self._seniority.index(loop.loader)

    def _deciding(self) -> list[Loop]:
        feeding = self._feeding
        return feeding[:1] + [loop for loop in feeding[1:] if _are_zipped(feeding[0], loop)]

    def _leads(self, other: Loop, ending: Loop) -> bool:
        """Whether `other` may be the loop that really counts."""
        if other is ending or other.at_end or other.loader not in self._seniority:
            return False
        is_senior = self._precedence(other) < self._precedence(ending)
        return _are_zipped(other, ending) or (is_senior and other.time > ending.began)

    def _check(self, here: loops.Loops, new: list[Loop], steps: int) -> None:
        end, self._end, self._passed = self._end, None, []
        if end and end.cut_short and end.loop.running and len(end.loop.steps) == end.batch:
            warn(_MORE_BLOCKS + _REMEDY)
        elif end and end.loop.is_exhausted and end.loop.trained.first > 1 and steps > 1:
            if all(loop.loader in end.beside for loop in new):
                warn(_READ_AHEAD + _REMEDY)
        elif any(len(e.steps) > self._should_stop.get(e, len(e.steps)) for e in self._feeding):
            self._should_stop = {}
            warn(_OTHER_LOADER + _REMEDY)
        elif here.elsewhere and not new and (here.elsewhere.length or 1) % steps:
            warn(_IN_A_THREAD + _REMEDY)

    def _check_passed(self) -> None:
        if not self._passed:
            return
        leader = self._feeding[0]
        if leader.running:  # `zip` takes a batch from it before it finds another's end.
            leader.afterwards[self] = self._check_passed
        elif any(e.is_exhausted or len(e.steps) == len(leader.steps) for e in self._passed):
            warn(_LEFT_OPEN + _REMEDY)


def _are_zipped(one: Loop, other: Loop) -> bool:
    """`zip` opens its loaders in turn, and only then draws from them in the same order."""
    first, second = sorted((one, other), key=lambda loop: loop.began)
    return first.opened < second.opened < first.began
