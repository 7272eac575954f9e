"""Draws a logged value as a small chart, and as a line of text."""

import base64
import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbaccel._display.markup import BLUE, FAINT, RED, escape, frame, shortened
from nbaccel._display.surface import Rendering

_WIDTH, _HEIGHT = 320, 140
_RIGHT, _TOP, _BOTTOM = 304, 8, 120
_PALETTE = (BLUE, "#e8772e", "#2ea466", "#c85fd1", "#e5534b", "#1fa9b5", "#b59a1f", "#8b939c")
_SPARKS = "▁▂▃▄▅▆▇█"
_INK = "#787e85"
"""An image cannot inherit the theme's colour. This has a contrast of about 4 on both."""


class Column(NamedTuple):
    """The points of all ranks over a few neighbouring steps."""

    step: float
    mean: float
    low: float
    high: float


Line = tuple[str, Sequence[Column]]
"""A colour, and what is drawn in it."""


@dataclass(frozen=True)
class Summary:
    name: str
    columns: Sequence[Column]
    last_step: float
    last_value: float
    whose: str
    """Which ranks `last_value` is of, unless only rank 0 logs."""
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
        # A mean may be rounded to just outside the values that it is of.
        part = max(0.0, min((value - self.low) / (self.high - self.low), 1.0))
        return self.start + part * (self.end - self.start)

    def ticks(self, smallest: float = 1e-300) -> list[float]:
        """Two to five round values in range."""
        rough = (self.high - self.low) / 4
        if rough <= max(abs(self.low) * 1e-14, 1e-300):
            return sorted({self.low, self.high})
        power = 10.0 ** math.floor(math.log10(rough))
        gaps = [power * multiple for multiple in (1, 2, 5, 10, 20)]
        fitting = next(index for index, gap in enumerate(gaps) if gap >= rough)
        # From 0.01 to 0.9, the gap that fits is 0.5, which leaves one tick.
        for gap in (max(smallest, each) for each in gaps[fitting::-1]):
            first, last = math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9)
            if last > first:
                return [index * gap for index in range(first, last + 1)]
        return [self.low, self.high]


def draw(summary: Summary) -> Rendering:
    columns = summary.columns
    low, high = min((c.low for c in columns), default=0), max((c.high for c in columns), default=0)
    value = _number(summary.last_value, within=(high - low) / 200)
    where = ", ".join(filter(None, [f"step {_step(summary.last_step)}", summary.whose]))
    warning = ""
    if summary.not_finite:
        warning = f"first {summary.not_finite[1]} at step {_step(summary.not_finite[0])}"
    name = escape(shortened(summary.name))
    html = (
        f'<div style="width:{_WIDTH}px;margin:4px 16px 4px 0">'
        f'<div style="word-wrap:break-word"><b>{name}</b> '
        f'<b style="color:{BLUE if math.isfinite(summary.last_value) else RED};margin:0 4px;'
        f'white-space:nowrap">{value}</b> '
        f'<span style="display:inline-block;font-size:11px;opacity:0.75">{where}</span></div>'
        + _picture(name, [(BLUE, columns)])
        + (f'<div style="font-size:11px;color:{RED}">{warning}</div>' if warning else "")
        + "</div>"
    )
    parts = [f"{summary.name}: {value} ({where})", _sparkline(columns), warning]
    return Rendering(html, "  ".join(filter(None, parts)))


def overlay(name: str, lines: Sequence[Line]) -> Rendering:
    """One name's chart for several runs."""
    title = escape(shortened(name))
    return Rendering(
        f'<div style="width:{_WIDTH}px;margin:12px 16px 4px 0">'
        f'<div style="word-wrap:break-word"><b>{title}</b></div>{_picture(title, lines)}</div>'
    )


def colours(count: int) -> list[str]:
    """Mid-tones, no two alike."""
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    tones = (colorsys.hls_to_rgb(index / count, 0.5, 0.65) for index in range(count))
    return ["#" + bytes(int(255 * part) for part in tone).hex() for tone in tones]


def last_values(summaries: Sequence[Summary | None]) -> list[str]:
    """With enough digits to tell them apart."""
    values = [each.last_value for each in summaries if each and math.isfinite(each.last_value)]
    within = (max(values, default=0) - min(values, default=0)) / 200
    within = within or max(map(abs, values), default=0) / 1000
    return [_number(each.last_value, within) if each else "" for each in summaries]


def gallery(charts: list[Rendering], uncharted: int) -> Rendering:
    if uncharted:
        text = f"… and {uncharted:,} more, in nbaccel.history()"
        charts = [*charts, Rendering(f'<div style="width:100%;opacity:0.7">{text}</div>', text)]
    layout = "display:flex;flex-wrap:wrap;align-items:flex-end"
    html = frame("".join(chart.html for chart in charts), layout)
    return Rendering(html, "\n".join(chart.text for chart in charts))


def _picture(name: str, lines: Sequence[Line]) -> str:
    if not (lines := [(colour, columns) for colour, columns in lines if columns]):
        return ""
    # Front ends strip inline SVG from a notebook that is not trusted, but keep an image.
    return (
        f'<img alt="Chart of {name}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'style="display:block;margin:0" src="data:image/svg+xml;base64,'
        f'{base64.b64encode(_plot(lines).encode()).decode()}">'
    )


def _plot(lines: Sequence[Line]) -> str:
    columns = sorted(column for _, own in lines for column in own)
    y = _Axis(min(c.low for c in columns), max(c.high for c in columns), _BOTTOM, _TOP)
    y_labels = _labelled(y.ticks())
    left = max(36, 8 + max(_width(label) for _, label in y_labels))
    first_step, last_step = float(math.floor(columns[0].step)), columns[-1].step
    if first_step < (last_step - first_step) / 20:
        first_step = min(first_step, 0.0)
    x = _Axis(first_step, last_step, left, _RIGHT)
    grid = "".join(f"M{left:.0f} {y(tick):.1f}H{_RIGHT}" for tick, _ in y_labels)
    labels = [
        f'<text x="{left - 6:.0f}" y="{y(tick) + 3.5:.1f}" text-anchor="end">{label}</text>'
        for tick, label in y_labels
    ]
    taken = -math.inf
    for tick, label in _labelled(x.ticks(smallest=1 if x.high - x.low >= 1 else 1e-300)):
        middle, half = x(tick), _width(label) / 2
        # A label that would be cut, or touch its neighbour, would read as another number.
        if middle - half >= max(0, taken + 8) and middle + half <= _WIDTH:
            taken = middle + half
            labels.append(
                f'<text x="{middle:.1f}" y="{_HEIGHT - 5}" text-anchor="middle">{label}</text>'
            )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}">'
        f'<path d="{grid}" stroke="{FAINT}"/>'
        f'<g fill="{_INK}" font-family="sans-serif" font-size="11">{"".join(labels)}</g>'
        f"{''.join(_line(colour, own, x, y) for colour, own in lines)}</svg>"
    )


def _line(colour: str, columns: Sequence[Column], x: _Axis, y: _Axis) -> str:
    def points(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in pairs)

    band = ""
    if any(c.low != c.high for c in columns):
        outline = [(c.step, c.high) for c in columns] + [(c.step, c.low) for c in columns[::-1]]
        band = f'<polygon points="{points(outline)}" fill="{colour}" fill-opacity="0.2"/>'
    dots = "".join(
        f'<circle cx="{x(c.step):.1f}" cy="{y(c.mean):.1f}" r="2.5" fill="{colour}"/>'
        for c in (columns if len(columns) <= 20 else columns[-1:])
    )
    return (
        f'{band}<polyline points="{points([(c.step, c.mean) for c in columns])}" fill="none" '
        f'stroke="{colour}" stroke-width="1.6" stroke-linejoin="round"/>{dots}'
    )


def _width(label: str) -> float:
    """In pixels, in the widest of the usual fonts."""
    return sum(3.6 if each in ".," else 9.6 if each in "MG" else 7.1 for each in label)


def _labelled(ticks: list[float]) -> list[tuple[float, str]]:
    """Each tick with the shortest label that is right to a hundredth of the gap between them."""
    largest = max(map(abs, ticks))
    within = (ticks[1] - ticks[0]) / 100 if len(ticks) > 1 else 0.0
    units = ((1e12, 1, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0, 1, ""))
    unit, suffix = next((unit, suffix) for least, unit, suffix in units if largest >= least)
    if within < unit / 1e4:
        unit, suffix = 1, ""  # 2,000,000,010 is plainer than 2.00000001G
    return [(t, _number(t / unit, within / unit) + suffix if t else "0") for t in ticks]


def _number(value: float, within: float) -> str:
    """`value` to four digits, or as many more as bring it `within` that of the truth."""
    within = within or abs(value) * 1e-7
    fitting = (d for d in range(4, 17) if not abs(float(f"{value:.{d}g}") - value) > within)
    digits = next(fitting, 17)
    if 1e4 <= abs(value) < 1e12:
        decimals = max(0, digits - len(f"{abs(value):.0f}"))
        return f"{value:,.{decimals}f}"
    if 0 < abs(value) < 1e-3 or 1e12 <= abs(value) < math.inf:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.{digits}g}"


def _step(step: float) -> str:
    return f"{step:,.0f}" if step % 1 == 0 and abs(step) <= 2**53 else f"{step:,.10g}"


def _sparkline(columns: Sequence[Column]) -> str:
    if len(columns) < 2:
        return ""
    stride = math.ceil(len(columns) / 32)
    groups = [columns[start : start + stride] for start in range(0, len(columns), stride)]
    means = [sum(column.mean for column in group) / len(group) for group in groups]
    level = _Axis(min(means), max(means), 0, len(_SPARKS) - 1)
    return "".join(_SPARKS[round(level(mean))] for mean in means)
