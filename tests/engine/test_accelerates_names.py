"""Each of Accelerate's public names works as it does there, or says what to use in its place."""

import ast
import copy
import importlib
import inspect
import os
import pickle
import re
from collections import namedtuple
from pathlib import Path

import accelerate
import accelerate.optimizer
import pytest
import torch
import torch.distributed.checkpoint as dcp
from packaging.version import Version
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import nbaccel
from nbaccel import CheckpointError, ConfigError, _absent, utils
from nbaccel._config import resolve
from tests.engine.support import Net, loader_of, mse, on_ranks, sgd

ROOT = Path(accelerate.__file__).parent
ADVICE = re.compile(r"has no '\w+', which is Accelerate's\. \S")
# We follow Accelerate 1.16, which Python 3.10 cannot install. It has dropped these.
IS_OLDER = Version(accelerate.__version__) < Version("1.16")
DROPPED = """
    build_pipeline find_pippy_batch_size generate_device_map pippy_forward prepare_pippy
    is_msamp_available is_pippy_available is_weights_only_available
    MITA_PROFILING_AVAILABLE_PYTORCH_VERSION XPU_PROFILING_AVAILABLE_PYTORCH_VERSION
"""


def public_names(file):
    """What a module defines, and what a package passes on, also where it depends on a library."""
    statements = ast.parse(file.read_text()).body
    statements += [inner for each in statements if isinstance(each, ast.If) for inner in each.body]
    names = set()
    for each in statements:
        if isinstance(each, ast.FunctionDef | ast.ClassDef):
            names.add(each.name)
        elif isinstance(each, ast.ImportFrom) and file.stem == "__init__":
            names.update(alias.asname or alias.name for alias in each.names)
    names -= set(DROPPED.split() if IS_OLDER else ())
    return sorted(name for name in names if not name.startswith("_"))


def path_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(["nbaccel", *parts]).removesuffix(".__init__")


NAMES = {
    path_of(file): public_names(file) for file in [*ROOT.glob("*.py"), *ROOT.glob("utils/*.py")]
}


def test_every_name_can_be_imported_or_says_what_to_use():
    unexplained, count = [], 0
    for path, names in NAMES.items():
        for name in names:
            count += 1
            try:
                exec(f"from {path} import {name}", {})
            except ImportError as error:
                if not ADVICE.search(str(error)):
                    unexplained.append(f"{path}.{name}")
    assert unexplained == []
    assert count > 500


def test_a_refused_name_is_absent_for_code_that_looks_for_it():
    with pytest.raises(AttributeError, match=r"'MegatronEngine'.* Use `ParallelismConfig`"):
        _ = utils.MegatronEngine
    with pytest.raises(ImportError, match="cannot import name 'gathre'"):
        exec("from nbaccel.utils import gathre")
    many = "".join(f"name{number} = 0\n" for number in range(300))
    with pytest.raises(ImportError, match=ADVICE):
        exec(many + "from nbaccel.hooks import ModelHook", {})
    accelerator = nbaccel.Accelerator(cpu=True)
    for owner, name in (utils, "load"), (nbaccel.hooks, "ModelHook"), (accelerator, "ddp_handler"):
        assert not hasattr(owner, name)
        assert name not in dir(owner)
        assert inspect.getmembers(owner)
    for value in accelerator, accelerator.state, nbaccel.state.GradientState():
        assert type(pickle.loads(pickle.dumps(value))) is type(copy.copy(value)) is type(value)
    assert pickle.loads(pickle.dumps(utils.is_peft_available))()


def test_an_error_inside_a_property_is_not_hidden():
    class Mine(nbaccel.Accelerator):
        broken = property(lambda self: self.device.colour)

    with pytest.raises(AttributeError, match="colour"):
        _ = Mine(cpu=True).broken


def test_importing_the_module_named_tqdm_leaves_the_function():
    importlib.import_module("nbaccel.utils.tqdm")
    assert utils.tqdm is nbaccel.tqdm


def test_the_advice_names_only_what_is_missing():
    listed = {name for names in _absent._OF_MODULES.values() for name in names.split()}
    modules = map(importlib.import_module, (path for path in NAMES if NAMES[path]))
    assert listed & {name for module in modules for name in dir(module)} == {"prepare_data_loader"}


def attributes(library):
    was_initialized = library.state.is_initialized()
    accelerator = library.Accelerator(cpu=True, mixed_precision="bf16")
    return was_initialized, library.state.is_initialized(), {
        "accelerator": accelerator,
        "state": accelerator.state,
        "AcceleratorState": library.state.AcceleratorState(),
        "PartialState": library.PartialState(cpu=True),
        "gradient_state": accelerator.gradient_state,
        "GradientState": library.state.GradientState(),
    }  # fmt: skip


def compare_attributes():
    *their_flags, theirs = attributes(accelerate)
    *our_flags, ours = attributes(nbaccel)
    assert our_flags == their_flags == [False, True]
    problems = []
    for label, their in theirs.items():
        for name in (name for name in dir(their) if not name.startswith("_")):
            try:
                value = getattr(ours[label], name)
            except AttributeError as error:
                if not ADVICE.search(str(error)):
                    problems.append(f"{label}.{name} is missing")
                continue
            if name.endswith("_rank") and "parallel" in name:
                continue  # Without a mesh, Accelerate's raise.
            expected = getattr(their, name)
            if isinstance(expected, torch.device):
                value, expected = value.type, expected.type  # Accelerate numbers the CPU.
            if isinstance(expected, int | str | None) and value != expected:
                problems.append(f"{label}.{name} is {value!r}, not {expected!r}")
    return problems


def loop(library):
    """What a script sees of the names that depend on the other ranks."""
    seen, loading = [], library.data_loader
    state = library.state.GradientState()
    accelerator = library.Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
    )
    data = loader_of(19, 2).dataset
    sampler = loading.SeedableRandomSampler(data, data_seed=7)
    model = Net()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    given = optimizer, scheduler, DataLoader(data, 2, sampler=sampler)
    model, *prepared = accelerator.prepare(model, *given)
    kinds = (
        library.optimizer.AcceleratedOptimizer,
        library.scheduler.AcceleratedScheduler,
        loading.DataLoaderShard,
    )
    seen.append([isinstance(value, kind) for value in (*given, *prepared) for kind in kinds])
    for _ in range(3):
        for x, y in prepared[2]:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y))
            flags = state.sync_gradients, state.in_dataloader, state.end_of_dataloader
            seen.append([x, accelerator.step, state.num_steps, *flags])
    for options in {}, {"split_batches": True}, {"num_processes": 1, "process_index": 0}:
        seen.append(list(loading.prepare_data_loader(loader_of(9, 2), **options)))
    torch.manual_seed(accelerator.process_index)
    takes_text = library is nbaccel or not IS_OLDER
    library.utils.synchronize_rng_state("torch" if takes_text else library.utils.RNGType.TORCH)
    seen.append(torch.rand(2))

    class Tracker(library.tracking.GeneralTracker):
        log = library.tracking.on_main_process(lambda self: 1)

    seen.append(Tracker.__new__(Tracker).log() or 0)
    library.utils.save(seen, file := Path(f"{library.__name__}-{accelerator.process_index}.pt"))
    return [*seen, file.exists()]


def test_on_two_ranks_attributes_and_loops_are_accelerates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def both():
        return compare_attributes(), loop(accelerate), loop(nbaccel)

    for problems, theirs, ours in on_ranks(2, both):
        assert problems == []
        assert list(map(repr, ours)) == list(map(repr, theirs))


def test_native_amp_can_be_turned_off():
    accelerator = nbaccel.Accelerator(cpu=True, mixed_precision="bf16")
    accelerator.native_amp = False
    model, x = Net(), torch.ones(4)
    assert not accelerator.native_amp
    assert torch.equal(accelerator.prepare(model)(x), Net()(x))


def test_a_state_with_no_arguments_describes_the_newest_accelerator():
    state = nbaccel.state
    nbaccel.Accelerator(cpu=True, mixed_precision="bf16")
    assert state.AcceleratorState().mixed_precision == "bf16"
    assert state.AcceleratorState().backend is None
    state.AcceleratorState._reset_state(True)
    assert not state.is_initialized()
    assert state.AcceleratorState().mixed_precision == "no"


def test_assigning_the_step_starts_a_window_and_a_checkpoint_keeps_it(tmp_path):
    accelerator = nbaccel.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = Net()
    model, _ = accelerator.prepare(model, sgd(model))

    def batches(count):
        for _ in range(count):
            with accelerator.accumulate(model):
                yield accelerator.step, accelerator.sync_gradients

    assert list(batches(4)) == [(1, False), (2, False), (3, True), (4, False)]
    accelerator.save_state(tmp_path)
    accelerator.step = 30
    assert list(batches(3)) == [(31, False), (32, False), (33, True)]
    with pytest.raises(ConfigError, match="multiple of gradient_accumulation_steps"):
        accelerator.step = 31
    accelerator.load_state(tmp_path)
    assert list(batches(2)) == [(5, False), (6, True)]


def test_checks_and_constants_give_accelerates_answers(tmp_path, monkeypatch):
    (tmp_path / "aim").mkdir()  # A folder of runs, which Python would import.
    monkeypatch.syspath_prepend(tmp_path)
    checks = [name for name in utils.__all__ if re.fullmatch(r"is_\w+_available", name)]
    constants = list(filter(str.isupper, utils.__all__))
    assert len(checks) > 50
    theirs = [bool(getattr(accelerate.utils.imports, name)()) for name in checks]
    theirs += [getattr(accelerate.utils, name) for name in constants]
    ours = [getattr(utils, name)() for name in checks] + [getattr(utils, n) for n in constants]
    names = checks + constants
    assert dict(zip(names, ours, strict=True)) == dict(zip(names, theirs, strict=True))
    for kind in "DistributedType", "PrecisionType":
        values = [{m.name: m.value for m in getattr(u, kind)} for u in (utils, accelerate.utils)]
        assert values[0] == values[1]


Pair = namedtuple("Pair", "first second")
BATCH = {"x": torch.ones(3, 2).half(), "more": Pair(torch.arange(3), [torch.ones(3).bfloat16()])}
CALLS = [
    ("concatenate", [BATCH, BATCH]),
    ("concatenate", [(torch.ones(1, 2),), (torch.zeros(1, 1),)], 1),
    ("concatenate", [["a"]]),
    ("concatenate", [["a"], ["b"]]),
    ("convert_to_fp32", [BATCH, "text", torch.ones(1).double()]),
    ("find_batch_size", BATCH),
    ("find_batch_size", []),
    ("find_batch_size", ["text", torch.ones(1)]),
    ("recursively_apply", torch.add, [BATCH, None], 2),
    ("compare_versions", "numpy", ">=", "1.9"),
    ("compare_versions", "no-such-package", ">=", "1"),
    *(("compare_versions", Version("2.10"), sign, "2.10.0") for sign in ("==", "!=", "<", ">=")),
    *(("is_torch_version", sign, "2.4") for sign in ("<", ">", "about")),
    ("is_compiled_module", Net()),
    ("memory.should_reduce_batch_size", RuntimeError("CUDA out of memory.")),
    ("memory.should_reduce_batch_size", RuntimeError("shapes differ")),
    ("memory.clear_device_cache", True),
    ("PrecisionType.list",),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_a_helper_gives_accelerates_result_or_error(call):
    path, *args = call
    theirs, ours = (eval(f"module.{path}", {"module": each}) for each in (accelerate.utils, utils))
    try:
        expected = theirs(*args)
    except Exception as error:
        with pytest.raises(type(error)):
            ours(*args)
    else:
        assert repr(ours(*args)) == repr(expected)


def test_a_compiled_model_and_a_spread_one_are_recognised():
    model = Net()
    assert utils.is_compiled_module(torch.compile(model, backend="eager"))
    accelerator = nbaccel.Accelerator(cpu=True)
    assert not accelerator.verify_device_map(model)
    nbaccel.dispatch_model(model, {"body": "cpu", "head": "cpu"})
    assert accelerator.verify_device_map(torch.nn.Sequential(model))


@pytest.mark.parametrize("module", [accelerate.utils, utils])
def test_the_environment_is_put_back_after_an_error(module, monkeypatch):
    monkeypatch.setenv("KEPT", "old")
    before = dict(os.environ)
    with pytest.raises(KeyError), module.patch_environment(kept=1, added=True):
        assert dict(os.environ) == {**before, "KEPT": "1", "ADDED": "True"}
        with module.clear_environment():
            os.environ["INSIDE"] = "1"
            os.environ["KEPT"]
    assert dict(os.environ) == before


@pytest.mark.parametrize("module", [nbaccel.logging] + [accelerate.logging] * (not IS_OLDER))
def test_the_verbosity_can_be_set(module):
    module.set_verbosity_error()
    assert module.get_verbosity() == 40
    module.set_verbosity("notset")


def test_a_basic_config_is_read_and_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="fp17"):
        utils.write_basic_config("fp17")
    assert utils.write_basic_config("BF16").is_file()
    assert utils.write_basic_config("fp16") is False
    assert resolve.resolve().mixed_precision == "bf16"


def test_what_cannot_be_built_or_divided_is_refused():
    with pytest.raises(TypeError, match=r"accelerator\.prepare"):
        nbaccel.optimizer.AcceleratedOptimizer(sgd(Net()))
    with pytest.raises(ConfigError, match=r"rank 0 of 1.*DistributedSampler"):
        nbaccel.data_loader.prepare_data_loader(loader_of(4, 2), num_processes=2, process_index=1)


def test_weights_in_accelerates_sharded_layout_are_merged(tmp_path):
    shards = tmp_path / "checkpoint" / "pytorch_model_fsdp_0"
    dcp.save({"model": Net().state_dict()}, checkpoint_id=shards, no_dist=True)
    with pytest.raises(CheckpointError, match=r"Did you mean .*pytorch_model_fsdp_0"):
        utils.merge_fsdp_weights(shards.parent, tmp_path / "ours")
    with pytest.raises(ConfigError, match="would delete the result"):
        utils.merge_fsdp_weights(shards, shards / "ours", remove_checkpoint_dir=True)
    utils.merge_fsdp_weights(shards, tmp_path / "ours", remove_checkpoint_dir=True)
    torch.testing.assert_close(load_file(tmp_path / "ours/model.safetensors"), Net().state_dict())
    assert list(shards.parent.iterdir()) == []


def test_the_weights_of_a_sharded_checkpoint_are_merged(tmp_path):
    folder = tmp_path / "checkpoint"

    def save_and_merge():
        plugin = nbaccel.FullyShardedDataParallelPlugin()
        accelerator = nbaccel.Accelerator(cpu=True, fsdp_plugin=plugin)
        models = accelerator.prepare(Net(1), Net(2))
        accelerator.save_state(folder)
        utils.merge_fsdp_weights(folder / "pytorch_model_fsdp_1", tmp_path, False)
        is_sharded = models[1].head.weight.to_local().shape != models[1].head.weight.shape
        state = nbaccel.state.AcceleratorState()
        assert accelerator.is_fsdp2 and state.fsdp_plugin is accelerator.state.fsdp_plugin
        return is_sharded, torch.load(tmp_path / "pytorch_model.bin")

    sharded, merged = zip(*on_ranks(2, save_and_merge), strict=True)
    assert any(sharded)
    torch.testing.assert_close(list(merged), [Net(2).state_dict()] * 2)
    with pytest.raises(CheckpointError, match="several models"):
        utils.merge_fsdp_weights(folder, tmp_path)
    with pytest.raises(ConfigError, match="cannot delete one model"):
        utils.merge_fsdp_weights(folder / "pytorch_model_fsdp_0", tmp_path, True, True)
    utils.merge_fsdp_weights(folder / "pytorch_model_fsdp_0", tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), Net(1).state_dict())
