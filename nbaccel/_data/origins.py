"""Works out which batches of which loop a gathered value comes from, by its number of rows."""

from functools import partial
from typing import NamedTuple

from nbaccel._data.loops import Loop, Loops
from nbaccel._data.warn import warn

_WAS_THE_OUTER = (
    "gather_for_metrics() took a value for one of an inner loop that had been left early, so it "
    "may have removed the wrong padding. Say which loader it comes from, with `loader=`."
)


class Layout(NamedTuple):
    """The batches that one rank's value covers."""

    steps: list[tuple[int | None, int]]
    """The size and the padding of each."""
    interleaved: bool = False

    @property
    def size(self) -> int | None:
        sizes = [size for size, _ in self.steps if size is not None]
        return sum(sizes) if len(sizes) == len(self.steps) else None


class Span(NamedTuple):
    """The latest batches of a loop."""

    loop: Loop
    batches: int

    def layout(self) -> Layout:
        steps = self.loop.steps[len(self.loop.steps) - self.batches :]
        return Layout([step[:2] for step in steps], self.loop.interleaved)

    def fits(self, rows: int | None) -> bool:
        if rows is None or (self.batches == len(self.loop.steps) > 1 and rows != self.loop.rows):
            return False
        size = self.layout().size
        return size == rows or (size is None and self.batches == 1)


class Verdict(NamedTuple):
    """What one rank makes of one value."""

    layout: Layout | None
    has_rival: bool
    """Whether other batches, with other padding, fit as well."""
    is_near_padding: bool
    """Whether padding may be in it, if it cannot be trimmed."""


class Origins:
    """What the values of one call may come from: any loop here, or only those of `loader`."""

    def __init__(self, here: Loops, loader: object | None = None) -> None:
        elsewhere = [here.elsewhere] if here.elsewhere else []
        is_latest = here.elsewhere_time == here.time
        ended = here.ended + elsewhere if is_latest else elsewhere + here.ended
        running, ended = (
            [loop for loop in reversed(loops) if loader in (None, loop.loader)]
            for loops in (here.running, ended)
        )
        self.loop = top = running[0] if running else None
        """The loop that the call is in."""
        self._is_named, self._outer = loader is not None, running[1:]
        self._likely: list[Span] = []
        self._possible: list[Span] = []
        # One whose batches have just been gathered together has probably been left by `break`.
        is_done = top is not None and top.collected_at == len(top.steps) and not self._is_named
        before = (
            [loop for loop in ended if loop.at_end and loop.gathered.first][:1] if is_done else []
        )
        if top is not None:
            self._add_running(top, is_done)
            ended = [e for e in ended if e.ended >= top.time or e in elsewhere or self._is_named]
        for loop in ended:
            self._add_ended(loop, is_latest=loop is ended[0])
        latest = [top, *(s.loop for s in self._likely if s.loop.running)] if top else ended[:1]
        padded = [loop for loop in ended if _is_padded(loop) and not (top and self._is_named)]
        # Behind a prefetcher, a loop's last batches are worked on after it has ended.
        self._late = [
            loop
            for loop in (padded if top else [each for each in padded if each in latest])
            if loop.gathered.first > 1
            or (loop in elsewhere and (loop.gathered.first or not loop.was_gathered))
            or not (loop.was_gathered or top is None or top.was_gathered)
        ]
        self._is_near_padding = bool(self._late) or any(map(_is_padded, latest + before))
        self._used: list[Span] = []

    def _add_running(self, top: Loop, is_done: bool) -> None:
        self._likely.extend([] if is_done else [Span(top, 1)])
        self._possible.append(_not_yet_gathered(top))
        if self._is_named:
            self._possible.append(Span(top, len(top.steps)))
        for loop in self._outer:
            # Under `zip`, both gave a batch for this step. A loop around `top` did not.
            is_beside = loop.time > top.previous_time and loop.gathered.latest != len(loop.steps)
            (self._likely if is_beside else self._possible).append(Span(loop, 1))

    def _add_ended(self, loop: Loop, is_latest: bool) -> None:
        whole, top = Span(loop, len(loop.steps)), self.loop
        if not (is_latest or loop.at_end or self._is_named):
            return
        if loop.gathered.first:
            self._possible.append(whole)
            if loop.gathered.first == 1 < len(loop.steps) - loop.gathered.latest:
                self._possible.append(Span(loop, len(loop.steps) - loop.gathered.latest))
        elif loop.was_gathered and not is_latest:
            self._possible.append(whole)
        elif is_latest and loop.at_end and not (top and (top.was_gathered or self._is_named)):
            self._likely.insert(0, whole)
        else:
            self._likely.append(whole)

    def judge(self, rows: int | None) -> Verdict:
        likely = [span for span in self._likely if span.fits(rows)]
        span = likely[0] if likely else next((s for s in self._possible if s.fits(rows)), None)
        if span is None:
            return Verdict(None, False, self._is_near_padding)
        self._used.append(span)
        layout = span.layout()
        rivals = [] if self._is_named else likely[1:]
        late = (Span(loop, 1) for loop in self._late if loop is not span.loop)
        rivals += [each for each in late if each.fits(rows)]
        has_rival = any(rival.layout() != layout for rival in rivals)
        return Verdict(layout, has_rival, self._is_near_padding or _is_padded(span.loop))

    def record(self) -> None:
        """Note what was gathered, which tells later calls what they are not about."""
        if self.loop is not None and not self._used:
            self.loop.was_gathered = True
        for span in set(self._used):
            span.loop.was_gathered = True
            if span.loop.running:
                span.loop.gathered.note(len(span.loop.steps))
                span.loop.collected_at = len(span.loop.steps) if span.batches > 1 else 0
            if span.loop is self.loop:
                self._watch_outer_loops(span)

    def _watch_outer_loops(self, inner: Span) -> None:
        """An inner loop that a bar holds after `break` looks like one that is running."""
        for loop in self._outer:
            mine, theirs = inner.layout(), Span(loop, 1).layout()
            is_due = loop.gathered.batches == loop.gathered.latest == len(loop.steps) - 1 > 0
            if is_due and mine != theirs and mine.size == theirs.size:
                check = partial(_check_outer, loop, len(loop.steps), inner.loop)
                loop.afterwards[Origins] = check


def _check_outer(outer: Loop, batch: int, inner: Loop) -> None:
    if outer.gathered.latest != batch and inner.running and inner.began > outer.previous_time:
        warn(_WAS_THE_OUTER)


def _not_yet_gathered(loop: Loop) -> Span:
    uses, batches = loop.gathered, len(loop.steps)
    return Span(loop, batches - (uses.previous if uses.latest == batches else uses.latest))


def _is_padded(loop: Loop) -> bool:
    return bool(loop.steps and loop.steps[-1].padding)
