"""The widget, a bar and a chart in JupyterLab. NBACCEL_SCREENSHOTS names a folder for pictures."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import lab

SETUP = """
%load_ext nbaccel
%run -i digits.py
"""
DIGITS = """
import os, time, torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from nbaccel import tqdm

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
        while not os.path.exists(f"part {index // 600}"):
            time.sleep(0.05)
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


@pytest.mark.integration
@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_the_widget_sets_the_ranks_and_the_bar_and_chart_move(tmp_path, theme):
    (tmp_path / "digits.py").write_text(DIGITS)
    (tmp_path / "part 0").touch()
    cells = [
        SETUP,
        "%nbaccel config",
        TRAIN,
        "%nbaccel status",
        "%%distributed\n1 / accelerator.process_index",
    ]
    with lab.open_notebook(tmp_path, cells, theme) as notebook:
        notebook.run(0)
        notebook.wait(0)
        widget = notebook.run(1)
        widget.locator("select").select_option(label="2")
        expect(widget).to_contain_text("num_processes=2")
        expect(widget.get_by_role("button", name="fp8")).to_be_disabled()
        widget.get_by_role("button", name="Apply").click()
        expect(widget).to_contain_text("Applied")

        output = notebook.run(2)
        expect(output).to_contain_text(re.compile(r"30/90.*rank 1"))
        expect(output).to_contain_text("step 29")
        early = output.locator("svg").first.inner_html()
        (tmp_path / "part 1").touch()
        expect(output).to_contain_text("60/90")
        expect(output).to_contain_text("step 59")
        assert output.locator("svg").first.inner_html() != early
        if folder := os.environ.get("NBACCEL_SCREENSHOTS"):
            notebook.cells.nth(2).screenshot(path=Path(folder, f"training-{theme.lower()}.png"))
            widget.screenshot(path=Path(folder, f"widget-{theme.lower()}.png"))
        (tmp_path / "part 2").touch()
        notebook.wait(2)
        expect(output.get_by_role("progressbar").first).to_have_attribute("aria-valuenow", "100")
        expect(notebook.run(3)).to_contain_text("idle")
        expect(notebook.run(4)).to_contain_text("rank 0 raised ZeroDivisionError")
