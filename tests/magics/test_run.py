"""`%nbaccel run`: a script on ranks of its own."""

import json
import subprocess
import sys
import textwrap

import pytest
from IPython.core.error import UsageError

from nbaccel.magics import _options
from tests.checkpoint.support import savers

PROBE = """
import argparse, atexit, json, os, sys
import sibling, yaml

class Sample(int):
    pass

parser = argparse.ArgumentParser(description="Trains a thing.")
parser.add_argument("--lr", type=float)
parser.add_argument("-n")
arguments = parser.parse_args()
seen = {
    "like python": [sys.argv, sys.path[0], __name__, __file__, yaml.__file__],
    "names": sorted(globals().keys() - {"__annotations__"}),
}
if "RANK" not in os.environ:  # under plain python, which is slow to import torch
    sys.exit(print(json.dumps(seen)))

import torch
import torch.distributed as dist
from nbaccel import Accelerator, tqdm

accelerator = Accelerator()
for step in tqdm(range(3), desc="steps"):
    accelerator.log({"loss": arguments.lr * step}, step=step)
loader = torch.utils.data.DataLoader([Sample(3)], None, num_workers=1)
seen |= {
    "value": sibling.VALUE + type(next(iter(loader))).__name__,
    "ranks": [accelerator.num_processes, accelerator.mixed_precision],
    "draws": len(set(accelerator.gather(torch.rand(1)).tolist())),
}
accelerator.is_main_process and accelerator.save_state("saved by the script")
never_closed = open(f"seen-{accelerator.process_index}.json", "w")
atexit.register(lambda: never_closed.write(json.dumps(seen)))
if arguments.n:  # Otherwise only the end of their task shows that the others will not save.
    dist.destroy_process_group()
"""


def write(kernel, name, text):
    (path := kernel.cwd / name).parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))


def test_a_script_runs_as_under_python_and_leaves_the_running_ranks_alone(kernel):
    def seen():
        return json.loads((kernel.cwd / "seen-0.json").read_text())

    write(kernel, "my scripts/train.py", PROBE)
    write(kernel, "my scripts/sibling.py", "VALUE = 'old'")
    write(kernel, "my scripts/yaml.py", "# The kernel has imported the package of this name.")
    words = ["my scripts/train.py", "--lr", "0.5", "-n", "a b#c"]
    under_python = json.loads(subprocess.check_output([sys.executable, *words], cwd=kernel.cwd))

    kernel.run("import nbaccel, yaml; model, optimizer, loader = build(6); rate = 0.5")
    kernel.run("%%distributed -n 2 --mixed-precision bf16\nmodel = accelerator.prepare(model)")
    cell = kernel.run("%nbaccel run 'my scripts/train.py' --lr $rate -n a\\ b#c  # a comment")
    assert seen() == {
        **under_python,
        "value": "oldSample",
        "ranks": [2, "bf16"],
        "draws": 2,
    }
    assert "steps" in cell.text
    assert kernel.value("nbaccel.history()['loss'].values.tolist()") == [0.0, 0.5, 1.0]

    write(kernel, "my scripts/sibling.py", "VALUE = 'new'")
    write(kernel, "three.json", '{"num_processes": 3}')
    kernel.run('%nbaccel run --config_file three.json "my scripts/train" --lr 1')
    assert (seen()["value"], seen()["ranks"]) == ("newSample", [3, "no"])
    assert savers(kernel.cwd / "saved by the script") == 1

    cell = kernel.run("%nbaccel run 'my scripts/train.py' --help")
    assert cell.text.count("Trains a thing.") == 1
    cell = kernel.fail("%nbaccel run 'my scripts/train.py' --lr fast")
    assert cell.text.count("invalid float value: 'fast'") == 1
    assert cell.traceback == "RankError: on ranks 0-1, my scripts/train.py exited with status 2."

    kernel.run("%%distributed\naccelerator.backward(model(torch.ones(1, 4)).sum())")


def test_errors_exits_and_interrupts_name_the_scripts_present_lines(kernel):
    start = "import sys, time, nbaccel\nstate = nbaccel.PartialState()\n"
    write(kernel, "job.py", start + "state.is_main_process or {}['key']\nstate.wait_for_everyone()")
    cell = kernel.fail("%nbaccel run -n 2 job.py")
    assert "rank 1 raised KeyError: 'key'" in cell.error["evalue"]
    assert cell.traceback.count("File ") == 1
    assert 'job.py", line 3' in cell.traceback

    write(kernel, "job.py", start + "state.is_main_process or exit('no data')\ntime.sleep(600)")
    cell = kernel.fail("%nbaccel run -n 2 -m job")
    assert cell.error["evalue"] == "on rank 1, job exited: no data"

    ending = "try:\n    print('waiting'); time.sleep(601)\nfinally:\n    print('cleaned up')"
    write(kernel, "job.py", start + ending)
    cell = kernel.follow(kernel.start("%nbaccel run job.py"), until=lambda c: "waiting" in c.text)
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"
    assert "time.sleep(601)" in cell.traceback
    assert "cleaned up" in cell.text

    assert "Did you mean 'job.py'?" in kernel.fail("%nbaccel run jbo.py").error["evalue"]
    assert "is a folder" in kernel.fail("%nbaccel run .").error["evalue"]
    assert "Leave out -m" in kernel.fail("%nbaccel run -m job.py").error["evalue"]
    assert "nbaccel launch" in kernel.fail("%nbaccel run job.ipynb").error["evalue"]


def test_a_spawned_child_finds_the_scripts_classes(kernel):
    script = """
        import multiprocessing, threading

        cannot_be_pickled = threading.Lock()

        class Work:
            def __call__(self):
                with cannot_be_pickled:
                    print("in", __name__)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=Work())
            child.start()
            child.join()
            exit(child.exitcode)
    """
    write(kernel, "parent.py", script)
    assert kernel.run("%nbaccel run parent.py").text == "in __mp_main__\n"


def test_ipythons_own_run_keeps_a_scripts_variables_in_the_ranks(kernel):
    write(kernel, "kept.py", "import nbaccel\nrank = nbaccel.PartialState().process_index")
    kernel.run("%%distributed -n 2\n%run kept.py")
    assert kernel.on_ranks("rank") == [0, 1]


def test_tab_completes_commands_options_and_files(kernel):
    def offered(line):
        reply = kernel.client.complete(line, reply=True, timeout=60)["content"]
        return [line[: reply["cursor_start"]] + match for match in reply["matches"]]

    write(kernel, "finetune.py", "")
    assert offered("%nbaccel ru") == ["%nbaccel run"]
    assert offered("%nbaccel run -n 2 --mix") == ["%nbaccel run -n 2 --mixed-precision"]
    assert "%nbaccel run finetune.py" in offered("%nbaccel run finet")
    assert _options.completions("%nbaccel run finetune.py --mi") == []


def read(line):
    return _options.COMMANDS["run"].read(_options.split(f"run {line}")[1:])


@pytest.mark.parametrize(
    "arguments",
    [
        "-n 3 --help ? -m -- --mixed-precision",
        r"""'a b' "c 'd'" e\ f '' g#h "#i" --j="k l" '{"m": 1}' # it's a comment""",
        r"""~/a '~/b' --c=~/d $PLACE/e "${PLACE}" '$PLACE' \$PLACE""",
        "*.csv '*.csv' *.none a[.]csv",
    ],
)
def test_a_scripts_arguments_are_those_that_a_shell_gives(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLACE", "/somewhere")
    for name in "b.csv", "a.csv":
        (tmp_path / name).touch()
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {arguments}"], text=True)
    options = read(f"--mixed-precision=bf16 -n 2 train.py {arguments}")
    assert (options.num_processes, options.mixed_precision) == (2, "bf16")
    assert (options.script, options.arguments) == ("train.py", printed.splitlines())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: SCRIPT"),
        ("-n 2", "required: SCRIPT"),
        ("--lr 0.1 train.py", r"no option --lr\.\nThe script's own arguments go after"),
        ("-n two train.py", "invalid int"),
        ("train.py 'open", "No closing quotation"),
    ],
)
def test_a_bad_line_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        read(line)
