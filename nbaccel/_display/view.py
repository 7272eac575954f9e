"""Shows one launch or cell: takes the ranks' events, and draws them when they are due."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial

from nbaccel._display import surface
from nbaccel._display.lines import LineBuffer
from nbaccel._display.live import Live
from nbaccel._display.merge import Merger
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.record import Records
from nbaccel._display.reports import Ending, Metrics, Progress
from nbaccel._display.transcript import Anchor, Item, Labels, Line, Transcript
from nbaccel._runtime.events import ClearOutput, Display, Event, Note, Output
from nbaccel._runtime.topology import number_ranks

_HOLD_SECONDS = 0.5
"""How long one rank's output waits to see whether the others say the same."""
_WIDTH = 300


def _is_anchor(key: Hashable) -> bool:
    """Bars and text come by different lines, so text can overtake a bar on its way here."""
    return isinstance(key, tuple) and key[0] is Anchor


class View:
    """The output of `ranks`, for use from the cell's own thread.

    Args:
        show: The ranks whose text and displays appear. Bars and charts count every rank.
        prefix_template: torchrun's `log_line_prefix_template`, in place of `[rank 1] `.
        records: What these ranks have logged in earlier cells, to which this one's is added.
        is_replay: Whether the points are recorded elsewhere, and are only drawn here.
        on: Where to draw, in place of the cell or the terminal.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        *,
        show: Collection[int] | None = None,
        prefix_template: str | None = None,
        records: Records | None = None,
        is_replay: bool = False,
        on: surface.Surface | None = None,
    ) -> None:
        self._shown = sorted(rank for rank in ranks if show is None or rank in show)
        self._surface = on or surface.current()
        records = {} if records is None else records
        self._live = Live(self._surface, len(ranks), None if is_replay else records)
        self._labels = Labels(self._shown, prefix_template, self._others_differ)
        self._transcript = Transcript(self._surface, self._labels, self._live.cleared)
        self._merger: Merger[Item] = Merger(self._shown, self._transcript.add, _is_anchor)
        self._buffers: dict[tuple[int, str], LineBuffer] = defaultdict(LineBuffer)
        self._results: list[tuple[int, Display]] = []
        self._notes: set[str] = set()
        self._status: str | None = None
        self._writes = TokenBucket(per_second=10, burst=10)

    def handle(self, rank: int, event: Event) -> None:
        with self._surface.guarded():
            self._handle(rank, event)

    def _handle(self, rank: int, event: Event) -> None:
        match event:
            case Output():
                self._add_lines(
                    rank, event.stream, self._buffers[rank, event.stream].feed(event.text)
                )
            case Display(is_result=True):
                # A cell ends only with its slowest rank, so results can wait to be compared.
                self._results.append((rank, event))
            case Display():
                self._add_display(rank, event)
            case ClearOutput():
                self._add(rank, event, event)
            case Note(text) if text not in self._notes:
                self._notes.add(text)
                self.note(text)
            case Progress():
                if self._live.update_bar(rank, event):
                    self._anchor(rank, event.key, partial(self._live.place_bar, event.key))
            case Metrics():
                if self._live.update_charts(rank, event):
                    # Points wait in batches, so their place among the lines differs by rank.
                    # Matching the ranks' anchors would then split lines that all have printed.
                    self._anchor(rank, ("charts", rank), self._live.place_charts)

    def tick(self) -> None:
        """Draw what is due."""
        self._merger.release(time.monotonic() - _HOLD_SECONDS)
        if self._transcript.has_news and self._writes.take():
            self._live.settle_finished()
            self._transcript.draw()
        self._live.set_footer(self._footer())
        self._live.draw()

    def flush(self) -> None:
        """Draw everything now, unfinished lines included."""
        for (rank, stream), buffer in self._buffers.items():
            self._add_lines(rank, stream, buffer.finish())
        results, self._results = self._results, []
        for rank, result in sorted(results, key=lambda pair: pair[0]):
            self._add_display(rank, result)
        self._draw_all()

    def note(self, text: str) -> None:
        """Add a quiet, lasting message from nbaccel, after the output so far."""
        self._draw_all()
        self._surface.note(text)

    def status(self, text: str | None) -> None:
        """Show a quiet line in place of the last one; `None` removes it."""
        if text and not self._status and not self._surface.can_redraw:
            self.note(text)
        self._status = text

    def bypassed(self) -> None:
        """Say that the cell may have output that did not come through this view."""
        self._surface.appended += 1

    def close(self, failed: bool = False, interrupted: bool = False) -> None:
        """Draw the final state. Bars that are still open are marked with how the cell ended."""
        self._status = None
        ending: Ending | None = "interrupted" if interrupted else "failed" if failed else None
        try:
            with self._surface.guarded():
                self._live.stop(ending)
            self.flush()
        finally:
            self._transcript.close()

    def leave(self) -> None:
        """Stop drawing what goes on unwatched. Its bars stay as they are."""
        self._status = None
        try:
            self.flush()
        finally:
            self._transcript.close()

    def _draw_all(self) -> None:
        self._merger.release()
        self._live.settle_finished()
        self._transcript.draw(everything=True)
        self._live.set_footer(self._footer())
        self._live.draw(everything=True)

    def _add_lines(self, rank: int, stream: str, lines: list[str]) -> None:
        for text in lines:
            line = Line(stream, text)
            self._add(rank, line, line)

    def _add_display(self, rank: int, display: Display) -> None:
        # Ids are left out, since `display_id=True` draws a different one in each rank.
        self._add(rank, (display.update, repr(display.data)), display)

    def _anchor(self, rank: int, name: Hashable, place: Callable[[], None]) -> None:
        if rank in self._shown:
            self._add(rank, (Anchor, name), Anchor(place))
        else:
            self._transcript.add((rank,), name, Anchor(place))

    def _add(self, rank: int, key: Hashable, item: Item) -> None:
        if rank in self._shown and not self._labels.is_echo(rank, key):
            self._merger.add(rank, key, item, time.monotonic())

    def _others_differ(self) -> bool:
        return any(
            isinstance(item, Line) or (isinstance(item, Display) and not item.update)
            for item in self._merger.unmatched(self._shown[0])
        )

    def _footer(self) -> list[str]:
        """The lines that come and go: a flood's end, unfinished lines and the status."""
        begun_by = time.monotonic() - _HOLD_SECONDS
        unfinished = defaultdict(list)
        for (rank, _), buffer in sorted(self._buffers.items()):
            if rank in self._shown and buffer.begun < begun_by:
                unfinished[buffer.peek(_WIDTH)].append(rank)
        unfinished.pop("", None)
        lines = self._transcript.flood_status()
        for text, ranks in unfinished.items():
            label = f"[{number_ranks(ranks)}] " if len(unfinished) > 1 else ""
            lines += [label + line for line in text.split("\n")]
        return [*lines, self._status] if self._status else lines
