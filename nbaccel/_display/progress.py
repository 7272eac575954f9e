"""Combines the ranks' reports on a bar into one state for the group."""

import statistics
import time
from dataclasses import replace
from typing import Literal

from nbaccel._display.reports import BarKey, Ending, Progress

State = Literal["running", "done"] | Ending
_WORST_FIRST: tuple[State, ...] = ("running", "failed", "interrupted", "stopped", "done")


class GroupBar:
    """One bar, as made by any number of ranks."""

    def __init__(self, key: BarKey) -> None:
        self.key = key
        self._reports: dict[int, Progress] = {}
        self._heard: dict[int, float] = {}

    def update(self, rank: int, report: Progress) -> bool:
        """Take `report`. Returns whether it is the first from `rank`."""
        is_first = rank not in self._reports
        self._reports[rank], self._heard[rank] = report, time.monotonic()
        return is_first

    def stop(self, ending: Ending | None) -> None:
        """The cell is over. `ending` is for the ranks whose bar is open, and that have not said."""
        for rank, report in self._reports.items():
            if not report.closed:
                self._reports[rank] = replace(report, closed=True, ending=report.ending or ending)

    @property
    def is_running(self) -> bool:
        return not all(report.closed for report in self._reports.values())

    @property
    def is_gone(self) -> bool:
        """Closed everywhere, with `leave=False`."""
        return all(report.closed and not report.leave for report in self._reports.values())

    @property
    def state(self) -> State:
        return min(map(state_of, self._reports.values()), key=_WORST_FIRST.index)

    def by_rank(self) -> dict[int, Progress]:
        """Each rank's report, with its clock brought up to now."""
        now = time.monotonic()
        return {
            rank: _aged(r, now - self._heard[rank]) for rank, r in sorted(self._reports.items())
        }


def state_of(report: Progress) -> State:
    if not report.closed:
        return "running"
    if report.total is None:
        return report.ending or "done"
    return "done" if report.n >= report.total else report.ending or "stopped"


def _aged(report: Progress, silence: float) -> Progress:
    if report.closed:
        return replace(report, rate=_overall_rate(report))
    elapsed, rate = report.elapsed + silence, report.rate
    if rate and silence > max(1, 2 / rate):
        rate = min(rate, (report.n - report.initial) / elapsed)  # it has stalled
    return replace(report, elapsed=elapsed, rate=rate)


def _overall_rate(report: Progress) -> float | None:
    done = report.n - report.initial
    return done / report.elapsed if done > 0 and report.elapsed > 0 else None


def fraction(report: Progress) -> float | None:
    return min(1.0, max(0.0, report.n / report.total)) if report.total else None


def seconds_left(report: Progress) -> float | None:
    if report.closed:
        return 0.0
    if report.total is None or not report.rate:
        return None
    return max(0.0, (report.total - report.n) / report.rate)


def group_seconds_left(reports: list[Progress]) -> float | None:
    """The group is done when its slowest rank is."""
    estimates = [seconds_left(report) for report in reports]
    return None if None in estimates else max(filter(None, estimates), default=0.0)


def in_step(reports: list[Progress]) -> bool:
    """Whether every rank counts to the same total, as in a training loop."""
    return len({report.total for report in reports}) == 1


def combine(reports: list[Progress]) -> Progress:
    """One report for the group, whose rate is that of its count.

    Ranks with one total are as far as the slowest, so that 3 epochs do not read as 6. Ranks with
    shares of different sizes are added up.
    """
    running = [r for r in reports if not r.closed]
    if in_step(reports):
        slowest = min(reports, key=lambda r: (r.n, r.rate or 0.0))
        n, initial, total, rate = slowest.n, slowest.initial, slowest.total, slowest.rate
    else:
        totals = [r.total for r in reports]
        n, initial = sum(r.n for r in reports), sum(r.initial for r in reports)
        total, rate = None if None in totals else sum(filter(None, totals)), total_rate(reports)
    elapsed = max(r.elapsed for r in reports)
    group = replace(
        reports[0], n=n, initial=initial, total=total, elapsed=elapsed, closed=not running
    )
    return replace(group, rate=rate if running else _overall_rate(group))


def total_rate(reports: list[Progress]) -> float | None:
    """What the ranks get through together."""
    if running := [r for r in reports if not r.closed]:
        return sum(r.rate or 0.0 for r in running) or None
    done, elapsed = sum(r.n - r.initial for r in reports), max(r.elapsed for r in reports)
    return done / elapsed if done > 0 and elapsed > 0 else None


def stragglers(reports: dict[int, Progress]) -> set[int]:
    """The ranks that take a quarter longer than is usual among the rest, and a second or more."""
    goal = max(report.n for report in reports.values())

    def duration(report: Progress) -> float:
        if report.closed:
            return report.elapsed
        return report.elapsed * (report.total or goal) / max(report.n, 1)

    if len(reports) < 2 or max(report.elapsed for report in reports.values()) < 1:
        return set()
    durations = {rank: duration(report) for rank, report in reports.items()}
    usual = statistics.median_low(durations.values())
    furthest = max(fraction(report) or 0.0 for report in reports.values())

    def is_behind(report: Progress) -> bool:
        # Reports are not simultaneous, so ranks in lockstep are often seen one step apart.
        return report.closed or report.n + 1 < (furthest * report.total if report.total else goal)

    return {
        rank
        for rank, seconds in durations.items()
        if seconds > max(1.25 * usual, usual + 1) and is_behind(reports[rank])
    }
