"""Draws group bars as HTML and as text."""

import re
import shutil
from collections.abc import Sequence

from tqdm.std import tqdm

from nbaccel._display import progress
from nbaccel._display.markup import AMBER, BLUE, FAINT, GREEN, GREY, RED, escape, frame
from nbaccel._display.progress import GroupBar
from nbaccel._display.reports import Progress
from nbaccel._display.surface import Rendering

_COLOURS = {"running": BLUE, "done": GREEN, "stopped": GREY, "failed": RED}
_SAFE_COLOUR = re.compile(r"#[0-9a-fA-F]{6}|[a-zA-Z]+")
_CLIPPED = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"


def for_notebook(bars: Sequence[GroupBar], omitted: int) -> Rendering:
    longest = max((len(r.description) for bar in bars for r in bar.by_rank().values()), default=0)
    # One width for the panel, so that the tracks line up.
    renderings = [_draw(bar, label_width=min(max(longest, 8), 36)) for bar in bars]
    if omitted:
        text = f"… {omitted:,} more bars"
        renderings.insert(1, Rendering(f'<div style="opacity:0.7">{text}</div>', text))
    if not renderings:
        return Rendering()
    return Rendering(
        frame("".join(p.html for p in renderings)), "\n".join(p.text for p in renderings)
    )


def for_terminal(bars: Sequence[GroupBar]) -> Rendering:
    width = shutil.get_terminal_size().columns - 1
    return Rendering(text="\n".join(_meter(list(bar.by_rank().values()), width) for bar in bars))


def _draw(bar: GroupBar, label_width: int) -> Rendering:
    by_rank, state = bar.by_rank(), bar.state
    reports = list(by_rank.values())
    group = progress.combine(reports)
    colour = _COLOURS[state]
    if state in ("running", "done") and _SAFE_COLOUR.fullmatch(group.colour or ""):
        colour = group.colour or colour
    facts = _facts(group, progress.group_seconds_left(reports), reports)
    if state in ("stopped", "failed"):
        facts.append(state)
    headline = _row(group.description, label_width, _track(group, colour, 8), facts, group.postfix)
    text = [_meter(reports, None)]
    if len(reports) == 1:
        return Rendering(headline, text[0])

    slow = progress.stragglers(by_rank)
    rows = []
    for rank, report in by_rank.items():
        facts = _facts(report, progress.seconds_left(report), [report])
        if report.description != group.description:
            facts.insert(0, report.description)
        postfix = report.postfix if any(r.postfix != group.postfix for r in reports) else ""
        track = _track(report, AMBER if rank in slow else colour, 3)
        rows.append(_row(f"rank {rank}", label_width, track, facts, postfix, True, rank in slow))
        remarks = filter(None, [*facts, postfix, "slow" if rank in slow else ""])
        text.append(f"  rank {rank}: {', '.join(remarks)}")
    # A bar that ended well folds to one line, and opens on a click.
    opened = "" if state == "done" and not slow else " open"
    summary = f'<summary style="display:block;cursor:pointer">{headline}</summary>'
    details = f'<details{opened}>{summary}<div style="margin-bottom:4px">{"".join(rows)}</div>'
    return Rendering(f"{details}</details>", "\n".join(text))


def _row(
    label: str,
    label_width: int,
    track: str,
    facts: list[str],
    postfix: str,
    minor: bool = False,
    slow: bool = False,
) -> str:
    small = "font-size:11px;opacity:0.75;" if minor else ""
    weight = small if minor else "font-weight:600;"
    remarks = escape(" · ".join(facts))
    if postfix:
        remarks += f' · <span style="{"" if minor else "font-weight:600"}">{escape(postfix)}</span>'
    badge = f'<b style="font-size:11px;color:{AMBER};margin-left:8px">slow</b>' if slow else ""
    return (
        '<div style="display:flex;align-items:center">'
        f'<div title="{escape(label)}" style="flex:none;width:{label_width * 7.6:.0f}px;'
        f'margin-right:10px;{weight}{_CLIPPED}">{escape(label)}</div>'
        f'{track}<div style="{small}">{remarks}</div>{badge}</div>'
    )


def _track(report: Progress, colour: str, height: int) -> str:
    done, left = progress.fraction(report), 0.0
    if done is None:
        # With no total to fill, a block moves along while the loop runs.
        done, left = (1.0, 0.0) if report.closed else (0.2, 0.8 * abs(report.elapsed / 2 % 2 - 1))
    now = f' aria-valuenow="{done * 100:.0f}"' if report.total else ""
    shape = f"height:{height}px;border-radius:4px"
    return (
        f'<div role="progressbar"{now} style="flex:none;width:24%;max-width:260px;'
        f'margin-right:10px;{shape};background:{FAINT}">'
        f'<div style="margin-left:{left:.1%};width:{done:.1%};{shape};background:{colour}">'
        "</div></div>"
    )


def _facts(report: Progress, left: float | None, parts: list[Progress]) -> list[str]:
    """Such as `45%`, `45/100 × 2 ranks`, `00:03, 00:04 left` and `25.1 it/s`."""  # noqa: RUF002
    count = _count(report.n, report)
    count += f" {report.unit}" if report.total is None else f"/{_count(report.total, report)}"
    if len(parts) > 1:
        joint = "\N{MULTIPLICATION SIGN}" if progress.in_step(parts) else "over"
        count += f" {joint} {len(parts)} ranks"
    done = progress.fraction(report)
    facts = [count] if done is None else [f"{int(done * 100)}%", count]
    clock = tqdm.format_interval(report.elapsed)
    facts.append(f"{clock}, {tqdm.format_interval(left)} left" if left else clock)
    if report.rate:
        facts.append(_rate(report.rate, report))
    return facts


def _count(number: float, report: Progress) -> str:
    if report.unit_divisor:
        return str(tqdm.format_sizeof(number, divisor=report.unit_divisor))
    return str(_whole(number))


def _rate(rate: float, report: Progress) -> str:
    if rate < 1:
        return f"{1 / rate:.1f} s/{report.unit}"
    if report.unit_divisor or rate >= 10_000:
        return f"{tqdm.format_sizeof(rate, divisor=report.unit_divisor or 1000)} {report.unit}/s"
    return f"{rate:.{1 if rate < 100 else 0}f} {report.unit}/s"


def _whole(number: float) -> float:
    return int(number) if number % 1 == 0 else round(number, 2)


def _meter(reports: list[Progress], width: int | None) -> str:
    """The group as tqdm itself would print it, but for the time left, which is the slowest's."""
    group, left = progress.combine(reports), progress.group_seconds_left(reports)
    remaining = "?" if left is None else tqdm.format_interval(left)
    layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<" + remaining + ", {rate_fmt}{postfix}]"
    return str(
        tqdm.format_meter(
            _whole(group.n),
            _whole(group.total or 0),
            group.elapsed,
            ncols=width,
            prefix=group.description,
            unit=group.unit,
            unit_scale=bool(group.unit_divisor),
            rate=group.rate,
            bar_format=layout if group.total and group.n <= group.total else None,
            postfix=group.postfix,
            unit_divisor=group.unit_divisor or 1000,
        )
    )
