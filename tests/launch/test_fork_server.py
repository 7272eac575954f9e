"""The fork server is quick to fork from, and never makes a rank differ from a fresh process."""

import os
import re
import site
import subprocess
import sys

import psutil
import pytest

from tests.support import preamble
from tests.support.kernel import Kernel, wait_until

PACKAGES = {
    "plain_package": "",
    "late_package": "",
    "reads_variable": "VALUE = os.environ.get('SOME_SWITCH')",
    "reads_rank": "RANK = os.environ.get('RANK')",
    "starts_thread": "THREAD = threading.Thread(target=time.sleep, args=(999,), daemon=True)\n"
    "THREAD.start()",
}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """With packages of its own, installed where pip would put them."""
    folder = tmp_path_factory.mktemp("kernel")
    (packages := folder / "site-packages").mkdir()
    (packages / "__pycache__").mkdir()
    for name, body in PACKAGES.items():
        text = f"import os, threading, time\nIMPORTED_BY = os.getpid()\n{body}\n"
        (packages / f"{name}.py").write_text(text)
    kernel = Kernel(folder, PYTHONPATH=str(packages))
    kernel.run(preamble.IMPORTS + "import plain_package, reads_variable, reads_rank, starts_thread")
    yield kernel
    kernel.close()


def server(kernel):
    return kernel.value("notebook_launcher(os.getppid)")


def test_installed_modules_are_preloaded_unless_that_would_be_wrong(kernel):
    kernel.run("""
        def look():
            modules = plain_package, reads_rank, starts_thread
            own = [module.IMPORTED_BY == os.getpid() for module in modules]
            return own, reads_rank.RANK, starts_thread.THREAD.is_alive()
    """)
    found = kernel.value("notebook_launcher(look, (), 2, results='all')")
    assert found == [([False, True, True], rank, True) for rank in "01"]


def test_the_server_stays_unless_a_variable_that_an_import_read_changes(kernel):
    first = server(kernel)
    kernel.run("os.environ['UNREAD'] = '1'")
    assert server(kernel) == first
    kernel.run("os.environ['SOME_SWITCH'] = 'on'")
    assert kernel.value("notebook_launcher(lambda: reads_variable.VALUE)") == "on"
    wait_until(lambda: not psutil.pid_exists(first) or psutil.Process(first).status() == "zombie")


def test_an_upgraded_package_is_seen(kernel):
    server(kernel)
    (draft := kernel.cwd / "site-packages" / "draft").write_text("VERSION = 2")
    draft.replace(kernel.cwd / "site-packages" / "plain_package.py")
    assert kernel.value("notebook_launcher(lambda: plain_package.VERSION)") == 2


def test_a_server_that_dies_is_replaced_and_its_ranks_go_on(kernel):
    first = server(kernel)
    cell = kernel.run("""
        def outlive():
            parent = os.getppid()
            os.kill(parent, 9)
            while os.getppid() == parent:
                time.sleep(0.01)
            return "survived"
        print(notebook_launcher(outlive))
    """)
    assert cell.text == "survived\n"
    assert server(kernel) != first


def test_a_launch_takes_the_spares_and_does_without_those_that_died(kernel):
    spares = {each.pid for each in kernel.processes_at_rest()[2:]}
    assert spares < set(kernel.value("notebook_launcher(os.getpid, (), 3, results='all')"))
    for spare in kernel.processes_at_rest()[2:]:
        spare.kill()
        wait_until(lambda spare=spare: spare.status() == "zombie")
    assert kernel.value("notebook_launcher(rank, (), 2, results='all')") == [0, 1]


def test_spares_are_forked_again_after_an_import(kernel):
    kernel.processes_at_rest()
    kernel.run("import late_package")
    assert not kernel.value("notebook_launcher(lambda: late_package.IMPORTED_BY == os.getpid())")


def test_a_hundred_launches_leave_nothing_behind(kernel):
    kernel.run("def meet(): return Accelerator().gather(torch.tensor([rank()])).tolist()")
    kernel.run("notebook_launcher(meet, (), 2)")
    watched = kernel.processes_at_rest()[:2]
    before = [(each.num_fds(), each.num_threads()) for each in watched]
    assert kernel.value("all(notebook_launcher(meet, (), 2) == [0, 1] for _ in range(100))")
    kernel.processes_at_rest()
    for each, (descriptors, threads) in zip(watched, before, strict=True):
        assert each.num_fds() <= descriptors and each.num_threads() <= threads


@pytest.mark.parametrize(("prewarm", "servers"), [("1", 1), ("0", 0)])
def test_only_the_launcher_or_the_extension_starts_a_server(new_kernel, prewarm, servers):
    kernel = new_kernel(NBACCEL_PREWARM=prewarm)
    kernel.run("import nbaccel, sys")
    assert not psutil.Process(kernel.pid).children()
    kernel.run("%load_ext nbaccel")
    assert len(psutil.Process(kernel.pid).children()) == servers
    assert not kernel.value("'torch' in sys.modules")


@pytest.mark.integration
def test_the_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, root], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env" / "bin" / "python"
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True
    )
    # The dependencies are borrowed. That folder's own `.pth` files are not read.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    script = (
        preamble.IMPORTS
        + preamble.TRAINING
        + """
def train():
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*build(6))
    epoch(model, optimizer, loader, accelerator.backward)
    return model, nbaccel.__file__
model, file = notebook_launcher(train, (), 2)
print(distance(model, in_one_process(12, 1)) < 1e-5, file)
"""
    )
    output = subprocess.check_output([python, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["True", str(packages / "nbaccel" / "__init__.py")]
    assert (packages / "nbaccel" / "py.typed").exists()
    subprocess.run([python.with_name("nbaccel"), "--help"], cwd=tmp_path, check=True)


def test_the_debug_log_tells_what_each_process_did_and_when(kernel):
    launch = "pids = notebook_launcher(lambda: (os.getpid(), os.getppid()), (), 2, results='all')"
    assert kernel.run(launch).text == ""
    try:
        log = kernel.run(f"os.environ['NBACCEL_LOG'] = 'debug'\n{launch}").text
        kernel.run("os.environ['NBACCEL_LOG'] = 'loud'")
        assert "NBACCEL_LOG is 'loud'" in kernel.fail(launch).error["evalue"]
    finally:
        kernel.run("del os.environ['NBACCEL_LOG']")
    (first, server), (second, _) = kernel.value("pids")
    assert set(re.findall(r"\d\d:\d\d:\d\d\.\d+ nbaccel\.(\w+)\[(\d+)\]", log)) == {
        *((part, str(kernel.pid)) for part in ("host", "job")),
        *(("worker", str(pid)) for pid in (first, second)),
        ("forkserver", str(server)),
    }
    assert kernel.run(launch).text == ""
