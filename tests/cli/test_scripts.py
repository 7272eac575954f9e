"""`nbaccel launch` with scripts that use torch's process groups."""

import json
import re
import subprocess
import sys

import pytest

CROSSED = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        dist.recv(torch.zeros(1), 1)
    else:
        dist.recv(torch.zeros(1), 0)
"""


@pytest.mark.parametrize("machines", [1, 2])
def test_a_deadlock_is_reported_with_each_ranks_file_and_line(shell, machines):
    path = shell.write("crossed.py", CROSSED)
    for machine in shell.machines(machines, "--cpu --num_processes 2 crossed.py"):
        output = machine.wait(1)
        assert "nbaccel: DeadlockError: " in output
        assert f"rank 0  recv()  {path}, line 5  dist.recv(torch.zeros(1), 1)" in output
        assert f"rank 1  recv()  {path}, line 7  dist.recv(torch.zeros(1), 0)" in output


def test_being_watched_changes_nothing_that_a_script_can_see(shell):
    shell.write("resource.py", "WHOSE = 'mine'")
    shell.write(
        "plain.py",
        """
        import collections, multiprocessing, resource, sys, threading
        Row = collections.namedtuple("Row", "value")
        if __name__ == "__main__":
            import nbaccel._runtime.torch_compat
            assert "nbaccel._worker.script_monitor" in sys.modules
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                row = pool.apply_async(Row, [1]).get(60)
            [thread.join() for thread in threading.enumerate()[1:]]
            print(row, resource.WHOSE)
        """,
    )
    assert shell.run("launch --cpu plain.py") == "Row(value=1) mine\n"


def test_a_late_thread_is_no_deadlock_and_groups_end_after_the_scripts_exit_handlers(shell):
    shell.write(
        "slow.py",
        """
        import atexit, threading, time
        atexit.register(lambda: print("last", dist.is_initialized()))
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        atexit.register(lambda: (dist.barrier(), print("own", dist.is_initialized())))
        side, x = dist.new_group(), torch.ones(1)
        if dist.get_rank():
            dist.broadcast(x, 0, side)
        else:
            later = lambda: (time.sleep(3), dist.broadcast(x, 0, side))
            threading.Thread(target=later, daemon=True).start()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        """,
    )
    output = shell.run("launch --cpu --num_processes 2 slow.py")
    output = re.sub(r"\[Gloo\] Rank \d is connected to .*\n", "", output)  # before torch 2.11
    assert sorted(output.splitlines()) == ["last True"] * 2 + ["own True"] * 2


@pytest.mark.integration
def test_a_script_that_ends_right_after_a_collective_exits_with_0(shell):
    shell.write(
        "abrupt.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(20):
            dist.all_reduce(torch.ones(1_000_000), async_op=True)
        """,
    )
    assert shell.run("launch --cpu --num_processes 2 abrupt.py") == ""


@pytest.mark.integration
def test_the_ranks_have_torchruns_variables(shell):
    shell.write(
        "show.py", "import json, os; os.write(1, json.dumps({**os.environ}).encode() + b'\\n')"
    )

    def by_rank(output):
        return sorted(map(json.loads, output.splitlines()), key=lambda each: each["RANK"])

    torchrun = "torch.distributed.run --nproc-per-node 2 --max-restarts 3 --local-addr 127.0.0.1"
    command = [sys.executable, "-m", *torchrun.split(), "show.py"]
    theirs = by_rank(subprocess.check_output(command, cwd=shell.folder))
    ours = by_rank(shell.run("launch --num_processes 2 --max_restarts 3 show.py"))
    own = {"MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "TORCHELASTIC_RUN_ID"}
    own |= {"TORCHELASTIC_ERROR_FILE"}
    for mine, other in zip(ours, theirs, strict=True):
        names = {name for name in other if re.match("(ROLE|GROUP|LOCAL|MASTER|TORCH|WORLD)", name)}
        names -= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}  # a setting of torchrun's own agent
        assert {n: mine.get(n) for n in names - own} == {n: other[n] for n in names - own}
        assert own <= set(mine)
