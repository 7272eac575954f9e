"""Draws a logged value as a small SVG chart, and as a line of text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbaccel._display.markup import BLUE, FAINT, RED, escape, frame
from nbaccel._display.surface import Rendering

_WIDTH, _HEIGHT = 320, 140
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 308, 8, 120
_SPARKS = "▁▂▃▄▅▆▇█"
_LARGEST = 1e300
"""Values are drawn no further out than this, so that their differences stay finite."""


class Column(NamedTuple):
    """The points of all ranks over a few neighbouring steps."""

    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Summary:
    name: str
    columns: Sequence[Column]
    last_step: float
    last_value: float
    ranks: int
    not_finite: tuple[float, float] | None
    """The step and value of the first NaN or infinity."""


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        if self.high == self.low:
            return (self.start + self.end) / 2
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, smallest: float = 1e-300) -> list[float]:
        """Two to five round values in range."""
        rough = (self.high - self.low) / 4
        if rough <= max(abs(self.low) * 1e-9, 1e-300):
            return [self.low]
        power = 10.0 ** math.floor(math.log10(rough))
        gap = max(smallest, next(power * m for m in (1, 2, 5, 10, 20) if power * m >= rough))
        first, last = math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9)
        if last <= first:
            return [self.low, self.high]
        return [index * gap for index in range(first, last + 1)]


def draw(summary: Summary) -> Rendering:
    columns = [
        column
        if max(map(abs, column)) <= _LARGEST
        else Column(*(max(-_LARGEST, min(_LARGEST, x)) for x in column))
        for column in summary.columns
    ]
    value, where = _number(summary.last_value), f"step {summary.last_step:,.10g}"
    if summary.ranks > 1:
        where += f", mean of {summary.ranks} ranks"
    warning = ""
    if summary.not_finite:
        warning = f"first {summary.not_finite[1]} at step {summary.not_finite[0]:,.10g}"
    name = escape(summary.name)
    html = (
        f'<div style="width:{_WIDTH}px;margin:4px 16px 4px 0">'
        '<div style="display:flex;align-items:baseline;white-space:nowrap">'
        f'<b title="{name}" style="overflow:hidden;text-overflow:ellipsis">{name}</b>'
        f'<b style="color:{BLUE if math.isfinite(summary.last_value) else RED};margin:0 8px">'
        f'{value}</b><span style="font-size:11px;opacity:0.75">{where}</span></div>'
        + (_plot(columns, summary.last_step, name) if columns else "")
        + (f'<div style="font-size:11px;color:{RED}">{warning}</div>' if warning else "")
        + "</div>"
    )
    parts = [f"{summary.name}: {value} ({where})", _sparkline(columns), warning]
    return Rendering(html, "  ".join(filter(None, parts)))


def gallery(charts: list[Rendering], uncharted: int) -> Rendering:
    if uncharted:
        text = f"… and {uncharted:,} more, in nbaccel.history()"
        charts = [*charts, Rendering(f'<div style="width:100%;opacity:0.7">{text}</div>', text)]
    html = frame("".join(chart.html for chart in charts), "display:flex;flex-wrap:wrap")
    return Rendering(html, "\n".join(chart.text for chart in charts))


def _plot(columns: list[Column], last_step: float, name: str) -> str:
    first_step = float(math.floor(columns[0].step))
    if first_step < (last_step - first_step) / 20:
        first_step = min(first_step, 0.0)
    x = _Axis(first_step, max(last_step, columns[-1].step), _LEFT, _RIGHT)
    y = _Axis(min(c.low for c in columns), max(c.high for c in columns), _BOTTOM, _TOP)
    grid = "".join(f"M{_LEFT} {y(tick):.1f}H{_RIGHT}" for tick in y.ticks())
    labels = [
        f'<text x="{_LEFT - 6}" y="{y(tick) + 3.5:.1f}" text-anchor="end">{label}</text>'
        for tick, label in _labelled(y.ticks())
    ] + [
        f'<text x="{x(tick):.1f}" y="{_HEIGHT - 5}" text-anchor="middle">{label}</text>'
        for tick, label in _labelled(x.ticks(smallest=1 if x.high - x.low >= 1 else 1e-300))
    ]

    def points(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in pairs)

    band = ""
    if any(c.low != c.high for c in columns):
        outline = [(c.step, c.high) for c in columns] + [(c.step, c.low) for c in columns[::-1]]
        band = f'<polygon points="{points(outline)}" fill="{BLUE}" fill-opacity="0.2"/>'
    dots = "".join(
        f'<circle cx="{x(c.step):.1f}" cy="{y(c.mean):.1f}" r="2.5" fill="{BLUE}"/>'
        for c in (columns if len(columns) <= 20 else columns[-1:])
    )
    return (
        f'<svg role="img" aria-label="{name}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" style="display:block;overflow:visible">'
        f'<path d="{grid}" stroke="{FAINT}"/>'
        f'<g fill="currentColor" opacity="0.7" font-size="10">{"".join(labels)}</g>{band}'
        f'<polyline points="{points([(c.step, c.mean) for c in columns])}" fill="none" '
        f'stroke="{BLUE}" stroke-width="1.6" stroke-linejoin="round"/>{dots}</svg>'
    )


def _labelled(ticks: list[float]) -> list[tuple[float, str]]:
    """Each tick with the shortest label that tells it from the rest."""
    largest = max(map(abs, ticks))
    units = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))
    unit, suffix = next((unit, suffix) for least, unit, suffix in units if largest >= least)
    for digits in range(4, 12):
        labels = [_number(tick / unit, digits) + suffix if tick else "0" for tick in ticks]
        if len(set(labels)) == len(ticks):
            break
    return list(zip(ticks, labels, strict=True))


def _number(value: float, digits: int = 4) -> str:
    if 10**digits <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.{digits}g}"


def _sparkline(columns: list[Column]) -> str:
    if len(columns) < 2:
        return ""
    stride = math.ceil(len(columns) / 32)
    groups = [columns[start : start + stride] for start in range(0, len(columns), stride)]
    means = [sum(column.mean for column in group) / len(group) for group in groups]
    level = _Axis(min(means), max(means), 0, len(_SPARKS) - 1)
    return "".join(_SPARKS[round(level(mean))] for mean in means)
