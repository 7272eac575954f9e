"""What a launch shows in its cell."""

import re

from tests.launch.support import also_spawned
from tests.support.kernel import wait_until


def test_prints_arrive_while_the_ranks_run(kernel):
    cell = kernel.start("""
        def patient():
            print("started", rank())
            while not os.path.exists("go"):
                time.sleep(0.02)
        notebook_launcher(patient, (), 2)
    """)
    kernel.follow(cell, until=lambda cell: cell.text.count("started") == 2)
    (kernel.cwd / "go").touch()
    lines = sorted(kernel.follow(cell).text.splitlines())
    assert lines == ["[rank 0] started 0", "[rank 1] started 1"]


def test_lines_stay_whole(kernel):
    cell = kernel.run("""
        def stutter():
            accelerator = Accelerator()
            for _ in range(20):
                print(rank(), end="", flush=True)
                accelerator.wait_for_everyone()
            print(" é")
        notebook_launcher(stutter, (), 2)
    """)
    assert sorted(cell.stream().splitlines()) == [f"[rank {r}] {str(r) * 20} é" for r in (0, 1)]


def test_a_rank_that_prints_alone_has_no_label(kernel):
    assert kernel.run("notebook_launcher(lambda: Accelerator().print('hi'), (), 2)").text == "hi\n"


def test_the_label_follows_the_template(kernel):
    code = "notebook_launcher(lambda: print(rank()), (), 2, log_line_prefix_template='<${rank}> ')"
    assert sorted(kernel.run(code).text.splitlines()) == ["<0> 0", "<1> 1"]


@also_spawned
def test_logging_warnings_c_and_subprocesses_are_shown(kernel):
    cell = kernel.run("""
        import ctypes, logging, subprocess, warnings
        logging.basicConfig(level=logging.INFO, format="LOG %(message)s", force=True)
        def noisy():
            logging.info("logged %d", rank())
            warnings.warn(f"warned {rank()}")
            ctypes.CDLL(None).printf(b"from C %d\\n", rank())
            subprocess.run(["echo", f"child {rank()}"])
            assert not sys.stdout.isatty() and sys.stdout.fileno() == 1
            assert sys.stdout.encoding == "utf-8"
            assert not hasattr(sys, "ps1")
        notebook_launcher(noisy, (), 2)
    """)
    for rank in (0, 1):
        for text in ("LOG logged", "warned", "from C", "child"):
            assert re.search(rf"^\[rank {rank}\] .*{text} {rank}$", cell.text, re.MULTILINE), text


@also_spawned
def test_an_exception_shows_the_cells_lines_and_none_of_ours(kernel):
    kernel.run("""
        def inner(accelerator):
            raise KeyError("no such thing")
    """)
    cell = kernel.fail("""
        def outer():
            accelerator = Accelerator()
            open(f"pid{rank()}", "w").write(str(os.getpid()))
            accelerator.wait_for_everyone()
            if rank() == 1:
                inner(accelerator)
            time.sleep(600)
        notebook_launcher(outer, (), 2)
    """)
    assert cell.error["evalue"].startswith("rank 1 raised KeyError: 'no such thing'")
    assert re.search(r"Cell In\[\d+\], line 6, in outer\n +inner\(accelerator\)", cell.traceback)
    assert 'raise KeyError("no such thing")' in cell.traceback
    assert "nbaccel/" not in cell.traceback
    pids = [(kernel.cwd / f"pid{rank}").read_text() for rank in (0, 1)]
    wait_until(lambda: not kernel.value(f"[p for p in {pids} if os.path.exists('/proc/' + p)]"))
