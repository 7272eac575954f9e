"""`nbaccel.report`: the ranks' timings as a table, and what they suggest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbaccel._bigmodel.sizes import format_size
from nbaccel._display import markup
from nbaccel._display.columns import aligned
from nbaccel._runtime import events
from nbaccel._runtime.topology import name_ranks
from nbaccel._timing.stopwatch import Timing
from nbaccel.errors import NbaccelError

_BOTTLENECK_SHARE = 0.2
"""The share of a rank's time from which a loss is called the bottleneck."""
_SHORTEST = 0.5
_COLUMNS = ("rank", "seconds", "loading", "computing", "waiting", "samples/s", "peak memory")
_COLOURS = markup.AMBER, markup.GREEN, markup.GREY

latest: Mapping[int, Timing] = {}
"""By rank, those of the launch or cell that began last."""


@dataclass(frozen=True)
class RankTime:
    """One rank's row. `loading`, `computing` and `waiting` are shares of `seconds`."""

    rank: int
    seconds: float
    loading: float
    computing: float
    waiting: float
    samples_per_second: float | None
    peak_memory: int


@dataclass(frozen=True, repr=False)
class Report:
    """`ranks` has a row for each rank, and `advice` names the bottleneck."""

    ranks: Sequence[RankTime]
    advice: str

    def _rows(self) -> list[Sequence[str]]:
        return [
            (
                str(row.rank),
                f"{row.seconds:,.1f}",
                *(f"{share:.0%}" for share in (row.loading, row.computing, row.waiting)),
                "" if (rate := row.samples_per_second) is None else f"{rate:,.{rate < 100:d}f}",
                format_size(row.peak_memory),
            )
            for row in self.ranks
        ]

    def __repr__(self) -> str:
        return "\n".join([*aligned([_COLUMNS, *self._rows()], 0), self.advice])

    def _repr_html_(self) -> str:
        colours = dict(zip(_COLUMNS[2:], _COLOURS, strict=False))
        head = "".join(f'<th style="color:{colours.get(c, "inherit")}">{c}</th>' for c in _COLUMNS)
        body = "".join(
            f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}<td>{_strip(row)}</td></tr>"
            for row, cells in zip(self.ranks, self._rows(), strict=True)
        )
        table = f'<table style="margin-left:0"><tr>{head}<th></th></tr>{body}</table>'
        return markup.frame(f"{table}<div>{markup.escape(self.advice)}</div>")


def _strip(row: RankTime) -> str:
    return "".join(
        f'<span style="display:inline-block;height:10px;width:{160 * share:.0f}px;'
        f'background-color:{colour}"></span>'
        for share, colour in zip((row.loading, row.computing, row.waiting), _COLOURS, strict=True)
    )


def report() -> Report:
    """Where each rank's time went in the last launch or `%%distributed` cell.

    Example:
        >>> notebook_launcher(train, num_processes=2)
        >>> nbaccel.report()

    Returns:
        A table, with `advice` on the bottleneck. Each of its `ranks` has `seconds`, their shares
        `loading`, `computing` and `waiting`, `samples_per_second`, and `peak_memory` in bytes.
    """
    if events.has_sink():
        raise NbaccelError("The report is made in the kernel: call report() in an ordinary cell.")
    if not latest:
        raise NbaccelError(
            "There is nothing to report yet. It covers the last launch or %%distributed cell, and "
            "a background run has its own report()."
        )
    return of(dict(latest))


def of(timings: Mapping[int, Timing]) -> Report:
    rows = [_row(rank, timings[rank]) for rank in sorted(timings)]
    is_blind = any(t.misses_waits or t.device not in ("cpu", "cuda") for t in timings.values())
    if len(rows) > 1 and is_blind:
        caveat = "Some waits cannot be seen on this device or strategy, and count as computing."
        return Report(rows, " ".join(filter(None, [_bottleneck(rows), caveat])))
    return Report(rows, _bottleneck(rows) or _well_used(rows))


def _row(rank: int, timing: Timing) -> RankTime:
    parts = timing.loading, timing.computing, timing.waiting
    seconds = sum(parts) or 1e-9
    loading, computing, waiting = (part / seconds for part in parts)
    rate = None if timing.samples is None else timing.samples / seconds
    return RankTime(rank, seconds, loading, computing, waiting, rate, timing.peak_memory)


def _bottleneck(rows: Sequence[RankTime]) -> str | None:
    """Of the three ways to lose time, the one that loses most."""
    if max(row.seconds for row in rows) < _SHORTEST:
        return "This was too short to show a bottleneck."
    loading = max(row.loading for row in rows)
    slowest = max(rows, key=lambda row: row.computing)
    # What the slowest rank waits is the exchange itself, and the others wait the rest for it.
    lag = min(
        slowest.computing - min(row.computing for row in rows),
        max(row.waiting for row in rows) - slowest.waiting,
    )
    exchanging = min(row.waiting for row in rows)
    if (worst := max(loading, lag, exchanging)) < _BOTTLENECK_SHARE:
        return None
    if worst == loading:
        slow = [row.rank for row in rows if row.loading > loading / 2]
        where = "" if len(slow) == len(rows) else f" on {name_ranks(slow)}, and the others wait"
        return (
            f"Loading data is the bottleneck: it takes {loading:.0%} of the time{where}. Give the "
            "DataLoader more num_workers, with persistent_workers=True, or prepare the data ahead."
        )
    if worst == lag:
        return (
            f"The bottleneck is {name_ranks([slowest.rank])}: the others wait for it for up to "
            f"{lag:.0%} of the time. Look for work that it does alone, such as evaluating or "
            "saving, for longer batches, or for a slower device."
        )
    return (
        f"Communication is the bottleneck: every rank waits for {exchanging:.0%} of the time or "
        "more. Try larger batches or gradient accumulation, and batches of even length."
    )


def _well_used(rows: Sequence[RankTime]) -> str:
    return (
        f"Computing takes {min(row.computing for row in rows):.0%} of the time or more, so little "
        "is lost. To go faster, try mixed precision, torch.compile or more ranks."
    )
