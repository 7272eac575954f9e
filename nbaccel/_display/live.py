"""The outputs that are redrawn in place (bars, charts and the footer), and whose turn it is."""

import os
import time
from collections.abc import Callable
from functools import partial

from nbaccel._display import bar_markup
from nbaccel._display.chart import Charts
from nbaccel._display.markup import quiet
from nbaccel._display.progress import GroupBar
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.record import Records
from nbaccel._display.reports import BarKey, Ending, Metrics, Progress
from nbaccel._display.surface import Rendering, Surface, new_slot

_MOST_BARS = 20
# Where the ranks fill every core, drawing holds them all up, so it gets a hundredth of the time.
_REST_FACTOR = 100
_LONGEST_REST = 0.5


class _Panel:
    """Bars that share a slot: nested ones, and a run of them with no output between."""

    def __init__(self) -> None:
        self.slot = new_slot()
        self.bars: list[GroupBar] = []
        self.omitted = 0
        self.position = -1

    @property
    def is_running(self) -> bool:
        return any(bar.is_running for bar in self.bars)


class Live:
    def __init__(self, surface: Surface, ranks: int, records: Records | None) -> None:
        self._surface = surface
        self._bars: dict[BarKey, GroupBar] = {}
        self._charts = Charts(records)
        self._panel: _Panel | None = None
        self._panel_of: dict[BarKey, _Panel] = {}
        self._chart_slot = ""
        self._footer: list[str] = []
        self._footer_slot = ""
        self._footer_position = -1
        # Oldest first, so that each slot gets its turn however often the others change.
        self._stale: dict[str, Callable[[], None]] = {}
        self._frames = TokenBucket(per_second=8, burst=4)
        self._is_crowded = ranks >= (os.cpu_count() or 1)
        self._rests_until = 0.0
        self._new_panels = TokenBucket(per_second=2, burst=30)
        self._clock_drawn = time.monotonic()

    def update_bar(self, rank: int, report: Progress) -> bool:
        """Take `report`. Returns whether the bar is new to `rank`."""
        self._bar_changed(report.key)
        return self._bars.setdefault(report.key, GroupBar(report.key)).update(rank, report)

    def update_charts(self, rank: int, metrics: Metrics) -> bool:
        """Take `metrics`. Returns whether they are the first from `rank`."""
        self._charts_changed()
        return self._charts.update(rank, metrics)

    def stop(self, ending: Ending | None) -> None:
        for key, bar in self._bars.items():
            if bar.is_running:
                bar.stop(ending)
                self._bar_changed(key)
        self._charts_changed()
        for warning in self._charts.close():
            self._surface.note(warning)

    def place_bar(self, key: BarKey) -> None:
        bar = self._bars.get(key)
        if bar is None or key in self._panel_of:
            return
        if bar.is_gone:
            del self._bars[key]
            return
        panel = self._panel
        is_new = panel is None or (
            not panel.is_running
            and panel.position != self._surface.appended
            and (not self._surface.is_notebook or self._new_panels.take())
        )
        if is_new or panel is None:
            panel = self._panel = _Panel()
        panel.bars.append(bar)
        self._panel_of[key] = panel
        self._bar_changed(key)
        if is_new:
            self._draw_stale(panel.slot)
            panel.position = self._surface.appended

    def place_charts(self) -> None:
        if self._surface.is_notebook and not self._chart_slot:
            self._chart_slot = new_slot()
            self._charts_changed()
            self._draw_stale(self._chart_slot)

    def set_footer(self, lines: list[str]) -> None:
        if lines != self._footer:
            self._footer = lines
            self._stale.setdefault("footer", self._draw_footer)

    def cleared(self) -> None:
        """The cell was wiped: bring back what is still going on."""
        if not self._surface.is_notebook:
            return
        for key, panel in list(self._panel_of.items()):
            if panel.is_running:
                self._bar_changed(key)
            else:
                self._stale.pop(panel.slot, None)
                self._drop(key)
        self._charts_changed()
        self._stale.setdefault("footer", self._draw_footer)

    def settle_finished(self) -> None:
        """In a terminal, write a finished bar before the lines that followed it."""
        panel = self._panel
        if not self._surface.is_notebook and panel and not panel.is_running:
            self._draw_stale(panel.slot)

    def draw(self, everything: bool = False) -> None:
        if self._panel and time.monotonic() - self._clock_drawn > 1 and self._panel.is_running:
            # The clock runs on while the ranks are silent.
            self._clock_drawn = time.monotonic()
            self._stale.setdefault(self._panel.slot, partial(self._draw_panel, self._panel))
        while self._stale and (everything or self._may_draw()):
            start = time.thread_time()
            self._draw_stale(next(iter(self._stale)))
            rest = min(_REST_FACTOR * (time.thread_time() - start), _LONGEST_REST)
            self._rests_until = time.monotonic() + rest * self._is_crowded

    def _draw_stale(self, slot: str) -> None:
        if redraw := self._stale.pop(slot, None):
            with self._surface.guarded():
                redraw()

    def _may_draw(self) -> bool:
        return time.monotonic() >= self._rests_until and self._frames.take()

    def _bar_changed(self, key: BarKey) -> None:
        if panel := self._panel_of.get(key):
            self._stale.setdefault(panel.slot, partial(self._draw_panel, panel))

    def _charts_changed(self) -> None:
        if self._chart_slot:
            self._stale.setdefault(self._chart_slot, self._draw_charts)

    def _drop(self, key: BarKey) -> None:
        panel = self._panel_of.pop(key)
        panel.bars = [bar for bar in panel.bars if bar.key != key]
        self._bars.pop(key, None)

    def _draw_panel(self, panel: _Panel) -> None:
        finished = [bar for bar in panel.bars if not bar.is_running and not bar.is_gone]
        surplus = finished[1 : 1 - _MOST_BARS] if self._surface.is_notebook else []
        panel.omitted += len(surplus)
        for bar in [*surplus, *(bar for bar in panel.bars if bar.is_gone)]:
            self._drop(bar.key)
        if self._surface.is_notebook:
            self._surface.draw(panel.slot, bar_markup.for_notebook(panel.bars, panel.omitted))
            return
        self._surface.draw(panel.slot, bar_markup.for_terminal(panel.bars))
        if not panel.is_running:
            self._surface.settle(panel.slot)
            panel.bars = []

    def _draw_charts(self) -> None:
        self._surface.draw(self._chart_slot, self._charts.render())

    def _draw_footer(self) -> None:
        text = "\n".join(self._footer)
        if text and self._footer_position != self._surface.appended:
            # A display cannot move, so leave the old one empty and begin another at the end.
            self._surface.draw(self._footer_slot, Rendering())
            self._footer_slot = new_slot()
        self._surface.draw(self._footer_slot, Rendering(quiet(text), text) if text else Rendering())
        if text:
            self._footer_position = self._surface.appended
