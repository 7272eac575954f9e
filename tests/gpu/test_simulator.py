"""Checks the simulator against what CUDA and NCCL are known to do, with no nbaccel."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif("GPU_SIM_DEVICES" not in os.environ, reason="needs the simulator")

START = """
import os, sys, time, torch, torch.distributed as dist
rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
dist.all_reduce(x := torch.ones(1, device="cuda"))
assert x.item() == 2
"""
RUNS_AHEAD = """
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    time.sleep(0.5)
    assert not work.is_completed()
    store.set("go", "")
    work.wait()
else:
    store.wait(["go"])
    dist.all_reduce(x)
assert x.item() == 4
if rank == 0:
    dist.all_reduce(x)
    dist.group.WORLD.abort()
    assert x.cpu().isnan()
"""
FAILS_AN_ASSERT = """
holds = torch.tensor(False).cuda()
torch.cuda._sleep(10**9)
torch._assert_async(holds)
dist.all_reduce(x)
time.sleep(5)
"""


def statuses(folder, code, **variables):
    command = [sys.executable, "-c", f"{START}{textwrap.dedent(code)}\nos._exit(0)"]
    environment = os.environ | variables
    ranks = [subprocess.Popen([*command, rank, folder / "store"], env=environment) for rank in "01"]
    return [rank.wait(120) for rank in ranks]


def test_a_call_returns_at_once_and_an_abort_leaves_garbage(tmp_path):
    assert statuses(tmp_path, RUNS_AHEAD) == [0, 0]


def test_two_ranks_on_one_gpu_are_refused(tmp_path):
    assert statuses(tmp_path, "", CUDA_VISIBLE_DEVICES="1") == [1, 1]


def test_after_an_assert_torchs_watchdog_ends_the_process(tmp_path):
    assert statuses(tmp_path, FAILS_AN_ASSERT) == [-signal.SIGABRT] * 2


def test_starting_the_driver_spoils_forked_children():
    code = """
        import ctypes, os
        start = ctypes.CDLL("libcuda.so.1").cuInit
        assert start(0) == 0
        os.fork() or os._exit(start(0))
        assert os.wait()[1]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)
