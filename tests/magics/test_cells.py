"""`%%distributed` cells, and the commands around them."""

import os
import re
import socket

import psutil
import pytest

from tests.checkpoint.support import savers_in
from tests.faults.test_interrupts import interrupt_at
from tests.support.kernel import wait_until

PREPARE = """%%distributed -n 2
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
"""
EPOCH = "%%distributed\nepoch(model, optimizer, loader, accelerator.backward)"


def test_training_in_two_cells_equals_training_in_one_process(kernel):
    for code in (
        "model, optimizer, loader = build(6)",
        PREPARE,
        EPOCH,
        EPOCH,
        "%nbaccel pull model",
    ):
        assert kernel.run(code).text == ""
    assert kernel.value("type(model) is Net and distance(model, in_one_process(12, 2)) < 1e-5")


def test_other_settings_are_refused_until_a_restart(kernel):
    kernel.run("%%distributed -n 2 --mixed-precision bf16\nkept = 1")
    assert "%nbaccel restart -n 3" in kernel.fail("%%distributed -n 3\npass").error["evalue"]
    refusal = kernel.fail("%%distributed --mixed-precision fp16\npass").error["evalue"]
    assert "%nbaccel restart --mixed-precision fp16" in refusal
    kernel.fail("%nbaccel restart -n 0")
    assert kernel.fail("%nbaccel restart --mixed-precision fp8").error["ename"] == "ConfigError"
    assert kernel.on_ranks("kept, accelerator.mixed_precision") == [(1, "bf16")] * 2
    kernel.run("%nbaccel restart -n 3")
    assert kernel.on_ranks("'kept' in dir(), accelerator.mixed_precision") == [(False, "bf16")] * 3


def test_options_choose_where_a_cell_runs_and_who_is_shown(kernel):
    kernel.run("%%distributed -n 4 --ranks 0,2-3\nran = True")
    assert kernel.on_ranks("'ran' in dir()") == [True, False, True, True]
    assert kernel.run("%%distributed --show 2\nprint('I am', rank())").text == "I am 2\n"
    assert kernel.run("%%distributed --show none\nprint('quiet')").text == ""
    assert "ranks are 0 to 3" in kernel.refuse("%%distributed --ranks 4\npass")
    assert "0,2-3" in kernel.refuse("%%distributed --ranks 2-1\npass")


def test_only_accelerator_is_predefined(kernel):
    kernel.run("rank = 8")
    kernel.run("%%distributed -n 2\npublic = [n for n in dir() if n[0] != '_']")
    ipythons = {"In", "Out", "get_ipython", "exit", "quit", "open"}
    assert set(kernel.on_ranks("public")[0]) - ipythons == {"accelerator"}
    assert kernel.on_ranks("rank") == [8, 8]


def test_users_may_make_their_own_accelerator_or_group(kernel):
    kernel.run("""%%distributed -n 2
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
mine = Accelerator(gradient_accumulation_steps=3)""")
    assert kernel.on_ranks("total.item(), mine.gather(total).tolist()") == [(2, [2, 2])] * 2


def test_a_kernels_accelerator_arrives_as_the_ranks_own(kernel):
    kernel.run(
        "acc = Accelerator(gradient_accumulation_steps=2)\ndef who(): return acc.process_index"
    )
    kernel.run("%nbaccel start -n 2")
    assert kernel.on_ranks("who(), acc.gradient_accumulation_steps") == [(0, 2), (1, 2)]


def test_cells_are_ipython(kernel):
    kernel.run("import asyncio\nword = 'kernel'\nnumber = 20\ndef documented():\n    'Says hello.'")
    assert kernel.run("%%distributed -n 2\n1 + 1").text == "2\n"
    assert kernel.run("%%distributed\n1 + 1;").text == ""
    assert kernel.run("%%distributed\n!echo {word}").text.split() == ["kernel"]
    assert kernel.run("%%distributed\nawait asyncio.sleep(0, 'awaited')").text == "'awaited'\n"
    assert "Says hello." in kernel.run("%%distributed\ndocumented?").text
    assert "Wall time" in kernel.run("%%distributed\n%time timed = number + 1").text
    assert "Wall time" in kernel.run("%%distributed\n%%time\ntimed *= 2").text
    assert kernel.on_ranks("timed") == [42, 42]


def test_results_that_differ_are_labelled(kernel):
    text = kernel.run("%%distributed -n 2\n10 + rank()").text
    assert re.search(r"rank 0\W+10\W+rank 1\W+11", text)


def test_an_error_shows_the_cells_own_line(kernel):
    cell = kernel.fail("%%distributed -n 2\n\nx = 1\nx / rank()")
    [count] = [
        m["content"]["execution_count"] for m in cell.messages if m["msg_type"] == "execute_input"
    ]
    assert f"Cell In[{count}], line 4" in cell.traceback
    assert "x / rank()" in cell.traceback and "nbaccel/" not in cell.traceback


def test_the_last_traceback_keeps_no_frame_that_held_the_cells_values(kernel):
    kernel.fail("%%distributed -n 2\n1 / 0")
    kernel.run("import sys, traceback")
    files = kernel.value("[each.filename for each in traceback.extract_tb(sys.last_traceback)]")
    assert files and not [name for name in files if "nbaccel/magics" in name]


def test_a_syntax_error_starts_no_ranks(kernel):
    cell = kernel.fail("%%distributed -n 2\nx = = 1")
    assert cell.error["ename"] == "SyntaxError" and "x = = 1" in cell.traceback
    for body, line in (("\nreturn 1", 3), ("if 1:\n    x = 1\n  y = 2", 4), ("f(\n", 2)):
        cell = kernel.fail(f"%%distributed\n{body}")
        assert re.match(
            rf"  Cell In\[\d+\], line {line}\n +\S.*\n( *\^+\n)?\w+Error", cell.traceback
        )
    assert "No ranks" in kernel.run("%nbaccel status").text


def test_a_restart_keeps_a_named_port(kernel):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    kernel.run(f"%env NBACCEL_MAIN_PROCESS_PORT={port}")
    try:
        kernel.run("%%distributed\nkept = 1")
        kernel.fail("%nbaccel restart --mixed-precision fp8")
        assert kernel.on_ranks("kept") == [1]
        kernel.run("%nbaccel restart")
        assert kernel.on_ranks("'kept' in dir(), os.environ['MASTER_PORT']") == [(False, str(port))]
    finally:
        kernel.run("del os.environ['NBACCEL_MAIN_PROCESS_PORT']")


def test_tab_knows_the_ranks_names(kernel):
    kernel.run("%%distributed -n 2\nonly_in_ranks = Net()")
    for typed, expected in (
        ("only_in", "only_in_ranks"),
        ("y = only_in_ranks.lay", "y = only_in_ranks.layers"),
    ):
        code = f"%%distributed\n{typed}"
        reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
        completed = [code[: reply["cursor_start"]] + match for match in reply["matches"]]
        assert f"%%distributed\n{expected}" in completed
    assert not kernel.client.complete("only_in", reply=True, timeout=60)["content"]["matches"]


def test_ranks_follow_the_kernels_environment_and_reloads(kernel):
    (kernel.cwd / "helpers.py").write_text("VALUE = 1")
    kernel.run("import helpers, importlib\n%nbaccel start -n 2")
    assert kernel.on_ranks("helpers.VALUE") == [1, 1]
    (kernel.cwd / "helpers.py").write_text("VALUE = 22")
    kernel.run("importlib.reload(helpers)\nos.environ['LATER'] = 'yes'\nimport xml.dom.minidom")
    found = kernel.on_ranks("helpers.VALUE, os.environ['LATER'], rank(), bool(xml.dom.minidom)")
    assert found == [(22, "yes", 0, True), (22, "yes", 1, True)]


def test_status_and_stop(kernel):
    kernel.run("%nbaccel start -n 2")
    pids = kernel.on_ranks("os.getpid()")
    text = kernel.run("%nbaccel status").text
    for rank, pid in enumerate(pids):
        assert re.search(rf"rank {rank} +{pid} +cpu +\d+ MiB +idle", text)
    kernel.run("%nbaccel stop")
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    assert "No ranks are running" in kernel.fail("%nbaccel pull x").error["evalue"]


def test_reloading_the_extension_keeps_the_ranks(kernel):
    kernel.run("%%distributed -n 2\nkept = rank()")
    kernel.run("%reload_ext nbaccel")
    assert kernel.on_ranks("kept") == [0, 1]


@pytest.mark.parametrize(
    "command", ["start", "stop", "restart", "status", "config", "push", "pull", "stacks", "debug"]
)
def test_each_command_has_help(folders_kernel, command):
    assert f"usage: %nbaccel {command}" in folders_kernel.run(f"%nbaccel {command} --help").text
    assert f"usage: %nbaccel {command}" in folders_kernel.run(f"%nbaccel {command}?").text


def test_a_typo_gets_a_suggestion(kernel):
    assert "Did you mean 'restart'" in kernel.refuse("%nbaccel restrat")
    assert "Did you mean '--ranks'" in kernel.refuse("%%distributed --rank 0\npass")
    kernel.run("%%distributed\nweights = 1")
    assert "Did you mean 'weights'" in kernel.fail("%nbaccel pull wieghts").error["evalue"]
    assert "Did you mean 'build'" in kernel.fail("%nbaccel push biuld").error["evalue"]
    for magic in ("%%distributed?", "%nbaccel?"):
        reply = kernel.client.execute(magic, reply=True, timeout=60)["content"]
        assert "--mixed-precision" in reply["payload"][0]["data"]["text/plain"]


def test_autoreload_and_future_imports_reach_the_ranks(new_kernel):
    kernel = new_kernel()
    (file := kernel.cwd / "edited.py").write_text("def answer(): return 1")
    kernel.run("from __future__ import annotations\n%load_ext nbaccel\n%load_ext autoreload")
    kernel.run("%autoreload 2\nfrom edited import answer")
    kernel.run("%%distributed\ndef typed(x: NotDefined): return answer()")
    file.write_text("def answer(): return 22")
    os.utime(file, (0, file.stat().st_mtime + 2))
    assert kernel.on_ranks("typed(0)") == [kernel.value("answer()")] == [22]


def test_a_cells_error_is_caught_by_its_own_class_and_still_shown_as_ours(kernel):
    cell = kernel.fail("%%distributed -n 2\n{}['lr']")
    assert cell.error["ename"] == "RankError" and "keep their variables" in cell.error["evalue"]
    assert "{}['lr']" in cell.traceback
    assert kernel.value("isinstance(sys.last_value, KeyError), sys.last_value.args") == (
        True,
        ("lr",),
    )


def test_for_a_save_by_the_main_rank_the_others_have_finished_with_each_cell(kernel):
    (folder := kernel.cwd / "saves").mkdir()
    kernel.run("%nbaccel start --num_processes 2")
    on_main = "if accelerator.is_main_process: "
    cells = [
        kernel.run("%%distributed --ranks 0\naccelerator.save_state('saves/no group')"),
        kernel.run("%%distributed\nmodel = accelerator.prepare(torch.nn.Linear(1, 1))"),
        kernel.run(f"%%distributed\n{on_main}accelerator.save_state('saves/all')"),
        kernel.run("%%distributed --ranks 0\naccelerator.save_state('saves/one rank')"),
        kernel.run(
            "%%distributed\ntime.sleep(accelerator.process_index)\naccelerator.save_state('saves/all')"
        ),
    ]
    rescue = f"""%%distributed
try:
    {on_main}print('pausing'), time.sleep(600)
    accelerator.backward(model(torch.ones(1)).sum())
finally:
    {on_main}accelerator.save_state('saves/interrupted')
"""
    cells.append(interrupt_at(kernel, rescue, "pausing"))
    cells.append(kernel.run(f"%%distributed\n{on_main}accelerator.save_state('saves/repaired')"))
    alone = dict.fromkeys(["no group", "one rank", "interrupted", "repaired"], 1)
    assert savers_in(folder) == {**alone, "all": 2}
    assert not [cell.text for cell in cells if "c10d" in cell.text]


HOOKS = """
accelerator, calls = __import__("nbaccel").Accelerator(), []

class Average:
    def __init__(self, name): self.name = name
    def save(self, *_): calls.append(self.name)

def noting(name):
    return lambda *_: calls.append(name)

def called():
    calls.clear()
    accelerator.load_state(accelerator.save_state("../hooks"))
    return calls
"""
REGISTER = """
def hook(*_): calls.append("hook {0}")
average = Average("average {0}")
for each in hook, average.save, noting("a"), noting("b"), lambda *_: calls.append("lambda"):
    accelerator.register_save_state_pre_hook(each)
handle = accelerator.register_load_state_pre_hook(hook)
"""


def test_a_cell_that_registers_hooks_again_replaces_them_and_no_others(kernel, tmp_path):
    kernel.run(HOOKS.replace("../hooks", str(tmp_path)))
    others = """
        second = Average("second")
        for each in second.save, noting("c"), lambda *_: calls.append("other"):
            accelerator.register_save_state_pre_hook(each)
    """
    for cell in REGISTER.format(1), others, REGISTER.format(1), others:
        assert kernel.run(cell).text == ""
    rest = ["a", "b", "lambda", "second", "c", "other"]
    assert kernel.value("called()") == ["hook 1", "average 1", *rest, "hook 1"]
    assert "replaces the Average.save" in kernel.run("stale = handle" + REGISTER.format(2)).text
    kernel.run("stale.remove()")
    assert kernel.value("called()") == ["hook 2", "average 2", *rest, "hook 2"]
