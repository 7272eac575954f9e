"""`nbaccel launch` on NCCL, where a script's groups are torch's own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu(2)
IS_SIMULATED = "GPU_SIM_DEVICES" in os.environ

START = """\
import os, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl")
dist.all_reduce(x := torch.ones(1, device="cuda"))
"""


def launch(folder, body, **variables):
    (folder / "train.py").write_text(START + body)
    command = [sys.executable, "-m", "nbaccel", "launch", "--num_processes", "2", "train.py"]
    environment = os.environ | variables
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("body", ["dist.recv(x, 1 - rank)", "rank and dist.all_reduce(x)"])
def test_a_deadlock_ends_the_script_and_shows_its_line(tmp_path, body):
    result = launch(tmp_path, body)
    assert result.returncode == 1
    assert "DeadlockError" in result.stderr and f"train.py, line 6  {body}" in result.stderr


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_a_slow_start_and_a_slow_gpu_are_no_deadlock(tmp_path, ending):
    body = f"rank and torch.cuda._sleep(6 * 10**9)\ndist.broadcast(x, 0)\nprint(x.item())\n{ending}"
    result = launch(tmp_path, body, GPU_SIM_NCCL_START="5")
    assert (result.returncode, result.stdout.split()) == (0, ["2.0"] * 2), result.stderr
    assert "destroy_process_group" not in result.stderr


@pytest.mark.skipif(IS_SIMULATED, reason="the simulator has no graphs")
def test_being_watched_does_not_spoil_the_capture_of_a_graph(tmp_path):
    body = (
        "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n    x += 1\n    time.sleep(3)\n"
    )
    result = launch(tmp_path, body + "graph.replay()\nprint(x.item())")
    assert (result.returncode, result.stdout.split()) == (0, ["3.0"] * 2), result.stderr
