"""Which GPUs the ranks get, and what leaves the driver alone in the kernel and the fork server."""

import os
import subprocess
import sys

import pytest

from tests.faults.conftest import as_launch
from tests.gpu.conftest import FIRST_CELL

LOOK = """
def look():
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    sees = [gpu.pci_bus_id for gpu in gpus]
    return sees[Accelerator().device.index], sees

def launch():
    return notebook_launcher(look, results="all")
"""
TRAIN = """
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
parts = model, torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(32, 4), 4)
model, optimizer, loader = accelerator.prepare(*parts)
for batch in loader:
    accelerator.backward(model(batch).sum())
    optimizer.step()
    optimizer.zero_grad()
mine = full(rank() + 1)
told = accelerator.gather(mine).tolist(), accelerator.reduce(mine, "sum").item()
print("nccl" in dist.get_backend(), *told)
"""


@pytest.mark.gpu(2)
def test_an_ordinary_launch_is_quiet_and_leaves_the_kernel_without_cuda(kernel):
    assert kernel.run(as_launch(TRAIN)).text == "True [1.0, 2.0] 3.0\n"
    assert not kernel.value("torch.cuda.is_initialized()")


@pytest.mark.gpu(2, distinct=True)
def test_ranks_see_only_the_chosen_gpus_also_once_the_kernel_has_used_cuda(new_kernel):
    kernel = new_kernel()
    kernel.run(FIRST_CELL + LOOK)
    second = kernel.value("launch()")[1][0]
    kernel.run("%env NBACCEL_GPU_IDS=1")
    assert kernel.value("launch()") == [(second, [second])]
    kernel.run("%env NBACCEL_GPU_IDS=\ntorch.ones(1).cuda(), torch.cuda.device_count()")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    kernel.run(f"%env CUDA_VISIBLE_DEVICES={visible[1]}")
    assert kernel.value("launch()") == [(second, [second])]


@pytest.mark.gpu
def test_ranks_share_a_gpu_only_when_asked(new_kernel, tmp_path):
    one = {"NBACCEL_GPU_IDS": "0", "NBACCEL_SHARE_GPUS": ""}
    kernel = new_kernel(**one)
    kernel.run(FIRST_CELL)
    assert "NBACCEL_SHARE_GPUS=1" in kernel.fail(as_launch("pass")).error["evalue"]
    kernel.run("%env NBACCEL_SHARE_GPUS=1")
    body = "dist.all_reduce(x := full(1))\nprint(x.device, x.item())"
    assert kernel.run(as_launch(body, 3)).text == "cuda:0 3.0\n"
    (tmp_path / "sum.py").write_text(FIRST_CELL.partition("\n")[2] + body)
    command = [sys.executable, "-m", "nbaccel", "launch", "--share_gpus", "--num_processes=2"]
    done = subprocess.run(
        [*command, tmp_path / "sum.py"], env=os.environ | one, capture_output=True, text=True
    )
    assert done.stdout.splitlines().count("cuda:0 2.0") == 2, done.stderr


@pytest.mark.gpu
def test_an_import_that_starts_the_driver_spoils_no_launch(new_kernel, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "eager.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    (installed / "harmless.py").write_text("")
    kernel = new_kernel(PYTHONPATH=os.pathsep.join([*sys.path, str(installed)]))
    kernel.run(FIRST_CELL + "\nimport eager, harmless")
    look = "lambda: (full(3).item(), {'eager', 'harmless'} & {*sys.modules})"
    for _ in range(2):
        assert kernel.value(f"notebook_launcher({look}, (), 1)") == (3, {"harmless"})


@pytest.mark.gpu
def test_transformers_is_preloaded_though_torchao_asks_about_the_gpu(new_kernel):
    pytest.importorskip("transformers"), pytest.importorskip("torchao")
    kernel = new_kernel()
    kernel.run(FIRST_CELL + "\nfrom transformers import BertModel")
    look = "'transformers.modeling_utils' in sys.modules, torch.cuda.get_device_capability()"
    found = kernel.value(f"notebook_launcher(lambda: ({look}, full(3).item()), (), 1)")
    assert found == (True, kernel.value("torch.cuda.get_device_capability()"), 3)


@pytest.mark.gpu
def test_tensor_subclasses_come_back_on_the_cpu_without_cuda_in_the_kernel(new_kernel):
    pytest.importorskip("torchao")
    kernel = new_kernel()
    kernel.run(FIRST_CELL)
    kernel.run("""
        class Tagged(torch.Tensor):
            pass

        def make():
            from torchao.quantization import Int8WeightOnlyConfig, quantize_
            torch.manual_seed(0)
            quantize_(model := nn.Linear(32, 32), Int8WeightOnlyConfig())
            expected = model(torch.ones(1, 32)).tolist()
            return model.cuda(), full(2).as_subclass(Tagged), expected

        model, tagged, expected = notebook_launcher(make, (), 1)
    """)
    assert kernel.value("model.weight.device.type, tagged.device.type") == ("cpu", "cpu")
    assert kernel.value("type(tagged) is Tagged, tagged.item()") == (True, 2)
    assert kernel.value("model(torch.ones(1, 32)).tolist() == expected")
    assert not kernel.value("torch.cuda.is_initialized()")
