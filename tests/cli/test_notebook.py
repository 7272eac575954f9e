"""`nbaccel launch train.ipynb`."""

import signal
import sys

import nbformat

from tests.cli.support import is_running
from tests.cli.test_launch import ready
from tests.clusters.notebooks import printed, write_notebook


def test_a_notebook_runs_in_its_folder_and_a_copy_is_saved(shell):
    path = write_notebook(
        shell.folder / "work" / "a b.ipynb",
        "import os, sys; print(sys.executable, os.path.basename(os.getcwd()), sys.argv[1:])",
        "from nbaccel._config.resolve import resolve; print(resolve().chosen())",
    )
    notebook = nbformat.read(path, 4)
    notebook.metadata.kernelspec = {"name": "elsewhere", "display_name": "x", "language": "python"}
    notebook.cells.insert(0, nbformat.v4.new_markdown_cell("# Title"))
    nbformat.write(notebook, path)
    before = path.read_bytes()

    output = shell.run("launch --num_processes 2 --mixed_precision bf16", path, "--lr", "'1'")

    expected = [
        "",
        f"{sys.executable} work ['--lr', \"'1'\"]\n",
        "{'num_processes': 2, 'mixed_precision': 'bf16'}\n",
    ]
    saved = path.with_name("a b.executed.ipynb")
    assert printed(saved) == expected
    assert output == "".join(expected) + f"nbaccel: saved {saved}\n"
    assert path.read_bytes() == before


def test_a_failed_cell_ends_the_run_and_old_outputs_are_not_kept(shell):
    path = write_notebook(shell.folder / "a.ipynb", "print('first')", "1 / 0", "print('new')")
    notebook = nbformat.read(path, 4)
    notebook.cells[2].outputs = [nbformat.v4.new_output("stream", text="old")]
    nbformat.write(notebook, path)
    output = shell.run("launch a.ipynb", status=1)
    assert output.endswith("cell In[2] of a.ipynb failed: ZeroDivisionError: division by zero\n")
    assert printed(shell.folder / "a.executed.ipynb") == ["first\n", "ZeroDivisionError", ""]


def test_a_notebook_starts_again_after_its_kernel_dies(shell):
    cell = """
        import os
        if not os.path.exists("mark"):
            os.mkdir("mark")
            os._exit(1)
        print("second try")
    """
    write_notebook(shell.folder / "a.ipynb", cell)
    assert "the kernel died in cell In[1]" in shell.run("launch --max_restarts 1 a.ipynb")
    assert printed(shell.folder / "a.executed.ipynb") == ["second try\n"]


def test_a_signal_interrupts_the_cell_and_the_work_so_far_is_saved(shell):
    waiting = "import os, time; print('ready', os.getpid(), flush=True); time.sleep(600)"
    write_notebook(shell.folder / "a.ipynb", "print('first')", waiting, "print('never')")
    command = shell.start("launch a.ipynb")
    [kernel] = ready(command, 1)
    assert printed(shell.folder / "a.executed.ipynb")[0] == "first\n"
    command.signal(signal.SIGTERM)
    command.wait(143)
    saved = printed(shell.folder / "a.executed.ipynb")
    assert saved == ["first\n", f"ready {kernel}\nKeyboardInterrupt", ""]
    assert not is_running(kernel)


def test_a_failed_cell_on_one_machine_stops_the_notebook_on_the_other(shell):
    cell = """
        import os, time
        assert os.environ["NBACCEL_MACHINE_RANK"] != "1", "no data here"
        time.sleep(600)
    """
    write_notebook(shell.folder / "a.ipynb", cell)
    for machine in shell.machines(2, "a.ipynb"):
        last = machine.wait(1).splitlines()[-1]
        assert "on machine 1" in last
        assert last.endswith("AssertionError: no data here")
    assert printed(shell.folder / "a.executed.machine1.ipynb") == ["AssertionError"]


def test_without_nbclient_the_command_that_installs_it_is_given(shell, monkeypatch):
    from tests.cli.test_commands import invoke

    monkeypatch.setitem(sys.modules, "nbclient", None)
    monkeypatch.delitem(sys.modules, "nbaccel._host.notebook", raising=False)
    monkeypatch.delattr("nbaccel._host.notebook", raising=False)
    assert "pip install nbclient" in invoke(f"launch {shell.write('a.ipynb', '')}", status=1)
