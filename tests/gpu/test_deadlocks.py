"""On NCCL a call returns before it is done. A deadlock must still end its own cell."""

import os

import pytest

from tests.faults.conftest import as_cell, as_launch
from tests.gpu.conftest import FIRST_CELL, assert_quiet
from tests.gpu.scenarios import DEADLOCKS, MISMATCHES, SLOW, START

pytestmark = pytest.mark.gpu(2)
simulated = pytest.mark.skipif("GPU_SIM_DEVICES" not in os.environ, reason="needs the simulator")

SUM = "dist.all_reduce(x := full(1))\nprint(x.item())"


@pytest.mark.parametrize(
    "name", [*DEADLOCKS, *(pytest.param(name, marks=simulated) for name in MISMATCHES)]
)
def test_a_deadlock_fails_its_own_cell_and_the_next_one_is_right(shared_kernel, name):
    failed = shared_kernel.fail(as_cell(START + (DEADLOCKS | MISMATCHES)[name]))
    assert failed.error["ename"] == "DeadlockError", failed.error["evalue"]
    after = shared_kernel.run(as_cell(SUM))
    assert after.stream("stdout") == "2.0\n"
    assert_quiet(failed, after)


def test_the_message_names_the_call_and_not_only_where_the_rank_waits(kernel):
    message = kernel.fail(as_launch(DEADLOCKS["a wait in item"].replace("if", START + "if", 1)))
    assert "rank 0  all_reduce of 4 bytes, from Cell In[" in message.error["evalue"]
    assert "line 5  x.item()" in message.error["evalue"]


def test_a_rank_with_fewer_steps_is_told_so(kernel):
    steps = "train(accelerator, *prepared(accelerator), range(3 - rank()))"
    assert "rank 1 took fewer steps" in kernel.fail(as_launch(steps)).error["evalue"]


# Two processes' kernels that share a GPU need not overlap, which crossing calls depend on.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[simulated] * ("cross" in n)) for n in SLOW]
)
def test_a_slow_rank_is_no_deadlock(shared_kernel, name):
    cell = shared_kernel.run(as_cell(f"{START}{SLOW[name]}\nNone"))
    assert shared_kernel.run(as_cell(SUM)).stream("stdout") == "2.0\n"
    assert_quiet(cell)


def test_a_launch_waits_for_a_rank_that_returned_with_work_queued(kernel):
    body = "rank() or compute(4)\ndist.all_reduce(x := full(1))\nrank() and print(x.item())"
    assert kernel.run(as_launch(START + body)).stream("stdout") == "[rank 1] 2.0\n"


@simulated
def test_a_communicators_slow_start_is_no_deadlock(new_kernel):
    kernel = new_kernel(GPU_SIM_NCCL_START="5")
    kernel.run(FIRST_CELL)
    assert kernel.run(as_cell(SUM)).stream("stdout") == "2.0\n"
    assert kernel.run(as_launch("print(len(prepared(accelerator)))")).stream("stdout") == "2\n"
