"""After an abort, whatever was queued behind the collective has run on garbage."""

import pytest

from tests.faults.conftest import as_cell, as_launch
from tests.faults.test_interrupts import interrupt_at
from tests.gpu.conftest import assert_quiet

pytestmark = pytest.mark.gpu(2)

PREPARE = as_cell("model, optimizer = prepared(accelerator)")
# The other rank takes step 3 whole, and then step 4 on a collective that is aborted.
STOP = "train(accelerator, model, optimizer, range(1, 9), lambda n: (n, rank()) == (3, {}) and {})"
PAUSE = "(time.sleep(1), print('pausing'), time.sleep(600))"


def assert_goes_on_from(kernel, step):
    assert kernel.on_ranks("reached(model, optimizer)") == [{step}] * 2
    kernel.run(as_cell("train(accelerator, model, optimizer, [10, 11])"))
    assert kernel.on_ranks("reached(model, optimizer)") == [{11}] * 2


@pytest.mark.parametrize("culprit", [0, 1])
def test_after_an_error_the_last_whole_step_is_kept(kernel, culprit):
    kernel.run(PREPARE)
    failed = kernel.fail(as_cell(STOP.format(culprit, "1 / 0")))
    assert f"weights of rank {1 - culprit} are damaged" in failed.error["evalue"]
    assert_quiet(failed)
    assert_goes_on_from(kernel, 2)


def test_after_an_interrupt_too_and_a_pull_takes_the_whole_replica(kernel):
    kernel.run(PREPARE)
    failed = interrupt_at(kernel, as_cell(STOP.format(1, PAUSE)), "pausing")
    assert failed.error["ename"] == "KeyboardInterrupt"
    assert "Pulled from rank 1, since rank 0 is damaged" in kernel.run("%nbaccel pull model").text
    assert kernel.value("model.weight.tolist()") == [4] * 4
    assert "are damaged" in kernel.run("%nbaccel pull optimizer --rank 0").text
    kernel.run("del model, optimizer")
    assert "state of rank 1" in kernel.run(as_cell("pass")).text


def test_a_step_that_a_slow_gpu_can_still_finish_is_not_aborted(kernel):
    kernel.run(PREPARE)
    body = """
        rank() and compute(2)
        accelerator.backward(model(5))
        optimizer.step()
        optimizer.zero_grad()
        1 / rank()
    """
    assert "damaged" not in kernel.fail(as_cell(body)).error["evalue"]
    assert_goes_on_from(kernel, 5)


def test_with_no_whole_replica_the_last_checkpoint_is_named(kernel):
    kernel.run(PREPARE)
    body = """
        train(accelerator, model, optimizer, [1, 2])
        accelerator.save_state("saved")
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(full(1), group=groups[rank()])
        model.weight.grad = full(7, 4)
        optimizer.step()
    """
    message = kernel.fail(as_cell(body)).error["evalue"]
    assert "No rank's replica is known to be whole" in message
    assert "accelerator.load_state('saved')" in message
    kernel.run(as_cell("accelerator.load_state('saved')"))
    assert_goes_on_from(kernel, 2)


def test_the_main_rank_saves_alone_while_the_other_runs_ahead_into_a_later_save(kernel):
    kernel.run(PREPARE)
    body = """
        train(accelerator, model, optimizer, [1, 2])
        for step in 3, 4, 5:
            accelerator.backward(model(step))
            optimizer.step()
            optimizer.zero_grad()
            if rank() == 0 or step == 5:
                accelerator.save_state(f"step{step}")
        rank() or accelerator.save_state("end")
    """
    assert_quiet(kernel.run(as_cell(body)))
    for folder, step in ("step3", 3), ("step4", 4), ("step5", 5), ("end", 5):
        loading = kernel.run(as_cell(f"accelerator.load_state('{folder}')"))
        assert ("one process alone" in loading.text) == (folder != "step5")
        assert_goes_on_from(kernel, step)


def test_the_survivor_of_a_death_is_said_to_be_damaged(kernel):
    kernel.run(PREPARE)
    failed = kernel.fail(as_cell(STOP.format(1, "(time.sleep(1), os.kill(os.getpid(), 9))")))
    assert failed.error["ename"] == "RankDiedError"
    assert "weights of rank 0 are damaged" in failed.error["evalue"]


def test_a_launch_that_catches_an_interrupt_returns_a_whole_model(kernel):
    kernel.run(f"""
        def job():
            accelerator = Accelerator()
            model, optimizer = prepared(accelerator)
            try:
                {STOP.format(1, PAUSE)}
            except KeyboardInterrupt:
                return model
    """)
    cell = interrupt_at(kernel, "kept = notebook_launcher(job, (), 2)", "pausing")
    assert cell.error is None and "This is the result of rank 1" in cell.text
    assert kernel.value("kept.weight.tolist()") == [4] * 4


def test_an_error_beside_a_busy_gpu_is_quiet(kernel):
    kernel.run(PREPARE)
    failed = kernel.fail(as_cell("1 / rank()\ncompute(4)\ndist.all_reduce(x := full(1))\nx.item()"))
    after = kernel.run(as_cell("time.sleep(2)\ndist.all_reduce(x := full(1))\nprint(x.item())"))
    assert failed.error["ename"] == "RankError" and after.stream("stdout") == "2.0\n"
    assert_quiet(failed, after)


@pytest.mark.parametrize("ending", ["x.item()", "pass"])
def test_a_device_side_assert_fails_its_own_cell_and_leaves_the_rank_alive(kernel, ending):
    body = f"""
        precious, is_in_range = "still here", torch.tensor(rank() == 0).cuda()
        dist.all_reduce(x := full(1))
        torch._assert_async(torch.tensor(True).cuda())
        compute(1)
        torch._assert_async(is_in_range)
        dist.all_reduce(x)
        {ending}
    """
    error = kernel.fail(as_cell(body)).error
    assert error["ename"] == "RankError" and "device-side assert" in error["evalue"]
    assert "%nbaccel restart" in error["evalue"] and "died" not in error["evalue"]
    kernel.run("time.sleep(1)  # torch's watchdog looks ten times a second")
    kernel.run("%nbaccel pull precious --rank 1")
    assert kernel.value("precious") == "still here"


SHRINKING = """
outside = prepared(accelerator)

def use_memory(size, moment):
    if {reuse} and (moment, rank()) == (4, 0):
        os.mkdir("rank 0 is in a step that cannot complete")
    if (size, moment, rank()) == (10, {moment!r}, 1):
        while {reuse} and not os.path.exists("rank 0 is in a step that cannot complete"):
            time.sleep(0.01)
        torch.empty(1 << 48, device=accelerator.device)

@nbaccel.find_executable_batch_size(starting_batch_size=10)
def attempt(size):
    use_memory(size, "start")
    dist.all_reduce(full(1))
    parts = outside if {reuse} else prepared(accelerator)
    if {reuse} and size < 10:
        return size, reached(*parts)
    train(accelerator, *parts, range(1, 6), lambda step: use_memory(size, step))
    return size, reached(*parts)

print(attempt())
"""


@pytest.mark.parametrize(
    ("moment", "reuse", "step"), [("start", False, 5), (3, False, 5), (3, True, 2)]
)
def test_all_ranks_shrink_their_batch_when_one_runs_out_of_memory(kernel, moment, reuse, step):
    cell = kernel.run(as_launch(SHRINKING.format(moment=moment, reuse=reuse)))
    assert cell.stream("stdout") == f"(9, {{{step}.0}})\n"
    assert_quiet(cell)


@pytest.mark.gpu(2)
def test_a_save_that_does_not_block_holds_its_own_step_and_the_cell_is_reported(kernel):
    kernel.run(PREPARE)
    body = """
        train(accelerator, model, optimizer, [1, 2])
        accelerator.save_state("meanwhile", blocking=False)
        train(accelerator, model, optimizer, torch.utils.data.DataLoader([3, 4], None))
    """
    assert_quiet(kernel.run(as_cell(body)))
    assert kernel.value("[row.rank for row in nbaccel.report().ranks]") == [0, 1]
    assert kernel.value("all(row.peak_memory for row in nbaccel.report().ranks)")
    assert "cannot be seen" not in kernel.value("nbaccel.report().advice")
    kernel.run(as_cell("accelerator.load_state('meanwhile')"))
    assert kernel.on_ranks("reached(model, optimizer)") == [{2}] * 2
