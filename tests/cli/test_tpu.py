"""`nbaccel launch --tpu`, on torch_xla's CPU plugin."""

import os
import shutil
import subprocess

import pytest

from tests.clusters import training
from tests.strategies import xla

pytestmark = pytest.mark.integration


def launch(shell, line, cores):
    return subprocess.run(
        [xla.python(), "-m", "nbaccel", "launch", "--tpu", *line.split()],
        cwd=shell.folder,
        env={**os.environ, **xla.ENVIRONMENT, "NBACCEL_STRATEGY": "", "CPU_NUM_DEVICES": cores},
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_a_script_trains_on_one_core(shell):
    shutil.copy(training.__file__, shell.folder / "train.py")
    result = launch(shell, "train.py --lr 0.1", cores="1")
    assert result.returncode == 0, result.stderr
    assert training.check(shell.folder / "result.pt", lr=0.1, ranks=1)["kind"] == "XLA"


def test_a_script_runs_on_each_core_of_a_chip_and_the_one_that_fails_is_named(shell):
    shell.write(
        "cores.py",
        """
        import os, sys, time
        from torch_xla import runtime

        rank = runtime.global_ordinal()
        os.mkdir(f"core{rank}-of-{runtime.world_size()}")
        if rank == 0:
            sys.exit()
        while not os.path.exists("core0-of-2"):
            time.sleep(0.01)
        raise KeyError(rank)
        """,
    )
    result = launch(shell, "cores.py", cores="2")
    assert result.returncode == 1
    assert result.stderr.endswith("nbaccel: rank 1 failed first: KeyError: 1\n")
