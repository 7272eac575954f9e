"""The look that bars, charts, notes and the widget share.

Text inherits the front end's colour and the rest are mid-tones, so one style suits light and dark
themes. Styles are inline, since sanitisers drop style sheets.
"""

import html

from nbaccel._display.lines import without_colour

BLUE = "#3b8eea"
GREEN = "#2ea466"
AMBER = "#d98a0b"
RED = "#e5534b"
GREY = "#8b939c"
FAINT = "rgba(128,128,128,0.22)"

_FONT = (
    "font-family:system-ui,-apple-system,'Segoe UI',sans-serif;font-size:13px;line-height:1.5;"
    "font-variant-numeric:tabular-nums"
)


def escape(text: str) -> str:
    """A user's text, safe inside an element or an attribute."""
    return html.escape(without_colour(text))


def shortened(name: str, longest: int = 160) -> str:
    """`name`, with its middle left out if it is very long: names mostly differ at their ends."""
    name = without_colour(name)
    return name if len(name) <= longest else f"{name[: longest // 2]}…{name[-longest // 2 :]}"


def frame(content: str, style: str = "") -> str:
    # The classes keep MathJax from typesetting whatever lies between two dollar signs.
    classes = "nbaccel tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{_FONT};{style}">{content}</div>'


def quiet(text: str) -> str:
    return frame(escape(text), "opacity:0.7;white-space:pre-wrap")
