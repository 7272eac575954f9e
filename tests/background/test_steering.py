"""`pull` and `call`, against the same training in one process."""

from tests.background.conftest import wait_for


def test_calls_act_after_one_update_on_every_rank_and_change_nothing_else(kernel):
    kernel.run("run = background(endless)")
    kernel.run("""
        def look(model, updates, accelerator):
            return model, accelerator.gather(torch.tensor([updates])).tolist()

        seen = [run.call(look) for _ in range(10)]
    """)
    assert kernel.value("all(a == b and distance(m, after(a)) < 1e-6 for m, (a, b) in seen)")
    assert kernel.value("type(run.pull('model')) is Net")
    assert kernel.value("run.call(lambda: rank(), results='all')") == [0, 1]
    assert kernel.run("run.call(lambda control: print(control))").text == "{'last': None}\n"
    kernel.run("""
        at = run.call(lambda optimizer, updates: optimizer.param_groups[0].update(lr=1) or updates)
        model, updates = finish(run)
    """)
    assert kernel.value("distance(model, after(updates, {at: 1}))") < 1e-5
    assert kernel.value("distance(model, after(updates))") > 1e-4
    assert "is over" in kernel.fail("run.pull('model')").error["evalue"]


def test_a_call_shows_its_own_bars_and_nothing_of_the_trainings(kernel):
    kernel.run("""
        def train():
            accelerator, optimizer = Accelerator(), torch.optim.SGD(Net().parameters())
            for step in nbaccel.tqdm(itertools.count(), desc="training"):
                accelerator.log({"loss": step})
                optimizer.step()

        run = background(train, ranks=1)
    """)
    wait_for(kernel, "len(run.metrics) > 100")
    cell = kernel.run("run.call(lambda: [time.sleep(0.3) for _ in nbaccel.tqdm('ab', 'own')][0])")
    assert "own" in cell.text and "training" not in cell.text and "loss" not in cell.text


def test_a_calls_globals_are_the_kernels_and_leave_the_runs_alone(kernel):
    kernel.run("""
        rate = 1

        class Scaled(Net):
            def scale(self):
                return rate

        def train():
            model = Scaled()
            optimizer = torch.optim.SGD(model.parameters())
            while True:
                optimizer.step()

        run = background(train, ranks=1)
        rate = 2
    """)
    look = "run.call(lambda model, n=3: (rate, model.scale(), isinstance(model, Scaled), n))"
    assert kernel.value(look) == (2, 1, True, 3)
    assert kernel.value("run.pull('rate'), run.pull('model').scale()") == (1, 2)


def test_errors_are_raised_in_the_caller_and_the_training_stays_exact(kernel):
    kernel.run("run = background(endless)")
    assert "Did you mean 'model'?" in kernel.fail("run.pull('modle')").error["evalue"]
    assert "no variable `scheduler`" in kernel.fail("run.call(lambda scheduler: 0)").error["evalue"]
    failed = kernel.fail("run.call(lambda control: control['typo'])")
    assert "KeyError" in failed.error["evalue"] and "control['typo']" in failed.traceback

    stranded = kernel.fail(
        "run.call(lambda accelerator: (1 / rank(), accelerator.wait_for_everyone()))"
    )
    assert stranded.error["evalue"].startswith("rank 0 raised ZeroDivisionError")
    assert stranded.error["evalue"].endswith("The run goes on.")
    alone = kernel.fail("run.call(lambda accelerator: rank() or accelerator.wait_for_everyone())")
    assert alone.error["ename"] == "DeadlockError"

    cell = kernel.start("run.call(lambda: (print('asleep'), time.sleep(600)))")
    kernel.follow(cell, until=lambda cell: "asleep" in cell.text)
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"

    kernel.run("model, updates = finish(run)")
    assert kernel.value("run.status") == "finished"
    assert kernel.value("distance(model, after(updates))") < 1e-5


def test_a_sharded_model_comes_whole_and_says_when_it_cannot_recover(kernel):
    kernel.run(
        "run = background(lambda: endless(fsdp_plugin=nbaccel.FullyShardedDataParallelPlugin()))"
    )
    kernel.run("both = run.call(lambda model, updates: (model, updates), results='all')")
    assert kernel.value("[distance(model, after(n)) < 1e-6 for model, n in both]") == [True] * 2
    shapes = "[tuple(p.shape) for p in {}.parameters()]"
    assert kernel.value(shapes.format("run.pull('model')")) == kernel.value(shapes.format("Net()"))
    assert kernel.fail("run.call(lambda: 1 / 0)").error["evalue"].endswith("The run goes on.")
    stranded = kernel.fail(
        "run.call(lambda accelerator: (1 / rank(), accelerator.wait_for_everyone()))"
    )
    assert "FSDP cannot recover" in stranded.error["evalue"]
    assert "FSDP cannot recover" in kernel.fail("run.result()").error["evalue"]


def test_with_no_update_it_says_what_it_waits_for_and_can_be_interrupted(kernel, root):
    kernel.run("run = background(lambda: (await_file('go'), endless())[1])")
    cell = kernel.start("run.pull('model')")
    kernel.follow(cell, until=lambda cell: "await_file" in cell.text or "time.sleep" in cell.text)
    assert "Waiting for the first optimizer step" in cell.text
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"
    (root.parent / "go").touch()
    assert "run.pull" in cell.traceback and "background/" not in cell.traceback
    assert kernel.value("finish(run)[1]") > 3


def test_ranks_with_different_counts_are_told_so_and_train_on(kernel):
    kernel.run("""
        def train():
            extra = torch.optim.SGD([torch.ones(1)])
            for _ in range(50 * rank()):
                extra.step()
            Accelerator().wait_for_everyone()
            print("training")
            endless()

        run = background(train)
    """)
    wait_for(kernel, "run.output()")
    assert "not made the same number" in kernel.fail("run.pull('model')").error["evalue"]
    assert kernel.value("run.status") == "running"


def test_a_wrappers_step_is_finished_first(kernel):
    kernel.run("""
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def train():
            dist.init_process_group("gloo")
            model = nn.parallel.DistributedDataParallel(Net())
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
            while True:
                epoch(model, optimizer, DataLoader(data, 8))

        run = background(train)
        pairs = [run.call(lambda model: model, results="all") for _ in range(6)]
    """)
    assert kernel.value("[distance(*pair) for pair in pairs]") == [0] * 6


def test_looking_at_the_variables_keeps_none_alive(kernel):
    kernel.run("""
        import weakref

        def train():
            optimizer, large, control = torch.optim.SGD([torch.ones(1)]), torch.ones(9), []
            while not control:
                optimizer.step()
            watched = weakref.ref(large)
            del large
            return watched() is None

        run = background(train, ranks=1)
        run.call(lambda control: control.append(1))
    """)
    assert kernel.value("run.result()")
