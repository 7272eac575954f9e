"""The journal, and the backlog that condenses it for a replay."""

import math

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nbaccel._display.backlog import Backlog
from nbaccel._display.chart import Curve
from nbaccel._display.history import Series, rows
from nbaccel._display.reports import Metrics, Progress
from nbaccel._runs.journal import Reader, Restart, Writer
from nbaccel._runtime.events import ClearOutput, Display, Note, Output

ENTRIES = [
    (0, Output("stdout", "caf\xe9 \udc80\u2028\n")),
    (1, Output("stderr", "half")),
    (0, Display({"text/html": "<b>"}, {"a": 1}, "id", update=True)),
    (1, Progress((3, 0), 1, None, 0.5, postfix="x")),
    (0, ClearOutput(wait=True)),
    (0, Metrics("source", {"loss": [[0.0, 1.0], [1e-300, math.inf]]}, frozenset({"loss"}), True)),
    (0, Restart()),
    (0, Note("said")),
]


def written(path, entries):
    writer = Writer(path)
    for entry in entries:
        writer.add(*entry)
    assert writer.flush(everything=True)
    return path


def test_a_tear_anywhere_leaves_the_whole_lines_and_reading_goes_on_when_it_is_mended(tmp_path):
    whole = written(path := tmp_path / "journal", ENTRIES).read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        before = list((reader := Reader(path)).read())
        assert before == ENTRIES[: whole[:size].count(b"\n")]
        path.write_bytes(whole)
        assert before + list(reader.read()) == ENTRIES


def test_what_a_power_cut_leaves_is_a_tear(tmp_path):
    lines = written(path := tmp_path / "journal", ENTRIES).read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], bytes(100), *lines[4:]]))
    assert list(Reader(path).read()) == ENTRIES[:3]


def test_a_bar_is_thinned_and_keeps_its_last_state(tmp_path):
    now = [0.0]
    writer = Writer(tmp_path / "journal", lambda: now[0])
    for tick in range(36_000):
        now[0] = tick / 10
        writer.add(0, Progress((1, 0), tick, None, now[0]))
        writer.flush()
    writer.flush(everything=True)
    counts = [event.n for _, event in Reader(tmp_path / "journal").read()]
    assert counts[0] == 0 and counts[-1] == 35_999 and 1500 < len(counts) < 2500


def test_a_long_runs_points_are_written_in_bunches_and_none_is_lost_or_mixed(tmp_path):
    now = [0.0]
    writer = Writer(tmp_path / "journal", lambda: now[0])
    logged = [("ab"[tick // 5000], tick, tick / 7) for tick in range(10_000)]
    for source, tick, value in logged:
        now[0] = tick / 4
        writer.add(0, Metrics(source, {"loss": ([tick], [value])}))
        writer.flush()
    writer.flush(everything=True)
    events = [event for _, event in Reader(tmp_path / "journal").read()]
    read = [(e.source, *point) for e in events for point in zip(*e.series["loss"], strict=True)]
    assert read == logged and 1000 < len(events) < 1500


@settings(max_examples=30)
@example(568, [1, 11])
@given(st.integers(0, 4000), st.lists(st.integers(1, 9000), min_size=2, max_size=2))
def test_a_backlog_keeps_both_ends_of_the_text_alike_on_ranks_that_say_the_same(count, sizes):
    lines = [f"line {number}\n" for number in range(count)]
    text, backlog = "".join(lines), Backlog(2)
    for rank, size in enumerate(sizes):
        for start in range(0, len(text), size):
            backlog.add(rank, Output("stdout", text[start : start + size]))
    events = backlog.events()
    kept = ["".join(e.text for r, e in events if r == n and isinstance(e, Output)) for n in (0, 1)]
    shown = kept[0].splitlines(keepends=True)
    assert kept[0] == kept[1] and len(shown) < 700
    head = next((n for n, line in enumerate(shown) if line != lines[n]), len(shown))
    assert shown[head:] == lines[count - len(shown) + head :]
    notes = [event.text for _, event in events if isinstance(event, Note)]
    assert notes == [f"… {count - len(shown):,} lines not shown"] * (len(shown) < count)


def test_a_backlog_keeps_every_point_and_each_bars_last_state_in_its_first_place():
    backlog = Backlog(1)
    for step in range(3):
        backlog.add(0, Progress((1, 0), step, 3, 0))
        backlog.add(0, Progress((2, step), 9, 9, 0, leave=False, closed=True))
        backlog.add(0, Metrics("a", {"loss": ([step], [2 * step])}))
        backlog.add(0, Output("stdout", f"{step}\n"))
    bar, points, *texts = (event for _, event in backlog.events())
    assert bar.n == 2 and [each.text for each in texts] == ["0\n", "1\n", "2\n"]
    assert list(map(list, points.series["loss"])) == [[0, 1, 2], [0, 2, 4]]


def test_many_points_at_once_give_the_chart_that_they_would_one_by_one():
    steps = [float(n * 7 % 5003) for n in range(5000)]
    values = [math.nan if n == 40 else float(n % 13) for n in range(5000)]
    at_once, one_by_one = Curve(), Curve()
    at_once.add(0, steps, values)
    for step, value in zip(steps, values, strict=True):
        one_by_one.add(0, [step], [value])
    first, second = (each.summary("x", True) for each in (at_once, one_by_one))
    assert first.columns == second.columns and first.not_finite[0] == 280


def test_a_name_that_is_logged_twice_at_a_step_gets_two_rows():
    logged = {"a": ([1, 1, 2], [5, 6, 7]), "b": ([0, 1], [8, 9])}
    assert rows({name: Series(*map(np.array, each)) for name, each in logged.items()}) == [
        {"step": 0, "b": 8},
        {"step": 1, "a": 5, "b": 9},
        {"step": 1, "a": 6},
        {"step": 2, "a": 7},
    ]
