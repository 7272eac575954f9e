"""Which names go to the ranks, and when."""

import pytest

from tests.support.kernel import wait_until


@pytest.fixture
def kernel(kernel):
    kernel.run("%nbaccel start -n 2")
    return kernel


def test_a_functions_globals_follow_it_now_and_later(kernel):
    kernel.run("RATE = 1\ndef inner(): return RATE\ndef outer(): return inner()")
    kernel.run("%%distributed\ndef in_rank(): return RATE * 10\nheld = [outer]")
    kernel.run("RATE = 2")
    assert kernel.on_ranks("held[0](), in_rank()") == [(2, 20)] * 2
    kernel.run("def inner(): return -1")
    assert kernel.on_ranks("outer()") == [-1, -1]


def test_the_latest_assignment_wins_on_either_side(kernel):
    kernel.run("n = 5")
    kernel.run("%%distributed\nn += 1 + rank()")
    assert kernel.on_ranks("n") == [6, 7]
    kernel.run("n = 5")
    assert kernel.on_ranks("n") == [5, 5]
    kernel.run("n = 7")
    kernel.run("%%distributed\nif rank() == 0:\n    n = 5")
    assert kernel.on_ranks("n") == [5, 7]


def test_what_a_failed_cell_assigned_counts_too(kernel):
    kernel.run("first = second = 'kernel'")
    kernel.fail("%%distributed\nfirst = 'rank'\n1 / 0\nsecond = 'rank'")
    assert kernel.on_ranks("first, second") == [("rank", "kernel")] * 2


def test_each_rank_has_its_own_history(kernel):
    kernel.run("x = 'kernel'")
    kernel.run("%%distributed --ranks 1\nx = 'rank'")
    assert kernel.on_ranks("x") == ["kernel", "rank"]


@pytest.mark.parametrize(
    ("made", "changed", "read"),
    [
        ("class CFG: lr = 1", "CFG.lr = 2", "CFG.lr"),
        ("import types; cfg = types.SimpleNamespace(lr=1)", "cfg.lr = 2", "cfg.lr"),
        ("opts = {'k': 1}", "opts['k'] = 2", "opts['k']"),
        ("opts = {'k': 1, 'j': {'deep': [1]}}", "opts['j']['deep'][0] = 2", "opts['j']['deep'][0]"),
        ("opts = {'a': 0, 'b': 0, 'c': 0}; opts.clear(); opts[0] = 0", "opts[1] = 0", "len(opts)"),
        ("sizes = [1]", "sizes[0] = 2", "sizes[0]"),
        ("t = torch.ones(1)", "t.data.mul_(2)", "t.item()"),
        ("t = torch.ones(10**7)", "t.mul_(2)", "t[-1].item()"),
        ("import numpy; a = numpy.ones(3)", "a[1] = 2", "int(a[1])"),
        ("import pandas; f = pandas.DataFrame({'a': [1]})", "f['a'] *= 2", "int(f.a[0])"),
        (
            "m = nn.Linear(1, 1); nn.init.ones_(m.bias)",
            "nn.init.constant_(m.bias, 2)",
            "m.bias.item()",
        ),
        ("m = nn.Linear(1, 1); nn.init.ones_(m.bias)", "m.bias.data.mul_(2)", "m.bias.item()"),
        ("m = nn.Sequential(nn.Dropout(1))", "m[0].p = 2", "m[0].p"),
        ("m = nn.Sequential(nn.Dropout())", "m.eval()", "2 - m[0].training"),
        ("class C: lr = 1\nc = C()", "C.lr = 2", "c.lr"),
        ("class C:\n def __len__(_): return 1\nc = C()", "C.__len__ = lambda _: 2", "len(c)"),
        ("sets = [TensorDataset(torch.ones(1))]; sets[0].k = 1", "sets[0].k = 2", "sets[0].k"),
        (
            "half, _ = torch.utils.data.random_split(TensorDataset(torch.ones(2)), [1, 1])\n"
            "half.dataset.k = 1",
            "half.dataset.k = 2",
            "half.dataset.k",
        ),
        (
            "import collections; c = collections.Counter(range(30_000))",
            "c[-1] = 1",
            "len(c) - 29_999",
        ),
        (
            "import pandas; f = pandas.DataFrame({'a': [1]}); holder = [f]",
            "f['b'] = 0",
            "holder[0].shape[1] * (holder[0] is f)",
        ),
        ("inner = {'k': 1}; outer = [inner]", "inner['k'] = 2", "outer[0]['k']"),
    ],
)
def test_a_change_in_place_is_seen(kernel, made, changed, read):
    kernel.run(made)
    assert kernel.on_ranks(read) == [1, 1]
    kernel.run(changed)
    assert kernel.on_ranks(read) == [2, 2]


def test_changes_arrive_inside_models_classes_closures_and_large_values(kernel):
    kernel.run("""
        import numpy as np
        m, wide, conv = nn.Embedding(100, 32), nn.Linear(64, 64), nn.Conv2d(1, 1, 3)
        m.act, m.hp, m.scale = torch.relu, {"k": 1}, torch.ones(1)
        class CFG:
            class train: lr = 1
        def f(): return f.k
        f.k = 1
        def make():
            state, count = {"k": 1}, 1
            def put(value):
                nonlocal count
                state["k"] = count = value
            return (lambda: (state["k"], count)), put
        get, put = make()
        large, rows, pair = np.zeros(1 << 21), [[n] for n in range(30_000)], ([1], 0)
        def look():
            return (
                m.weight.sum().item(), wide.weight.sum().item(), conv.stride, m.act.__name__, m.hp,
                m.scale.item(), wide(torch.ones(64)).sum().item(), CFG.train.lr, f(), get(),
                float(large.sum()), rows[-1], pair,
            )
    """)
    before = kernel.value("look()")
    assert kernel.on_ranks("look()") == [before] * 2
    kernel.run("""
        m.weight.data.copy_(torch.ones(100, 32))
        wide.weight.data = torch.ones(64, 64)
        conv.stride, m.act, m.hp["k"], m.scale = (2, 2), torch.tanh, 2, torch.zeros(1)
        NEW_GLOBAL = 7
        wide.forward = lambda x: x * NEW_GLOBAL
        CFG.train.lr = f.k = large[12345] = rows[-1][0] = pair[0][0] = 2
        put(2)
    """)
    after = kernel.value("look()")
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert kernel.on_ranks("look()") == [after] * 2


def test_a_change_is_found_through_the_ranks_own_names(kernel):
    kernel.run("cfg = {'opt': {'lr': 1}}; table = torch.ones(2, 2); net = Net(); HOOK = [1]")
    kernel.run("""%%distributed
inner, row, last = cfg["opt"], table[0], net.layers[2]
nn.init.ones_(last.weight)
hook = nn.modules.module.register_module_forward_hook(lambda *_: HOOK[0])
del hook""")
    kernel.run(
        "cfg['opt']['lr'] = table[0, 0] = HOOK[0] = 2\nnn.init.constant_(net.layers[2].bias, 2)"
    )
    assert kernel.on_ranks("nn.Identity()(0)") == [2, 2]
    assert kernel.on_ranks("inner['lr'], row[0].item(), last.bias.item()") == [(2, 2, 2)] * 2


def test_a_cell_reads_only_what_it_reaches_and_only_if_it_may_have_changed(kernel):
    kernel.run("""
        import threading
        reads = []
        class Counted:
            def __init__(self, name): self.name = name
            def __getstate__(self):
                sys.modules["__main__"].__dict__.get("reads", []).append(self.name)
                return vars(self)
        a, b = Counted("a"), Counted("b")
    """)
    kernel.run("%%distributed\nholder, _ = [a], b")
    for cells, read in ((["pass"], []), (["accelerator;"], []), (["holder;", "a;"], ["a"])):
        kernel.run("reads.clear()")
        for cell in cells:
            kernel.run(f"%%distributed\n{cell}")
        assert kernel.value("reads") == read
    kernel.run("""
        def rename():
            while not os.path.exists("go"): time.sleep(0.01)
            a.name = "changed"
            os.remove("go")
        threading.Thread(target=rename).start()
    """)
    kernel.run("%%distributed\na;")
    (kernel.cwd / "go").touch()
    wait_until(lambda: not (kernel.cwd / "go").exists())
    assert kernel.on_ranks("a.name") == ["changed"] * 2


def test_a_loop_that_runs_cells_itself_sends_each_change(kernel):
    cell = kernel.run(r"""
        fold = [0]
        for fold[0] in range(3):
            get_ipython().run_cell("%%distributed\nprint(fold)")
    """)
    assert cell.text.split() == ["[0]", "[1]", "[2]"]


def test_both_sides_changes_are_merged_at_any_depth(kernel):
    kernel.run("""
        import pandas as pd
        frame, cfg = pd.DataFrame({"a": range(300_000)}), {"opt": {"betas": [1, 1], "lr": 1}}
    """)
    kernel.run("%%distributed\nframe['oof'] = cfg['opt']['betas'][0] = rank()")
    kernel.run("frame['a'] %= 5; frame['w'] = cfg['opt']['betas'][1] = 2; del cfg['opt']['lr']")
    assert kernel.run("%%distributed\nframe, cfg;").text == ""
    assert kernel.on_ranks("frame.max().to_dict(), cfg") == [
        ({"a": 4, "oof": r, "w": 2}, {"opt": {"betas": [r, 2]}}) for r in (0, 1)
    ]


def test_a_prepared_optimizer_and_model_take_the_kernels_settings(kernel):
    kernel.run("model, optimizer, loader = build(6)")
    kernel.run(
        "%%distributed\nmodel, optimizer, loader = accelerator.prepare(model, optimizer, loader)"
    )
    code = "optimizer.param_groups[0]['lr'] = 0.05; nn.init.ones_(model.layers[2].bias)"
    assert kernel.run(code + "; len(loader);").text == ""
    assert (
        kernel.run("%%distributed\nepoch(model, optimizer, loader, accelerator.backward)").text
        == ""
    )
    kernel.run(
        f"%nbaccel pull model\ntrained = model\nmodel, optimizer, loader = build(12)\n{code}"
    )
    kernel.run("epoch(model, optimizer, loader)")
    assert kernel.value("distance(model, trained)") < 1e-5


def test_where_both_sides_changed_one_part_a_note_says_which_holds(kernel):
    kernel.run("st, model, shape, rows = {'step': 0}, Net(), Net(), [1]")
    kernel.run("""%%distributed
st["step"], rows = 50 * rank(), [*rows, 2]
model, shape = accelerator.prepare(model, shape)
nn.init.ones_(model.layers[2].bias);""")
    kernel.run("""
        st["step"] = 7; rows.append(3); shape.layers[2] = nn.Linear(8, 5)
        for layer in model.layers[::2]: nn.init.constant_(layer.bias, 7)
    """)
    look = "st, rows, model.layers[2].bias.item(), model.layers[0].bias[0].item() == 7, "
    look += "shape.layers[2].out_features"
    notes = kernel.run(f"%%distributed\n{look};").text.splitlines()
    assert len(notes) == 4
    [kernels] = [note for note in notes if "and holds" in note]
    assert "rank 1 both changed `st['step']`" in kernels and "%nbaccel pull st" in kernels
    for name in ("model", "rows", "shape"):
        assert any("not applied" in note and f"%nbaccel push {name}" in note for note in notes)
    assert kernel.run(f"%%distributed\n{look};").text == ""
    assert kernel.on_ranks(look) == [({"step": 7}, [1, 2], 1, False, 1)] * 2


def test_a_kernels_cell_is_told_once_that_the_ranks_value_is_later(kernel):
    kernel.run(
        "st, hist, n, same, kept = {'step': 0}, [], 1, 0.1, [1]\ndef last(): return hist[-1:]"
    )
    change = "%%distributed\nimport os\nst['step'] += 50; hist.append(1); n += 1; same = 0.1; kept;"
    kernel.run(change)
    harmless = "def later(): return st\nfor n_ in (same, kept, os): pass"
    assert kernel.run(harmless).text == ""
    note = kernel.run("st['step'] = 0; last();").text
    assert "%nbaccel pull hist st" in note and "%nbaccel push hist st" in note
    assert "will use the kernel's" in kernel.run("n = n * 10").text
    kernel.run(change)
    assert kernel.run("st, hist;").text == ""
    assert kernel.run("%nbaccel pull st\nst;").text == ""
    kernel.run("%%distributed\npass")
    assert kernel.run("st;").text == ""
    kernel.run(change)
    assert "%nbaccel pull st`" in kernel.run("st;").text


def test_a_change_to_a_pulled_copy_is_mentioned_once(kernel):
    kernel.run("%%distributed\nopts, model = {'k': 1}, Net()")
    kernel.run("%nbaccel pull opts model\nopts['k'] = 2; model.eval();")
    [note] = kernel.run("%%distributed\nopts, model;").text.splitlines()
    assert "%nbaccel push opts" in note
    assert kernel.run("opts['k'] = 3").text + kernel.run("%%distributed\nopts;").text == ""
    assert kernel.on_ranks("opts, model.training") == [({"k": 1}, True)] * 2


def test_a_change_that_cannot_be_pickled_is_named(kernel):
    kernel.run("import threading\nopts = {'k': 1}")
    kernel.run("%%distributed\nalias = opts")
    kernel.run("opts.update(k=2, lock=threading.Lock())")
    assert "`opts['lock']`" in kernel.fail("%%distributed\nopts").error["evalue"]
    assert "`opts['lock']` was not sent" in kernel.run("%%distributed\nalias;").text
    assert kernel.on_ranks("opts") == [{"k": 2}] * 2


def test_a_missing_name_is_said_to_live_where_it_does(kernel):
    kernel.run("in_kernel = threshold = 1")
    kernel.run("%%distributed\nweights = 1\nif rank(): second = 2")
    for code, hint in {
        "weights": "lives in the ranks, where a %%distributed cell can use it",
        "notebook_launcher(lambda: weights)": "`%nbaccel pull weights` copies it",
        "second": "`%nbaccel pull second --rank 1` copies it",
        "%nbaccel pull in_kernel": "lives in the kernel, so there is nothing to pull",
        "%nbaccel pull second": "`%nbaccel pull second --rank 1`",
        "%nbaccel push weights": "`weights` lives in the ranks",
        "%%distributed\nwieghts": "Did you mean 'weights'?",
        "%%distributed\ntreshold": "Did you mean 'threshold'?",
        "%%distributed\nsecond": "--rank 1` and then `%nbaccel push second`",
        "%%distributed\neval('in_kernel')": "`%nbaccel push in_kernel` sends it",
    }.items():
        cell = kernel.fail(code)
        said = cell.text + cell.traceback
        assert hint in said and said.count("lives in") + said.count("Did you mean") == 1, code
    assert kernel.fail("nowhere").text == ""


def test_a_change_in_place_keeps_what_the_ranks_added(kernel):
    kernel.run("opts = {'k': 1}; losses = []")
    kernel.run("%%distributed\nalias = opts\nopts['mine'] = rank()\nlosses.append(rank())")
    kernel.run("opts['k'] = 2; another_name = losses")
    assert kernel.on_ranks("alias, losses") == [({"k": 2, "mine": r}, [r]) for r in (0, 1)]


def test_a_large_value_is_not_sent_twice(kernel):
    kernel.run("""
        class Counted:
            times = []
            def __init__(self): self.data = bytes(10**6)
            def __setstate__(self, state):
                os.environ["OPENED"] = os.environ.get("OPENED", "") + "x"
        large, tensor = Counted(), torch.zeros(10**6)
    """)
    addresses = kernel.on_ranks("id(large), tensor.data_ptr()")
    kernel.run("both = [large, tensor]")
    assert kernel.on_ranks("id(large), tensor.data_ptr()") == addresses
    assert kernel.on_ranks("id(both[0]), both[1].data_ptr()") == addresses
    assert kernel.on_ranks("os.environ['OPENED']") == ["x", "x"]


def test_what_the_cell_does_not_need_stays_in_the_kernel(kernel):
    kernel.run("import threading\nf = x = lock = threading.Lock()")
    kernel.run("""%%distributed
for x in range(2):
    y = [lock for lock in [x]]
if rank() == 0:
    f = 1
if rank() == 0:
    print(f)""")
    error = kernel.fail("%%distributed\nlock").error
    assert error["ename"] == "TransferError" and "`lock`" in error["evalue"]


def test_pull_is_not_an_assignment(kernel):
    kernel.run("%%distributed\nmine = [rank()]")
    kernel.run("%nbaccel pull mine")
    assert (kernel.value("mine"), kernel.on_ranks("mine")) == ([0], [[0], [1]])
    kernel.run("mine = None\n%nbaccel pull mine --rank 1")
    assert (kernel.value("mine"), kernel.on_ranks("mine")) == ([1], [[0], [1]])
    kernel.run("%nbaccel push mine")
    assert kernel.on_ranks("mine") == [[1], [1]]
    kernel.run("mine = [9]")
    assert kernel.on_ranks("mine") == [[9], [9]]


def test_push_replaces_the_ranks_copy_on_the_chosen_ranks(kernel):
    kernel.run("t = torch.zeros(1)")
    kernel.run("%%distributed\nt += 1")
    kernel.run("%nbaccel push t --ranks 1")
    assert kernel.on_ranks("t.item()") == [1, 0]


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_parts_stay_shared_when_first_needed_in_different_cells(kernel, order):
    kernel.run("model, optimizer, loader = build(6)")
    for name in (*order, "loader"):
        kernel.run(f"%%distributed\n{name} = accelerator.prepare({name})")
    kernel.run("%%distributed\nepoch(model, optimizer, loader, accelerator.backward)")
    kernel.run("%nbaccel pull model optimizer")
    assert kernel.value("distance(model, in_one_process(12, 1))") < 1e-5
    assert kernel.value("optimizer.param_groups[0]['params'][0] is next(model.parameters())")


def test_a_part_that_a_rank_has_dropped_is_sent_again(kernel):
    kernel.run("part = torch.ones(2)")
    kernel.run("%%distributed\npart = part if rank() else None")
    kernel.run("whole = [part]")
    assert kernel.on_ranks("whole[0].tolist(), whole[0] is part") == [
        ([1, 1], False),
        ([1, 1], True),
    ]


def test_an_optimizer_built_on_a_pulled_model_trains_the_ranks_model(kernel):
    kernel.run("%%distributed\nmodel = accelerator.prepare(Net())")
    kernel.run("%nbaccel pull model\noptimizer = torch.optim.SGD(model.parameters(), lr=1)")
    shared = "optimizer.param_groups[0]['params'][0] is next(model.parameters())"
    assert kernel.on_ranks(shared) == [True, True]


@pytest.mark.parametrize(
    "cells",
    [
        ["model = Net()", "%%distributed\nmodel.train();"],
        ["%nbaccel push model"],
        ["%%distributed\nmodel = Net()"],
        ["%nbaccel pull model", "%nbaccel restart", "%%distributed\nmodel, optimizer;"],
    ],
)
def test_replacing_an_optimizers_model_is_reported_once(kernel, cells):
    kernel.run("model, optimizer, loader = build(6)")
    kernel.run("%%distributed\nmodel, optimizer = accelerator.prepare(model, optimizer)")
    text = "".join(kernel.run(code).text for code in [*cells, "%%distributed\nmodel;"])
    assert text.count("`optimizer` still points at the old one") == 1


def test_an_optimizer_of_a_model_with_no_name_is_not_reported(kernel):
    kernel.run("nets = [Net()]; twin = Net(); optimizer = torch.optim.SGD(nets[0].parameters())")
    assert kernel.run("%%distributed\nnets, twin, optimizer;").text == ""


def test_a_new_optimizer_does_not_bring_the_kernels_stale_weights(kernel):
    kernel.run("model, optimizer, loader = build(6)")
    kernel.run("""%%distributed
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
epoch(model, optimizer, loader, accelerator.backward)""")
    kernel.run("nn.init.ones_(model.layers[0].weight)\nnew = torch.optim.SGD(model.parameters())")
    look = "new.param_groups[0]['params'][0] is next(model.parameters())"
    look += ", distance(model, in_one_process(12, 1)) < 1e-5"
    assert kernel.on_ranks(look) == [(True, True)] * 2


def test_a_pulled_model_that_is_kept_is_not_the_one_that_the_ranks_train(kernel):
    kernel.run("%%distributed\nmodel = nn.Linear(1, 1); nn.init.ones_(model.bias)")
    kernel.run("%nbaccel pull model\nbest = model")
    kernel.run("%%distributed\nnn.init.zeros_(model.bias)")
    assert kernel.on_ranks("best.bias.item(), model.bias.item()") == [(1, 0)] * 2


def test_replacing_both_is_not_reported(kernel):
    prepare = "%%distributed\nmodel, optimizer = accelerator.prepare(model, optimizer)"
    for code in ["model, optimizer, loader = build(6)", prepare] * 2:
        assert kernel.run(code).text == ""


def test_deleting_a_variable_frees_it_on_each_side(kernel):
    kernel.run("import weakref\nt = torch.ones(3)\nwatch = weakref.ref(t)")
    kernel.run("%%distributed\nmine = weakref.ref(t)\ndel t")
    kernel.run("del t")
    assert kernel.value("watch()") is None
    assert kernel.on_ranks("mine()") == [None, None]


def test_changing_a_models_mode_in_the_kernel_keeps_the_ranks_weights(kernel):
    kernel.run("model, optimizer, loader = build(12)")
    kernel.run("%%distributed\nepoch(model, optimizer, loader)")
    kernel.run("model.eval()")
    assert (
        kernel.on_ranks("model.training, distance(model, in_one_process(12, 1))")
        == [(False, 0)] * 2
    )


def test_a_class_of_settings_can_be_pulled_and_is_still_followed(kernel):
    kernel.run("class CFG: lr = best = 1")
    kernel.run("%%distributed\nCFG.best = 5 + rank()")
    kernel.run("%nbaccel pull CFG\nCFG.lr = 2")
    assert kernel.value("CFG.best") == 5
    assert kernel.on_ranks("CFG.lr, CFG.best") == [(2, 5), (2, 6)]


def test_a_model_whose_class_is_the_ranks_can_be_saved_after_a_pull(kernel):
    kernel.run("%%distributed\nclass Theirs(nn.Linear): pass\nmodel = Theirs(1, 1)")
    kernel.run("%nbaccel pull model\ntorch.save(model, 'pulled.pt')")
    assert kernel.value("type(torch.load('pulled.pt', weights_only=False)) is Theirs")


def test_freezing_a_layer_in_the_kernel_freezes_the_one_that_the_ranks_train(kernel):
    kernel.run("model, optimizer, loader = build(6)")
    kernel.run("%%distributed\nprepared, o, rows = accelerator.prepare(model, optimizer, loader)")
    kernel.run("%%distributed\nepoch(prepared, o, rows, accelerator.backward)")
    kernel.run("model.layers[0].requires_grad_(False)")
    look = "distance(model, in_one_process(12, 1)) < 1e-5, prepared.layers[0].bias.requires_grad"
    assert kernel.on_ranks(look) == [(True, False)] * 2
