"""A kernel that sees no GPU drives machines that have some, through a real sshd."""

import os

import pytest

from tests.clusters import sshd
from tests.gpu.conftest import FIRST_CELL
from tests.support.kernel import Kernel

pytestmark = pytest.mark.gpu(2)

_FOR_GPUS = ("GPU_SIM_", "LD_", "NBACCEL_SHARE_GPUS", "PYTHONPATH")

TRAIN = """
def work():
    accelerator = Accelerator()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer, [1, 2, 3])
    return model, str(accelerator.device), dist.get_backend()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    if missing := sshd.missing():
        pytest.skip(f"SSH needs {missing}")
    import torch

    if (count := torch.cuda.device_count()) < 2:
        pytest.skip("needs 2 GPU(s)")
    folder = tmp_path_factory.mktemp("notebook")
    theirs = {name: value for name, value in os.environ.items() if name.startswith(_FOR_GPUS)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    shown = zip(sshd.ADDRESSES, visible.split(","), strict=False)
    machines = sshd.Machines(folder)
    # One sshd plays both, since simulated ranks must see each other's process ids.
    own = "".join(f"Host {name}\nSetEnv CUDA_VISIBLE_DEVICES={gpu}\n" for name, gpu in shown)
    port = f"Host *\nPort {machines['gpu1'].relay.port}\n"
    machines.config.write_text(own + port + machines.config.read_text())
    kernel = Kernel(folder, CUDA_VISIBLE_DEVICES="", LD_PRELOAD="", LD_LIBRARY_PATH="")
    try:
        kernel.run(f"{FIRST_CELL}{TRAIN}far = {machines.target(env=theirs)}")
        assert kernel.value("torch.cuda.is_available()") is False
        yield kernel
    finally:
        kernel.close()
        machines.close()


def test_a_launch_trains_on_their_gpus_and_its_model_comes_back_on_the_cpu(kernel):
    kernel.run("got = notebook_launcher(work, on=far, results='all')")
    found = kernel.value("[(m.weight.device.type, device, backend) for m, device, backend in got]")
    assert [each[:2] for each in found] == [("cpu", "cuda:0")] * 2 and "nccl" in found[0][2]
    assert kernel.value("[each[0].weight.tolist() for each in got]") == [[6] * 4] * 2


def test_cells_run_on_their_gpus_and_a_deadlock_there_is_named(kernel):
    assert "2 ranks on cuda (gpu1 and gpu2)" in kernel.run("%nbaccel start --on far").text
    try:
        kernel.run("%%distributed\ntotal = full(rank() + 1)\ndist.all_reduce(total)")
        cell = kernel.fail("""
            %%distributed
            dist.all_reduce(x := full(1)) if rank() else dist.broadcast(x := full(1), 0)
            x.item()
        """)
        assert cell.error["ename"] == "DeadlockError" and "rank 1 on gpu2" in cell.traceback
        assert "cuda:0" in kernel.run("%nbaccel status").text
        kernel.run("%nbaccel pull total")
        assert kernel.value("total.device.type, total.item()") == ("cpu", 3)
    finally:
        kernel.run("%nbaccel stop")


def test_a_background_run_does_too(kernel):
    kernel.run("model, device, _ = notebook_launcher(work, on=far, background=True).result()")
    assert kernel.value("model.weight.tolist(), device") == ([6] * 4, "cuda:0")
