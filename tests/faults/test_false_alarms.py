"""Correct programs that stand still for a while are not deadlocked, whatever their text says."""

import pytest

from tests.faults.conftest import as_launch

SEND_LATER = """
def work():
    {}
    dist.send(torch.ones(1), 1 - rank())
threading.Thread(target=work, daemon={}).start()
dist.recv(torch.ones(1), 1 - rank())
"""
PAUSES = {
    "a comment": "rank() or time.sleep(3)  # was: process.wait()",
    "a command": "rank() or os.system('sleep 3 # event.wait(3)')",
    "a future": (
        "future = torch.futures.Future()\n"
        "threading.Timer(3 * rank(), future.set_result, [1]).start()\n"
        "future.wait()"
    ),
    "a busy thread": SEND_LATER.format(
        "end = time.time() + 3\n    while time.time() < end: 0", False
    ),
    "a sleeping daemon": SEND_LATER.format("time.sleep(3)", True),
}
MEET = "accelerator.wait_for_everyone()"


@pytest.mark.parametrize("name", PAUSES)
def test_a_pause_is_no_deadlock(shared_kernel, name):
    body = f"import threading\n{MEET}\n{PAUSES[name]}\n{MEET}\nprint('done')"
    assert shared_kernel.run(as_launch(body)).text == "done\n"


@pytest.mark.parametrize("wait", ["work.wait()", "work.get_future().wait()", "finish()"])
def test_a_real_wait_is_found_under_any_name_and_beside_a_monitor(shared_kernel, wait):
    body = f"""
        import threading
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
        {MEET}
        if rank():
            work = dist.all_reduce(torch.ones(1), async_op=True)
            finish = work.wait
            {wait}
    """
    assert shared_kernel.fail(as_launch(body)).error["ename"] == "DeadlockError"
