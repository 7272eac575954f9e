"""Progress bars and charts, as a saved notebook holds them."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest

from tests.faults.conftest import as_launch


def drawings(cell):
    return [m for m in cell.messages if m["msg_type"].endswith("display_data")]


def html(cell):
    return "".join(data.get("text/html", "") for data in cell.displays)


@pytest.mark.parametrize(
    "source",
    ["nbaccel", "tqdm", "tqdm.auto", "tqdm.notebook", "fastprogress"],
)
def test_every_kind_of_bar_is_one_clean_bar(kernel, on_ranks, source):
    name = "progress_bar" if source == "fastprogress" else "tqdm"
    kernel.run(f"from {source} import {name} as bar")
    cell = kernel.run(on_ranks("for _ in bar(range(7)):\n    accelerator.wait_for_everyone()"))
    [data] = cell.displays
    assert cell.stream() == ""
    assert re.match(r"\s*100%.* 7/7 .*\n +rank 0.*7/7.*\n +rank 1.*7/7", data["text/plain"])
    assert 'aria-valuenow="100"' in data["text/html"]


def test_a_straggler_is_seen_while_the_bar_runs(kernel, on_ranks, tmp_path):
    body = f"""
        for step in nbaccel.tqdm(range(10), desc="work"):
            if (rank(), step) == (1, 3):
                wait_for_file({str(tmp_path / "go")!r})
    """
    cell = kernel.start(on_ranks(body))
    behind = r"work: +30%.* 3/10 .*\n +rank 0.*10/10.*\n +rank 1.*3/10"
    kernel.follow(cell, until=lambda cell: re.search(behind, cell.text))
    (tmp_path / "go").touch()
    assert "work: 100%" in kernel.follow(cell).text


def test_nested_bars_postfix_write_and_unknown_totals(kernel, on_ranks):
    body = """
        outer = nbaccel.tqdm(range(2), desc="outer")
        for epoch in outer:
            for _ in nbaccel.tqdm(range(3), desc="inner", leave=False):
                accelerator.wait_for_everyone()
            outer.set_postfix(loss=0.25)
            outer.write(f"epoch {epoch}")
        for _ in nbaccel.tqdm(iter(range(5)), desc="endless", total=None):
            pass
    """
    cell = kernel.run(on_ranks(body))
    assert cell.stream() == "epoch 0\nepoch 1\n" and "inner" not in cell.text
    assert re.search(r"outer: 100%.*loss=0.25", cell.text) and re.search(r"endless: 5", cell.text)


def test_a_bar_on_the_main_process_alone_finishes(kernel, on_ranks):
    kernel.run("from tqdm.auto import tqdm")
    cell = kernel.run(
        on_ranks("for _ in tqdm(range(4), disable=not accelerator.is_main_process): pass")
    )
    assert re.match(r"\s*100%.* 4/4 ", cell.text) and "rank 1" not in cell.text


def test_a_bar_that_an_error_stopped_stays_where_it_was(kernel, on_ranks):
    cell = kernel.fail(on_ranks("for step in nbaccel.tqdm(range(10)):\n    assert step < 4"))
    assert " 4/10 " in cell.text


def test_a_bar_and_a_chart_work_in_the_kernel_alone(kernel):
    cell = kernel.run("""
        alone = Accelerator()
        for step in nbaccel.tqdm(range(5)):
            alone.log({"value": step}, step=step)
    """)
    assert " 5/5 " in cell.text and "<img alt" in html(cell)
    assert kernel.value("nbaccel.history()['value'].values.tolist()") == [0, 1, 2, 3, 4]


def test_users_text_stays_text(kernel, on_ranks):
    body = """
        evil = '<img src=x onerror="alert(1)">'
        for _ in nbaccel.tqdm(range(2), desc=evil, unit=evil, postfix=evil, colour=evil):
            accelerator.log({evil: 1.0})
    """
    markup = html(kernel.run(on_ranks(body)))
    assert "&lt;img" in markup and "<img src=x" not in markup and 'onerror="' not in markup


def test_the_history_is_read_in_the_kernel(kernel, on_ranks):
    body = """
        for step in range(3):
            accelerator.log({"loss": torch.tensor(step + 10.0 * rank()), "lr": 0.5}, step=step * 2)
    """
    assert html(kernel.run(on_ranks(body))).count("<img alt") == 2
    assert kernel.value("[a.tolist() for a in nbaccel.history()['loss']]") == [[0, 2, 4], [5, 6, 7]]
    assert kernel.value("nbaccel.history(rank=1)['loss'].values.tolist()") == [10, 11, 12]


def test_each_run_of_a_sweep_has_its_own_chart(kernel, on_ranks):
    body = """
        for value in range(3):
            run = Accelerator()
            for step in range(2):
                run.log({"loss": value}, step=step)
    """
    markup = html(kernel.run(on_ranks(body)))
    assert markup.count("<img alt") == 3 and "loss (run 3)" in markup
    assert kernel.value("[a.tolist() for a in nbaccel.history()['loss']]") == [[0, 1], [2, 2]]


def test_a_fast_loop_sends_about_ten_small_messages_a_second(kernel):
    points = 50_000
    body = f"""
        for step in nbaccel.tqdm(range({points}), mininterval=0):
            accelerator.log({{"wave": step % 1000}}, step=step)
    """
    cell = kernel.run(as_launch(body, 1))
    seconds = (
        cell.messages[-1]["header"]["date"] - cell.messages[0]["header"]["date"]
    ).total_seconds()
    assert len(drawings(cell)) <= 10 * seconds + 10
    assert len(html(cell)) < 20_000
    assert kernel.value("len(nbaccel.history()['wave'].steps)") == points


def test_a_terminal_gets_one_ordinary_bar():
    script = """
import time, nbaccel
def work():
    for _ in nbaccel.tqdm(range(20), desc="work"):
        time.sleep(0.02)
nbaccel.notebook_launcher(work, (), 2)
"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(theirs)
        written = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(4096):
                    written += chunk
            except OSError:
                pass  # how a terminal says that it has closed
    text = written.decode()
    assert process.returncode == 0 and text.count("\n") == 1 and text.count("work:") > 1
    assert re.search(r"work: 100%\|█+\| 20/20 \[.*it/s\]\r\n$", text)


def test_a_total_that_is_no_number_is_unknown(kernel):
    cell = kernel.run(as_launch("for _ in nbaccel.tqdm(range(3), total=float('nan')): pass", 1))
    assert cell.text.startswith("3it")
