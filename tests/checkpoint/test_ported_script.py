"""A script in diffusers' style, with nothing changed but its imports."""

import re
import runpy
import sys
from pathlib import Path

import torch

from tests.engine.support import on_ranks

SCRIPT = Path(__file__).with_name("train_denoiser.py")


def test_stopped_and_resumed_it_ends_with_the_weights_that_accelerate_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("NBACCEL_RESTORE_LOADER_POSITION", "0")
    ported = tmp_path / "ported.py"
    text = SCRIPT.read_text().replace("import accelerate\n", "import nbaccel as accelerate\n")
    ported.write_text(re.sub(r"(?m)^from accelerate", "from nbaccel", text))

    def run(script, *arguments):
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")

    def trained(script, name, stops):
        for options in [*(["--stop_at", str(step)] for step in stops), []]:
            on_ranks(2, run, str(script), str(tmp_path / name), *options)
        left = sorted(path.name for path in (tmp_path / name).iterdir())
        assert left == ["checkpoint-10", "checkpoint-12", "trained.pt"]
        return torch.load(tmp_path / name / "trained.pt")

    # It goes on from an epoch's last batch, and then from the middle of one.
    ours = trained(ported, "ours", [5, 7])
    torch.testing.assert_close(ours, trained(ported, "whole", []), rtol=0, atol=0)
    torch.testing.assert_close(ours, trained(SCRIPT, "theirs", [7]))
