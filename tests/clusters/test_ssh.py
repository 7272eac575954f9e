"""A real kernel drives two machines through a real sshd."""

import os
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import xxhash

from nbaccel._remote import greeting
from tests.clusters import sshd
from tests.support import agents, preamble
from tests.support.kernel import Kernel, wait_until

pytestmark = pytest.mark.integration

TRAIN = """
def train(epochs):
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*build(12 // accelerator.num_processes))
    for _ in range(epochs):
        epoch(model, optimizer, loader, accelerator.backward)
    print("trained on", os.environ.get("MACHINE"))
    return model

def endless():
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*build(4))
    try:
        for count in range(10**9):
            epoch(model, optimizer, loader, accelerator.backward)
            accelerator.log({"count": count})
            if count == 1:
                print("going")
            time.sleep(0.05)
    finally:
        open(f"finally-{rank()}", "w").close()
"""
HOLD_THE_GIL = "import ctypes; ctypes.PyDLL(None).sleep({seconds})"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def machines(folder):
    if missing := sshd.missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"SSH needs {missing}")
    machines = sshd.Machines(hidden=folder)
    yield machines
    machines.close()


def start(folder, machines):
    kernel = Kernel(folder, KERNELS_SECRET="hush", TOKEN="a b'$c")
    kernel.run("%load_ext nbaccel\n" + preamble.IMPORTS + preamble.TRAINING + TRAIN)
    far = machines.target(env=["TOKEN"], workdir="~/my work; dir", link_timeout=5)
    kernel.run(f"far = {far}")
    return kernel


@pytest.fixture(scope="module")
def kernels(folder, machines):
    """The one that the tests share, unless one of them has killed it."""
    yield (kernels := [])
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(kernels, folder, machines):
    if not kernels:
        kernels.append(start(folder, machines))
    return kernels[0]


def kill(kernels):
    os.kill(kernels[0].pid, 9)
    kernels.pop().close()


def going(kernel, code="notebook_launcher(endless, on=far)"):
    return kernel.follow(kernel.start(code), until=lambda cell: "going" in cell.text)


def await_no_ranks(machines):
    wait_until(lambda: not any(each.ranks() for each in machines.values()))


def test_training_matches_one_process(kernel):
    cell = kernel.run("model = notebook_launcher(train, (3,), num_processes=2, on=far)")
    assert kernel.value("type(model) is Net and distance(model, in_one_process(12, 3))") < 1e-5
    assert kernel.value("type(model) is Net")
    assert "[ranks 0-1] trained on gpu1" in cell.text and "trained on gpu2" in cell.text


def test_ranks_are_forks_of_their_agent_so_a_machine_imports_torch_once(kernel):
    kernel.run("command = notebook_launcher(lambda: sys.orig_argv[-1], on=far)")
    assert greeting.VARIABLE in kernel.value("command")


def test_only_what_is_named_of_the_environment_travels(kernel, machines, folder):
    (folder / "local.txt").write_text("")
    kernel.run(f"""
        def look():
            names = "MACHINE KERNELS_SECRET TOKEN RANK LOCAL_RANK NODE_RANK".split()
            seen = os.path.exists({str(folder / "local.txt")!r})
            return [*map(os.environ.get, names), Accelerator().mixed_precision, os.getcwd(), seen]
        found = notebook_launcher(look, on=far, mixed_precision="bf16", results="all")
    """)
    assert kernel.value("found") == [
        [name, None, "a b'$c", str(n), "0", str(n), "bf16", f"{each.home}/my work; dir", False]
        for n, (name, each) in enumerate(machines.items())
    ]
    lines = [str(each.info["cmdline"]) for each in psutil.process_iter(["cmdline"])]
    assert any(str(machines.config) in line for line in lines)
    assert not [line for line in lines if "b'$c" in line]


def test_the_users_modules_travel_and_follow_edits(kernel, folder):
    (folder / "shop").mkdir()
    (folder / "shop/__init__.py").write_text("")
    (folder / "shop/price.json").write_text("3")
    (folder / "shop/prices.py").write_text(
        "import pathlib\nTAX = 1\n"
        "def price(): return TAX + int(pathlib.Path(__file__).with_name('price.json').read_text())"
    )
    (folder / "shop/weights.bin").write_text("")
    (folder / "never_imported.py").write_text("VALUE = 10")
    kernel.run("""
        import numpy, shop.prices
        shop.prices.TAX = 2
        numpy.arange(5.0).tofile("table")
        table = numpy.memmap("table", float, "r")
        def total():
            import never_imported
            return shop.prices.price() + never_imported.VALUE + float(table[4])
    """)
    assert kernel.value("notebook_launcher(total, on=far, results='all')") == [19, 19]
    (folder / "never_imported.py").write_text("VALUE = 20")
    assert kernel.value("notebook_launcher(total, on=far, results='all')") == [29, 29]
    cell = kernel.fail("""
        def load():
            return [open(each) for each in shop.prices.pathlib.Path(*shop.__path__).glob("*.bin")]
        notebook_launcher(load, on=far)
    """)
    assert "weights.bin has stayed on the kernel's machine" in cell.traceback


def test_an_old_checkout_there_gives_only_its_compiled_parts(kernel, machines, folder):
    there = machines["gpu1"].home / "site"  # on its PYTHONPATH
    for home, version in ((folder, "new"), (there, "old")):
        (home / "lab").mkdir(parents=True)
        (home / "lab/__init__.py").write_text(f"VERSION = {version!r}")
    built = shutil.copy(xxhash._xxhash.__file__, there / "lab")
    shutil.copy(built, folder / "lab")
    kernel.run("""
        def look():
            if rank() == 0:
                import lab._xxhash
                return lab.VERSION, lab._xxhash.__file__
    """)
    assert kernel.value("notebook_launcher(look, on=far)") == ("new", built)


def test_a_large_value_goes_once_to_each_machine_until_it_changes(kernel, machines):
    def sent(code):
        before = [each.relay.sent for each in machines.values()]
        cell = kernel.run(code)
        assert kernel.value("got == [big.sum().item()] * 4")
        now = [each.relay.sent for each in machines.values()]
        return [round((b - a) / 2**20) for a, b in zip(before, now, strict=True)], cell.text

    kernel.run("notebook_launcher(int, on=far)")  # The first also sends the user's modules.
    launch = "got = notebook_launcher(lambda {}: big.sum().item(), (), 2, on=far, results='all')"
    megabytes, text = sent(f"big = torch.randint(9, (2**22,))\n{launch.format('')}")
    assert megabytes == [32, 32] and "Sending to gpu1 and gpu2" in text
    assert sent(launch.format("another=1")) == ([0, 0], "")
    kernel.run("""
        rows = [{"id": n, "text": f"{n:0100}"} for n in range(70_000)]
        def last():
            return rows[-1]["id"] - 69_999
    """)
    assert sent(launch.format("").replace("big.", "last() + big."))[0] == [8, 8]
    assert sent(launch.format("edit='s'").replace("big.", "last() + big."))[0] == [0, 0]
    assert sent(f"big[5] += 1\n{launch.format('')}")[0] == [4, 4]
    # A background run has agents of its own, and the first machine's sends to the other's.
    kernel.run("run = notebook_launcher(lambda: big.sum(), on=far, background=True, results='all')")
    assert "Sending" not in kernel.run("run.show()").text
    assert kernel.value("[int(each - big.sum()) for each in run.result()]") == [0, 0]


def test_an_error_names_its_machine(kernel):
    cell = kernel.fail("""
        def fails():
            accelerator = Accelerator()
            if rank() == 1:
                raise KeyError("missing")
            accelerator.wait_for_everyone()
        try:
            notebook_launcher(fails, on=far)
        except KeyError as error:
            assert error.rank == 1
            raise
    """)
    assert "rank 1 on gpu2 raised KeyError: 'missing'" in cell.traceback
    assert 'raise KeyError("missing")' in cell.traceback
    assert re.search(
        r"rank 0 on gpu1  wait_for_everyone\(\)  Cell In\[\d+\], line 5", cell.traceback
    )


def test_a_raw_deadlock_is_named_across_machines(kernel):
    cell = kernel.fail("""
        def stuck():
            dist.init_process_group("gloo")
            dist.recv(torch.ones(1), 1 - rank())
        notebook_launcher(stuck, on=far)
    """)
    assert cell.error["ename"] == "DeadlockError"
    for who in ("rank 0 on gpu1", "rank 1 on gpu2"):
        assert re.search(rf"{who}  recv\(\)  Cell In\[\d+\], line 3", cell.traceback)


def test_an_error_that_the_ranks_word_themselves_names_the_machines_too(kernel):
    cell = kernel.fail(
        "notebook_launcher(lambda: Accelerator().reduce([0] * (1 + rank())), on=far)"
    )
    assert re.search(r"\n  rank 0 on gpu1  value.*\n  rank 1 on gpu2  value", cell.traceback)


def test_an_interrupt_runs_finally_blocks_and_ends_the_ranks(kernel, machines):
    cell = going(kernel)
    assert [len(each.ranks()) for each in machines.values()] == [1, 1]
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"
    assert (machines["gpu2"].home / "my work; dir/finally-1").exists()
    await_no_ranks(machines)


def test_cells_keep_their_variables_also_after_an_error(kernel, folder):
    (folder / "tuning.py").write_text("def rate(): return 1")
    assert "4 ranks on cpu (gpu1 and gpu2)" in kernel.run("%nbaccel start -n 2 --on far").text
    kernel.run("%%distributed\nimport tuning\nm, o, l = accelerator.prepare(*build(3))")
    kernel.run("%%distributed\nepoch(m, o, l, accelerator.backward)")
    cell = kernel.fail("%%distributed\nassert rank() != 3\naccelerator.wait_for_everyone()")
    assert "rank 3 on gpu2 raised AssertionError" in cell.traceback
    (folder / "tuning.py").write_text("def rate(): return 2")
    kernel.run("os.environ['TOKEN'], os.environ['OTHER'] = 'new', 'secret'")
    kernel.run("%%distributed\nepoch(m, o, l, accelerator.backward)")
    seen = kernel.on_ranks("tuning.rate(), *map(os.environ.get, ['MACHINE', 'TOKEN', 'OTHER'])")
    assert seen == [(2, name, "new", None) for name in ("gpu1", "gpu1", "gpu2", "gpu2")]
    kernel.run('os.environ["TOKEN"] = "a b\'$c"\n%nbaccel pull m')
    assert kernel.value("distance(m, in_one_process(12, 2))") < 1e-5
    assert re.search(r"rank 3 +gpu2 .* idle", kernel.run("%nbaccel status").text)
    assert "rank 2 on gpu2 has no variable" in kernel.fail("%nbaccel pull no --rank 2").traceback
    assert "on each machine, not 3" in kernel.fail("%nbaccel start -n 3").traceback
    kernel.run("%nbaccel stop")


def test_a_cut_link_is_named_and_ends_the_far_ranks(kernel, machines):
    cell = going(kernel)
    machines["gpu2"].relay.is_whole.clear()
    try:
        kernel.follow(cell)
        await_no_ranks(machines)
    finally:
        machines["gpu2"].relay.is_whole.set()
    assert cell.error["ename"] == "RankDiedError"
    assert "rank 1 on gpu2 is lost: nothing has come from gpu2 for 5 s" in cell.traceback


def test_a_cut_link_ends_a_cells_ranks_but_a_busy_kernel_does_not(kernel, machines):
    kernel.run("%nbaccel start -n 1 --on far")
    kernel.run("%%distributed\npass")
    kernel.run(HOLD_THE_GIL.format(seconds=7))
    cell = going(kernel, "%%distributed\nendless()")
    machines["gpu2"].relay.is_whole.clear()
    try:
        assert "rank 1 on gpu2 is lost: nothing has come" in kernel.follow(cell).traceback
        assert re.search(r"since rank 1 on gpu2 died.* what rank 0 on gpu1 held", cell.traceback)
        wait_until(lambda: not machines["gpu2"].ranks())
    finally:
        machines["gpu2"].relay.is_whole.set()
        kernel.run("%nbaccel stop")


def test_a_killed_machine_is_named_and_then_so_is_its_absence(kernel, machines):
    cell = going(kernel)
    machines["gpu2"].kill()
    try:
        assert "rank 1 on gpu2 is lost: the connection to gpu2" in kernel.follow(cell).traceback
        await_no_ranks(machines)
        cell = kernel.fail("notebook_launcher(endless, on=far)")
    finally:
        machines["gpu2"].start()
    assert cell.error["ename"] == "MachineError"
    assert re.search(r"started on gpu2:\n.*Connection (closed|reset)", cell.traceback)


def test_a_background_run_restarts_and_brings_its_result_here(kernel):
    kernel.run("""
        def flaky():
            assert rank() == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
            return train(3), torch.get_num_threads()
        run = notebook_launcher(flaky, on=far, background=True, max_restarts=1)
    """)
    assert "after: rank 1 on gpu2 raised AssertionError" in kernel.run("run.show()").text
    assert kernel.value("distance(run.result()[0], in_one_process(12, 3))") < 1e-5
    assert kernel.value("run.result()[1]") == kernel.value("torch.get_num_threads()")


def test_a_rank_has_its_machines_threads_and_the_streams_of_a_local_one(kernel):
    cell = kernel.run("""
        def look():
            import ctypes, signal
            ctypes.CDLL(None).puts(b"from C")
            os.write(1, b"then the descriptor\\n")
            return torch.get_num_threads(), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        found = notebook_launcher(look, on=far)
    """)
    assert kernel.value("found") == kernel.value("notebook_launcher(look, num_processes=1)")
    assert cell.text.index("from C") < cell.text.index("then the descriptor")
    # The fork server's own variable. A local rank has it too if a library here has set it.
    variable = "lambda: os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK')"
    assert kernel.value(f"notebook_launcher({variable}, on=far)") is None


def test_a_background_run_and_kept_ranks_outlive_their_link_and_their_kernel(
    kernel, kernels, machines
):
    kernel.run("run = notebook_launcher(endless, on=far, background=True, name='far away')")
    wait_until(lambda: "going" in kernel.value("run.output()"))
    ranks = [rank for each in machines.values() for rank in each.ranks()]
    kernel.run("%nbaccel start -n 1 --on far --keep yonder")
    kernel.run("big = torch.rand(2**22)")
    cell = kernel.run("%%distributed\nmine = len(big) and os.environ['MACHINE']")
    assert "Sending to gpu1: 100%" in cell.text
    cell = kernel.fail("%%distributed\ndist.recv(torch.ones(1), 1 - rank())")
    assert cell.error["ename"] == "DeadlockError" and "rank 1 on gpu2" in cell.traceback
    for each in machines.values():
        each.relay.is_whole.clear()
    try:
        cell = kernel.fail("%%distributed\npass")
        wait_until(lambda: "disconnected" in kernel.value("repr(run)"))
        before = kernel.value("len(run.metrics)")
        kill(kernels)
        kernels.append(kernel := start(kernel.cwd, machines))
    finally:
        for each in machines.values():
            each.relay.is_whole.set()
    assert "The ranks go on, and `%nbaccel attach yonder` finds them" in cell.traceback

    assert kernel.value("(run := nbaccel.attach('far away')).status") == "running"
    assert kernel.value("len(run.metrics)") > before
    assert len(ranks) == 2 and not any(map(agents.is_gone, ranks))
    assert kernel.value("type(run.pull('model')).__name__") == "Net"
    assert "no variable `no` on rank 0 on gpu1" in kernel.fail("run.pull('no')").traceback
    asked = "run.call(lambda: os.environ['MACHINE'], results='all')"
    assert kernel.value(asked) == ["gpu1", "gpu2"]
    assert kernel.value("run.stop() or run.status") == "stopped"
    assert "rank 1 on gpu2" in kernel.fail("run.result()").traceback
    assert kernel.value("[row.rank for row in run.report().ranks]") == [0, 1]
    agents.await_end(ranks)

    kernel.run("%nbaccel attach yonder")
    assert kernel.on_ranks("mine, accelerator.reduce(torch.ones(())).item()") == [
        ("gpu1", 2),
        ("gpu2", 2),
    ]
    kernel.run("%nbaccel stop")
    assert "yonder" not in kernel.value("repr(nbaccel.runs())")
    await_no_ranks(machines)
    wait_until(
        lambda: not list(machines["gpu1"].home.glob(".local/state/nbaccel/runs/.mirrored/*"))
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("UserKnownHostsFile /dev/null", "Host key verification failed"),
        ("PubkeyAuthentication no", "Permission denied"),
        ("Port {closed}", "Connection refused"),
    ],
)
def test_ssh_gives_its_own_reason_and_never_prompts(kernel, machines, tmp_path, options, reason):
    options = options.format(closed=sshd.free_port())
    (tmp_path / "config").write_text(f"Host gpu2\n{options}\n{machines.config.read_text()}")
    far, began = machines.target(ssh_config=str(tmp_path / "config")), time.monotonic()
    cell = kernel.fail(f"notebook_launcher(print, on={far})")
    assert "on gpu2" in cell.traceback and reason in cell.traceback
    assert time.monotonic() - began < 60


def test_a_jump_host_is_used_and_its_password_is_not_asked_for(kernel, machines, tmp_path):
    def launch(more):
        (tmp_path / "config").write_text(f"{more}\n{jumps}\n{machines.config.read_text()}")
        far = machines.target(["inner"], ssh_config=str(tmp_path / "config"))
        return f"notebook_launcher(os.getenv, ('MACHINE',), on={far})"

    jumps = "Host inner\nHostName {}\nPort {}\nProxyJump gpu1".format(*machines["gpu2"].address)
    cell = kernel.fail(launch("Host gpu1\nPubkeyAuthentication no"))
    assert "on inner" in cell.traceback and "Permission denied" in cell.traceback
    before = machines["gpu1"].relay.sent
    assert kernel.value(launch("")) == "gpu2"
    assert machines["gpu1"].relay.sent > before


def test_the_kernels_ssh_agent_gives_the_key(kernel, machines, tmp_path):
    # With only the public half at hand, ssh has to ask the agent.
    public, socket = shutil.copy(machines.home / "key.pub", tmp_path), machines.home / "agent"
    config = machines.config.read_text().replace("IdentityAgent none", "")
    (tmp_path / "config").write_text(config.replace(f"{machines.home}/key\n", f"{public}\n"))
    far = machines.target(["gpu1"], ssh_config=str(tmp_path / "config"))
    launch = f"notebook_launcher(os.getenv, ('MACHINE',), on={far})"
    kernel.run(f"os.environ['SSH_AUTH_SOCK'] = {str(socket)!r}")
    assert "Permission denied" in kernel.fail(launch).traceback
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()  # It listens by then.
            environment = {**os.environ, "SSH_AUTH_SOCK": str(socket)}
            subprocess.run(["ssh-add", "-q", machines.home / "key"], env=environment, check=True)
            assert kernel.value(launch) == "gpu1"
        finally:
            agent.terminate()


def test_another_nbaccel_is_refused_with_the_command_that_mends_it(kernel, machines, tmp_path):
    (tmp_path / "nbaccel").mkdir()
    (tmp_path / "nbaccel/__init__.py").write_text("raise SystemExit('it was imported')")
    far = machines.target(["gpu2"], env={"PYTHONPATH": str(tmp_path)})
    launch = f"notebook_launcher(lambda: nbaccel.__file__, on={far})"
    cell = kernel.fail(launch)
    assert (
        "gpu2 cannot run this kernel's code.\nIt has another version of nbaccel" in cell.traceback
    )
    subprocess.run(cell.error["evalue"].splitlines()[-1], shell=True, check=True)
    assert kernel.value(launch) == str(tmp_path / "nbaccel/__init__.py")


def test_a_path_stays_text(kernel, machines):
    far = machines.target(["gpu1"], python=f"{sys.executable}; touch {machines.home}/ran")
    assert "No such file" in kernel.fail(f"notebook_launcher(print, on={far})").traceback
    assert not (machines.home / "ran").exists()


def test_far_ranks_end_with_their_kernel(kernel, kernels, machines):
    """The last test, so that no other needs a new kernel."""
    going(kernel)
    theirs = [p for each in machines.values() for p in each.processes() if "python" in p.name()]
    kill(kernels)
    agents.await_end(theirs)
    assert list((machines["gpu1"].home / "tmp").glob("nbaccel-code-*")) == []
