"""Ranks that raise, die, or disagree: the right rank is named, and the next launch works."""

import re

import pytest

from tests.faults.conftest import in_turns


def message(cell, kind):
    assert cell.error["ename"] == kind, cell.traceback
    return cell.error["evalue"]


@in_turns("culprit", [0, 2])
def test_a_rank_that_raises_is_blamed_and_those_that_wait_are_not(kernel, on_ranks, culprit):
    body = f"""
        accelerator.wait_for_everyone()
        if rank() == {culprit}:
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
    """
    text = message(kernel.fail(on_ranks(body, 3)), "RankError")
    assert text.startswith(f"rank {culprit} raised ValueError: bad batch\n")
    assert text.count("raised") == 1
    assert kernel.value("sys.last_value.rank, sys.last_value.original.args") == (
        culprit,
        ("bad batch",),
    )


def test_a_rank_that_raises_before_the_group_exists_frees_the_others(kernel, on_ranks):
    body = """
        assert rank() == 0, "too early"
        accelerator.wait_for_everyone()
    """
    text = message(cell := kernel.fail(on_ranks(body)), "RankError")
    assert text.startswith("rank 1 raised AssertionError") and "busy" not in text
    assert cell.text == ""


@in_turns(
    "cleanup, other",
    [
        ("dist.barrier()", "accelerator.gather(torch.ones(1))"),
        ("accelerator.wait_for_everyone()", "accelerator.gather(torch.ones(1))"),
        ("dist.destroy_process_group(); time.sleep(600)", "dist.barrier()"),
    ],
)
def test_a_rank_held_up_in_its_finally_block_is_still_the_cause(kernel, on_ranks, cleanup, other):
    body = f"""
        accelerator.wait_for_everyone()
        if rank() == 1:
            try:
                raise ValueError("the cause")
            finally:
                {cleanup}
        {other}
    """
    text = message(kernel.fail(on_ranks(body)), "RankError")
    assert text.startswith("rank 1 raised ValueError: the cause") and text.count("raised") == 1


def test_waiting_for_a_message_that_never_comes_is_a_deadlock(kernel, on_ranks):
    body = "accelerator.wait_for_everyone()\nrank() or dist.irecv(torch.ones(1), 1).wait()"
    assert "busy" not in message(kernel.fail(on_ranks(body)), "DeadlockError")


def test_a_slow_rank_that_then_finishes_first_is_no_deadlock(kernel, on_ranks):
    body = """
        accelerator.wait_for_everyone()
        time.sleep(2.3 * (1 - rank()))
        accelerator.wait_for_everyone()
        time.sleep(0.5 * rank())
    """
    assert kernel.run(on_ranks(body)).text == ""


def test_a_rank_that_closes_its_group_on_the_way_out_is_still_the_cause(kernel, on_ranks):
    body = """
        dist.init_process_group("gloo")
        try:
            assert rank() == 0, "the cause"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(0.3 * rank())
    """
    text = message(kernel.fail(on_ranks(body)), "RankError")
    assert text.startswith("rank 1 raised AssertionError: the cause") and text.count("raised") == 1


def test_identical_errors_are_shown_once(kernel, on_ranks):
    cell = kernel.fail(on_ranks("accelerator.wait_for_everyone()\n{}['key']"))
    assert message(cell, "RankError").startswith("rank 0 and rank 1 raised KeyError: 'key'")
    assert cell.traceback.count("KeyError") == cell.traceback.count("Traceback") == 1


def test_an_exception_that_cannot_be_pickled_is_still_reachable(kernel, on_ranks):
    kernel.run("""
        import threading
        class Odd(Exception):
            def __init__(self, code, *, why):
                super().__init__(f"{code} because {why}")
                self.code, self.lock = code, threading.Lock()
    """)
    body = "try:\n    1 / 0\nexcept Exception as error:\n    raise Odd(7, why='so') from error"
    cell = kernel.fail(on_ranks(body))
    assert "Odd: 7 because so" in message(cell, "RankError")
    assert "ZeroDivisionError" in cell.traceback
    kernel.run("original = sys.last_value.original")
    assert kernel.value("type(original) is Odd, original.code") == (True, 7)
    assert kernel.value("type(original.__cause__) is ZeroDivisionError")


@pytest.mark.parametrize(
    ("death", "facts"),
    [
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "out of memory"]),
        ("ctypes.string_at(0)", ["SIGSEGV", "Native code crashed", "ctypes.string_at(0)"]),
        ("os._exit(3)", ["code 3"]),
        ("os._exit(0)", ["code 0"]),
    ],
)
def test_a_death_is_explained(kernel, on_ranks, death, facts):
    body = f"""
        accelerator.wait_for_everyone()
        if rank() == 1:
            print("last words")
            {death}
        dist.barrier()
    """
    text = message(kernel.fail(on_ranks(body)), "RankDiedError")
    assert text.startswith("rank 1 ")
    for fact in (*facts, "last words", "barrier()"):
        assert fact in text


@in_turns(
    "leaving, how",
    [
        ("pass", "has finished"),
        ("sys.exit(0)", "sys.exit(0)"),
        ("dist.destroy_process_group()", ""),
    ],
)
def test_a_rank_that_leaves_while_others_wait_is_named(kernel, on_ranks, leaving, how):
    body = f"""
        accelerator.wait_for_everyone()
        if rank() == 1:
            {leaving}
        else:
            accelerator.gather(torch.ones(1))
    """
    text = message(kernel.fail(on_ranks(body)), "DeadlockError")
    assert text.startswith("rank 0 cannot go on without rank 1") and how in text
    assert re.search(r"rank 0 +gather\(\) +Cell In\[\d+\], line 6", text)


@in_turns(
    "first, second",
    [
        ("accelerator.gather(t)", "accelerator.wait_for_everyone()"),
        ("accelerator.reduce(t)", "dist.all_reduce(t)"),
        ("dist.recv(t, 1)", "dist.recv(t, 0)"),
        ("dist.all_reduce(t, group=group)", "dist.all_reduce(t)"),
    ],
)
def test_different_calls_are_shown_with_their_lines(kernel, on_ranks, first, second):
    body = f"""
        accelerator.wait_for_everyone()
        t, group = torch.ones(1), dist.new_group()
        if rank() == 0:
            {first}
        else:
            {second}
    """
    text = message(kernel.fail(on_ranks(body)), "DeadlockError")
    for rank, (call, line) in enumerate([(first, 5), (second, 7)]):
        name = re.search(r"\.(\w+)", call)[1]
        assert re.search(rf"rank {rank} +{name}\(\) +Cell In\[\d+\], line {line}", text)


def test_a_raw_mismatch_that_aborts_is_called_one(kernel, on_ranks):
    body = "accelerator.wait_for_everyone()\ndist.all_reduce(torch.ones(1000 * (1 + rank())))"
    assert "mismatch" in kernel.fail(on_ranks(body)).error["evalue"]


def test_the_same_call_from_different_lines_is_no_fault(kernel, on_ranks):
    body = """
        accelerator.wait_for_everyone()
        pair = dist.new_group([0, 1])
        if rank() == 0:
            dist.barrier(pair)
        elif rank() == 1:
            time.sleep(2.5)
            dist.barrier(pair)
        print("done", rank())
    """
    assert kernel.run(on_ranks(body, 3)).stream().count("done") == 3


@in_turns("then", ["pass", "accelerator.wait_for_everyone()"])
def test_uneven_steps_name_the_rank_that_ran_out(kernel, on_ranks, then):
    body = f"""
        model, optimizer = accelerator.prepare(*build(6)[:2])
        epoch(model, optimizer, [data[:6]] * (4 - rank()), accelerator.backward)
        {then}
    """
    text = message(kernel.fail(on_ranks(body)), "DeadlockError")
    assert "rank 1 took fewer steps than rank 0, and probably ran out of data" in text
    assert "accelerator.prepare" in text


@pytest.mark.parametrize("call", ["gather", "reduce"])
def test_shapes_that_cannot_combine_are_listed(kernel, on_ranks, call):
    body = f"accelerator.{call}(torch.ones((3, 2) if rank() else (2, 3)))"
    text = kernel.fail(on_ranks(body)).error["evalue"]
    assert re.search(r"rank 0.*\(2, 3\)", text) and re.search(r"rank 1.*\(3, 2\)", text)


def test_a_slow_rank_gets_a_note_and_no_error(kernel, on_ranks, tmp_path):
    body = f"""
        accelerator.wait_for_everyone()
        if rank() == 1:
            wait_for_file({str(tmp_path / "go")!r})
        accelerator.wait_for_everyone()
        print(dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.days)
    """
    # The ten seconds are tested on a fake clock.
    kernel.run("import unittest.mock as mock, nbaccel._job.waits as waits")
    kernel.run("sooner = mock.patch.object(waits, '_SLOW_AFTER', 2); sooner.start()")
    try:
        cell = kernel.start(on_ranks(body))
        kernel.follow(cell, until=lambda cell: "rank 0 waiting for rank 1" in cell.text)
        (tmp_path / "go").touch()
        assert kernel.follow(cell).error is None
    finally:
        kernel.run("sooner.stop()")
    assert cell.text.split() == ["7"]


@in_turns("flood", ["for n in range(200_000): print(n)", "print('0', 'x' * 10**7, 199_999)"])
def test_a_flood_shows_its_start_and_end_and_is_kept_in_a_private_log(kernel, on_ranks, flood):
    cell = kernel.run(on_ranks(f"if rank() == 1:\n    {flood}"))
    assert len(cell.messages) < 500 and len(str(cell.messages)) < 500_000
    assert re.search(r"^(\[rank 1\] )?0\b", cell.text) and "199999" in cell.text[-100:]
    log = kernel.cwd / re.search(r"/\S+\.log", cell.text)[0]
    assert log.stat().st_size > 10**6 and log.stat().st_mode & 0o077 == 0
    log.unlink()


def test_a_timeout_shows_every_ranks_stack(kernel):
    cell = kernel.fail("""
        def nap(): time.sleep(600)
        notebook_launcher(lambda: stick_in_c() if rank() else nap(), (), 2, timeout=3)
    """)
    text = message(cell, "LaunchTimeoutError")
    assert re.search(r"(?s)rank 0:.*time.sleep\(600\).*rank 1:.*pthread_mutex_lock\(mutex\)", text)


def test_restarts_resume_from_a_checkpoint_and_finish(kernel):
    cell = kernel.run("""
        def resumable():
            accelerator = Accelerator()
            model, optimizer, loader = accelerator.prepare(*build(6))
            if os.path.exists("saved"):
                accelerator.load_state("saved")
            else:
                epoch(model, optimizer, loader, accelerator.backward)
                accelerator.save_state("saved")
                if rank() == 1:
                    os.kill(os.getpid(), 9)
            epoch(model, optimizer, loader, accelerator.backward)
            return model
        model = notebook_launcher(resumable, (), 2, max_restarts=1)
    """)
    assert "Restart 1 of 1" in cell.text and "SIGKILL" in cell.text
    assert kernel.value("distance(model, in_one_process(12, 2))") < 1e-5
    cell = kernel.fail("notebook_launcher(lambda: print('try') or 1 / 0, max_restarts=2)")
    assert cell.stream().count("try") == 3 and "All 3 attempts" in cell.error["evalue"]


def test_a_thread_that_never_ends_does_not_cost_the_result(kernel):
    cell = kernel.run("""
        import threading
        sleeper = lambda: threading.Thread(target=time.sleep, args=(600,))
        print(notebook_launcher(lambda: sleeper().start() or 5))
    """)
    assert "kept from exiting" in cell.text and cell.stream() == "5\n"
