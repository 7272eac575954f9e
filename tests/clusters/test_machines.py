"""Several launchers on loopback, each standing for a machine."""

import re
import signal

import pytest

from tests.cli.support import free_port, is_running
from tests.cli.test_launch import WAITING, ready
from tests.support.kernel import wait_until

SHOW = """
    import os
    print(*(os.environ[name] for name in "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE".split()))
"""


def start_waiting(shell, flags=""):
    shell.write("wait.py", WAITING)
    machines = shell.machines(2, f"{flags} wait.py")
    return machines, [pid for machine in machines for pid in ready(machine, 1)]


def test_ranks_are_numbered_across_machines_whichever_starts_first(shell):
    shell.write("show.py", SHOW)
    second, first = shell.machines(2, "--num_processes 4 show.py", only=[1, 0])
    assert sorted(first.wait().splitlines()) == ["0 0 0 4", "1 1 0 4"]
    assert sorted(second.wait().splitlines()) == ["2 0 1 4", "3 1 1 4"]


def test_with_c10d_every_machine_runs_the_same_command(shell):
    shell.write("show.py", SHOW)
    machines = shell.machines(3, "--rdzv_backend c10d show.py", only=[0, 0, 0])
    assert sorted(machine.wait() for machine in machines) == [f"{n} 0 {n} 3\n" for n in range(3)]


def test_a_machine_that_never_arrives_is_named_on_the_others(shell):
    shell.write("show.py", SHOW)
    for machine in shell.machines(4, "--rdzv_timeout 4 show.py", only=[0, 2]):
        assert "Missing: machine 1, machine 3. Arrived: machine 0 (" in machine.wait(1)


def test_a_missing_main_machine_is_named(shell):
    shell.write("show.py", SHOW)
    port = free_port()
    [alone] = shell.machines(2, "--rdzv_timeout 1 show.py", only=[1], port=port)
    assert alone.wait(1).startswith(f"Error: No answer from machine 0 at 127.0.0.1, port {port}.")


def test_machines_that_disagree_are_told_in_what(shell):
    shell.write("show.py", SHOW)
    port = free_port()
    [first] = shell.machines(2, "--mixed_precision bf16 show.py", only=[0], port=port)
    [second] = shell.machines(2, "show.py", only=[1], port=port)
    assert "mixed_precision is bf16 here, but no on machine 1" in first.wait(1)
    assert "mixed_precision is no here, but bf16 on machine 0" in second.wait(1)


def test_a_second_machine_with_the_same_rank_is_turned_away(shell):
    port = free_port()
    machines, ranks = start_waiting(shell, f"--main_process_port {port}")
    [twin] = shell.machines(2, "wait.py", only=[1], port=port)
    assert "already has a machine 1" in twin.wait(1)
    assert all(map(is_running, ranks))
    machines[0].signal(signal.SIGTERM)
    machines[0].wait(143)


def test_a_failure_anywhere_is_the_status_and_message_everywhere(shell):
    """Machine 0 has already finished, and machine 1 would wait for ever."""
    shell.write(
        "fail.py",
        """
        import os, pathlib, sys, time
        rank, mark = os.environ["RANK"], pathlib.Path("finished")
        if rank == "0":
            sys.exit(mark.touch())
        while rank == "1" or not mark.exists():
            time.sleep(0.05)
        sys.exit(9)
        """,
    )
    for machine in shell.machines(3, "fail.py"):
        message = r"nbaccel: rank 2 on machine 2 \(.+\) failed first: it exited with status 9.\n"
        assert re.fullmatch(message, machine.wait(9))


def test_all_machines_restart_together_and_meet_at_a_fresh_port(shell):
    shell.write(
        "flaky.py",
        """
        import os, sys
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if attempt == "2":
            print("met at", os.environ["MASTER_PORT"])
        sys.exit(attempt == os.environ["RANK"])
        """,
    )
    port = free_port()
    outputs = [each.wait() for each in shell.machines(2, "--max_restarts 2 flaky.py", port=port)]
    assert outputs[0] == outputs[1]
    assert re.findall(r"rank (\d) on", outputs[0]) == ["0", "1"]
    assert int(outputs[0].split()[-1]) != port


def test_a_signal_to_one_launcher_reaches_the_ranks_of_all(shell):
    machines, _ = start_waiting(shell)
    machines[1].signal(signal.SIGINT)
    for number, machine in enumerate(machines):
        output = machine.wait(130)
        assert f"rank {number} got SIGINT" in output
        assert re.search(r"the launcher on machine 1 \(.+\) was stopped by SIGINT", output)


def test_the_job_ends_when_the_main_launcher_is_killed(shell):
    machines, ranks = start_waiting(shell, "--max_restarts 5")
    machines[0].signal(signal.SIGKILL)
    assert re.search(r"machine 0 \(.+\) stopped answering", machines[1].wait(1))
    assert not is_running(ranks[1])


@pytest.mark.integration
def test_the_job_ends_when_a_machine_falls_silent(shell):
    jobs = [start_waiting(shell, "--rdzv_timeout 5") for _ in range(2)]
    for frozen, (machines, _) in enumerate(jobs):
        machines[frozen].signal(signal.SIGSTOP)
    for frozen, (machines, ranks) in enumerate(jobs):
        output = machines[1 - frozen].wait(1)
        assert re.search(rf"machine {frozen} \(.+\) stopped answering", output)
        wait_until(lambda ranks=ranks, frozen=frozen: not is_running(ranks[1 - frozen]))
