"""The interrupt button, the input box, and the kernel's own death."""

import re
import signal
import sys

import psutil
import pytest

from tests.faults.conftest import FIRST_CELL, as_cell, as_launch
from tests.support.kernel import wait_until


def interrupt_at(kernel, code, word, times=1):
    cell = kernel.start(code)
    kernel.follow(cell, until=lambda cell: cell.text.count(word) >= times)
    kernel.interrupt()
    return kernel.follow(cell)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_interrupt_shows_where_each_rank_was_and_runs_finally(kernel, on_ranks):
    body = """
        accelerator.wait_for_everyone()
        try:
            print("in", rank())
            if rank() == 0:
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            elif rank() == 1:
                accelerator.wait_for_everyone()
            else:
                time.sleep(600)
        finally:
            for _ in range(2):
                print("tidied", rank())
    """
    cell = interrupt_at(kernel, on_ranks(body, 3), "in ", 3)
    assert cell.error["ename"] == "KeyboardInterrupt" and "nbaccel/" not in cell.traceback
    for rank, line in enumerate((6, 8, 10)):
        assert re.search(rf"rank {rank} .*line {line}", cell.error["evalue"])
        assert cell.text.count(f"tidied {rank}") == 2


def test_code_that_catches_the_interrupt_keeps_its_result(kernel):
    cell = interrupt_at(
        kernel,
        """
        def patient():
            accelerator = Accelerator()
            try:
                accelerator.wait_for_everyone()
                print("in", rank())
                time.sleep(600)
            except KeyboardInterrupt:
                return accelerator.gather(torch.tensor([rank()])).tolist()
        result = notebook_launcher(patient, (), 2)
        """,
        "in ",
        2,
    )
    assert cell.error is None and kernel.value("result") == [0, 1]


def test_a_launchers_rank_that_does_not_answer_is_reported_and_ended(kernel):
    body = "if rank() == 1:\n    print('pid', os.getpid())\n    stick_in_c()"
    cell = interrupt_at(kernel, as_launch(body), "stuck")
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert re.search(r"(?s)rank 1 .*pthread_mutex_lock.*busy.*rank 1", cell.error["evalue"])
    wait_until(lambda: is_gone(int(re.search(r"pid (\d+)", cell.text)[1])))


def test_a_launchers_slow_finally_block_finishes_after_the_cell(kernel):
    body = """
        try:
            print("in")
            time.sleep(600)
        finally:
            wait_for_file("cell ended")
            pathlib.Path("tidied").touch()
    """
    assert "busy" in interrupt_at(kernel, as_launch(body, 1), "in").error["evalue"]
    (kernel.cwd / "cell ended").touch()
    wait_until((kernel.cwd / "tidied").exists)


def test_a_cells_rank_that_does_not_answer_is_killed_by_the_second_interrupt(kernel):
    cell = interrupt_at(kernel, as_cell("kept = rank()\nif rank() == 0: stick_in_c()"), "stuck")
    assert "Still busy: rank 0" in cell.error["evalue"]
    assert re.search(r"rank 0 .* busy\nrank 1 .* idle", kernel.run("%nbaccel status").text)
    assert "pthread_mutex_lock(mutex)" in kernel.run("%nbaccel stacks").text
    cell = interrupt_at(kernel, as_cell("pass"), "Waiting for rank 0")
    assert "killed rank 0" in cell.error["evalue"]
    assert "from rank 1" in kernel.run("%nbaccel pull kept").text
    assert kernel.value("kept") == 1


def test_a_busy_rank_that_finishes_later_rejoins(kernel):
    body = """
        try:
            print("in")
            time.sleep(600)
        finally:
            wait_for_file(f"free {rank()}")
            late = rank()
    """
    (kernel.cwd / "free 0").touch()
    kernel.run("late = 'stale'\n%nbaccel start -n 2")
    assert "Still busy: rank 1" in interrupt_at(kernel, as_cell(body), "in").error["evalue"]
    (kernel.cwd / "free 1").touch()
    assert kernel.on_ranks("accelerator.gather(torch.tensor([late])).tolist()") == [[0, 1]] * 2


def test_input_uses_the_notebooks_box_while_the_others_wait(kernel, on_ranks):
    body = """
        if rank() == 1:
            import getpass
            print(input("name? ").upper(), len(getpass.getpass()))
        accelerator.wait_for_everyone()
    """
    cell = kernel.run(on_ranks(body), answers=["ada", "four"])
    asked = [m["content"] for m in cell.messages if m["msg_type"] == "input_request"]
    assert asked[0] == {"prompt": "[rank 1] name? ", "password": False} and asked[1]["password"]
    assert "ADA 4" in cell.text


def test_an_interrupt_reaches_a_rank_that_waits_for_input(kernel, on_ranks):
    cell = kernel.start(on_ranks("rank() or input()"))
    kernel.follow(cell, until=lambda c: any(m["msg_type"] == "input_request" for m in c.messages))
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"


def test_breakpoint_opens_a_debugger_in_the_rank(kernel, on_ranks):
    body = """
        secret = 40 + rank()
        if rank() == 1:
            breakpoint()
            print("resumed")
        accelerator.wait_for_everyone()
    """
    text = kernel.run(on_ranks(body), answers=["p secret + 1", "where", "continue"]).text
    assert "42" in text and "resumed" in text and "Cell In[" in text and "nbaccel/" not in text


def test_q_ends_the_cell_quietly_on_every_rank(kernel, on_ranks, tmp_path):
    body = f"""
        import pdb
        accelerator.wait_for_everyone()
        try:
            if rank() == 1:
                pdb.set_trace()
            accelerator.wait_for_everyone()
            print("went on")
        finally:
            open({str(tmp_path)!r} + f"/tidied {{rank()}}", "w").close()
    """
    cell = kernel.run(on_ranks(body), answers=["q"])
    assert not re.search("went on|busy", cell.text)
    wait_until(lambda: len(list(tmp_path.glob("tidied*"))) == 2)


def test_a_debugger_stays_in_the_cell_and_stop_reaches_a_slow_command(kernel):
    code = as_cell("breakpoint()\n6 * 7", ranks=1)
    stops = 2 + (sys.version_info >= (3, 13))  # whose pdb first stops on the call's own line
    text = kernel.run(code, answers=["next"] * stops).text
    assert text.count("Cell In[") == stops and text.endswith("42\n")
    cell = kernel.start(code)
    slow = "import time; print('slow'); time.sleep(600)"
    kernel.follow(cell, until=lambda cell: "slow" in cell.text, answers=[slow])
    kernel.interrupt()
    assert kernel.follow(cell).error is None and "keep their variables" in cell.text


def test_stop_just_before_a_prompt_is_not_lost(kernel):
    kernel.run("""
        from nbaccel._driver.foreground import Foreground
        import signal

        def ask_after_stop(self, question, plain=Foreground.ask):
            Foreground.ask = plain
            signal.raise_signal(signal.SIGINT)
            plain(self, question)

        Foreground.ask = ask_after_stop
    """)
    assert "keep their variables" in kernel.run(as_cell("breakpoint()\n6 * 7", ranks=1)).text


def test_debug_and_stacks_look_at_the_last_failure(kernel):
    kernel.run("def fragile(n):\n    local = n * 7\n    assert not n\n    dist.barrier()")
    kernel.fail(as_cell("accelerator.wait_for_everyone()\nfragile(rank())"))
    stacks = kernel.run("%nbaccel stacks").text
    assert re.search(r"(?s)rank 0:.*dist.barrier\(\).*rank 1:.*assert not n", stacks)
    assert "'local is 7'" in kernel.run("%nbaccel debug", answers=["f'local is {local}'", "q"]).text
    kernel.run(as_cell("pass"))
    assert "nothing to debug" in kernel.fail("%nbaccel debug 1").error["evalue"]


def test_a_launch_listens_on_loopback_alone(kernel, on_ranks):
    body = f"""
        import psutil
        accelerator.wait_for_everyone()
        for pid in (os.getpid(), os.getppid(), {kernel.pid}):
            for each in psutil.Process(pid).net_connections("inet"):
                if each.status == "LISTEN":
                    print(each.laddr.ip)
        print(*[each.laddr for each in psutil.Process().net_connections("unix")], end="")
    """
    text = re.sub(r"\[rank \d\]", "", kernel.run(on_ranks(body)).text)
    assert set(text.split()) == {"127.0.0.1"}


@pytest.mark.parametrize(
    "method", ["forkserver", pytest.param("spawn", marks=pytest.mark.integration)]
)
def test_everything_dies_with_the_kernel(new_kernel, method):
    kernel = new_kernel(NBACCEL_START_METHOD=method)
    kernel.run(FIRST_CELL)
    body = "batches = iter(DataLoader(data, num_workers=1))\nprint(rank())\nstick_in_c()"
    cell = kernel.start(as_cell(body))
    kernel.follow(cell, until=lambda cell: {"0", "1"} <= set(cell.text.split()))
    family = psutil.Process(kernel.pid).children(recursive=True)
    assert len(family) == 4 + (method == "forkserver")
    psutil.Process(kernel.pid).send_signal(signal.SIGKILL)
    wait_until(lambda: all(is_gone(each.pid) for each in family))
