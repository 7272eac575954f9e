"""The user's own modules, which the launcher and the magic must see alike."""

import pytest

from tests.support import preamble
from tests.support.kernel import Kernel

SETTINGS = """
import os, pathlib
A = B = LR = 1
BATCH, GONE = 8, 0
DIR = pathlib.Path("old")
OPT = {"k": 1, "sizes": [1]}
WHO = os.environ.get("RANK")
NAMES = []
_ready = False
class CFG:
    class train:
        lr = 1
def opt(): return OPT["k"]
def set_up():
    global _ready
    _ready = True
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "early.py").write_text("K = 1\nHALF = K / 2\nOPT = {'k': 1}\nclass C: size = 1")
    kernel = Kernel(folder)
    kernel.run("import early\nearly.K = early.HALF = early.OPT['k'] = early.C.size = early.NEW = 5")
    (folder / "first.py").write_text(f"import nbaccel\n{SETTINGS}\nHALF = A / 2")
    kernel.run("import first\nfirst.HALF = 3")
    kernel.run(preamble.IMPORTS + "import importlib\n%load_ext nbaccel")
    yield kernel
    kernel.close()


def everywhere(kernel, expression):
    """Its one value, in a launch and under the magic."""
    launched = kernel.value(f"notebook_launcher(lambda: ({expression}))")
    kernel.run("%nbaccel start -n 2")
    assert kernel.on_ranks(expression) == [launched] * 2
    return launched


def test_a_module_imported_before_nbaccel_is_compared_with_its_files_literals(kernel):
    for code in ("notebook_launcher(lambda: early.K);", "%%distributed -n 2\nearly;"):
        [note] = kernel.run(code).text.splitlines()
        assert note.startswith("The ranks' `early.HALF` is not the kernel's")
    kernel.run("early.HALF = 7")
    look = "early.K, early.HALF, early.OPT, early.C.size, early.NEW"
    assert everywhere(kernel, look) == (5, 7, {"k": 5}, 5, 5)


def test_a_module_that_is_the_first_to_import_nbaccel_is_seen_when_it_has_run(kernel):
    (kernel.cwd / "first.py").write_text(f"import nbaccel\n{SETTINGS}\nHALF = A / 2\nB = 9")
    assert everywhere(kernel, "first.HALF, first.B, first.WHO is None") == (3, 9, False)


def test_whatever_has_changed_since_the_import_is_sent(kernel):
    (kernel.cwd / "cfg.py").write_text(SETTINGS)
    (kernel.cwd / "plugin.py").write_text("import cfg\ncfg.NAMES.append('plugin')")
    kernel.run("import cfg, plugin, numpy as np, pathlib\nfrom cfg import OPT, opt")
    look = "cfg.A, cfg.B, float(cfg.LR), cfg.BATCH, str(cfg.DIR), OPT, opt(), cfg.CFG.train.lr, "
    look += "hasattr(cfg, 'GONE'), plugin and cfg.NAMES, cfg.set_up.__name__"
    before = everywhere(kernel, look)
    kernel.run("""
        cfg.A, cfg.B = 2, 3
        cfg.BATCH //= 2
        for cfg.LR in np.logspace(-3, -3, 1): setattr(cfg.CFG.train, "lr", 2)
        cfg.DIR, OPT["k"] = pathlib.Path("new"), 2
        OPT["sizes"].append(2)
        del cfg.GONE
        cfg.set_up()
        cfg.set_up = lambda: None
    """)
    assert everywhere(kernel, look) == kernel.value(look) != before
    assert kernel.on_ranks("cfg.WHO, cfg._ready") == [("0", False), ("1", False)]
    kernel.run("cfg.A = cfg.GONE = 1; OPT['sizes'].pop()")
    assert everywhere(kernel, look) == kernel.value(look)


def test_an_assignment_outlives_an_edit_and_is_undone_by_a_reload(kernel):
    (file := kernel.cwd / "knobs.py").write_text("K = J = 1")
    kernel.run("import knobs; knobs.K = 5")
    assert everywhere(kernel, "knobs.K, knobs.J") == (5, 1)
    kernel.run("importlib.reload(knobs); knobs.K = 5")
    assert everywhere(kernel, "knobs.K, knobs.J") == (5, 1)
    file.write_text("K = J = 22")
    assert everywhere(kernel, "knobs.K, knobs.J") == (5, 22)
    kernel.run("importlib.reload(knobs)")
    assert everywhere(kernel, "knobs.K, knobs.J") == (22, 22)


def test_a_kernels_cell_is_told_once_that_the_ranks_have_changed_a_setting(kernel):
    (kernel.cwd / "progress.py").write_text("STEP, SEEN, LR, BEST = 0, [], 1, float('nan')")
    kernel.run("import progress\n%nbaccel start -n 2")
    kernel.run("%%distributed\nprogress.STEP = 50; progress.SEEN.append(1)")
    assert kernel.run("progress.LR = 2; progress.BEST;").text == ""
    reset = "progress.STEP = 0; progress.SEEN.clear()"
    seen, step = kernel.run(reset).text.splitlines()
    assert "`progress.SEEN`" in seen and "`progress.STEP`, and the ranks have another" in step
    assert kernel.run(reset).text == ""
    assert kernel.on_ranks("progress.STEP, progress.LR") == [(50, 2)] * 2
    (kernel.cwd / "progress.py").write_text("BEST = 3")
    assert kernel.run("importlib.reload(progress); progress.BEST;").text == ""


def test_an_edit_reaches_modules_that_only_the_ranks_have_imported(kernel):
    (package := kernel.cwd / "tools").mkdir()
    (package / "__init__.py").write_text("from .helper import V")
    (file := package / "helper.py").write_text("V = 1")
    look = "__import__('tools').V, __import__('tools').helper.V"
    assert everywhere(kernel, look) == (1, 1)
    file.write_text("V = = 2")
    for _ in range(2):
        assert "SyntaxError" in kernel.fail(f"%%distributed\n{look}").error["evalue"]
    file.write_text("V = 2")
    assert everywhere(kernel, look) == (2, 2)


def test_an_import_that_fails_shows_only_the_users_frames(kernel):
    (kernel.cwd / "broken.py").write_text("1 / 0")
    traceback = kernel.fail("import broken").traceback
    assert "broken.py" in traceback and "importlib" not in traceback and "nbaccel/" not in traceback


def test_a_change_that_cannot_be_pickled_is_mentioned_once(kernel):
    (kernel.cwd / "holder.py").write_text("LOCK = _lock = _size = None")
    kernel.run("import holder, threading\nholder.LOCK = holder._lock = threading.Lock()")
    kernel.run("holder._size = 1")
    [note] = kernel.run("notebook_launcher(os.getpid);").text.splitlines()
    assert "`holder.LOCK` has changed" in note
    assert kernel.run("print(notebook_launcher(lambda: holder._size))").text == "None\n"
