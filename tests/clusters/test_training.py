"""Real training across launchers on loopback, against one process."""

import shutil
from contextlib import closing

import pytest
import torch

from tests.cli.support import Shell, forget_settings
from tests.clusters import training
from tests.clusters.notebooks import printed, write_notebook


@pytest.fixture
def result(shell):
    shutil.copy(training.__file__, shell.folder / "train.py")
    return shell.folder / "result.pt"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("undisturbed"))
    with closing(shell), pytest.MonkeyPatch.context() as monkeypatch:
        forget_settings(shell.folder, monkeypatch)
        shutil.copy(training.__file__, shell.folder / "train.py")
        for machine in shell.machines(2, "--cpu train.py --lr 0.1"):
            machine.wait()
    return shell.folder / "result.pt"


def test_two_launchers_train_as_one_process_does(undisturbed):
    training.check(undisturbed, lr=0.1, ranks=2)


@pytest.mark.integration
def test_a_job_survives_a_killed_rank_with_the_weights_of_an_undisturbed_run(
    shell, result, undisturbed
):
    job = "--cpu --max_restarts 2 train.py --lr 0.1"
    for machine in shell.machines(2, f"{job} --kill-rank 1"):
        assert "failed first: it was killed by SIGKILL" in machine.wait()
    survivor = training.check(result, lr=0.1, ranks=2)
    assert survivor["resumed_at"] == 2
    expected = torch.load(undisturbed)["weights"]
    torch.testing.assert_close(survivor["weights"], expected, rtol=0, atol=0)


@pytest.mark.integration
def test_a_flag_chooses_the_strategy(shell, result):
    shell.run("launch --cpu --num_processes 2 --use_fsdp train.py --lr 0.1")
    assert training.check(result, lr=0.1, ranks=2)["kind"] == "FSDP"


@pytest.mark.integration
def test_launches_and_cells_of_a_notebook_join_across_machines(shell, result):
    write_notebook(
        shell.folder / "train.ipynb",
        "%load_ext nbaccel\nimport nbaccel, train",
        "nbaccel.notebook_launcher(train.train, (0.3,))",
        """
        %%distributed
        import torch
        accelerator = nbaccel.Accelerator()
        everyone = accelerator.gather(torch.tensor([accelerator.process_index]))
        """,
        "%%distributed\nprint(accelerator.process_index, 'of', everyone.tolist())",
    )
    for machine in shell.machines(2, "--cpu --num_processes 4 train.ipynb"):
        machine.wait()
    training.check(result, lr=0.3, ranks=4)
    assert "1 of [0, 1, 2, 3]" in printed(shell.folder / "train.executed.ipynb")[-1]
    assert "3 of [0, 1, 2, 3]" in printed(shell.folder / "train.executed.machine1.ipynb")[-1]


def test_a_broken_connection_is_not_taken_for_the_cause(shell):
    """Rank 1 closes its connections, and fails only after rank 0 has."""
    shell.write(
        "fail.py",
        """
        import atexit, os, time
        import torch.distributed as dist

        if os.environ["RANK"] == "0":
            atexit.register(lambda: (os.mkdir("failed"), time.sleep(600)))
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            dist.barrier()
        dist.destroy_process_group()
        while not os.path.exists("failed"):
            time.sleep(0.01)
        raise KeyError("the cause")
        """,
    )
    output = shell.run("launch --num_processes 2 fail.py", status=1)
    assert output.endswith("nbaccel: rank 1 failed first: KeyError: 'the cause'\n")


def test_debug_finds_collectives_that_would_succeed_in_silence(shell):
    shell.write(
        "shapes.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones((2, 3) if dist.get_rank() else (3, 2)))
        """,
    )
    output = shell.run("launch --num_processes 2 --debug shapes.py", status=1)
    assert "mismatch between collectives" in output.splitlines()[-1]
