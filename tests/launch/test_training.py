"""The main job: train on N ranks, and get the model back."""

import inspect
import subprocess
import sys
import textwrap

import accelerate
import pytest

import nbaccel
from tests.launch.support import also_spawned
from tests.support import preamble

TRAIN = """
def train(batch_size, epochs):
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*build(batch_size))
    for _ in range(epochs):
        epoch(model, optimizer, loader, accelerator.backward)
    return model, optimizer
"""


def test_arguments_are_accelerates_in_its_order():
    ours = list(inspect.signature(nbaccel.notebook_launcher).parameters)
    theirs = list(inspect.signature(accelerate.notebook_launcher).parameters)
    assert ours == [*theirs, "kwargs", "results", "timeout", "background", "name", "on"]


@pytest.mark.parametrize(
    ("kernel", "ranks"), [("forkserver", 2), ("forkserver", 3), ("spawn", 2)], indirect=["kernel"]
)
def test_ranks_give_the_weights_of_one_process(kernel, ranks):
    kernel.run(TRAIN + f"model, optimizer = notebook_launcher(train, ({12 // ranks}, 3), {ranks})")
    assert kernel.value("distance(model, in_one_process(12, 3))") < 1e-5
    assert kernel.value("distance(model, in_one_process(12, 2))") > 1e-3
    assert kernel.value("type(model) is Net and type(optimizer) is torch.optim.SGD")
    assert kernel.value("optimizer.param_groups[0]['params'][0] is next(model.parameters())")


def test_it_works_after_the_kernel_has_trained_with_threads_and_an_accelerator(kernel):
    kernel.run(TRAIN + "torch.randn(512, 512) @ torch.randn(512, 512); alone, _ = train(12, 1)")
    kernel.run("model, _ = notebook_launcher(train, (6,), 2, kwargs={'epochs': 1})")
    assert kernel.value("distance(model, alone)") < 1e-5


def test_a_cpu_gets_one_rank_by_default_in_a_process_of_its_own(kernel):
    kernel.run("found = nbaccel.debug_launcher(lambda: (os.getpid(), Accelerator().num_processes))")
    assert kernel.value("found[0] != os.getpid(), found[1]") == (True, 2)
    kernel.run("pids = notebook_launcher(os.getpid, results='all')")
    assert kernel.value("len(pids) == (torch.cuda.device_count() or 1) and os.getpid() not in pids")


def test_mixed_precision_is_the_default_of_the_ranks_accelerator(kernel):
    code = "notebook_launcher(lambda: Accelerator().mixed_precision, (), 2, 'bf16', results='all')"
    assert kernel.value(code) == ["bf16", "bf16"]


def test_a_model_that_was_trained_and_not_returned_is_mentioned_once(kernel):
    kernel.run("""
        model, optimizer, loader = build(6)
        def forgetful():
            accelerator = Accelerator()
            epoch(*accelerator.prepare(model, optimizer, loader), accelerator.backward)
    """)
    assert "unchanged" not in kernel.run("notebook_launcher(lambda: print(model), (), 2)").text
    cell = kernel.run("for _ in range(2): notebook_launcher(forgetful, (), 2)")
    assert cell.text.count("the kernel's copy is unchanged") == 1
    assert "return model" in cell.text
    assert kernel.value("distance(model, build(6)[0])") == 0


@also_spawned
def test_own_init_process_group_works_after_overwriting_the_port(kernel):
    kernel.run("""
        def tutorial():
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
            dist.init_process_group("gloo", rank=rank(), world_size=2)
            model, optimizer, _ = build(6)
            shard = torch.utils.data.DistributedSampler(data, shuffle=False)
            ddp = nn.parallel.DistributedDataParallel(model)
            epoch(ddp, optimizer, DataLoader(data, 6, sampler=shard))
            dist.destroy_process_group()
            return ddp
        model = notebook_launcher(tutorial, (), 2)
    """)
    assert kernel.value("type(model) is Net and distance(model, in_one_process(12, 1)) < 1e-5")


def test_no_rank_can_close_a_group_that_another_is_still_making(kernel):
    kernel.run("""
        def slow_on_one_rank(folder):
            make, made = dist.distributed_c10d._new_process_group_helper, []

            def slowly(*args, **kwargs):
                made.append(make(*args, **kwargs))
                time.sleep(0.2 * rank())
                os.mkdir(f"{folder}/{len(made)}-{rank()}")
                return made[-1]

            dist.distributed_c10d._new_process_group_helper = slowly
            dist.init_process_group("gloo")
            assert os.path.exists(f"{folder}/1-1")
            dist.new_group()
            assert os.path.exists(f"{folder}/2-1")

        os.mkdir("made")
        notebook_launcher(slow_on_one_rank, ("made",), 2)
    """)


def test_dropping_a_ddp_module_after_its_group_is_destroyed_does_not_hang(kernel):
    """It is a race between torch's threads, which a launch on busy cores often loses."""
    kernel.run("""
        def brief():
            for _ in range(30):
                dist.init_process_group("gloo")
                ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
                ddp(torch.ones(2, 4)).sum().backward()
                dist.destroy_process_group()
                del ddp
        notebook_launcher(brief, (), 3, timeout=60)
    """)


SCRIPT = preamble.IMPORTS + preamble.TRAINING + TRAIN
SCRIPT += textwrap.dedent("""
    print("top of the script")
    model, _ = notebook_launcher(train, (6, 1), 2)
    print("equal:", type(model) is Net and distance(model, in_one_process(12, 1)) < 1e-5)
    notebook_launcher(lambda: 1 / rank(), (), 2)
""")


@pytest.mark.parametrize(
    "runner",
    [[], pytest.param(["-m", "IPython", "--colors=nocolor"], marks=pytest.mark.integration)],
    ids=["python", "ipython"],
)
def test_a_script_needs_no_main_guard(tmp_path, runner):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, *runner, "job.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.count("top of the script") == 1
    assert "equal: True" in done.stdout
    assert done.returncode == 1
    assert "rank 0 raised ZeroDivisionError" in done.stdout + done.stderr
    assert "1 / rank()" in done.stdout + done.stderr


@pytest.mark.gpu(2)
def test_each_rank_takes_a_gpu_after_the_kernel_has_used_cuda(kernel):
    kernel.run(TRAIN + "torch.ones(1).cuda(); model, _ = notebook_launcher(train, (6, 2), 2)")
    assert kernel.value("distance(model, in_one_process(12, 2))") < 1e-4
    kernel.run("""
        def where():
            accelerator = Accelerator()
            accelerator.wait_for_everyone()
            return str(accelerator.device), "nccl" in dist.get_backend_config()
    """)
    found = kernel.value("notebook_launcher(where, (), 2, results='all')")
    gpus = kernel.value("torch.cuda.device_count()")
    assert found == [("cuda:0", True), (f"cuda:{1 % gpus}", True)]


@pytest.mark.gpu
def test_a_launch_leaves_cuda_alone_in_the_kernel_and_keeps_its_seed(new_kernel):
    kernel = new_kernel(NBACCEL_SHARE_GPUS="")
    kernel.run(preamble.IMPORTS + "torch.manual_seed(5)")
    drawn = kernel.value("notebook_launcher(lambda: torch.rand(3, device='cuda')).tolist()")
    assert not kernel.value("torch.cuda.is_initialized()")
    assert drawn == kernel.value("torch.rand(3, device='cuda').tolist()")
    error = kernel.fail("notebook_launcher(rank, (), torch.cuda.device_count() + 1)").error
    assert error["ename"] == "ConfigError" and "GPUs" in error["evalue"]
