"""What is left when a kernel, an agent or a disk gives out."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.background.conftest import wait_for
from tests.support import agents
from tests.support.kernel import wait_until


def test_runs_a_queue_and_kept_ranks_outlive_their_kernel(kernel, doomed_kernel, root):
    doomed_kernel.run("""
        offset = 5

        class Theirs(Net):
            def forward(self, x):
                return super().forward(x) + offset

        class Oops(KeyError):
            pass

        def fail():
            raise Oops("theirs")

        def item(number):
            await_file("go")
            return Theirs() if number else fail()

        background(endless)
        nbaccel.map(item, range(os.cpu_count() + 1), name="item")
    """)
    doomed_kernel.run("%nbaccel start -n 2 --keep big")
    doomed_kernel.run("%%distributed\nmodel, optimizer, loader = accelerator.prepare(*build(4))")
    doomed_kernel.run("""
        %%distributed --background
        print("before")
        await_file("go")
        epoch(model, optimizer, loader, accelerator.backward)
        accelerator.log({"loss": 3})
        print("after")
    """)
    assert f"process {doomed_kernel.pid}" in kernel.fail("%nbaccel attach big").error["evalue"]
    agents.kill(doomed_kernel)

    kernel.run("run, last = nbaccel.attach('run'), nbaccel.attach(f'item-{os.cpu_count()}')")
    assert kernel.value("run.status, last.status") == ("running", "queued")
    assert "running a cell" in kernel.run("%nbaccel attach big").text
    (root.parent / "go").touch()

    kernel.run("pulled = run.pull('model'); final, updates = finish(run)")
    assert kernel.value("distance(final, after(updates))") < 1e-5
    assert kernel.value("type(final) is type(pulled) and type(final) is not Net")
    kernel.run("theirs, x = last.result(), torch.ones(4)")
    assert kernel.value("(theirs(x) - theirs.layers(x)).item()") == pytest.approx(5)
    kernel.run("try: nbaccel.attach('item-0').result()\nexcept KeyError as error: caught = error")
    assert kernel.value("type(caught.original).__name__") == "Oops"
    assert 'raise Oops("theirs")' in kernel.fail("raise caught").traceback

    assert kernel.run("%nbaccel show").stream() == "before\nafter\n"
    assert kernel.value("nbaccel.history()['loss'].values.tolist()") == [3]
    kernel.run("%%distributed\nepoch(model, optimizer, loader, accelerator.backward)")
    kernel.run("%nbaccel pull model")
    assert kernel.value("distance(model, in_one_process(8, 2))") < 1e-6
    processes = agents.processes_of(root / "big")
    kernel.run("%nbaccel stop")
    assert not (root / "big").exists()
    agents.await_end(processes)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.integration
def test_a_run_outlives_a_script_and_its_terminal(kernel, root, method):
    script = """
        import os, time, nbaccel

        def wait():
            while not os.path.exists("go"):
                time.sleep(0.01)
            print("still here")
            return os.environ["RANK"]

        nbaccel.notebook_launcher(wait, (), 2, background=True, name="run", results="all")
        print("launched", flush=True)
        time.sleep(600)
    """
    environment = {**os.environ, "NBACCEL_RUNS_DIR": str(root), "NBACCEL_START_METHOD": method}
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", sys.executable, "-c", textwrap.dedent(script)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=root.parent, env=environment, **streams) as process:
        os.close(theirs)
        with open(ours, "rb") as terminal:
            assert terminal.readline().strip() == b"launched"
        assert process.wait() == -1  # SIGHUP
    (root.parent / "go").touch()
    kernel.run("run = nbaccel.attach('run')")
    assert kernel.value("run.result(), run.output()") == (["0", "1"], "still here\n")


def test_when_the_agent_dies_the_run_is_lost_and_no_rank_is_left(kernel, root):
    kernel.run(
        "run = background(lambda: (print('so far'), Accelerator().log({'a': 1}), endless()))"
    )
    wait_for(kernel, "run.output() and run.metrics")
    waiting = kernel.start("run.result()")
    agent, *others = agents.processes_of(root / "run")
    agent.kill()
    assert "is lost" in kernel.follow(waiting).error["evalue"]
    agents.await_end(others)
    with open(root / "run" / "journal.jsonl", "ab") as journal:
        journal.write(b'{"event":"output","rank":0,"stream":"stdout","te')
    assert kernel.value("run.status, run.output()") == ("lost", "so far\n")
    assert "so far" in kernel.run("run.show()").text
    assert "'lost'" in kernel.fail("run.pull('model')").error["evalue"]
    kernel.run("run.stop(); run.delete()")


@pytest.fixture
def small_disk(root):
    root.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=700", "none", root]).returncode:
        pytest.skip("needs the right to mount")
    yield root
    agents.end_agents(root)
    subprocess.run(["umount", "--lazy", root], check=True)


def test_a_full_disk_ends_nothing_and_loses_nothing(kernel, small_disk):
    kernel.run("""
        def train():
            await_file("go")
            for number in range(3000):
                print("line", number)
            return torch.arange(30_000)

        run = background(train, ranks=1)
    """)
    with pytest.raises(OSError, match="No space"):
        (small_disk / ".filler").write_bytes(bytes(1 << 20))
    (small_disk.parent / "go").touch()
    assert kernel.value("run.result().sum().item(), run.status") == (sum(range(30_000)), "finished")
    assert not (small_disk / "run" / "outcome.json").exists()
    (small_disk / ".filler").unlink()
    wait_until(lambda: not agents.agent_of(small_disk / "run"))
    assert kernel.value("len(run.result())") == 30_000
    assert kernel.value("run.output()") == "".join(f"line {n}\n" for n in range(3000))


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("part", ["", "result-0.payload"])
def test_another_users_files_are_never_unpickled(kernel, root, part):
    kernel.run("background(int, ranks=1).result()")
    os.chown(root / "run" / part, 12345, -1)
    assert "another user" in kernel.fail("nbaccel.attach('run').result()").error["evalue"]
