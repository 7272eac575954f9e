"""Background runs on NCCL, whose ranks run ahead of their devices."""

import pytest

from tests.faults.conftest import as_cell
from tests.support import agents

ENDLESS = """
import itertools

def endless():
    accelerator = Accelerator()
    model, optimizer = prepared(accelerator)
    train(accelerator, model, optimizer, itertools.count(1))

def look(model, optimizer, step):
    return reached(model, optimizer) == {step}
"""


@pytest.fixture(autouse=True)
def root(kernel, tmp_path):
    kernel.run(f"os.environ['NBACCEL_RUNS_DIR'] = {str(tmp_path)!r}")
    yield tmp_path
    agents.end_agents(tmp_path)


@pytest.mark.gpu(2)
def test_calls_find_whole_replicas_also_after_one_that_strands_a_rank(kernel):
    kernel.run(ENDLESS + "run = notebook_launcher(endless, (), 2, background=True)")
    assert kernel.value("run.call(look, results='all')") == [True] * 2
    assert kernel.value("run.pull('model').weight.device.type") == "cpu"
    stranded = kernel.fail("run.call(lambda: (1 / rank(), dist.all_reduce(full(1))))")
    assert stranded.error["evalue"].endswith("The run goes on.")
    assert kernel.value("[run.call(look, results='all') for _ in 'ab']") == [[True] * 2] * 2
    assert kernel.value("run.stop(), run.status") == (None, "stopped")
    assert "damaged" not in kernel.fail("run.result()").error["evalue"]


@pytest.mark.gpu(2, distinct=True)
def test_runs_take_different_gpus_and_wait_when_none_is_free(kernel, root):
    kernel.run(f"""
        def hold(_):
            while not os.path.exists({str(root / ".go")!r}):
                time.sleep(0.01)
            return os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.device_count(), full(1).item()

        runs = nbaccel.map(hold, range(torch.cuda.device_count()))
    """)
    late = kernel.run("late = notebook_launcher(hold, (0,), 1, background=True)")
    assert "Queued for 1 of" in late.text and kernel.value("late.status") == "queued"
    assert "are free" in kernel.fail("%nbaccel start --keep ranks").error["evalue"]
    assert "'hold-1-0'" in kernel.run("notebook_launcher(int, (), 1)").text
    (root / ".go").touch()
    found = kernel.value("[run.result() for run in runs]")
    assert len(set(found)) == len(found) and {each[1:] for each in found} == {(1, 1)}
    assert kernel.value("late.result()") in found


@pytest.mark.gpu(2)
def test_kept_ranks_go_on_after_a_failed_cell(kernel):
    kernel.run("%nbaccel start -n 2 --keep ranks")
    kernel.run(as_cell("model, optimizer = prepared(accelerator)"))
    failing = "train(accelerator, model, optimizer, range(1, 9), lambda n: n == 3 and 1 / rank())"
    kernel.fail(as_cell(failing))
    assert kernel.on_ranks("reached(model, optimizer)") == [{2}] * 2
