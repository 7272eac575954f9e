"""A real kernel submits jobs to a real SLURM: from its login node, and from outside over SSH."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.clusters import sshd
from tests.clusters.test_slurm import cluster  # noqa: F401
from tests.clusters.test_ssh import HOLD_THE_GIL, TRAIN, going
from tests.support import preamble
from tests.support.kernel import Kernel, wait_until

pytestmark = pytest.mark.integration

RESUMING = """
import multiprocessing

def resuming(steps, trigger):
    accelerator = Accelerator()
    model, optimizer, _ = accelerator.prepare(*build(6))
    x, y = (each[rank() * 6 :][:6] for each in data.tensors)
    is_first, done = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", [0]
    if not is_first:
        accelerator.load_state(trigger)
        done = torch.load(f"{trigger}.done")
    with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends its process by SIGTERM.
        pool.apply_async(time.sleep, (999,))
    try:
        for _ in DataLoader(range(done[0], steps), num_workers=1):
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            done[0] += 1
            optimizer.step()
            if done[0] == 2:
                print("going")
            time.sleep(0.1 * is_first)
    except KeyboardInterrupt:
        time.sleep(2 * (rank() == 0))
        accelerator.save_state(trigger)
        torch.save(done, f"{trigger}.done")
        raise
    return model, is_first, os.environ["SLURM_JOB_ID"]

def stepping(steps):
    "It makes no collective call, and rank 1 is the slower one. So only an agreement aligns them."
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    while True:
        time.sleep(0.05 + 0.01 * rank())
        steps.append(None)
        optimizer.step()
        if len(steps) == 20 and rank() == 1:
            print("going")

def undisturbed(steps):
    model, optimizer, _ = build(6)
    for _ in range(steps):
        epoch(model, optimizer, [data[:12]])
    return model

def on(**more):
    return nbaccel.Slurm(**{"nodes": 2, "env": {"PYTHONPATH": REPOSITORY}, **more})
"""


def start(folder, under=(), **env):
    kernel = Kernel(folder, under, KERNELS_SECRET="hush", **env)
    kernel.run(f"%load_ext nbaccel\nREPOSITORY = {str(sshd.REPOSITORY)!r}")
    kernel.run(preamble.IMPORTS + preamble.TRAINING + TRAIN + RESUMING)
    return kernel


@pytest.fixture(scope="module")
def kernel(cluster, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("login")
    # Jobs are killed as their login shells start, which the developer's profile may not survive.
    home = tmp_path_factory.mktemp("home")
    kernel = start(folder, cluster.enter(), SLURM_CONF=str(cluster.config), HOME=str(home))
    yield kernel
    kernel.close()


@pytest.fixture
def run(cluster):  # noqa: F811
    def run(line):
        result = cluster.run(line, "/")
        assert result.returncode == 0, result.stdout
        return result.stdout.strip()

    yield run
    run("scancel --user=root")
    await_empty_queue(run)


def await_empty_queue(run):
    wait_until(lambda: not run("squeue --noheader"))


def sruns(kernel):
    """Each carries the link to a node."""
    children = psutil.Process(kernel.pid).children()
    return [each for each in children if each.name() == "srun" and each.status() != "zombie"]


def job_of(cell):
    return re.findall(r"SLURM job (\d+)", cell.text)[-1]


def test_training_matches_one_process_and_options_stay_text(kernel, run):
    cell = kernel.run("""
        big = torch.randint(256, (2**23,), dtype=torch.uint8)
        def work():
            names = "SLURMD_NODENAME GREETING KERNELS_SECRET CUDA_VISIBLE_DEVICES".split()
            return train(3), [*map(os.environ.get, names)], big + 1
        lines = ["echo noise", "export GREETING=hello"]
        odd = on(gpus_per_node=2, comment="a b'; $(touch ran)", setup=lines)
        got = notebook_launcher(work, on=odd, results="all")
    """)
    assert kernel.value("distance(got[0][0], in_one_process(12, 3))") < 1e-5
    nodes = ("gpu01", "gpu01", "gpu02", "gpu02")
    assert kernel.value("[each[1] for each in got]") == [[n, "hello", None, "0,1"] for n in nodes]
    assert "torch sees no GPU on gpu01" in cell.text
    assert kernel.value("all(torch.equal(each[2], big + 1) for each in got)")
    assert "hostname of the client socket" not in cell.text  # The nodes have no name server.
    assert "Comment=a b'; $(touch ran)" in run(f"scontrol show job {job_of(cell)}")
    await_empty_queue(run)


@pytest.mark.parametrize(
    "launch", ["notebook_launcher(print, on=late)", "%nbaccel start --on late --keep late"]
)
def test_a_pending_job_says_why_and_an_interrupt_cancels_it(kernel, run, launch):
    cell = kernel.start(f"late = on(begin='now+1hour')\n{launch}")
    kernel.follow(cell, until=lambda cell: "is pending (BeginTime)" in cell.text)
    assert run("squeue --noheader --format=%i") == job_of(cell)
    kernel.interrupt()
    ending = kernel.follow(cell, seconds=30).traceback
    assert ending == "KeyboardInterrupt: the ranks had not started."
    await_empty_queue(run)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("partition='nowhere'", "invalid partition specified: nowhere"),
        ("setup='cd /nowhere'", "This set-up line has failed: cd /nowhere"),
    ],
)
def test_a_refusal_has_its_reason(kernel, run, options, reason):
    cell = kernel.fail(f"notebook_launcher(print, on=on({options}))")
    assert cell.error["ename"] == "MachineError" and reason in cell.traceback
    await_empty_queue(run)


def test_a_time_limit_is_named_after_the_ranks_have_saved(kernel, run):
    cell = going(
        kernel, "notebook_launcher(resuming, (9999, 'limit'), on=on(time=9, warn_before=61))"
    )
    run(f"scontrol update JobId={job_of(cell)} TimeLimit=1")
    kernel.follow(cell)
    assert f"job {job_of(cell)} is about to reach its time limit of 1:00." in cell.traceback
    assert "rank 1 on gpu02" in cell.traceback
    assert (kernel.cwd / "limit/nbaccel-checkpoint.json").exists()


def test_a_pre_empted_job_is_queued_again_and_ends_as_an_undisturbed_one(kernel, run):
    launch = """
        large = torch.rand(2**22)
        def work():
            return *resuming(300, "pre"), large.sum().item()
        model, *facts, total = notebook_launcher(work, on=on(), max_restarts=1)
    """
    cell = going(kernel, launch)
    first = job_of(cell)
    run("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true")
    assert kernel.follow(cell).error is None, cell.traceback
    assert f"Restart 1 of 1, after: SLURM job {first} was pre-empted." in cell.text
    assert kernel.value("facts") == [False, job_of(cell)] != [False, first]
    assert kernel.value("distance(model, undisturbed(300))") < 1e-5
    assert cell.text.count("Sending to") == 1  # not for the second job
    assert kernel.value("total") == pytest.approx(kernel.value("large.sum().item()"))


def stepping_cell(kernel):
    kernel.run("%%distributed --ranks 1\ntorch.optim.SGD([nn.Parameter(torch.ones(1))]).step()")
    return going(kernel, "%%distributed\nsteps = []\nstepping(steps)")


def assert_stopped_at_one_step(kernel, cell):
    assert "rank 1 on gpu02" in cell.traceback and "optimizer.step()" in cell.traceback
    first, second = kernel.on_ranks("len(steps)")
    assert first == second
    assert "SLURM" not in kernel.fail("%%distributed\n1 / 0").traceback


def test_before_a_time_limit_kept_ranks_stop_at_one_step_and_the_next_cell_can_save(kernel, run):
    job = job_of(kernel.run("far = on(time=9, warn_before=61)\n%nbaccel start --on far --keep it"))
    try:
        cell = stepping_cell(kernel)
        run(f"scontrol update JobId={job} TimeLimit=1")
        kernel.follow(cell)
        assert f"job {job} is about to reach its time limit of 1:00." in cell.traceback
        assert_stopped_at_one_step(kernel, cell)
    finally:
        kernel.run("%nbaccel stop")


def test_at_a_pre_emption_a_cell_stops_at_one_step_and_a_later_one_names_the_end(kernel, run):
    job = job_of(kernel.run("far = on()\n%nbaccel start --on far"))
    try:
        cell = stepping_cell(kernel)
        run("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true")
        assert f"SLURM job {job} was pre-empted." in kernel.follow(cell).traceback
        assert_stopped_at_one_step(kernel, cell)
        run(f"scancel --signal=KILL {job}.0 {job}.1")  # as at the end of the grace time
        wait_until(lambda: not sruns(kernel))
        cell = kernel.fail("%%distributed\npass")
        assert f"SLURM job {job} was pre-empted.\nNo rank is left." in cell.traceback
    finally:
        kernel.run("%nbaccel stop")


def test_a_cancelled_job_is_named_and_not_submitted_again(kernel, run):
    cell = going(kernel, "notebook_launcher(endless, on=on(nodes=1), max_restarts=1)")
    run(f"scancel {job_of(cell)}")
    assert kernel.follow(cell).error["ename"] == "MachineError"
    assert f"SLURM job {job_of(cell)} was cancelled." in cell.traceback
    assert cell.text.count("Submitted") == 1
    await_empty_queue(run)


def test_a_cut_link_is_named_and_ends_the_job(kernel, run):
    cell = going(kernel, "notebook_launcher(endless, on=on(link_timeout=5))")
    [link] = [each for each in sruns(kernel) if "--nodelist=gpu02" in each.cmdline()]
    link.suspend()
    assert kernel.follow(cell).error["ename"] == "RankDiedError"
    assert "rank 1 on gpu02 is lost: nothing has come from gpu02 for 5 s" in cell.traceback
    await_empty_queue(run)


def test_inside_an_allocation_cells_run_on_it_until_a_node_is_lost(kernel, run):
    job = run("sbatch --parsable --nodes=2 --output=/dev/null --wrap='sleep 600'")
    kernel.run(f"""
        os.environ.update(SLURM_JOB_ID="{job}", SLURM_JOB_NUM_NODES="2")
        here = on(nodes=None)
        del os.environ["SLURM_JOB_ID"]
        %nbaccel start -n 1 --on here
    """)
    kernel.run("%%distributed\nkept = accelerator.gather(torch.tensor([rank()])).tolist()")
    assert kernel.on_ranks("kept, os.environ['SLURM_JOB_ID']") == [([0, 1], job)] * 2
    cell = going(kernel, "%%distributed\nendless()")
    steps = dict(line.split() for line in run("squeue -h -s -o '%N %i'").splitlines())
    run(f"scancel --signal=KILL {steps['gpu02']}")
    assert "rank 1 on gpu02 is lost" in kernel.follow(cell).traceback
    kernel.run("%nbaccel stop")
    assert run("squeue --noheader --format='%i %T'") == f"{job} RUNNING"


@pytest.fixture(scope="module")
def via(cluster):  # noqa: F811
    """sshd runs on the login node for each connection, and hides the notebook's folder."""
    home = Path(tempfile.mkdtemp(prefix="sshd-"))
    for name in ("notebook", "login/tmp"):
        (home / name).mkdir(parents=True)
    sshd.make_keys(home)
    server = sshd.server_config("login", home, "127.0.0.1", 22, f"SLURM_CONF={cluster.config}")
    hide = f"mount -t tmpfs none /run; mkdir /run/sshd; mount -t tmpfs none {home}/notebook"
    serve = f"unshare --mount sh -c '{hide}; exec {sshd.SSHD} -i -e -f {server} 2>/dev/null'"
    config = sshd.client_config(home, {})
    proxy = f"Host login\nProxyCommand {' '.join(cluster.enter())} --mount --pid {serve}\n"
    config.write_text(proxy + config.read_text())
    yield home / "notebook", f"via='login', ssh_config={str(config)!r}, python={sys.executable!r}"
    shutil.rmtree(home)


def test_through_a_login_node_jobs_outlast_a_busy_kernel_and_only_a_run_its_death(kernel, via, run):
    folder, options = via
    doomed, go = start(folder), folder.parent / "go"
    try:
        doomed.run(f"""
            def later():
                while not os.path.exists({str(go)!r}):
                    time.sleep(0.1)
                return train(3)
            far = lambda name, **more: on({options}, job_name=name, **more)
            one = far("magic", nodes=1, link_timeout=5)
            %nbaccel start --on one
            notebook_launcher(later, on=far("back"), background=True, name="via")
        """)
        doomed.run(HOLD_THE_GIL.format(seconds=17))
        assert run("squeue --noheader --name=magic --format=%T") == "RUNNING"
        assert doomed.on_ranks("os.environ['SLURMD_NODENAME'][:3]") == ["gpu"]
        going(doomed, "notebook_launcher(endless, on=far('front', nodes=1))")
        os.kill(doomed.pid, 9)
    finally:
        doomed.close()
    wait_until(lambda: run("squeue --noheader --format=%j") == "back")
    go.touch()
    kernel.run("model = nbaccel.attach('via').result()")
    assert kernel.value("distance(model, in_one_process(12, 3))") < 1e-5
    assert "Submitted SLURM job" in kernel.value("nbaccel.attach('via').output()")


def test_a_background_run_is_queued_as_its_job_is_and_stop_cancels_that(kernel, run):
    kernel.run("run = notebook_launcher(print, on=on(begin='now+1hour'), background=True)")
    wait_until(lambda: run("squeue --noheader"))
    assert kernel.value("run.status") == "queued"
    cell = kernel.follow(kernel.start("run.show()"), until=lambda cell: "BeginTime" in cell.text)
    kernel.interrupt()
    kernel.follow(cell)
    assert kernel.value("run.stop() or run.status") == "stopped"
    await_empty_queue(run)
