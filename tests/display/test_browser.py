"""What a user sees in JupyterLab. NBACCEL_SCREENSHOTS names a folder for the manual's pictures."""

import base64
import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.lab import can_go_offline, open_lab

pytestmark = pytest.mark.integration

DIGITS = """
import os, time, torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from nbaccel import Accelerator, history, notebook_launcher, tqdm

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)

digits = load_digits()
pixels = torch.tensor(digits.data / 16).float()
data = torch.utils.data.TensorDataset(pixels, torch.tensor(digits.target))
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)

class Paced(torch.utils.data.Dataset):
    "Stops a third and two thirds of the way through, until the test has looked."
    def __len__(self):
        return len(data)
    def __getitem__(self, index):
        wait_for(f"part {index // 600}")
        return data[index * 31 % len(data)]

loader = torch.utils.data.DataLoader(Paced(), batch_size=10)
"""
TRAIN = """
%%distributed
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in tqdm(loader, desc="train"):
    optimizer.zero_grad()
    loss = cross_entropy(logits := model(x), y)
    accelerator.backward(loss)
    optimizer.step()
    accelerator.log({"loss": loss, "accuracy": (logits.argmax(1) == y).float().mean()})
"""


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "digits.py").write_text(DIGITS)
    with open_lab(folder) as lab:
        assert lab.run("%load_ext nbaccel\n%run -i digits.py") == ""
        yield lab


@pytest.fixture
def lab(shared_lab, request):
    """With an empty notebook. Its folder keeps a picture of how each test left it."""
    shared_lab.clear()
    yield shared_lab
    shared_lab.page.screenshot(path=shared_lab.folder / f"{request.node.name}.png")
    if shared_lab.cells.locator(".jp-InputPrompt", has_text="*").count():
        shared_lab.press_stop()  # so that one failure does not hold up the other tests


def for_the_manual(element, name):
    if folder := os.environ.get("NBACCEL_SCREENSHOTS"):
        element.screenshot(path=Path(folder, f"{name}.png"))


def headline(cell, description):
    return cell.output.locator("summary", has_text=description)


def tick_labels(chart):
    svg = base64.b64decode(chart.get_attribute("src").partition(",")[2]).decode()
    return re.findall(r'text-anchor="end">([^<]*)<', svg)


def test_stop_at_a_debuggers_prompt_ends_the_cell_quietly(lab):
    cell = lab.start(
        "%%distributed -n 2\nkept = 40 + accelerator.process_index\nbreakpoint()\nkept"
    )
    cell.shows("(Pdb)")
    lab.press_stop()
    text = cell.wait()
    assert re.search(r"Cell In\[\d+\]\(4\)<module>\(\)\n.*-> kept", text)
    assert not re.search("Error|Interrupt|busy|Quit", text)

    assert "rank 1 raised" in lab.run("%%distributed\n1 / (kept - 41)")
    cell = lab.start("%nbaccel debug")
    cell.shows("(Pdb)")
    lab.press_stop()
    assert not re.search("Error|Interrupt|busy|Quit", cell.wait())
    assert lab.run("%nbaccel pull kept --all\nprint(kept)").strip() == "[40, 41]"

    cell = lab.start("""
        def train():
            try:
                breakpoint()
                time.sleep(600)
            finally:
                open(f"tidied {os.environ['RANK']}", "w").close()
        notebook_launcher(train, num_processes=2)
        print("went on")
    """)
    cell.shows("(Pdb)")
    lab.press_stop()
    assert not re.search("Error|Interrupt|busy|Quit|went on", cell.wait())
    assert lab.run("wait_for('tidied 0'); wait_for('tidied 1')") == ""


def test_the_widgets_stop_asks_first_and_new_ranks_are_announced(lab):
    widget = lab.start("%nbaccel config")
    cell = lab.start("%%distributed -n 2\nwork = 7\nwait_for('trained')")
    widget.shows("These buttons answer when the cell ends")
    widget.click("Stop")
    widget.click("Stop")
    (lab.folder / "trained").touch()
    cell.wait()
    widget.shows("discards their variables")
    widget.click("Keep")
    assert lab.run("%%distributed\nprint(work, accelerator.num_processes)").strip() == "7 2"

    widget.click("Stop")
    widget.click("Discard")
    widget.shows("No ranks are running")
    assert re.match(r"Started: 1 rank on cpu.*restart -n 2", lab.run("%%distributed\npass"))


def test_a_restart_that_is_refused_ends_nothing(lab):
    lab.run("%nbaccel restart -n 2")
    lab.run("%%distributed\nwork = 8")
    refusal = lab.run("%nbaccel restart --mixed-precision fp8")
    assert re.match(r"(?s)ConfigError: .*cannot run on this device.*left as they are", refusal)
    assert lab.run("%%distributed\nprint(work, accelerator.num_processes)").strip() == "8 2"


def test_counted_steps_agree_after_an_interrupt_and_outlive_a_launch(lab):
    cell = lab.start("""
        %%distributed -n 2
        for value in range(3 + accelerator.process_index):
            accelerator.log({"loss": value})
        accelerator.wait_for_everyone()
        print("a step apart")
        time.sleep(600)
    """)
    cell.shows("a step apart")
    lab.press_stop()
    assert "step 3, rank 1" in cell.wait()
    lab.run("notebook_launcher(lambda: Accelerator().log({'other': 1}), num_processes=2)")
    again = "%%distributed\nfor value in (10, 20):\n    accelerator.log({'loss': value})"
    assert re.search(r"loss\s+20\s+step 5, mean of 2 ranks", lab.run(again))
    points = lab.run("print(*(each.tolist() for each in history()['loss']))")
    assert points.strip() == "[0, 1, 2, 3, 4, 5] [0.0, 1.0, 2.0, 3.0, 10.0, 20.0]"


def test_a_shared_notebooks_chart_can_be_read_in_both_themes(lab):
    lab.run("""
        %%distributed -n 2
        for step in tqdm(range(12), desc="train"):
            accelerator.log({"loss": 1 / (1 + step + accelerator.process_index)}, step=step)
    """)
    with lab.shared_copy() as cell:
        for theme in ("Dark", "Light"):
            lab.set_theme(theme)
            lab.page.screenshot(path=lab.folder / f"untrusted-{theme}.png")
            picture = cell.output.get_by_role("img").screenshot()
            pixels = np.array(Image.open(io.BytesIO(picture)).convert("RGB"), int)
            differences = np.abs(pixels - pixels[0, 0]).max(axis=2)
            labels, curve = differences[:120, :30], differences[:120, 40:]
            assert (labels > 80).sum() > 30 and (curve > 150).sum() > 200
        assert re.search(r"mean of 2 ranks\s*$", cell.output.inner_text())
        assert cell.output.locator("summary div div div").bounding_box()["width"] > 100  # the bar


def test_what_is_hard_to_draw_does_not_end_the_launch(lab):
    text = lab.run("""
        def train():
            accelerator = Accelerator()
            for step in tqdm(range(4), desc="half \\ud83d"):
                accelerator.log({"far": 1.0}, step=10**18 + step)
            return "done"
        print(notebook_launcher(train, num_processes=2))
    """)
    assert re.fullmatch(r"(?s)half \ufffd.*4/4.*far.*step 1e\+18.*done\s*", text)


def test_each_bar_says_what_happened_to_it(lab):
    cell = lab.start("""
        %%distributed -n 2
        import itertools
        for step in tqdm(range(10), desc="left"):
            if step == 3:
                break
        for step in tqdm(itertools.count(), desc="crashed"):
            assert step < 5
    """)
    cell.wait()
    expect(headline(cell, "left")).to_contain_text(re.compile("3/10.*stopped"))
    expect(headline(cell, "crashed")).to_contain_text(re.compile("5 it.*failed"))
    track = headline(cell, "crashed").get_by_role("progressbar")
    assert track.locator("div").bounding_box()["width"] < track.bounding_box()["width"] / 2

    cell = lab.start("""
        %%distributed
        for _ in tqdm(range(10), desc="counted"):
            for _ in tqdm(itertools.count(), desc="endless"):
                time.sleep(0.01)
    """)
    cell.shows(re.compile("endless.*rank 1"))
    lab.press_stop()
    cell.wait()
    for description in ("counted", "endless"):
        expect(headline(cell, description)).to_contain_text("interrupted")


def test_a_bars_numbers_agree_and_say_whose_they_are(lab):
    cell = lab.start("""
        %%distributed -n 2
        def lasting(seconds, **options):
            bar = tqdm(**options)
            bar.start_t -= seconds
            return bar

        with lasting(3, total=3, desc="epochs", unit="epoch") as bar:
            bar.set_postfix(loss=accelerator.process_index)
            bar.n = 3
        if accelerator.process_index == 1:
            with lasting(1000, total=39.8e9, desc="fetch", unit="B", unit_scale=True) as bar:
                bar.n = bar.total
    """)
    text = cell.wait()
    numbers = r"3/3 per rank · 00:03 · 1.0 (epoch/s|s/epoch) \([12]\.\d epoch/s in total\)"
    assert re.search(numbers + " · rank 0: loss=0", text)
    assert re.search(r"fetch\s+rank 1 · 100% · 39.8G/39.8G · 16:40 · 39.8 MB/s", text)


def test_no_label_of_a_chart_misleads(lab):
    cell = lab.start("""
        %%distributed -n 2
        long = "validation/encoder/layers/attention/output/gradient_norm/"
        for i in range(10):
            accelerator.log({long + "near_one": 1 + i * 1e-7}, step=i)
            accelerator.log({long + "tiny": -1.23456e-5 - i * 1e-10, "large": 2e9 + i * 10}, step=i)
    """)
    text = cell.wait()
    assert re.search(r"(?s)near_one 1.0000009 .*tiny -1.23465e-5 .*large 2,000,000,090 ", text)
    for name in cell.output.locator("b[style*=color]").locator("..").all():
        assert name.evaluate("line => line.scrollWidth <= line.clientWidth")
    labels = [tick_labels(chart) for chart in cell.output.get_by_role("img").all()]
    assert labels == [
        ["1", "1.0000005"],
        ["-1.23465e-5", "-1.2346e-5"],
        ["2,000,000,000", "2,000,000,050"],
    ]


def test_a_missing_name_is_said_to_live_where_it_does(lab):
    lab.run("threshold = 1")
    lab.run("%%distributed -n 2\nweights = 1\nif accelerator.process_index:\n    second = 2")
    for code, hint in {
        "weights": "`weights` lives in the ranks.*`%nbaccel pull weights`",
        "notebook_launcher(lambda: weights)": "lives in the ranks.*`%nbaccel pull weights`",
        "%nbaccel pull threshold": "`threshold` lives in the kernel.*`%nbaccel push threshold`",
        "%nbaccel pull second": "lives in rank 1 only.*`%nbaccel pull second --rank 1`",
        "%nbaccel push weights": "`weights` lives in the ranks.*`%nbaccel pull weights`",
        "%%distributed\nwieghts": "Did you mean 'weights'",
    }.items():
        text = lab.run(code)
        assert re.search(hint, text) and len(re.findall("lives in|Did you mean", text)) == 1, text


def test_a_syntax_error_reads_as_in_an_ordinary_cell(lab):
    expected = r"\s*Cell In\[\d+\], line 3\n +y = = 2\n +\^\nSyntaxError: invalid syntax\s*"
    assert re.fullmatch(expected, lab.run("# ordinary\nx = 1\ny = = 2"))
    assert re.fullmatch(expected, lab.run("%%distributed\nx = 1\ny = = 2"))


def test_a_launch_with_no_network_says_nothing_of_it(lab):
    if not can_go_offline():
        pytest.skip("needs `unshare -rn` and `ip`")
    text = lab.run("""
        import socket
        def train():
            Accelerator().prepare(torch.nn.Linear(1, 1))
            torch.distributed.new_group().get_group_store().clone()
            try:
                socket.getnameinfo(("::ffff:127.0.0.1", 0), 0)
            except OSError as error:
                return error.errno
        print(notebook_launcher(train, num_processes=2) == socket.EAI_AGAIN)
    """)
    assert text.strip() == "True"  # the lookup still fails, as it did before the launch


def test_a_rich_bar_of_two_lines_is_drawn_once(lab):
    cell = lab.start("""
        from rich.progress import Progress
        def train():
            with Progress(auto_refresh=False) as progress:
                tasks = [progress.add_task(name, total=20) for name in ("upper", "lower")]
                for step in range(20):
                    if step == 10:
                        wait_for("half seen")
                    for task in tasks:
                        progress.update(task, advance=1, refresh=True)
        notebook_launcher(train, num_processes=1)
    """)
    cell.shows(re.compile(r"upper.*50%.*lower.*50%", re.DOTALL))
    (lab.folder / "half seen").touch()
    assert re.fullmatch(r"\s*upper.*100%.*\nlower.*100%.*\s*", cell.wait())


def test_every_copy_of_the_widget_shows_the_one_state(lab):
    lab.run("%nbaccel stop")
    one, other = lab.start("%nbaccel config"), lab.start("%nbaccel config")
    other.wait()
    expect(one.output.get_by_role("button", name="fp8")).to_be_disabled()
    one.output.locator("select").select_option(label="2")
    other.shows("num_processes=2")
    one.click("Apply")
    other.shows("Applied")
    other.click("Start")
    for command, state in (
        ("", "Running: 2 ranks"),
        ("%nbaccel stop", "No ranks are running"),
        ("%nbaccel start -n 1", "Running: 1 rank "),
    ):
        if command:
            lab.run(command)
        for copy in (one, other):
            copy.shows(state)
            expect(copy.output.locator("option:checked")).to_have_text("2")
    lab.run("%nbaccel restart -n 2")
    one.shows("Running: 2 ranks")
    for_the_manual(one.output, "widget-light")


def test_the_bar_and_the_charts_move_while_the_cell_runs(lab):
    lab.run("%nbaccel restart -n 2")
    (lab.folder / "part 0").touch()
    cell = lab.start(TRAIN)
    cell.shows(re.compile(r"30/90.*rank 1"))
    cell.shows("step 29, mean of 2 ranks")
    chart = cell.output.get_by_role("img").first
    early = chart.get_attribute("src")
    (lab.folder / "part 1").touch()
    cell.shows("60/90 per rank")
    cell.shows("step 59, mean of 2 ranks")
    expect(chart).not_to_have_attribute("src", early)
    for theme in ("Dark", "Light"):
        lab.set_theme(theme)
        for_the_manual(cell.element, f"training-{theme.lower()}")
    (lab.folder / "part 2").touch()
    assert re.fullmatch(r"(?s)train.*step 89, mean of 2 ranks\s*", cell.wait())
    expect(cell.output.get_by_role("progressbar").first).to_have_attribute("aria-valuenow", "100")
    assert "idle" in lab.run("%nbaccel status")


def test_the_report_has_a_row_for_each_rank(lab):
    lab.run("""
        %%distributed -n 2
        def read(rows):
            time.sleep(0.02)
            return torch.stack(rows)
        layer, slow = accelerator.prepare(
            torch.nn.Linear(1024, 1024),
            torch.utils.data.DataLoader(torch.ones(6400, 1024), 64, collate_fn=read),
        )
        for x in slow:
            accelerator.backward(layer(x).sum())
    """)
    cell = lab.start("import nbaccel; nbaccel.report()")
    assert "samples/s" in cell.wait()
    expect(cell.output.locator("tr")).to_have_count(3)
    for_the_manual(cell.output, "report")
