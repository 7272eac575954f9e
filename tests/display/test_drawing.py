"""What is drawn for given events. No process is started."""

import base64
import io
import itertools
import math
import re
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.live import Live

from nbaccel import history, tqdm
from nbaccel._display import bar_markup, chart_markup, outlet, surface
from nbaccel._display.chart import Curve
from nbaccel._display.lines import LineBuffer
from nbaccel._display.progress import GroupBar
from nbaccel._display.reports import Metrics, Progress
from nbaccel._display.view import View
from nbaccel._runtime import events
from nbaccel._tracking.charting import ChartFeed


@pytest.fixture
def shown(monkeypatch):
    """What a view publishes to a notebook, by display."""
    outputs = {}

    def publish(data, metadata, transient, update):
        "".join(data.values()).encode()  # as the kernel does
        outputs[transient["display_id"] if transient else len(outputs)] = data

    shell = SimpleNamespace(display_pub=SimpleNamespace(publish=publish))
    monkeypatch.setattr(surface, "current", lambda: surface.Notebook(shell))
    return outputs


def text_of(shown):
    return "\n".join(data.get("text/plain", "") for data in shown.values())


def sent_by(task):
    """The events of `task`, run as a rank runs it."""
    sent = []
    outlet.end_call()
    events.install_sink(sent.append)
    try:
        try:
            task()
        except (Exception, KeyboardInterrupt) as error:
            outlet.note_failure(error)
        outlet.end_call()
    finally:
        events.install_sink(None)
    return sent


def bar_of(*reports, ranks=None):
    bar = GroupBar((0, 0))
    for rank, report in zip(ranks or itertools.count(), reports, strict=False):
        bar.update(rank, report)
    return bar


LOOPS = {
    "for i in bar(): pass": "done",
    "for i in bar(): pass\n1 / 0": "done",
    "for i in bar(): break": "stopped",
    "for i in bar(): break\n1 / 0": "stopped",
    "def f():\n for i in bar(): return\nf()\n1 / 0": "stopped",
    "next(iter(bar()))\n1 / 0": "stopped",
    "for i in zip(range(2), bar()): pass\n1 / 0": "stopped",
    "try:\n for i in bar(): 1 / 0\nexcept ArithmeticError: pass\n{}[0]": "stopped",
    "try: 1 / 0\nexcept ArithmeticError:\n for i in bar(): pass\n raise": "done",
    "for i in bar(): 1 / (2 - i)": "failed",
    "for i in enumerate(bar()): 1 / 0": "failed",
    "for i in (j for j in bar()): 1 / 0": "failed",
    "for i in bar():\n with open('/dev/null'): 1 / 0": "failed",
    "for i in bar():\n try: 1 / 0\n finally: pass": "failed",
    "for i in bar(1 / j for j in (1, 0)): pass": "failed",
    "with bar() as b: b.update(); 1 / 0": "failed",
    "def f():\n b = bar()\n b.update()\n 1 / 0\nf()": "failed",
    "for i in bar(): raise KeyboardInterrupt": "interrupted",
    "with bar(): raise KeyboardInterrupt": "interrupted",
}


@pytest.mark.parametrize("total", [4, None])
@pytest.mark.parametrize("code", LOOPS)
def test_a_bar_knows_how_its_loop_ended(code, total):
    def bar(items=range(4)):
        return tqdm(iter(items), total=total)

    reports = sent_by(lambda: exec(code, {"bar": bar}))
    assert bar_of(reports[-1]).state == LOOPS[code]


def test_the_worst_ending_of_any_rank_is_the_bars():
    left = Progress((0, 0), 2, 5, 1.0, closed=True, ending="stopped")
    assert bar_of(left, replace(left, ending="interrupted")).state == "interrupted"
    died = bar_of(replace(left, ending="interrupted"), replace(left, closed=False, ending=None))
    died.stop("failed")
    assert died.state == "failed"


def drawn(bar):
    html = bar_markup.for_notebook([bar], 0).html.partition("</summary>")[0]
    return re.sub("<[^>]*>", "", html)


def test_the_rate_is_that_of_the_count_beside_it():
    done = Progress((0, 0), 6, 6, 3.0, rate=99, closed=True)
    assert drawn(bar_of(done, done)) == "100% · 6/6 per rank · 00:03 · 2.0 it/s (4.0 it/s in total)"
    assert "6/6 [00:03<00:00,  2.00it/s]" in bar_markup.for_terminal([bar_of(done, done)]).text
    uneven = bar_of(done, replace(done, n=3, total=3, elapsed=1.0))
    assert drawn(uneven) == "100% · 9/9 in total over 2 ranks · 00:03 · 3.0 it/s"
    assert "3.00it/s, in total over 2 ranks" in bar_markup.for_terminal([uneven]).text
    assert drawn(bar_of(replace(done, initial=3))).endswith("00:03 · 1.0 it/s")
    shared = replace(done, may_repeat=True)
    assert drawn(bar_of(shared, shared)) == "100% · 6/6 per rank · 00:03 · 2.0 it/s"
    going = Progress((0, 0), 30, 90, 3.0, rate=10)
    assert "10.0 it/s (30.0 it/s in total)" in drawn(bar_of(replace(going, n=60, rate=20), going))


def test_a_postfix_and_a_lone_bar_name_their_rank():
    plain = Progress((0, 0), 6, 6, 3.0, closed=True)
    one, two = replace(plain, postfix="a=1"), replace(plain, postfix="a=2")
    assert drawn(bar_of(one, two)).endswith("· rank 0: a=1")
    assert drawn(bar_of(plain, two)).endswith("· rank 1: a=2")
    assert drawn(bar_of(one, one)).endswith("· a=1")
    assert drawn(bar_of(plain, ranks=[1])).startswith("rank 1 · ")


def test_bytes_read_as_bytes():
    fetched = Progress((0, 0), 79.6e6, None, 2.0, unit="B", unit_divisor=1000, closed=True)
    assert drawn(bar_of(fetched)) == "79.6 MB · 00:02 · 39.8 MB/s"


def chart_of(steps, values):
    curve = Curve()
    curve.add(0, steps, values)
    return chart_markup.draw(curve.summary("name", is_final=True))


def read(label):
    scale = {"k": 1e3, "M": 1e6, "G": 1e9}.get(label[-1], 1)
    return float(label.rstrip("kMG").replace(",", "")) * scale


@given(
    st.floats(-1e15, 1e15).filter(lambda first: abs(first) > 1e-30),
    st.floats(-12, 2),
    st.sampled_from([1, -1]),
    st.sampled_from([0, 10**4, 1_700_000_000_000]),
)
def test_each_label_is_whole_and_stands_at_its_own_value(first, exponent, sign, first_step):
    values = [first + i * sign * abs(first) * 10**exponent for i in range(10)]
    steps = [first_step + i for i in range(10)]
    chart = chart_of(steps, values)
    svg = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]*)', chart.html)[1]))
    line = [tuple(map(float, p.split(","))) for p in svg.find("{*}polyline").get("points").split()]
    (left, bottom), (right, top), span = line[0], line[-1], values[-1] - values[0]
    labels = {"end": [], "middle": []}
    for label in svg.iterfind(".//{*}text"):
        labels[label.get("text-anchor")].append(label.text)
        x, y = float(label.get("x")), float(label.get("y")) - 3.5
        width = 6 * len(label.text.replace(",", ""))
        if label.get("text-anchor") == "end":
            truth = values[0] + span * (y - bottom) / (top - bottom)
            assert abs(read(label.text) - truth) < abs(span) / 50 and x >= width
        else:
            truth = first_step + 9 * (x - left) / (right - left)
            assert abs(read(label.text) - truth) < 0.1 and width / 2 <= x <= 320 - width / 2
    assert len(labels["end"]) > 1 and labels["middle"]
    assert abs(read(chart.text.split()[1]) - values[-1]) < abs(span) / 50


def test_a_loss_that_falls_to_nearly_nothing_has_round_labels():
    html = chart_of([9, 99], [0.8571, 1.694e-4]).html
    svg = base64.b64decode(re.search('base64,([^"]*)', html)[1]).decode()
    labels = re.findall(">([^<]+)</text>", svg)
    assert labels == ["0.2", "0.4", "0.6", "0.8", "20", "40", "60", "80"]


@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.floats()), min_size=1)
)
def test_any_points_can_be_charted(points):
    steps, values = map(list, zip(*points, strict=True))
    assert ("<img" in chart_of(steps, values).html) == any(map(math.isfinite, values))


def test_what_cannot_be_drawn_is_said_once_and_the_rest_is_drawn(shown):
    view = View([0])
    view.handle(0, events.Display({"text/plain": "half \ud83d"}))
    for _ in range(2):
        view.handle(0, events.Display({"text/plain": None}))
    view.handle(0, Progress((0, 0), 1, 1, 1.0, description="\udc80", closed=True))
    view.close()
    lines = text_of(shown).splitlines()
    assert [line[:20] for line in lines] == [
        "half �",
        "Some output could no",
        "�: 100%|██████████| ",
    ]


def test_numbers_that_no_float_holds_are_sent_all_the_same():
    def task():
        ChartFeed().add({"big": -(10**400)}, step=10**400)

    [(steps, values)] = sent_by(task)[-1].series.values()
    assert steps[0] > 1e308 and values == [-math.inf]


def log_cell(records, *batches):
    """Each batch is a rank, its accelerator's name, and its counted steps and values of `loss`."""
    view = View([0, 1], records=records)
    for rank, source, steps, values in batches:
        view.handle(rank, Metrics(source, {"loss": (steps, values)}, counted=True))
    view.close()
    return [each.tolist() for each in history()["loss"]]


@pytest.mark.parametrize("order", ["1010", "1100", "0101", "0110"])
def test_points_that_overtake_a_line_on_one_rank_do_not_split_it(order, capsys):
    points, line = Metrics("a", {"x": ([0], [1])}), events.Output("stdout", "all say\n")
    view, sent = View([0, 1], is_replay=True), [[points, line], [line, points]]
    for rank in map(int, order):
        view.handle(rank, sent[rank].pop(0))
    view.close()
    assert [each for each in capsys.readouterr().out.splitlines() if "say" in each] == ["all say"]


def test_a_rank_joins_the_run_that_another_began_alone(shown):
    records = {}
    log_cell(records, (0, "a0", [0, 1], [1, 2]))
    assert log_cell(records, (1, "a1", [0], [10]), (0, "a0", [2], [20])) == [[0, 1, 2], [1, 2, 15]]
    log_cell(records, (0, "b0", [0], [5]))
    assert log_cell(records, (1, "c1", [0], [1]), (0, "c0", [0], [3])) == [[0], [2]]
    assert log_cell(records, (1, "d1", [0], [7])) == [[0], [7]]
    assert log_cell(records, (1, "a1", [1], [4]), (0, "a0", [3], [6]))[0] == [0, 1, 2, 3]
    assert "step=" not in text_of(shown)


def test_a_given_step_is_never_moved_and_counting_goes_on_from_it():
    feed = ChartFeed()
    sent = sent_by(lambda: [feed.add({"x": 0}, step) for step in (None, None, 7, None)])
    sent += sent_by(lambda: feed.add({"x": 0}, None))
    steps = [(step, each.counted) for each in sent for step in each.series["x"][0]]
    assert steps == [(0, True), (1, True), (7, False), (8, False), (9, True)]


def test_counts_that_drift_apart_within_a_cell_are_warned_of(shown):
    log_cell({}, (0, "a", [0, 1, 2], [1, 1, 1]), (1, "b", [0, 1], [1, 1]))
    assert "step=" not in text_of(shown)
    log_cell({}, (0, "a", [0, 2], [1, 1]), (1, "b", [0, 1], [1, 1]))
    assert "pass `step=`" in text_of(shown)


@pytest.mark.parametrize("height", [1, 2, 5])
@pytest.mark.parametrize("chunk", [1, 7, 10**6])
def test_a_block_that_rich_redraws_leaves_its_last_state(height, chunk):
    console = Console(file=io.StringIO(), force_terminal=True, highlight=False, _environ={})
    with Live(console=console, auto_refresh=False) as live:
        for step in range(30):
            live.update("\n".join(f"{line} at {step}" for line in "abcde"[:height]), refresh=True)
            if step % 20 == 5:
                console.out("said", step)
    written, buffer = console.file.getvalue() + "after\n", LineBuffer()
    lines = [
        line for at in range(0, len(written), chunk) for line in buffer.feed(written[at:][:chunk])
    ]
    assert lines == ["said 5", "said 25", *(f"{x} at 29" for x in "abcde"[:height]), "after"]


def test_a_hidden_cursor_loses_no_line():
    buffer, lines = LineBuffer(), [str(number) for number in range(200)]
    early = buffer.feed("\x1b[?25l" + "\n".join(lines))
    assert len(early) > 100 and buffer.peek(80).endswith("198\n199")
    assert early + buffer.finish() == lines
