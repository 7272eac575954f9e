"""Draws group bars as HTML and as text."""

import re
import shutil
from collections.abc import Sequence

from tqdm.std import tqdm

from nbaccel._display import progress
from nbaccel._display.markup import AMBER, BLUE, FAINT, GREEN, GREY, RED, escape, frame, shortened
from nbaccel._display.progress import GroupBar
from nbaccel._display.reports import Progress
from nbaccel._display.surface import Rendering
from nbaccel._runtime.topology import number_ranks

_COLOURS = {"running": BLUE, "done": GREEN, "stopped": GREY, "interrupted": AMBER, "failed": RED}
_SAFE_COLOUR = re.compile(r"#[0-9a-fA-F]{6}|[a-zA-Z]+")
_BYTES = ("B", "iB", "b")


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
    return Rendering(text="\n".join(_meter(bar.by_rank(), width) for bar in bars))


def _draw(bar: GroupBar, label_width: int) -> Rendering:
    by_rank, state = bar.by_rank(), bar.state
    reports = list(by_rank.values())
    group = progress.combine(reports)
    colour = _COLOURS[state]
    if state in ("running", "done") and _SAFE_COLOUR.fullmatch(group.colour or ""):
        colour = group.colour or colour
    facts = _facts(group, progress.group_seconds_left(reports), reports)
    text = [_meter(by_rank, None)]
    if len(reports) == 1 and 0 not in by_rank:
        facts.insert(0, number_ranks(by_rank))
    if state not in ("running", "done"):
        facts.append(state)
        text[0] += f" {state}"
    track = _track(group, colour, 8, state)
    headline = _row(group.description, label_width, track, facts, _postfix(by_rank))
    if len(reports) == 1:
        return Rendering(headline, text[0])

    slow = progress.stragglers(by_rank)
    rows = []
    for rank, report in by_rank.items():
        facts = _facts(report, progress.seconds_left(report), [report])
        if report.description != group.description:
            facts.insert(0, report.description)
        postfix = report.postfix if any(r.postfix != group.postfix for r in reports) else ""
        track = _track(report, AMBER if rank in slow else colour, 3, progress.state_of(report))
        rows.append(_row(f"rank {rank}", label_width, track, facts, postfix, True, rank in slow))
        remarks = filter(None, [*facts, postfix, "slow" if rank in slow else ""])
        text.append(f"  rank {rank}: {', '.join(remarks)}")
    # A bar that ended well folds to one line, and opens on a click.
    opened = "" if state == "done" and not slow else " open"
    summary = f'<summary style="display:block;cursor:pointer">{headline}</summary>'
    details = f'<details{opened}>{summary}<div style="margin-bottom:4px">{"".join(rows)}</div>'
    return Rendering(f"{details}</details>", "\n".join(text))


def _postfix(by_rank: dict[int, Progress]) -> str:
    """The first rank's, which is named unless it is everyone's."""
    postfixes = {rank: report.postfix for rank, report in by_rank.items() if report.postfix}
    if not postfixes:
        return ""
    rank, text = next(iter(postfixes.items()))
    # Running ranks agree and disagree by turns, and the name would flicker.
    is_shared = all(r.closed and r.postfix == text for r in by_rank.values())
    return text if is_shared or len(by_rank) == 1 else f"rank {rank}: {text}"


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
        f'<div style="flex-shrink:0;width:{label_width * 8.4:.0f}px;margin-right:10px;'
        f'{weight}word-wrap:break-word">{escape(shortened(label))}</div>'
        f'{track}<div style="{small}">{remarks}</div>{badge}</div>'
    )


def _track(report: Progress, colour: str, height: int, state: progress.State) -> str:
    done, left = progress.fraction(report), 0.0
    if done is None:
        # With no total to fill, a block moves along, and rests in the middle if it is cut short.
        place = 0.5 if report.closed else abs(report.elapsed / 2 % 2 - 1)
        done, left = (1.0, 0.0) if state == "done" else (0.2, 0.8 * place)
    now = f' aria-valuenow="{done * 100:.0f}"' if report.total else ""
    shape = f"height:{height}px;border-radius:4px"
    return (
        f'<div role="progressbar"{now} style="flex-shrink:0;width:20%;max-width:260px;'
        f'margin-right:10px;{shape};background:{FAINT}">'
        f'<div style="margin-left:{left:.1%};width:{done:.1%};{shape};background:{colour}">'
        "</div></div>"
    )


def _facts(report: Progress, left: float | None, parts: list[Progress]) -> list[str]:
    """Such as `45%`, `45/100 per rank`, `00:03, 00:04 left` and `25.1 it/s (50.2 in total)`."""
    if report.total is not None:
        count = f"{_count(report.n, report)}/{_count(report.total, report)}"
    elif report.unit_divisor:
        count = _amount(report.n, report)
    else:
        count = f"{_whole(report.n)} {report.unit}"
    is_each = len(parts) > 1 and progress.in_step(parts)
    if len(parts) > 1:
        count += " per rank" if is_each else f" in total over {len(parts)} ranks"
    done = progress.fraction(report)
    facts = [count] if done is None else [f"{int(done * 100)}%", count]
    clock = tqdm.format_interval(report.elapsed)
    facts.append(f"{clock}, {tqdm.format_interval(left)} left" if left else clock)
    if report.rate:
        facts.append(_rate(report.rate, report))
        if is_each and not report.may_repeat and (total := progress.total_rate(parts)):
            facts[-1] += f" ({_rate(total, report)} in total)"
    return facts


def _count(number: float, report: Progress) -> str:
    if report.unit_divisor:
        return str(tqdm.format_sizeof(number, divisor=report.unit_divisor))
    return str(_whole(number))


def _amount(number: float, report: Progress) -> str:
    """Such as `39.8 MB` and `39.8k it`."""
    text = str(tqdm.format_sizeof(number, divisor=report.unit_divisor or 1000))
    if report.unit not in _BYTES:
        return f"{text} {report.unit}"
    digits = text.rstrip("kMGTPEZY")
    return f"{digits} {text[len(digits) :]}{report.unit}"


def _rate(rate: float, report: Progress) -> str:
    if rate < 1:
        return f"{1 / rate:.1f} s/{report.unit}"
    if report.unit_divisor or rate >= 10_000:
        return f"{_amount(rate, report)}/s"
    return f"{rate:.{1 if rate < 100 else 0}f} {report.unit}/s"


def _whole(number: float) -> float:
    return int(number) if number % 1 == 0 else round(number, 2)


def _meter(by_rank: dict[int, Progress], width: int | None) -> str:
    """The group as tqdm itself would print it, but for the time left, which is the slowest's."""
    reports = list(by_rank.values())
    group, left = progress.combine(reports), progress.group_seconds_left(reports)
    remarks = [_postfix(by_rank)]
    if not progress.in_step(reports):
        remarks.insert(0, f"in total over {len(reports)} ranks")
    elif len(reports) == 1 and 0 not in by_rank:
        remarks.insert(0, number_ranks(by_rank))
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
            postfix=", ".join(filter(None, remarks)),
            unit_divisor=group.unit_divisor or 1000,
        )
    )
