"""After a failed `%%distributed` cell, the same model and optimizer go on training."""

import pytest

from tests.faults.conftest import as_cell
from tests.faults.test_interrupts import interrupt_at

PREPARED = (
    "model, optimizer, loader = accelerator.prepare(*build(6))\nbackward = accelerator.backward"
)
BARE = """
accelerator.wait_for_everyone()
model, optimizer, loader = build(6)
model, loader = nn.parallel.DistributedDataParallel(model), accelerator.prepare(loader)
backward = torch.Tensor.backward
"""
HOOK = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
calls = []
def counted(group, bucket):
    calls.append(1)
    return allreduce_hook(group, bucket)
model.register_comm_hook(dist.group.WORLD, counted)
"""
EPOCH = "epoch(model, optimizer, loader, backward)"
STEP = """
for x, y in loader:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    {before_backward}
    backward(loss)
    {before_step}
    optimizer.step()
    break
"""


def assert_trained_for(kernel, epochs):
    kernel.run("%nbaccel pull model --all")
    assert kernel.value("distance(*model)") == 0
    assert kernel.value(f"distance(model[0], in_one_process(12, {epochs}))") < 1e-5


@pytest.mark.parametrize(
    "setup", [PREPARED, PREPARED + HOOK, BARE + HOOK], ids=["prepared", "hook", "bare"]
)
def test_training_goes_on_after_a_rank_raised_in_mid_step(kernel, setup):
    kernel.run(as_cell(f"{setup}\n{EPOCH}"))
    for culprit in (1, 0):
        step = STEP.format(before_backward=f"assert rank() != {culprit}", before_step="")
        assert "keep their variables" in kernel.fail(as_cell(step)).error["evalue"]
    kernel.run(as_cell(f"calls = []\n{EPOCH}"))
    assert kernel.on_ranks("len(calls)") == [4 * ("counted" in setup)] * 2
    assert_trained_for(kernel, 2)


def test_training_goes_on_after_an_interrupt_in_a_collective(kernel):
    kernel.run(as_cell(f"{PREPARED}\n{EPOCH}"))
    step = STEP.format(
        before_backward="print('in', rank()); time.sleep(600 * rank())", before_step=""
    )
    interrupt_at(kernel, as_cell(step), "in ", 2)
    kernel.run(as_cell(EPOCH))
    assert_trained_for(kernel, 2)


def test_replicas_a_step_apart_are_brought_in_line_with_the_one_ahead(kernel):
    kernel.run(as_cell(PREPARED))
    error = kernel.fail(as_cell(STEP.format(before_backward="", before_step="assert rank() == 1")))
    assert "may have drifted" in error.error["evalue"]
    cell = kernel.run(as_cell("epoch(model, optimizer, list(loader)[1:], backward)"))
    assert "drifted apart" in cell.text and "of rank 1" in cell.text
    assert_trained_for(kernel, 1)


def test_a_scheduler_is_brought_in_line_too(kernel):
    scheduler = "accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5))"
    kernel.run(as_cell(f"{PREPARED}\nscheduler = {scheduler}\n{EPOCH}"))
    kernel.fail(as_cell("assert rank() == 1\nscheduler.step()"))
    [first, second] = kernel.on_ranks("scheduler.get_last_lr(), optimizer.param_groups[0]['lr']")
    assert first == second and first[1] < 0.1


def test_replicas_that_agree_are_not_said_to_have_drifted(kernel):
    kernel.run(as_cell(f"{PREPARED}\n{EPOCH}"))
    kernel.fail(as_cell("1 / 0"))
    assert kernel.run(as_cell(EPOCH)).text == ""
    assert_trained_for(kernel, 2)


def test_a_users_own_group_works_again(kernel):
    kernel.run(as_cell("dist.init_process_group('gloo')\npair = dist.new_group([0, 2])", 3))
    kernel.fail(as_cell("assert rank() != 2\nif rank() == 0: dist.barrier(pair)", 3))
    kernel.run(as_cell("t = torch.ones(1)\nif rank() != 1: dist.all_reduce(t, group=pair)", 3))
    assert kernel.on_ranks("t.item()") == [2, 1, 2]


@pytest.mark.parametrize(
    "failing",
    [
        "dist.init_process_group('unknown', device_id=torch.device('meta') if rank() else None)",
        "dist.init_process_group('gloo')\nassert rank() == 0\ndist.new_group([0])",
    ],
    ids=["the default group", "a group of one"],
)
def test_groups_can_be_made_after_only_some_ranks_had_begun_one(kernel, failing):
    kernel.fail(as_cell(failing))
    kernel.run(as_cell("dist.all_reduce(total := torch.ones(()), group=dist.new_group())"))
    assert kernel.on_ranks("total.item()") == [2, 2]


def test_a_group_that_outsiders_skipped_is_named_at_the_next_unless_torch_allows_it(kernel):
    skipped = "dist.init_process_group('gloo')\nif rank() == 0: dist.new_group([0]{})\n"
    total = "dist.all_reduce(total := torch.ones(()), group=dist.new_group())"
    kernel.run(as_cell(skipped.format(", use_local_synchronization=True") + total))
    cell = kernel.fail(as_cell(skipped.format("") + total))
    assert "Every rank must call `new_group` for each group" in cell.traceback
    kernel.run(as_cell(total))
    assert kernel.on_ranks("total.item()") == [2, 2]


def test_a_collective_in_a_cell_for_some_ranks_says_who_is_missing(kernel):
    error = kernel.fail("%%distributed -n 2 --ranks 0\naccelerator.wait_for_everyone()").error
    assert "rank 1  is not running this cell" in error["evalue"]
    assert kernel.on_ranks("accelerator.gather(torch.ones(1)).tolist()") == [[1, 1]] * 2


def test_survivors_can_be_pulled_from_before_a_restart(kernel):
    kernel.run(as_cell(f"{PREPARED}\n{EPOCH}"))
    step = STEP.format(before_backward="rank() or os.kill(os.getpid(), 9)", before_step="")
    assert "%nbaccel pull NAME --rank 1" in kernel.fail(as_cell(step)).error["evalue"]
    assert "%nbaccel restart" in kernel.fail(as_cell("pass")).error["evalue"]
    kernel.run("%nbaccel pull model optimizer\n%nbaccel restart")
    kernel.run(
        as_cell("model, optimizer, loader = accelerator.prepare(model, optimizer, build(6)[2])")
    )
    kernel.run(as_cell("epoch(model, optimizer, loader, accelerator.backward)"))
    assert_trained_for(kernel, 2)


def test_a_rank_that_died_between_cells_is_explained(kernel):
    kernel.run("%nbaccel start -n 2")
    pid = kernel.on_ranks("os.getpid()")[1]
    kernel.run(f"os.kill({pid}, 9)\nwhile os.path.exists('/proc/{pid}'): time.sleep(0.01)")
    assert kernel.fail(as_cell("pass")).error["evalue"].startswith("rank 1 was killed by SIGKILL")


@pytest.mark.gpu(2)
def test_training_goes_on_after_a_skipped_nccl_collective(kernel):
    kernel.run(as_cell(f"{PREPARED}\n{EPOCH}"))
    skipped = "rank() or accelerator.backward(model(next(iter(data))[0].cuda()).sum())"
    error = kernel.fail(as_cell(f"{skipped}\ntorch.cuda.synchronize()")).error
    assert error["ename"] == "DeadlockError"
    kernel.run(as_cell(EPOCH))
    assert_trained_for(kernel, 2)


@pytest.mark.parametrize("stop", ["loss = nn.functional.mse_loss(model(x), y)", "backward(loss)"])
def test_a_step_spread_over_cells_survives_a_failure_between_them(kernel, stop):
    step = "(x, y), *rest = loader\nloss = nn.functional.mse_loss(model(x), y)\nbackward(loss)\n"
    begun, _, left = step.partition(stop)
    kernel.run(as_cell(f"{PREPARED}\n{begun}{stop}"))
    kernel.fail(as_cell("rank() and typo\naccelerator.wait_for_everyone()"))
    kernel.run(as_cell(f"{left}\noptimizer.step()\nepoch(model, optimizer, rest, backward)"))
    assert_trained_for(kernel, 1)


def test_a_loader_outlives_a_persistent_worker(kernel):
    body = """
        import multiprocessing
        loader = accelerator.prepare(DataLoader(data, 6, num_workers=1, persistent_workers=True))
        len(list(loader))
        [worker] = multiprocessing.active_children()
        worker.terminate()
        worker.join()
    """
    kernel.follow(kernel.start(as_cell(body)))
    assert kernel.on_ranks("len(list(loader))") == [4, 4]
