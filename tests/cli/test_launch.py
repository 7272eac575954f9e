"""`nbaccel launch` on one machine. Most scripts here need no torch, and so start at once."""

import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.cli.support import is_running
from tests.support.kernel import wait_until

WAITING = """
    import os, signal, sys, time
    rank = os.environ["RANK"]

    def handle(number, frame):
        print("rank", rank, "got", signal.Signals(number).name)
        if number != signal.SIGUSR1 and "stubborn" not in sys.argv:
            sys.exit(0)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
        signal.signal(getattr(signal, name), handle)
    print("ready", os.getpid())
    while True:
        time.sleep(0.05)
"""


def ready(command, count=2):
    """The process ids that `count` ranks print when they are ready."""
    wait_until(lambda: command.output.count("ready ") == count)
    return [int(pid) for pid in re.findall(r"ready (\d+)", command.output)]


def start_waiting(shell, arguments="", **options):
    shell.write("wait.py", WAITING)
    command = shell.start(f"launch --num_processes 2 wait.py {arguments}", **options)
    return command, ready(command)


@pytest.mark.parametrize("target", [["folder/show.py"], ["-m", "folder.show"]], ids=" ".join)
def test_a_script_starts_as_under_python_with_its_arguments_untouched(shell, target):
    shell.write(
        "folder/show.py",
        """
        import json, sys
        main = sys.modules["__main__"]
        print(json.dumps([sys.argv, sys.path, __name__, main.__file__, "torch" in sys.modules]))
        """,
    )
    own = ["--cpu", "--num_processes=9", "-m", "", "a b", "${local_rank}", "$(id)", "--", "-h", "é"]
    plain = subprocess.check_output([sys.executable, *target, *own], cwd=shell.folder)
    assert json.loads(shell.run("launch", *target, *own)) == json.loads(plain)


def test_ranks_know_their_place_and_the_settings(shell):
    shell.write("config.yaml", "distributed_type: MULTI_CPU\nnum_processes: 3\nfp16: true")
    shell.write(
        "show.py",
        """
        import os
        from nbaccel._config.resolve import resolve
        names = "RANK LOCAL_RANK WORLD_SIZE ACCELERATE_USE_CPU ACCELERATE_MIXED_PRECISION".split()
        settings = resolve()
        print(*(os.environ[name] for name in names), os.environ["OMP_NUM_THREADS"], end=" ")
        print(settings.gradient_accumulation_steps, settings.strategy, settings.fsdp_config)
        """,
    )
    output = shell.run(
        "launch --config_file config.yaml --gradient-accumulation-steps=4 --use_fsdp "
        "--fsdp_offload_params true --num_cpu_threads_per_process 5 show.py"
    )
    rest = "3 true fp16 5 4 fsdp {'fsdp_offload_params': True}"
    assert sorted(output.splitlines()) == [f"{rank} {rank} {rest}" for rank in range(3)]


def test_any_program_can_be_the_ranks(shell):
    output = shell.run("launch --num_processes 2 --no_python sh -c", "echo $RANK of $WORLD_SIZE")
    assert sorted(output.splitlines()) == ["0 of 2", "1 of 2"]


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("sys.exit(7)", 7, "it exited with status 7."),
        ("sys.exit('no data')", 1, "it exited with: no data"),
        ("os._exit(3)", 3, "it exited with status 3."),
        ("os.kill(os.getpid(), 9)", 137, "it was killed by SIGKILL (often"),
        ("os.kill(os.getpid(), 15)", 143, "it was killed by SIGTERM."),
    ],
)
def test_a_failure_ends_the_others_and_names_its_rank(shell, action, status, words):
    shell.write(
        "fail.py",
        f"""
        import os, sys, time
        if os.environ["RANK"] == "1":
            {action}
        time.sleep(600)
        """,
    )
    output = shell.run("launch --num_processes 3 fail.py", status=status)
    assert output.splitlines()[-1].startswith(f"nbaccel: rank 1 failed first: {words}")
    assert "rank.py" not in output


def test_the_rank_that_failed_first_is_named_though_it_ends_last(shell):
    shell.write(
        "fail.py",
        """
        import atexit, os, pathlib, time
        mark = pathlib.Path("failed")
        if os.environ["RANK"] == "1":
            atexit.register(lambda: (mark.touch(), time.sleep(600)))
            raise KeyError("the cause")
        while not mark.exists():
            time.sleep(0.01)
        raise ValueError("an effect")
        """,
    )
    output = shell.run("launch --num_processes 2 fail.py", status=1)
    assert output.endswith("nbaccel: rank 1 failed first: KeyError: 'the cause'\n")


def test_a_missing_module_or_a_syntax_error_fails_the_job(shell):
    assert "No module named absent" in shell.run("launch -m absent", status=1)
    shell.write("broken.py", "def")
    assert "rank 0 failed first: SyntaxError" in shell.run("launch broken.py", status=1)


def test_what_a_failed_rank_started_is_ended(shell):
    shell.write(
        "fail.py",
        """
        import os, subprocess
        print("ready", subprocess.Popen(["sleep", "600"]).pid)
        os._exit(1)
        """,
    )
    command = shell.start("launch fail.py")
    [child] = ready(command, 1)
    command.wait(1)
    wait_until(lambda: not is_running(child))


@pytest.mark.parametrize(("restarts", "status"), [(1, 5), (2, 0)])
def test_ranks_start_again_up_to_max_restarts(shell, restarts, status):
    shell.write(
        "flaky.py",
        """
        import os, sys
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        sys.exit(5 if attempt < 2 else 0)
        """,
    )
    output = shell.run(f"launch --max_restarts {restarts} flaky.py", status=status)
    assert re.findall(r"attempt (\d)", output) == [str(n) for n in range(restarts + 1)]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_stopping_signal_reaches_every_rank(shell, name):
    command, ranks = start_waiting(shell, NBACCEL_MAX_RESTARTS="3")
    command.signal(getattr(signal, name))
    output = command.wait(128 + getattr(signal, name))
    assert sorted(re.findall(r"rank (\d) got (\w+)", output)) == [("0", name), ("1", name)]
    assert output.endswith(f"nbaccel: the job was stopped by {name}.\n")
    assert not any(map(is_running, ranks))


def test_a_job_whose_ranks_end_well_on_the_same_signal_was_still_stopped(shell):
    output = shell.run("launch --no_python sh -c", "kill -TERM $PPID", status=143)
    assert output == "nbaccel: the job was stopped by SIGTERM.\n"


def test_a_status_that_a_script_chose_after_a_broken_connection_is_kept(shell):
    shell.write(
        "requeue.py",
        """
        import sys
        try:
            raise RuntimeError("gloo: Connection closed by peer")
        except RuntimeError:
            sys.exit(75)
        """,
    )
    assert "lost contact with another rank" in shell.run("launch requeue.py", status=75)


def test_a_warning_signal_is_passed_on_and_nohup_is_obeyed(shell):
    command, ranks = start_waiting(shell, ignoring=[signal.SIGHUP])
    command.signal(signal.SIGHUP)
    command.signal(signal.SIGUSR1)
    wait_until(lambda: command.output.count("got SIGUSR1") == 2)
    assert all(map(is_running, ranks))
    command.signal(signal.SIGTERM)
    assert "SIGHUP" not in command.wait(143)


def test_a_second_interrupt_kills_ranks_that_stay(shell):
    command, ranks = start_waiting(shell, "stubborn")
    command.signal(signal.SIGINT)
    wait_until(lambda: command.output.count("got SIGINT") == 2)
    command.signal(signal.SIGINT)
    wait_until(lambda: not any(map(is_running, ranks)), seconds=20)
    command.wait(130)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_ranks_do_not_outlive_a_killed_launcher(shell):
    command, ranks = start_waiting(shell, TMPDIR=str(shell.folder))
    command.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, ranks)))


def test_one_machine_listens_on_loopback_only_and_two_jobs_can_run_at_once(shell):
    for command, _ in (start_waiting(shell), start_waiting(shell)):
        sockets = psutil.Process(command.process.pid).net_connections()
        assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]


def test_a_port_in_use_is_named(shell):
    shell.write("empty.py", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = shell.run(f"launch --main_process_port {port} empty.py", status=1)
    assert output.startswith(f"Error: Cannot listen on port {port}: Address already in use.")


@pytest.mark.parametrize(
    ("variable", "visible", "expected"),
    [
        ("CUDA_VISIBLE_DEVICES", "", "2,0"),
        ("CUDA_VISIBLE_DEVICES", "4, 5,GPU-6f", "GPU-6f,4"),
        ("HIP_VISIBLE_DEVICES", "1,2,3", "3,1"),
    ],
)
def test_gpu_ids_choose_among_the_visible_gpus(variable, visible, expected):
    from nbaccel._host import gpus

    assert gpus.mask("cuda", (2, 0), {variable: visible}) == {variable: expected}


@pytest.mark.gpu(2, distinct=True)
def test_gpu_ids_hide_the_other_gpus(shell):
    import torch

    shell.write("show.py", "import torch; print(torch.cuda.get_device_properties(0).uuid)")
    assert shell.run("launch --gpu_ids 1 show.py").split() == [
        str(torch.cuda.get_device_properties(1).uuid)
    ]
