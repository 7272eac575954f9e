"""`%%distributed --background`, `%nbaccel show`, and kept ranks."""

import pytest

from tests.support import agents

PREPARE = "%%distributed\nmodel, optimizer, loader = accelerator.prepare(*build(4))"
TRAIN = "epoch(model, optimizer, loader, accelerator.backward)"


def test_a_background_cell_frees_the_kernel_and_the_next_one_waits(kernel, root):
    kernel.run("%nbaccel start -n 2")
    kernel.run(PREPARE)
    started = kernel.run(f"""
        %%distributed --background
        accelerator.log({{"loss": 1}})
        print("begun")
        await_file("go")
        {TRAIN}
        rate, width = 1, 1
    """)
    assert "`%nbaccel show` follows it" in started.text
    kernel.run("rate = 2")
    assert kernel.run("%nbaccel status").text.count("busy") == 2

    for code, words in (
        ("%nbaccel show", "begun"),
        ("%%distributed\n1 / 0", "Waiting for Cell In["),
    ):
        cell = kernel.follow(kernel.start(code), until=lambda cell, words=words: words in cell.text)
        kernel.interrupt()
        kernel.follow(cell)
    assert "await_file" in kernel.run("%nbaccel stacks").text

    cell = kernel.start("%%distributed --show 0\naccelerator.log({'loss': 2})\nprint(rate, width)")
    kernel.follow(cell, until=lambda cell: "Waiting for" in cell.text)
    (root.parent / "go").touch()
    assert kernel.follow(cell).stream() == "2 1\n"
    replayed = kernel.run("%nbaccel show")
    assert replayed.stream() == "2 1\n" and "loss: 2 (step 1" in replayed.text
    assert kernel.value("nbaccel.history()['loss'].values.tolist()") == [1, 2]
    assert kernel.on_ranks("rate, width") == [(2, 1)] * 2
    kernel.run("%nbaccel pull model")
    assert kernel.value("distance(model, in_one_process(8, 1))") < 1e-6


def test_its_error_is_not_missed(kernel):
    kernel.run("%%distributed -n 2 --background\ntime.sleep(0.3); 1 / rank()")
    skipped = kernel.fail("%%distributed\nprint('ran')")
    assert "was not run" in skipped.text and "ran\n" not in skipped.stream()
    assert skipped.error["evalue"].startswith("rank 0 raised ZeroDivisionError")
    assert "1 / rank()" in kernel.fail("%nbaccel show").traceback
    assert kernel.run("%%distributed\nprint('ran')").stream() == "ran\n"

    kernel.run("%%distributed --background\ntime.sleep(0.3); 1 / 0")
    while "has failed" not in kernel.run("time.sleep(0.1)").text:
        pass


def test_it_can_be_interrupted_and_can_ask(kernel):
    kernel.run(
        "%%distributed --background\nword = input('Word? ')\nprint('got it')\ntime.sleep(600)"
    )
    cell = kernel.start("%nbaccel show")
    kernel.follow(cell, until=lambda cell: "got it" in cell.stream(), answers=["hello"])
    kernel.interrupt()
    assert kernel.follow(cell).error is None
    assert "time.sleep(600)" in kernel.run("%nbaccel interrupt").text
    assert kernel.on_ranks("word") == ["hello"]
    assert "No cell is running" in kernel.fail("%nbaccel interrupt").error["evalue"]


def test_kept_ranks_recover_and_restart_as_others_do(kernel, root):
    assert "kept as 'big'" in kernel.run("%nbaccel start -n 2 --keep big").text
    kernel.run(PREPARE)
    stuck = kernel.fail(f"%%distributed\n1 / rank()\n{TRAIN}")
    assert "The ranks keep their variables" in stuck.error["evalue"]
    assert kernel.run(f"%%distributed\n{TRAIN}\ndisplay('shown')").text.endswith("'shown'\n")
    kernel.run("%nbaccel pull model")
    assert kernel.value("type(model) is Net and distance(model, in_one_process(8, 1)) < 1e-6")
    assert "kept ranks" in kernel.run("nbaccel.runs()").text
    assert "%nbaccel attach" in kernel.fail("nbaccel.attach('big').result()").error["evalue"]

    before = agents.processes_of(root / "big")
    assert "3 ranks" in kernel.run("%nbaccel restart -n 3").text
    agents.await_end(before)
    agent, *others = agents.processes_of(root / "big")
    agent.kill()
    agents.await_end(others)
    assert kernel.fail("%%distributed\npass").error["ename"] == "RankDiedError"
    kernel.run("%nbaccel stop")
    assert "are lost" in kernel.fail("%nbaccel attach big").error["evalue"]
    kernel.run("%nbaccel start --keep big")
    kernel.run("nbaccel.attach('big').stop()")
    assert list(root.iterdir()) == []


def test_at_attach_the_ranks_variables_hold_against_the_new_kernels(kernel):
    kernel.run("%nbaccel start -n 2 --keep one\nrate, same = 1, [1, 2]")
    kernel.run(PREPARE + "\nrate, same")
    kernel.fail(f"%%distributed\n1 / rank()\n{TRAIN}")
    # In place of a restart, and of running the notebook's first cells again.
    kernel.run(
        "from nbaccel.magics import _control\n_control._session.leave()\n_control._session = None"
    )
    kernel.run("model, rate = Net(), 2")
    assert "kept as 'one' already" in kernel.fail("%nbaccel start --keep one").error["evalue"]
    assert "than the ranks for model, rate." in kernel.run("%nbaccel attach one").text
    kernel.run(f"%%distributed\n{TRAIN}")
    assert kernel.on_ranks("rate") == [1, 1]
    kernel.run("rate = 2")
    assert kernel.on_ranks("rate") == [2, 2]
    kernel.run("%nbaccel pull model")
    assert kernel.value("distance(model, in_one_process(8, 1))") < 1e-6


@pytest.mark.parametrize("line", ["attach other", "start --keep other"])
def test_ranks_of_the_kernels_own_are_never_dropped_for_kept_ones(kernel, line):
    kernel.run("%%distributed\nprecious = 1")
    assert "%nbaccel pull" in kernel.fail(f"%nbaccel {line}").error["evalue"]
    assert kernel.on_ranks("precious") == [1]
