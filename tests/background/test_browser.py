"""The example notebook and a background cell in JupyterLab, across a restart and a reload."""

import re

import pytest
from playwright.sync_api import expect

from tests.display.test_browser import for_the_manual
from tests.support import notebooks
from tests.support.lab import open_lab

pytestmark = pytest.mark.integration


def await_idle_kernel(lab):
    expect(lab.page.locator("#jp-main-statusbar")).to_contain_text("Python 3 | Idle")


@pytest.mark.timeout(900)
def test_folds_are_compared_after_a_restart_and_a_cell_is_shown_after_a_reload(root, monkeypatch):
    monkeypatch.setenv("NBACCEL_RUNS_DIR", str(root))
    define, queue, follow, compare, score, delete = notebooks.code_cells(
        notebooks.NOTEBOOKS / "background_folds.ipynb"
    )
    with open_lab(root.parent) as lab:
        assert lab.run(define) == ""
        assert "digits-4" in lab.run(queue)
        lab.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        await_idle_kernel(lab)
        assert "12/12" in lab.run(f"assert 'train' not in dir()\n{follow}")
        comparison = lab.start(compare)
        assert comparison.wait().count("finished") == 5
        expect(comparison.output.locator("img")).to_have_count(2)
        for_the_manual(comparison.output, "compare")
        assert float(re.search(r"([\d.]+)% of 1797", lab.run(score))[1]) > 94
        assert "result() gives" in lab.run("folds[0]")
        lab.page.screenshot(path=lab.folder / "folds.png")
        assert lab.run(f"{delete}\nnbaccel.runs()").endswith("There are no runs.")

        lab.clear()
        lab.run("%load_ext nbaccel\nimport os, time")
        lab.run("""
            %%distributed -n 2 --background
            for step in nbaccel.tqdm(range(4), desc="steps"):
                accelerator.log({"loss": 4 - step})
                while step == 2 and not os.path.exists("go"):
                    time.sleep(0.02)
        """)
        lab.command("docmanager:save")
        lab.page.reload()
        await_idle_kernel(lab)
        (shown := lab.start("%nbaccel show")).shows("2/4")
        lab.page.screenshot(path=lab.folder / "shown.png")
        (lab.folder / "go").touch()
        assert "4/4" in shown.wait()
