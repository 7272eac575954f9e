"""Training through a real `sbatch` and `srun`."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.clusters import slurm, training
from tests.clusters.notebooks import write_notebook

pytestmark = pytest.mark.integration

MANUAL = Path(__file__).parents[2] / "docs" / "clusters.md"


@pytest.fixture(scope="module")
def cluster():
    if missing := slurm.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"SLURM needs {missing}")
    cluster = slurm.Cluster()
    try:
        cluster.wait_until_ready()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def run(cluster, tmp_path):
    shutil.copy(training.__file__, tmp_path / "train.py")

    def run(line, status=0):
        result = cluster.run(line, tmp_path)
        output = result.stdout + "".join(log.read_text() for log in tmp_path.glob("slurm-*.out"))
        assert result.returncode == status, output
        return output

    return run


def test_the_manuals_batch_script_trains_on_both_nodes(run, tmp_path):
    [script] = re.findall(r"```bash\n(#!/bin/bash\n.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "job.sh").write_text(script)
    # `sbatch --wait` looks after 2, 10 and 42 seconds.
    follow = 'while [ "$(squeue -h -j $job)" ]; do sleep 0.2; done; squeue -h -t all -j $job -o %T'
    assert run(f"job=$(sbatch --parsable job.sh); {follow}").startswith("COMPLETED")
    training.check(tmp_path / "result.pt", lr=0.5, ranks=2)


def test_one_task_for_each_rank_trains_without_the_launcher(run, tmp_path):
    run("srun --nodes=2 --ntasks=3 python train.py --lr 0.1")
    training.check(tmp_path / "result.pt", lr=0.1, ranks=3)


def test_two_jobs_on_the_same_nodes_keep_apart(run, shell):
    shell.write(
        "meet.py",
        """
        import os, pathlib, sys, time
        names = "RANK WORLD_SIZE SLURMD_NODENAME MASTER_ADDR MASTER_PORT".split()
        print(*(os.environ[name] for name in names))
        pathlib.Path(f"here-{sys.argv[1]}").touch()
        while len(list(pathlib.Path().glob("here-*"))) < 2:
            time.sleep(0.05)
        """,
    )
    job = "srun --nodes=2 nbaccel launch meet.py"
    rows = [line.split() for line in run(f"{job} a & {job} b && wait $!").splitlines()]
    places = sorted(" ".join(row[:4]) for row in rows if row[0].isdigit())
    assert places == ["0 2 gpu01 gpu01"] * 2 + ["1 2 gpu02 gpu01"] * 2
    assert len({row[4] for row in rows if row[0].isdigit()}) == 2


def test_a_failed_rank_fails_the_job_and_its_node_is_named(run, shell):
    shell.write("fail.py", "import os, sys; sys.exit(6 if os.environ['RANK'] == '3' else 0)")
    output = run("srun --nodes=2 nbaccel launch --num_processes 4 fail.py", status=6)
    assert "rank 3 on machine 1 (gpu02) failed first" in output


def test_a_node_that_never_arrives_is_named(run):
    line = "test $SLURM_NODEID = 1 || nbaccel launch --rdzv_timeout 1 train.py"
    assert "Missing: machine 1 (gpu02)." in run(f"srun --nodes=2 sh -c '{line}'", status=1)


def test_a_notebook_runs_across_the_nodes(run, tmp_path):
    cell = "import nbaccel, train; nbaccel.notebook_launcher(train.train, (0.2,))"
    write_notebook(tmp_path / "train.ipynb", cell)
    run("srun --nodes=2 nbaccel launch train.ipynb")
    training.check(tmp_path / "result.pt", lr=0.2, ranks=2)


def test_a_notebook_that_is_only_inside_an_allocation_launches_locally(run, tmp_path):
    cell = "import nbaccel, train; nbaccel.notebook_launcher(train.train, (0.2,), 3)"
    write_notebook(tmp_path / "train.ipynb", cell)
    run("srun --nodes=2 sh -c 'test $SLURM_NODEID = 0 || jupyter-execute train.ipynb'")
    training.check(tmp_path / "result.pt", lr=0.2, ranks=3)


def test_node_lists_expand_as_slurm_expands_them(run):
    from nbaccel._runtime.slurm import hosts

    for nodelist in ("gpu[01-03,07]", "a[8-11],b,c-[099-101]", "r[1-2]n[3,5]"):
        assert list(hosts(nodelist)) == run(f"scontrol show hostnames '{nodelist}'").split()
