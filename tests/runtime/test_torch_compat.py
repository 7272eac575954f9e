"""What nbaccel relies on in each private name of torch, and that it uses them in one place."""

import abc
import ast
import copy
import ctypes
import inspect
import multiprocessing
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import nbaccel
from nbaccel import NbaccelError
from nbaccel._runtime import torch_compat as compat

CPU = torch.device("cpu")
PACKAGE = Path(nbaccel.__file__).parent
COMPAT = Path(compat.__file__)


@pytest.fixture
def world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def run_python(code, **variables):
    environment = {**os.environ, **variables, "PYTHONPATH": str(PACKAGE.parent)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0 and b"has no" not in done.stderr, done.stderr.decode()


def sgd(**options):
    return torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=0.1, **options)


def test_a_flattened_mesh_has_the_name_and_one_group(world):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (1, 1, 1), mesh_dim_names=("a", "b", "c"))
    joined = compat.flatten_mesh(mesh["a", "b"], "ab")
    assert joined.mesh_dim_names == ("ab",) and joined.get_group().size() == 1


def test_a_modules_call_can_be_wrapped_outside_its_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _args, output: output + 1)
    inner = compat.inner_call(module)
    compat.set_compiled_call(module, lambda x: 10 * inner(x))
    assert module(1) == compat.inner_call(module)(1) == 20
    compat.set_compiled_call(module, None)
    assert module(1) == 2


def test_fsdp_reduces_kept_gradients_without_another_backward_pass(world):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(2, 1))
    for module in (model[0], model):
        fully_shard(module, mesh=DeviceMesh.from_group(world, "cpu"))
        module.set_force_sum_reduction_for_comms(True)
    weight = model[0].weight
    model.set_requires_gradient_sync(False)
    model(torch.tensor([[2.0, 3.0]])).sum().backward()
    assert weight.grad is None
    model.set_requires_gradient_sync(True)
    compat.finish_fsdp_backward(model)
    assert weight.grad.to_local().tolist() == [[2.0, 3.0]]


def test_groups_are_listed_oldest_first_and_named_by_a_count(world):
    second = dist.new_group()
    assert compat.live_groups() == [world, second]
    assert compat.default_group() is world
    dist.destroy_process_group(second)
    assert compat.groups_named() == int(second.group_name) + 1
    compat.restart_group_names()
    assert dist.distributed_c10d._world.group_count == 0
    dist.distributed_c10d._world.group_count = 7
    assert dist.new_group().group_name == "7"


def test_a_group_shows_its_store_and_a_back_end_that_counts_calls(world):
    compat.store_of(world).set("key", "value")
    assert compat.store_of(world).get("key") == b"value"
    assert CPU in compat.devices_of(world)
    backend = compat.backend_on(world, CPU)
    before = compat.sequence_number(backend)
    dist.all_reduce(torch.ones(1))
    assert (backend.name(), compat.sequence_number(backend)) == ("gloo", before + 1)


def test_debug_mode_has_our_function_wrap_each_back_end_in_a_check(world, monkeypatch):
    checker, given = compat.backend_on(world, CPU), {}

    def make(**arguments):
        given.update(arguments)
        return compat.checked_backend(arguments["wrapped_pg"], checker)

    monkeypatch.setattr(dist.distributed_c10d, "_create_process_group_wrapper", None)
    compat.check_backends_with(make)
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
    finally:
        dist.set_debug_level_from_env()
    assert given.keys() == {"wrapped_pg", "store_prefix", "store", "rank", "world_size", "timeout"}
    assert given["store_prefix"] == group.group_name
    before = compat.sequence_number(checker)
    dist.all_reduce(torch.ones(1), group=group)
    assert compat.sequence_number(checker) > before


def test_raw_calls_ask_our_function_for_the_default_group(world):
    asked = []
    compat.find_default_group_with(lambda: asked.append(True) or world)
    try:
        dist.all_reduce(torch.ones(1))
    finally:
        compat.find_default_group_with(compat.default_group)
    assert asked


def test_the_flight_recorder_counts_the_calls_of_gloo():
    code = """if True:
        import torch, torch.distributed as dist
        from nbaccel._runtime.torch_compat import flight_record
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        [status] = flight_record("fr", entries=False)["pg_status"].values()
        assert int(status["last_enqueued_collective"]) == 1
        assert "last_completed_collective" in status
        [entry] = flight_record("fr", entries=True, only_active=False)["entries"]
        assert entry["profiling_name"] == "gloo:all_reduce"
        dist.destroy_process_group()
    """
    run_python(code, TORCH_FR_BUFFER_SIZE="8")  # which torch reads once


def test_the_methods_that_we_wrap_exist():
    assert all(callable(getattr(dist.ProcessGroup, name)) for name in compat.FLAT_COLLECTIVES)
    assert compat.coalescing_methods() == ["_start_coalescing", "_end_coalescing"]


def test_a_functional_collective_counts_until_it_is_awaited(world):
    before = compat.unawaited_functional_calls()
    calls = torch.ops._c10d_functional
    result = calls.all_reduce(torch.ones(1), "sum", world.group_name)
    assert compat.unawaited_functional_calls() == before + 1
    calls.wait_tensor(result)
    assert compat.unawaited_functional_calls() == before


def test_only_a_backward_pass_has_a_graph_task():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(compat.graph_task_id()))
    (leaf * 2).backward()
    assert compat.graph_task_id() == -1 != seen[0]


def test_the_native_log_level_can_be_set_and_put_back():
    before = compat.set_native_log_level(3)
    assert before != 3
    assert compat.set_native_log_level(before) == 3


def test_ddp_reports_a_step_that_left_a_parameter_out(world):
    model = nn.Linear(2, 2)
    model.unused = nn.Parameter(torch.ones(1))
    ddp = DistributedDataParallel(model)
    compat.check_reducer_finalized(ddp)
    ddp(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="did not receive grad for rank 0"):
        compat.check_reducer_finalized(ddp)


def test_ddp_leaves_ignored_parameters_out_and_orders_buckets_after_a_step(world):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    setattr(model, compat.DDP_IGNORES, ["0.bias"])
    ddp = DistributedDataParallel(model)
    assert not compat.has_rebuilt_buckets(ddp) and not compat.bucket_rebuilder(ddp.reducer)()
    ddp(torch.ones(2)).sum().backward()
    assert compat.bucket_rebuilder(ddp.reducer)()
    compat.set_rebuilt_buckets(ddp, True)
    assert compat.has_rebuilt_buckets(ddp)
    order = [id(p) for bucket in compat.empty_buckets(ddp.reducer) for p in bucket.parameters()]
    assert order == [id(model[1].weight), id(model[0].weight)]


def test_callbacks_can_be_queued_on_each_side_of_ddps_wait(world):
    model, finalized = nn.Linear(2, 2), []
    ddp = DistributedDataParallel(model)

    def look():
        try:
            compat.check_reducer_finalized(ddp)
        except RuntimeError:
            finalized.append(False)
            compat.after_backward(look)
        else:
            finalized.append(True)

    model.bias.register_hook(lambda _: compat.after_backward(look))
    ddp(torch.ones(2)).sum().backward()
    assert finalized == [False, True] and callable(getattr(ddp, compat.DDP_BUFFER_SYNC))


def test_renewing_the_engine_starts_no_thread_and_keeps_a_graph():
    loss = ((weight := torch.ones(2, requires_grad=True)) * 3).sum()
    before = set(psutil.Process().threads())
    compat.renew_autograd_engine()
    assert {each.id for each in psutil.Process().threads()} <= {each.id for each in before}
    loss.backward()
    assert weight.grad.tolist() == [3, 3]


def test_one_class_gives_the_batches_of_every_loader():
    kinds = [type(iter(DataLoader([1], num_workers=count))) for count in (0, 1)]
    assert [kind.__next__ for kind in kinds] == [compat.LoaderIterator.__next__] * 2


def test_ddp_gives_up_its_hooks(world):
    calls = []

    def hook(state, bucket):
        calls.append(state)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    ddp = DistributedDataParallel(nn.Linear(2, 2))
    ddp.register_comm_hook("state", hook)
    assert compat.take_comm_hooks(ddp) == [(hook, "state")]
    assert compat.take_comm_hooks(ddp) == []
    loss = ddp(torch.ones(2)).sum()
    compat.remove_autograd_hooks(ddp)
    loss.backward()
    assert not calls


def test_stacks_show_the_names_that_a_diagnosis_looks_for():
    assert inspect.isfunction(DistributedDataParallel._pre_forward)
    assert getattr(dist.distributed_c10d, compat.GROUP_MAKER).__code__.co_name == compat.GROUP_MAKER
    assert (Path(torch.__file__).parent / "_ops.py").exists()


def test_a_module_keeps_its_members_in_three_tables():
    module = nn.BatchNorm1d(2, affine=False, track_running_stats=False)
    module.first = module.second = nn.ReLU()
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert compat.own_parameters(module) == {"weight": None, "bias": None}
    assert compat.own_buffers(module)["running_mean"] is None
    assert list(compat.own_children(module)) == ["first", "second"]
    assert compat.unsaved_buffers(module) == {"scratch"}
    assert vars(module)[compat.PARAMETERS] is compat.own_parameters(module)
    assert vars(module)[compat.CHILDREN] is compat.own_children(module)
    assert set(compat.MODULE_TABLES) <= vars(module).keys()
    compat.apply_to_tensors(module, torch.Tensor.double)
    assert module.scratch.dtype == torch.float64


def test_a_state_dict_holds_versions_and_extra_state():
    class Extra(nn.BatchNorm1d):
        def get_extra_state(self):
            return "extra"

    state = Extra(2).state_dict()
    assert getattr(state, compat.VERSIONS)[""]["version"] >= 2
    assert state[compat.EXTRA_STATE] == "extra"


def test_only_overrides_and_hooks_count_as_a_loader_of_ones_own():
    class Own(nn.Linear):
        def _load_from_state_dict(self, *args):
            self.was_called = True

    own, hooked = Own(1, 1), nn.Linear(1, 1)
    own.load_state_dict({})
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    modules = nn.Linear(1, 1), nn.BatchNorm2d(1), own, hooked
    assert own.was_called
    assert [compat.has_own_loader(module) for module in modules] == [False, False, True, True]


def test_a_plain_module_can_be_parametrized_again():
    original, plain = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Linear(2, 2)
    plain.__dict__ = dict(vars(original))
    compat.parametrize_again(plain)
    assert torch.equal(plain.weight, original.weight)


def test_compiled_modules_are_told_and_unwrapped():
    module = nn.ReLU()
    wrapped = torch.compile(module, backend="eager")
    assert compat.uncompiled(wrapped) is compat.uncompiled(module) is module
    assert compat.is_compiled(wrapped) and not compat.is_compiled(module)
    assert torch.compiler.disable(len).__globals__["__name__"] == compat.COMPILER_WRAPPERS


def test_a_compiled_call_replaces_the_modules_own_but_is_not_copied():
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _inputs, output: output + 1)
    compat.set_compiled_call(module, lambda x: -compat.call_uncompiled(module, x))
    assert compat.is_compiled(module)
    assert (module(1), copy.deepcopy(module)(1)) == (-2, 2)


def test_the_compiler_traces_through_our_accessors():
    def centred(norm, x):
        return x - compat.own_buffers(norm).get("running_mean")

    compiled = torch.compile(centred, backend="eager", fullgraph=True)
    assert compiled(nn.BatchNorm1d(2), torch.ones(2)).tolist() == [1, 1]


def test_the_compiler_takes_an_assumed_device_without_asking(monkeypatch):
    from torch._dynamo.device_interface import CudaInterface

    monkeypatch.setitem(compat.assumed_devices(), "cuda", 5)
    assert CudaInterface.Worker.current_device() == 5


def test_a_dispatch_mode_sees_operations_on_fake_tensors_and_what_they_write():
    written = []

    class Watch(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            schema = compat.schema(func)
            written.append(schema.is_mutable and schema.arguments[0].alias_info.is_write)
            return func(*args, **(kwargs or {}))

    with compat.FakeTensorMode(allow_non_fake_inputs=True):
        huge = torch.empty(2**40)
        with Watch():
            huge.add(1).add_(1)
    assert (written[0], written.count(True)) == (False, 1)


def test_a_wrapper_subclass_has_a_shape_and_sends_operations_to_its_dispatch():
    class Wrapper(torch.Tensor):
        __torch_function__ = compat.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.ones(1)

    wrapper = compat.wrapper_subclass(
        Wrapper, (2, 3), strides=(1, 2), storage_offset=4, dtype=torch.half, device=CPU
    )
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((2, 3), (1, 2), 4)
    assert type(wrapper.neg()) is torch.Tensor


def test_a_version_counts_writes_unless_it_is_preserved():
    tensor = torch.ones(2)
    before = tensor._version
    tensor.add_(1)
    with compat.preserve_versions((tensor,)):
        tensor.add_(1)
    assert tensor._version == before + 1
    assert compat.is_view(tensor[:1]) and not compat.is_view(tensor)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_come_apart_and_together_exactly():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,))
    assert compat.uncoalesced_indices(sparse).tolist() == [[1, 1]]
    assert compat.uncoalesced_values(sparse).tolist() == [2, 3]
    integers = torch.tensor([1, 2], dtype=torch.int8)
    assert compat.quantized(integers, 0.5, 0).dequantize().tolist() == [0.5, 1]
    by_channel = compat.quantized(integers, torch.tensor([1.0, 2]), torch.tensor([0, 1]), 0)
    assert by_channel.dequantize().tolist() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_storages_are_typed_and_untyped_without_a_warning():
    storage = torch.ones(2).untyped_storage()
    typed = compat.typed(storage, torch.float32)
    assert type(typed) is torch.TypedStorage
    assert compat.untyped(typed) is compat.untyped(storage) is storage


def test_print_options_are_live(monkeypatch):
    monkeypatch.setitem(compat.print_options(), "precision", 1)
    assert repr(torch.tensor([0.123])) == "tensor([0.1])"


@pytest.mark.parametrize("gradient", [1.0, torch.inf])
def test_a_scaler_tells_of_overflow(gradient):
    scaler, optimizer = torch.amp.GradScaler("cpu"), sgd()
    scaler.scale(optimizer.param_groups[0]["params"][0].sum() * gradient).backward()
    scaler.unscale_(optimizer)
    assert any(compat.overflow_by_device(scaler, optimizer).values()) == (gradient != 1)
    assert compat.unscales_by_itself(sgd(fused=True)) and not compat.unscales_by_itself(optimizer)


def test_a_scheduler_shows_its_last_part_and_takes_a_last_rate():
    optimizer = sgd()
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ConstantLR(optimizer)]
    whole = lr_scheduler.SequentialLR(optimizer, parts, [1])
    assert compat.last_scheduler(whole) is compat.last_scheduler(parts[1]) is parts[1]
    compat.set_last_lr(whole, [0.5])
    assert whole.get_last_lr() == [0.5]


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_scheduler_believes_an_optimizer_that_we_watch(has_stepped):
    scheduler = lr_scheduler.ConstantLR(sgd())
    scheduler.optimizer = copy.deepcopy(scheduler.optimizer)
    compat.watch_steps(scheduler.optimizer)
    if has_stepped:
        scheduler.optimizer.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert ["before `optimizer.step()`" in str(w.message) for w in caught] == [True][has_stepped:]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_shows_the_workers_that_it_keeps():
    context = multiprocessing.get_context("fork")
    loader = DataLoader(
        [1], num_workers=1, persistent_workers=True, multiprocessing_context=context
    )
    assert compat.kept_workers(loader) == []
    list(loader)
    [worker] = compat.kept_workers(loader)
    assert worker.is_alive()
    vars(loader)[compat.WORKER_ITERATOR] = None
    list(loader)
    assert compat.kept_workers(loader) != [worker]


def test_importing_and_counting_gpus_start_neither_the_compiler_nor_a_driver():
    code = """if True:
        import sys
        import nbaccel._runtime.flight_recorder
        assert "torch" not in sys.modules
        import torch
        from nbaccel._runtime import torch_compat
        assert "torch._dynamo" not in sys.modules
        assert torch_compat.count_gpus_without_driver() in (-1, torch.cuda.device_count())
        assert not torch.cuda.is_initialized() and not torch_compat.xla_has_started()
        torch.optim.SGD([torch.ones(1)])
        assert torch_compat.LAZY_IMPORTS[0] in sys.modules
    """
    run_python(code)


def test_a_name_that_torch_lacks_is_refused_with_the_version():
    lacking = compat._global("torch._C:_gone")

    class Subclass(lacking):
        pass

    for name, use in (
        ("torch._C._gone", lacking),
        ("torch._C._gone", Subclass),
        ("torch._gone.thing", compat._global("torch._gone:thing")),
        ("SimpleNamespace._schema", lambda: compat.schema(SimpleNamespace())),
        ("SimpleNamespace._is_view", lambda: compat.is_view(SimpleNamespace())),
        ("SimpleNamespace._last_lr", lambda: compat.set_last_lr(SimpleNamespace(), [])),
    ):
        with pytest.raises(
            NbaccelError, match=re.escape(f"`{name}`, which torch {torch.__version__}")
        ):
            use()


def test_what_we_can_do_without_is_said_once(monkeypatch, caplog):
    compat._do_without.cache_clear()
    monkeypatch.delattr(torch._tensor_str, "PRINT_OPTS")
    monkeypatch.delattr(torch.cuda, "_device_count_nvml")
    monkeypatch.delattr(torch.cuda, "_device_count_amdsmi")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: ctypes.pythonapi)
    for _ in range(2):
        assert compat.flight_record("unknown", entries=True) == compat.print_options() == {}
        assert compat.count_gpus_without_driver() == -1
        assert compat.set_native_log_level(3) == 3
    assert len(caplog.messages) == 4
    assert all(f"torch {torch.__version__} has no" in message for message in caplog.messages)


def private_names_of_torch():
    """Those that torch's everyday objects have, and those that `torch_compat` mentions."""
    samples = (
        *(torch, torch.cuda, torch.Tensor, nn.Module(), DistributedDataParallel, DataLoader([])),
        *(dist.distributed_c10d, dist.ProcessGroup, dist.Reducer, torch.amp.GradScaler("cpu")),
        *(scheduler := lr_scheduler.ConstantLR(sgd()), scheduler.optimizer),
    )
    mentioned = re.findall(r"""(?<=[.:"])_[a-zA-Z]\w*""", COMPAT.read_text())
    names = {*mentioned, *(name for sample in samples for name in dir(sample))}
    return {name for name in names - {*dir(abc.ABC)} if re.match("_[a-zA-Z]", name)}  # Python's


def private_uses(source, known):
    """The private names of torch that `source` uses, less those that it defines for itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    paths = [ast.unparse(node) for node in attributes]
    words = [node.attr for node in attributes]
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                paths += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                paths += [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(value=str(text)):
                paths.append(text)
                words.append(text)
    is_private = re.compile(r"(torch|dist|c10d|nn)(\.\w+)*\._[a-zA-Z][\w.]*").fullmatch
    return {*filter(is_private, paths), *(set(words) & known) - own}


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._new_name()",
        "from torch.utils._pytree import tree_map",
        "from torch.nn import _reduction",
        "import torch._inductor",
        "model._forward_hooks",
        "getattr(optimizer, '_step_supports_amp_scaling', False)",
        "sys.modules['torch._dynamo']",
    ],
)
def test_the_check_finds_each_way_to_use_a_private_name(source):
    assert private_uses(source, private_names_of_torch())


def test_no_other_module_uses_a_private_name_of_torch():
    # The first is looked for in stacks, where torch is not imported. The second is torch_xla's.
    known = private_names_of_torch() - {"_pre_forward", "_XLAC"}
    found = {
        str(path.relative_to(PACKAGE)): uses
        for path in PACKAGE.rglob("*.py")
        if path != COMPAT and (uses := private_uses(path.read_text(), known))
    }
    assert not found, "Move these to nbaccel/_runtime/torch_compat.py, with a contract test."
