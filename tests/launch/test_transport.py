"""What travels to the ranks and back."""

import pytest

from tests.launch.support import also_spawned


@also_spawned
def test_any_kind_of_callable_runs_with_what_it_uses(kernel):
    kernel.run("""
        import functools, json
        BASE = 10
        class Adder:
            def add(self, n): return BASE + n + rank()
        def closure(n):
            return lambda: json.loads(str(n)) + rank()
        calls = [closure(1), functools.partial(Adder().add, 2), Adder().add]
    """)
    assert kernel.value("notebook_launcher(calls[0], (), 2, results='all')") == [1, 2]
    assert kernel.value("notebook_launcher(calls[1], (), 2, results='all')") == [12, 13]
    assert kernel.value("notebook_launcher(calls[2], [3], 2)") == 13


def test_a_function_keeps_its_submodules_defaults_and_attributes(kernel):
    kernel.run("""
        import xml.dom.minidom
        def parse(text="<a/>", *, suffix: str = "!"):
            "Its docstring."
            tags = [xml.dom.minidom.parseString(each).firstChild.tagName for each in [text]]
            return tags[0] + suffix, parse.__doc__, parse.mark, list(parse.__annotations__)
        parse.mark = 7
    """)
    assert kernel.value("notebook_launcher(parse)") == kernel.value("parse()")


def test_a_returned_instance_leaves_the_kernels_class_as_it_was(kernel):
    kernel.run("""
        SCALE = 1
        class Scaled:
            def value(self): return SCALE
        method = Scaled.value
        back = notebook_launcher(lambda: Scaled(), (), 2)
        SCALE = 2
    """)
    assert kernel.value("Scaled.value is method, Scaled().value(), back.value()") == (True, 2, 2)


@also_spawned
def test_a_cells_class_goes_through_plain_pickle_and_loader_workers(kernel):
    kernel.run("""
        import collections
        Row = collections.namedtuple("Row", "value")
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return Row(index)
        def use():
            torch.save(Net(), "whole.pt")
            load = lambda how: DataLoader(Rows(), num_workers=1, multiprocessing_context=how)
            return [[row.value.item() for row in load(how)] for how in ("fork", "spawn")]
    """)
    assert kernel.value("notebook_launcher(use)") == [[0, 1, 2, 3]] * 2
    assert kernel.value("type(torch.load('whole.pt', weights_only=False)) is Net")


def test_a_slice_travels_without_the_rest_of_its_storage(kernel):
    kernel.run("""
        big = torch.arange(1_000_000.0).view(1000, 1000)
        def sizes(row, column):
            sent = [each.untyped_storage().nbytes() for each in (row, column)]
            return sent, column, torch.ones(10**6)[:2]
        sent, column, back = notebook_launcher(sizes, (big[0, :10], big[5:, 7]))
    """)
    assert max(kernel.value("sent")) < 10_000
    assert kernel.value("torch.equal(column, big[5:, 7]), back.untyped_storage().nbytes()") == (
        True,
        8,
    )


def test_views_and_tied_weights_stay_one(kernel):
    kernel.run("""
        whole = torch.zeros(6)
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        tied[1].weight = tied[0].weight
        def write(whole, part, array, model):
            part += 1
            array[0] = 5
            return whole, part, model
        whole2, part2, tied2 = notebook_launcher(write, (whole, whole[2:4], whole.numpy(), tied))
        part2 += 1
    """)
    assert kernel.value("whole2.tolist(), whole.tolist()") == ([5, 0, 2, 2, 0, 0], [0] * 6)
    assert kernel.value("tied2[0].weight is tied2[1].weight")


@also_spawned
def test_a_large_tensor_is_one_copy_and_a_ranks_writes_are_its_own(kernel):
    kernel.run("""
        import psutil
        large = torch.ones(1 << 26)
        def look(tensor):
            accelerator = Accelerator()
            tensor[0] = 10 + rank()
            total = tensor[1:].max().item()
            accelerator.wait_for_everyone()
            [mapped] = [m for m in psutil.Process().memory_maps() if "memfd:nbaccel" in m.path]
            accelerator.wait_for_everyone()
            return tensor[0].item(), total, mapped.pss / tensor.nbytes
        seen = notebook_launcher(look, (large,), 3, results="all")
    """)
    first, total, shares = zip(*kernel.value("seen"), strict=True)
    assert (first, total, kernel.value("large[0].item()")) == ((10, 11, 12), (1, 1, 1), 1)
    assert sum(shares) == pytest.approx(1, abs=0.02)


def test_a_relaunch_maps_the_same_copy_until_the_tensor_changes_or_goes(kernel):
    kernel.run("""
        large = torch.ones(1 << 24)
        def look(tensor):
            [mapped] = [line for line in open("/proc/self/maps") if "memfd:nbaccel" in line]
            return int(mapped.split()[4]), tensor[-1].item()
        def is_open(inode):
            paths = [entry.path for entry in os.scandir("/proc/self/fd")]
            return inode in [os.stat(path).st_ino for path in paths if os.path.exists(path)]
        seen = [notebook_launcher(look, (large,), 2) for _ in range(2)]
        large.numpy()[-1] = 2
        seen.append(notebook_launcher(look, (large,), 2))
        held = [is_open(inode) for inode, _ in seen]
        del large
    """)
    first, second, third = kernel.value("seen")
    assert first == second and (first[1], third[1]) == (1, 2)
    assert kernel.value("held, is_open(seen[2][0])") == ([False, False, True], False)


def test_every_kind_of_tensor_and_array_makes_the_round_trip(kernel):
    kernel.run("""
        import numpy as np, pandas as pd
        square = torch.arange(12.0).view(3, 4)
        tensors = [
            square.t(), square.bfloat16(), square > 3, torch.tensor(2), torch.empty(0, 3),
            torch.ones(1).expand(5), square.to_sparse(), torch.tensor([1 + 2j]).conj(),
            torch.ones(2, requires_grad=True), nn.Parameter(square, requires_grad=False),
        ]
        arrays = [np.arange(6)[::-2], np.array(["a", "bc"]), np.array([{}, 1]), np.eye(2).T]
        frame = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]})
        back = notebook_launcher(lambda: (tensors, arrays, frame))
        for ours, theirs in zip(tensors, back[0], strict=True):
            torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
            assert (type(ours), ours.requires_grad) == (type(theirs), theirs.requires_grad)
        for ours, theirs in zip(arrays, back[1], strict=True):
            np.testing.assert_array_equal(theirs, ours, strict=True)
    """)
    assert kernel.value("frame.equals(back[2])")


@also_spawned
def test_ranks_see_the_kernel_as_it_is_now(kernel):
    kernel.run("""
        import pathlib, random, numpy as np
        home = os.getcwd()
        pathlib.Path("place/library").mkdir(parents=True, exist_ok=True)
        pathlib.Path("place/library/far.py").write_text("WHERE = 'far'")
        sys.path.append(os.path.abspath("place/library"))
        os.chdir("place")
        os.environ["FLAVOUR"] = "mint"
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(3), random.seed(4), np.random.seed(5), torch.rand(1)

        def look():
            import far
            return (
                os.getcwd(), far.WHERE, os.environ["FLAVOUR"], str(torch.get_default_dtype()),
                torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
                torch.backends.cudnn.benchmark, torch.rand(1).item(), random.random(),
                np.random.rand(),
            )
        there, here = notebook_launcher(look, (), 2, results="all"), look()
        os.chdir(home)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    """)
    assert kernel.value("there") == [kernel.value("here")] * 2


def test_an_edit_to_a_local_module_is_seen_even_within_a_second(kernel):
    kernel.run("""
        import pathlib, py_compile
        def edit(number, nanoseconds):
            pathlib.Path("local.py").write_text(f"def answer(): return {number}")
            os.utime("local.py", ns=(0, 10**18 + nanoseconds))
        edit(1, 100)
        os.utime(py_compile.compile("local.py"), ns=(0, 10**18 + 200))
        import local
        first = notebook_launcher(local.answer)
        edit(2, 300)
    """)
    assert kernel.value("first, notebook_launcher(local.answer)") == (1, 2)


def test_colabs_secret_reaches_the_ranks_once_added_and_is_never_shown(kernel):
    cell = kernel.fail("""
        import types
        from unittest import mock
        secrets = {}
        userdata = types.SimpleNamespace(get=secrets.__getitem__)
        modules = {"google.colab": types.ModuleType("colab"), "google.colab.userdata": userdata}
        def token():
            import huggingface_hub
            return huggingface_hub.get_token()
        sys.modules.update(modules)
        try:
            before = notebook_launcher(lambda: os.environ.get("HF_TOKEN"))
            secrets["HF_TOKEN"] = "hf_" + "secret"
            found = notebook_launcher(token)
            notebook_launcher(lambda: 1 / 0)
        finally:
            for name in modules:
                del sys.modules[name]
    """)
    assert kernel.value("before, found, 'HF_TOKEN' in os.environ") == (None, "hf_secret", False)
    assert "hf_secret" not in str(cell.messages)


def test_no_placeholder_is_left_where_it_would_break_a_model(kernel):
    cell = kernel.run("""
        import functools, threading

        def locked(lock, call, *args):
            with lock:
                return call(*args)

        class Unpicklable(nn.Identity):
            def __getstate__(self):
                raise TypeError("not this one")

        def hooked(model):
            lock = threading.Lock()
            model[0].forward = functools.partial(locked, lock, model[0].forward)
            model[1].register_forward_pre_hook(lambda *_: lock.locked() or None)
            model[1].register_forward_hook(lambda module, args, output: output * 2)
            model.lock = lock
            return model, nn.Sequential(nn.Linear(2, 2), Unpicklable())

        plain = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        mended, partial = notebook_launcher(hooked, (plain,))
        assert torch.equal(mended(torch.ones(2)), plain(torch.ones(2)) * 2)
        assert list(partial.double().state_dict()) == ["0.weight", "0.bias"]
    """)
    assert "Removed the patch of `forward` on a Linear and a hook on a Tanh" in cell.text
    assert "not this one" in kernel.fail("partial(torch.ones(2).double())").error["evalue"]


def test_what_cannot_be_sent_is_named_by_its_path(kernel):
    cell = kernel.fail("""
        import threading, types
        cfg = types.SimpleNamespace(writer=types.SimpleNamespace(_lock=threading.Lock()))
        notebook_launcher(lambda: cfg, (), 2)
    """)
    assert cell.error["ename"] == "TransferError"
    assert "`cfg.writer._lock`" in cell.error["evalue"]
    assert "Create it in the code that the ranks run" in cell.error["evalue"]


def test_a_result_that_cannot_travel_does_not_cost_the_rest(kernel):
    cell = kernel.run("""
        def refuse(): raise OSError("not here")
        class Fussy:
            def __reduce__(self): return refuse, ()
        def mixed():
            return {"model": Net(), "log": open(os.devnull, "w"), "odd": Fussy()}
        result = notebook_launcher(mixed)
    """)
    assert "result['log']" in cell.text and "not here" in cell.text
    assert kernel.value("type(result['model']) is Net")


@also_spawned
def test_files_left_open_are_flushed_and_exit_handlers_run(kernel):
    kernel.run("""
        import atexit, threading
        def careless():
            global kept
            kept = open("kept.txt", "w")
            kept.write("buffered")
            atexit.register(lambda: open("exit.txt", "w").write("handler"))
            threading.Timer(0.3, lambda: open("late.txt", "w").write("thread")).start()
        notebook_launcher(careless)
    """)
    written = [(kernel.cwd / f"{name}.txt").read_text() for name in ("kept", "exit", "late")]
    assert written == ["buffered", "handler", "thread"]


def test_decorated_functions_and_properties_travel(kernel):
    kernel.run("""
        import functools
        @torch.compile(backend=lambda graph, _: lambda *args: [graph(*args)[0] + 100])
        def compiled(x): return x * 2
        @functools.singledispatch
        def describe(value): return "any"
        describe.register(int, lambda value: "int")
        class Lazy:
            @functools.cached_property
            def value(self): return 3
        def use(): return compiled(torch.ones(1)).item(), describe(1), describe(""), Lazy().value
    """)
    assert kernel.value("notebook_launcher(use)") == (102, "int", "any", 3)


def test_a_parametrized_model_and_a_scheduler_make_the_round_trip(kernel):
    cell = kernel.run("""
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(normed.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        def fit(prepare):
            model, *rest = prepare(normed, optimizer, scheduler)
            epoch(model, rest[0], [data[:8]])
            rest[1].step()
            return model
        back = notebook_launcher(lambda: fit(Accelerator().prepare), (), 2)
        fit(lambda *parts: parts)
    """)
    assert cell.stream() == ""
    assert kernel.value("torch.allclose(back.weight, normed.weight)")


def test_a_setting_assigned_to_a_local_module_holds(kernel):
    (kernel.cwd / "own_config.py").write_text("LR = SEED = 1\nclass CFG: size = 1")
    kernel.run("import own_config\nfrom own_config import CFG\nown_config.LR = 2; CFG.size *= 3")
    (kernel.cwd / "own_config.py").write_text("LR = SEED = 10\nclass CFG: size = 1")
    look = "notebook_launcher(lambda: (own_config.LR, own_config.SEED, CFG.size))"
    assert kernel.value(look) == (2, 10, 3)


def test_writes_into_the_kernels_values_are_mentioned_once_unless_they_are_returned(kernel):
    kernel.run("""
        import numpy as np, pandas as pd
        oof, scores, table, folds = np.zeros(4), [], pd.DataFrame({"a": [1.0]}), {"all": [[]]}
        large, beside, returned, given = torch.zeros(1 << 19), np.zeros(1 << 18), [], set()
        class Run: best, device = [], None
        class Cached(torch.utils.data.Dataset): cache = {}
        cached = Cached()
        def train(argument):
            oof[:2] = table["b"] = large[100_000] = beside.sum() + 1
            for each in (scores, returned, Run.best, folds["all"][0]): each.append(rank())
            argument.add(1)
            Run.device = cached.cache[0] = "cpu"
            return returned
    """)
    [note] = kernel.run("notebook_launcher(train, (given,), 2);").text.splitlines()
    assert "copies of `Run`, `folds`, `given`, `large`, `oof`, `scores`, `table`, and" in note
    assert kernel.run("notebook_launcher(train, (given,), 2);").text == ""


def test_a_cells_optimizer_that_the_kernel_has_used_still_runs_torchs_global_hooks(kernel):
    kernel.run("""
        class Idle(torch.optim.Optimizer):
            def step(self): pass
        def hooks_called():
            from torch.optim.optimizer import register_optimizer_step_post_hook
            calls = []
            with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
                Idle([torch.zeros(1)], {}).step()
            return len(calls)
    """)
    assert kernel.value("hooks_called(), notebook_launcher(hooks_called)") == (1, 1)


def test_a_library_that_is_not_used_is_not_loaded(kernel):
    kernel.run("""
        def loaded(model):
            unused = ("accelerate", "lightning", "optuna", "transformers")
            return [name for name in sys.modules if name.rpartition(".")[2] in unused], model
        in_rank, _ = notebook_launcher(loaded, (nn.Linear(1, 1),), 2)
    """)
    assert kernel.value("in_rank") == []
