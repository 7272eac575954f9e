"""A run's result, output and end, seen from the kernel that launched it."""

import os
import subprocess
import sys

import pytest

import nbaccel
from tests.background.conftest import wait_for
from tests.support import agents

LOGGING = """
def train():
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*build(4))
    for step in nbaccel.tqdm(range(3), desc="epochs"):
        epoch(model, optimizer, loader, accelerator.backward)
        accelerator.log({"loss": step + rank()}, step=10 * step)
    accelerator.log({"score": 7}, step=20)
    print("all ranks say")
    print("this is", rank())
    await_file("go")
    return model
"""


def test_a_run_frees_the_kernel_and_gives_what_the_launcher_would(kernel, root):
    kernel.run(LOGGING + "run = background(train)")
    assert kernel.value("run.status") == "running"
    wait_for(kernel, "run.output().count('this is') == 2")
    summary = kernel.run("run").displays[0]
    assert "'run': running" in summary["text/plain"] and "<b>run</b>" in summary["text/html"]
    assert kernel.fail("run.result(timeout=0.1)").error["ename"] == "LaunchTimeoutError"
    assert "is running. Call stop() first" in kernel.fail("run.delete()").error["evalue"]
    processes = agents.processes_of(root / "run")
    (root.parent / "go").touch()
    kernel.run("model = run.result()")
    assert kernel.value("run.status, type(model) is Net") == ("finished", True)
    assert kernel.value("distance(model, in_one_process(8, 3))") < 1e-6
    agents.await_end(processes)

    first, *own = kernel.value("run.output()").splitlines()
    assert [first, *sorted(own)] == ["all ranks say", "[rank 0] this is 0", "[rank 1] this is 1"]
    assert kernel.value("run.history(rank=1)['loss'].values.tolist()") == [1, 2, 3]
    assert kernel.value("run.metrics") == [
        {"step": 0, "loss": 0.5},
        {"step": 10, "loss": 1.5},
        {"step": 20, "loss": 2.5, "score": 7},
    ]
    kernel.run("Accelerator().log({'own': 1})")
    shown = kernel.run("run.show()").text
    assert "3/3" in shown and "loss: 2.5 (step 20" in shown and shown.count("all ranks say") == 1
    assert kernel.value("list(nbaccel.history())") == ["own"]

    assert (root / "run").stat().st_mode & 0o777 == 0o700
    kernel.run("run.delete()")
    assert list(root.iterdir()) == []
    assert "has been deleted" in kernel.fail("run.result()").error["evalue"]


def test_the_stop_button_ends_only_the_following(kernel, root):
    kernel.run(LOGGING + "run = background(train, results='all')")
    for code, last_word in (
        ("run.show()", "this is"),
        ("print('waiting'); run.result()", "waiting"),
    ):
        cell = kernel.follow(kernel.start(code), until=lambda c, word=last_word: word in c.text)
        kernel.interrupt()
        kernel.follow(cell)
        assert kernel.value("run.status") == "running"
    cell = kernel.follow(kernel.start("run.show()"), until=lambda cell: "this is" in cell.text)
    (root.parent / "go").touch()
    assert kernel.follow(cell).error is None
    assert kernel.value("run.status, len(run.result())") == ("finished", 2)


def test_a_failure_is_raised_with_its_class_and_the_ranks_traceback(kernel):
    kernel.run("""
        class Diverged(ValueError):
            pass

        def train():
            print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
            if rank() == 1:
                raise Diverged("at step 3")
            Accelerator().wait_for_everyone()

        run = background(train, max_restarts=1)
    """)
    failed = kernel.fail("run.result()")
    assert failed.error["evalue"].startswith("rank 1 raised Diverged: at step 3")
    assert 'raise Diverged("at step 3")' in failed.traceback and "Cell In[" in failed.traceback
    kernel.run("try: run.result()\nexcept Diverged as error: caught = error")
    assert kernel.value("run.status, caught.rank, caught.args") == ("failed", 1, ("at step 3",))
    shown = kernel.run("run.show()").text
    assert shown.index("attempt 0") < shown.index("Restart 1 of 1") < shown.index("attempt 1")
    assert "RankError: rank 1 raised Diverged" in shown


@pytest.mark.parametrize(
    ("body", "options", "kind"),
    [
        ("os.kill(os.getpid(), 9)", "", "RankDiedError"),
        ("time.sleep(600)", "timeout=0.2", "LaunchTimeoutError"),
    ],
)
def test_other_failures_keep_their_kind(kernel, body, options, kind):
    assert kernel.fail(f"background(lambda: {body}, {options}).result()").error["ename"] == kind


def test_stop_interrupts_at_one_update_and_lets_finally_blocks_save(kernel, root):
    kernel.run("""
        def train():
            accelerator = Accelerator()
            model, optimizer, loader = accelerator.prepare(*build(4))
            try:
                while True:
                    epoch(model, optimizer, loader, accelerator.backward)
                    pathlib.Path("training").touch()
            finally:
                time.sleep(2.5 * rank())  # longer than an interrupted cell waits
                accelerator.save_state("saved")
                first, second = accelerator.gather(model.layers[2].bias.data).tolist()
                print("equal:", first == second)

        run = background(train)
        await_file("training")
    """)
    stacks = kernel.run("run.stacks()").text
    assert "rank 0" in stacks and "rank 1" in stacks and "epoch(model, optimizer" in stacks
    processes = agents.processes_of(root / "run")
    assert kernel.run("run.stop()").text == ""
    assert kernel.value("run.status, run.output()") == ("stopped", "equal: True\n")
    assert (root.parent / "saved").exists()
    error = kernel.fail("run.result()").error
    assert error["ename"] == "RunError" and "optimizer.step()" in error["evalue"]
    agents.await_end(processes)


def test_a_function_that_catches_the_stop_keeps_its_result(kernel):
    kernel.run("""
        def train():
            try:
                print("ready")
                time.sleep(600)
            except KeyboardInterrupt:
                return "so far"

        run = background(train, ranks=1)
    """)
    wait_for(kernel, "run.output()")
    assert kernel.value("run.stop(), run.status, run.result()") == (None, "stopped", "so far")


def test_ranks_that_ignore_the_stop_are_killed(kernel):
    kernel.run("""
        def stubborn():
            while True:
                try:
                    print("ready")
                    time.sleep(600)
                except KeyboardInterrupt:
                    pass

        run = background(stubborn, max_restarts=2)
    """)
    wait_for(kernel, "run.output()")
    assert "were killed" in kernel.run("run.stop(timeout=2)").text
    assert kernel.value("run.status, 'Restart' in run.output()") == ("stopped", False)


def test_a_breakpoint_says_that_it_waits_and_takes_commands_from_a_follower(kernel):
    kernel.run("""
        def train():
            secret = 6 * 7
            breakpoint()
            return "went on"

        run = background(train, ranks=1)
    """)
    wait_for(kernel, "'breakpoint() or input()' in run.output()")
    assert "at a prompt" in kernel.run("nbaccel.runs()").text
    assert "waits at a breakpoint()" in kernel.fail("run.result(timeout=1.5)").text
    assert "42" in kernel.run("run.show()", answers=["p secret", "c"]).text
    assert kernel.value("run.result()") == "went on"


def test_a_name_is_text_and_is_never_overwritten(kernel, root):
    names = ["../up", "A/b <i>", "a/b <i>", ".", "é" * 200]
    kernel.run(f"for name in {names!r}: background(str, name, ranks=1, name=name)")
    assert kernel.value(f"[nbaccel.attach(name).result() for name in {names!r}]") == names
    assert kernel.value("[run.name for run in nbaccel.runs()]") == names
    assert [path.name for path in root.parent.iterdir()] == ["runs"]
    assert "<i>" not in kernel.run("nbaccel.runs()").displays[0]["text/html"]
    assert "a run named '.' already" in kernel.fail("background(int, name='.')").error["evalue"]
    assert kernel.value("nbaccel.attach('.').result()") == "."
    assert "Did you mean '../up'" in kernel.fail("nbaccel.attach('../upp')").error["evalue"]
    assert kernel.value("[background(int, ranks=1, name=None).name for _ in 'ab']") == [
        "int-1",
        "int-2",
    ]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("notebook_launcher(int, name='a')", "Pass background=True"),
        ("background(int, name='')", "must be some text"),
        ("background(int, num_nodes=2, node_rank=0, master_addr='127.0.0.1')", "on one machine"),
        ("background(print, sys._getframe())", "args[0]"),
        ("nbaccel.map(str, itertools.count())", "at most 256"),
        ("nbaccel.map(lambda: 1, [1])", "do not fit"),
    ],
)
def test_what_cannot_run_is_refused_and_leaves_nothing(kernel, root, code, words):
    assert words in kernel.fail(code).error["evalue"]
    assert list(root.glob("*")) == []


def test_training_that_is_not_returned_is_mentioned(kernel):
    kernel.run("model, optimizer, loader = build(8)")
    assert "kernel's copy is unchanged" in (
        kernel.run("background(epoch, model, optimizer, loader, ranks=1).result()").text
    )


@pytest.mark.integration
def test_the_command_lists_follows_and_stops(kernel, root):
    def command(*words):
        environment = {**os.environ, "NBACCEL_RUNS_DIR": str(root)}
        line = [sys.executable, "-m", "nbaccel", "runs", *words]
        return subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True)

    kernel.run("run = background(lambda: (print('hello'), time.sleep(600)), ranks=1)")
    with command("follow", "run") as follower, command() as lister:
        assert follower.stdout.readline() == "hello\n"
        assert lister.stdout.read().splitlines()[1].split()[:2] == ["run", "running"]
        with command("stop", "run") as stopper:
            assert (stopper.wait(), follower.wait()) == (0, 1)
    assert kernel.value("run.status") == "stopped"


def test_star_keeps_the_builtin_map():
    assert "attach" in nbaccel.__all__ and "map" not in nbaccel.__all__
