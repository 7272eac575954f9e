"""`map`, `runs` and `compare`."""

import os

from tests.background.conftest import wait_for

CORES = len(os.sched_getaffinity(0))


def test_map_fills_the_cores_in_order_and_one_failure_stops_nothing(kernel, root):
    kernel.run(f"""
        def work(number, power):
            await_file(f"go-{{number}}")
            return 1 / (number - 1) ** power

        runs = nbaccel.map(work, range({CORES + 3}), kwargs={{"power": 2}})
    """)
    statuses = "[run.status for run in runs]"
    assert kernel.value(statuses) == ["running"] * CORES + ["queued"] * 3
    assert kernel.value("runs == nbaccel.runs(), runs[2].name") == (True, "work-1-2")
    following = kernel.start("runs[-1].show()")
    kernel.follow(following, until=lambda cell: "Queued for 1 of" in cell.text)
    kernel.interrupt()
    kernel.follow(following)
    kernel.run("runs[-2].stop()")
    (root.parent / "go-0").touch()
    wait_for(kernel, "runs[-3].status == 'running'")
    assert kernel.value(statuses)[-2:] == ["stopped", "queued"]
    for number in range(CORES + 3):
        (root.parent / f"go-{number}").touch()
    assert kernel.value("runs[-1].result()") == 1 / (CORES + 1) ** 2
    assert "ZeroDivisionError" in kernel.fail("runs[1].result()").error["evalue"]
    assert "already" in kernel.fail("nbaccel.map(str, range(9), name='work-1')").error["evalue"]
    assert kernel.value("len(nbaccel.runs())") == CORES + 3


def test_a_queued_run_says_that_a_module_was_edited_meanwhile(kernel, root):
    (helper := root.parent / "queued_helper.py").write_text("value = 1\n")
    kernel.run(f"""
        import queued_helper
        runs = nbaccel.map(lambda _: await_file("go"), range({CORES + 1}))
    """)
    helper.write_text("value = 22\n")
    (root.parent / "go").touch()
    assert (
        "queued_helper.py has been edited"
        in kernel.value("(runs[-1].result(), runs[-1].output())")[1]
    )
    kernel.run("del sys.modules['queued_helper']")


def test_compare_overlays_the_charts_and_tabulates_what_differs(kernel):
    kernel.run("""
        def train(config, table, seed=0):
            accelerator = Accelerator()
            for step in range(5):
                accelerator.log({"loss": config["lr"] * step * scale})

        scale = 1
        a = background(train, {"lr": 0.5, "depth": 2}, torch.zeros(3), ranks=1, name="<a>")
        scale = 2
        b = background(train, {"lr": 2.0, "depth": 2}, torch.ones(3), ranks=1, name="b")
        a.result(), b.result()
    """)
    shown = kernel.run("nbaccel.compare(a, 'b')").displays[0]
    header, first, second = (line.split() for line in shown["text/plain"].splitlines())
    assert header == ["name", "status", "scale", "config.lr", "table", "last", "loss"]
    assert first[:4] + first[-1:] == ["<a>", "finished", "1", "0.5", "2"]
    assert second[:4] + second[-1:] == ["b", "finished", "2", "2.0", "16"]
    assert shown["text/html"].count("<img") == 1 and "<a>" not in shown["text/html"]
