"""Two real kernels on loopback, each standing for a notebook on a machine of its own."""

import re

import psutil
import pytest

from tests.cli.support import free_port
from tests.clusters import training
from tests.support.kernel import Kernel, wait_until

START = """
import os, sys, time, torch, nbaccel
sys.path.append({folder!r})
import training
from nbaccel import notebook_launcher

def launch(function, *args, **options):
    place = dict(num_nodes=2, node_rank={node}, master_addr="127.0.0.1", use_port={port})
    return notebook_launcher(function, args, **{{**place, **options}})

def everyone():
    accelerator = nbaccel.Accelerator()
    rank = accelerator.process_index
    return rank, accelerator.gather(torch.tensor([rank])).tolist()
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("machines"), free_port()
    pair = [Kernel(folder, NBACCEL_CPU="1") for _ in range(2)]
    here = training.__file__.removesuffix("training.py")
    try:
        on_both(pair, *(START.format(folder=here, node=node, port=port) for node in range(2)))
        yield pair
    finally:
        for kernel in pair:
            kernel.close()


def on_both(kernels, *codes, failing=False):
    """What each kernel prints, or its error."""
    started = [kernel.start(code) for kernel, code in zip(kernels, codes * 2, strict=False)]
    cells = [kernel.follow(cell) for kernel, cell in zip(kernels, started, strict=True)]
    errors = [cell.error and f"{cell.error['ename']}: {cell.error['evalue']}" for cell in cells]
    assert all(errors) if failing else not any(errors), errors
    return errors if failing else [cell.text for cell in cells]


def test_two_notebooks_train_as_one_process_does(kernels):
    assert on_both(kernels, "launch(training.train, 0.5, num_processes=2)") == ["", ""]
    training.check(kernels[0].cwd / "result.pt", lr=0.5, ranks=4)


def test_launches_follow_each_other_on_one_port_and_return_their_own_ranks(kernels):
    printed = on_both(kernels, "for _ in range(4): print(launch(everyone, results='all'))")
    assert printed == ["[(0, [0, 1])]\n" * 4, "[(1, [0, 1])]\n" * 4]


def test_the_main_rank_saves_alone_once_the_other_machine_has_finished(kernels):
    code = """
        def save():
            accelerator = nbaccel.Accelerator()
            accelerator.prepare(torch.nn.Linear(1, 1))
            return accelerator.is_main_process and accelerator.save_state("alone").name
        print(launch(save))
    """
    assert on_both(kernels, code) == ["alone\n", "False\n"]


def test_with_c10d_the_notebooks_need_no_numbers(kernels):
    printed = on_both(kernels, "print(launch(everyone, node_rank=None, rdzv_backend='c10d'))")
    assert sorted(printed) == ["(0, [0, 1])\n", "(1, [0, 1])\n"]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    ("action", "words"), [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "SIGKILL")]
)
def test_both_notebooks_name_the_rank_that_failed(kernels, culprit, action, words):
    code = f"""
        def fail():
            if everyone()[0] == {culprit}:
                {action}
            everyone()
        launch(fail)
    """
    errors = on_both(kernels, code, failing=True)
    for error in errors:
        assert re.search(rf"rank {culprit} .*{words}", error), error
    assert errors[1 - culprit].startswith(f"RankError: on machine {culprit} (")


def test_a_notebook_that_has_finished_still_hears_of_a_failure(kernels):
    codes = ("launch(os.mkdir, 'finished')", "launch(late)")
    kernels[1].run(
        """
        def late():
            while not os.path.exists("finished"):
                time.sleep(0.01)
            raise KeyError("late")
        """
    )
    assert all("KeyError: 'late'" in error for error in on_both(kernels, *codes, failing=True))


def test_both_notebooks_restart_together(kernels):
    code = """
        def flaky():
            if everyone()[0] == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                raise OSError("once")
            return everyone()
        print(launch(flaky, max_restarts=1))
    """
    last_lines = [text.splitlines()[-1] for text in on_both(kernels, code)]
    assert last_lines == ["(0, [0, 1])", "(1, [0, 1])"]


def test_a_machine_that_never_arrives_is_named(kernels):
    code = "launch(everyone, num_nodes=3, rdzv_conf={'timeout': 2})"
    for error in on_both(kernels, code, failing=True):
        assert error.startswith("LaunchTimeoutError")
        assert "Missing: machine 2." in error


def test_notebooks_that_disagree_are_told_in_what(kernels):
    codes = ("launch(everyone, rdzv_id='a')", "launch(everyone, rdzv_id='b')")
    assert "rdzv_id is a here, but b on machine 1" in on_both(kernels, *codes, failing=True)[0]


def test_waiting_can_be_interrupted_and_frees_the_port(kernels):
    cell = kernels[0].start("launch(everyone)")
    wait_until(lambda: is_waiting(kernels[0]))
    kernels[0].interrupt()
    assert kernels[0].follow(cell).error["ename"] == "KeyboardInterrupt"
    assert on_both(kernels, "print(launch(everyone)[1])") == ["[0, 1]\n"] * 2


def is_waiting(kernel):
    sockets = psutil.Process(kernel.pid).net_connections("tcp")
    return any(each.status == "ESTABLISHED" and each.raddr.port < 29_000 for each in sockets)
