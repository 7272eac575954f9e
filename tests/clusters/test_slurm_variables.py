"""A process's place, read from what `srun` sets."""

import os
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from nbaccel._cli import flags
from nbaccel._cli.main import main
from nbaccel._config.settings import Settings
from nbaccel._runtime import slurm, topology
from nbaccel._runtime.topology import Topology
from nbaccel.errors import ConfigError

PER_NODE = {
    "JOB_ID": 4242,
    "JOB_NUM_NODES": 4,
    "STEP_ID": 0,
    "STEP_NODELIST": "gpu[01-03,07]",
    "STEP_NUM_TASKS": 4,
    "STEP_TASKS_PER_NODE": "1(x4)",
    "NODEID": 3,
    "PROCID": 3,
    "LOCALID": 0,
}
PER_GPU = {"STEP_NUM_TASKS": 9, "STEP_TASKS_PER_NODE": "2(x3),3", "PROCID": 7, "LOCALID": 1}


@pytest.fixture
def srun(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def enter(**changes):
        os.environ.update({f"SLURM_{k}": str(v) for k, v in {**PER_NODE, **changes}.items()})

    return enter


@pytest.mark.parametrize(
    ("nodelist", "names"),
    [
        ("gpu[01-03,07]", "gpu01 gpu02 gpu03 gpu07"),
        ("login.example", "login.example"),
        ("a-[9-10],b,c[099-100]", "a-9 a-10 b c099 c100"),
        ("r[1-2]n[3,5]-ib", "r1n3-ib r1n5-ib r2n3-ib r2n5-ib"),
    ],
)
def test_node_lists_expand(nodelist, names):
    assert list(slurm.hosts(nodelist)) == names.split()


@pytest.mark.parametrize("nodelist", ["", "gpu[1-", "gpu[a]", "gpu[3-1]", "a b"])
def test_a_damaged_node_list_is_refused(srun, nodelist):
    srun(STEP_NODELIST=nodelist)
    with pytest.raises(ConfigError, match="SLURM's variables"):
        slurm.step()


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 4)), min_size=1))
def test_task_layouts_expand(runs):
    layout = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
    assert slurm.task_counts(layout) == [tasks for tasks, nodes in runs for _ in range(nodes)]


def test_one_task_per_node_needs_no_setting(srun):
    srun()
    port = slurm.step().port
    assert flags.explain({}).settings == Settings(
        num_machines=4, machine_rank=3, main_process_ip="gpu01", main_process_port=port
    )
    assert [slurm.node_name(), slurm.node_name(1), slurm.node_name(9)] == ["gpu07", "gpu02", None]


def test_neighbouring_jobs_and_steps_get_different_ports(srun):
    ports = set()
    for job in range(99_999_950, 100_000_050):
        for step in range(5):
            srun(JOB_ID=job, STEP_ID=step)
            ports.add(slurm.step().port)
    assert len(ports) == 500
    assert min(ports) > 1023
    assert max(ports) < 32768


def test_one_task_per_gpu_gets_torchruns_variables(srun):
    srun(**PER_GPU)
    assert topology.current() == Topology(rank=7, world_size=9, local_rank=1, local_world_size=3)
    assert (os.environ["RANK"], os.environ["MASTER_ADDR"]) == ("7", "gpu01")


def test_a_launchers_variables_win_over_slurms(srun):
    srun(**PER_GPU)
    os.environ.update(Topology(1, 2, 1, 2).environment())
    assert topology.current() == Topology(1, 2, 1, 2)


@pytest.mark.parametrize(
    ("variables", "bound"),
    [({}, False), ({"GPUS_PER_TASK": 1}, True), ({"GPUS_PER_TASK": 1, "GPU_BIND": "none"}, False)],
)
def test_gpu_binding_is_noticed(srun, variables, bound):
    srun(**PER_GPU, **variables)
    assert slurm.binds_gpus() is bound


@pytest.mark.parametrize("step", ["", 0xFFFFFFFA], ids=["batch script", "salloc"])
def test_an_allocation_without_srun_is_one_machine(srun, step):
    srun(STEP_ID=step)
    assert topology.current() == Topology()
    assert flags.explain({}).settings == Settings()


def test_a_notebook_and_its_shell_commands_are_not_tasks(srun, monkeypatch):
    srun()
    with monkeypatch.context() as patch:
        patch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=object()))
        assert topology.current() == Topology()
    os.environ["JPY_PARENT_PID"] = str(os.getppid())
    assert flags.explain({}).settings == Settings()


def test_a_launcher_for_each_gpu_is_refused(srun):
    srun(**PER_GPU)
    result = CliRunner().invoke(main, ["launch", __file__])
    assert result.exit_code == 1
    assert "--ntasks-per-node=1" in result.output


def test_a_batch_script_that_forgot_srun_is_warned(shell):
    shell.write("empty.py", "")
    assert "put `srun` before" in shell.run("launch empty.py", SLURM_JOB_NUM_NODES="2")
