import copy
import json
import logging
import os
import pickle
import subprocess
import sys
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbaccel.utils
from nbaccel import Accelerator, ConfigError, DistributedType, PartialState, RankError, set_seed
from nbaccel._rendezvous.network import serve
from nbaccel.logging import get_logger
from nbaccel.utils import (
    AutocastKwargs,
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    ProfileKwargs,
    find_executable_batch_size,
    gather_object,
    synchronize_rng_states,
)
from tests.engine.support import (
    Net,
    any_ranks,
    assert_all_close,
    loader_of,
    mse,
    on_ranks,
    plain_training,
    sgd,
    weights,
)


@any_ranks
def test_one_built_here_arrives_as_the_ranks_own(ranks):
    accelerator, state = Accelerator(mixed_precision="bf16", cpu=True), PartialState(cpu=True)
    only_last = accelerator.on_last_process(lambda: "last")

    def run():
        assert not dist.is_initialized()
        assert accelerator.mixed_precision == accelerator.state.mixed_precision == "bf16"
        kind = DistributedType.MULTI_CPU if ranks > 1 else DistributedType.NO
        for each in accelerator, state, accelerator.state:
            assert (each.num_processes, each.distributed_type) == (ranks, kind)
            assert each.is_main_process == each.is_local_main_process == (each.process_index == 0)
            assert (each.device, each.use_distributed) == (torch.device("cpu"), ranks > 1)
        return accelerator.process_index, state.local_process_index, only_last()

    expected = [(rank, rank, "last" if rank == ranks - 1 else None) for rank in range(ranks)]
    assert on_ranks(ranks, run) == expected


def test_each_accelerator_has_its_own_settings(monkeypatch):
    monkeypatch.setenv("NBACCEL_MIXED_PRECISION", "bf16")
    first, second = Accelerator(), Accelerator(mixed_precision="fp16")
    assert (first.mixed_precision, second.mixed_precision) == ("bf16", "fp16")
    assert (first.scaler, second.scaler.get_scale()) == (None, 65536)
    assert copy.deepcopy({"kept": first})["kept"] is first
    data = pickle.dumps(first)
    monkeypatch.delenv("NBACCEL_MIXED_PRECISION")
    assert pickle.loads(data).mixed_precision == "no"


def test_raw_collectives_find_a_group_with_the_handlers_timeout():
    def run():
        Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=77))])
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        return total.item(), dist.group.WORLD._get_backend(total.device).options._timeout.seconds

    assert on_ranks(2, run) == [(3, 77)] * 2


def test_a_group_that_the_user_made_is_used():
    def run():
        dist.init_process_group("gloo")
        group = dist.group.WORLD
        return Accelerator().reduce(1).item(), dist.group.WORLD is group

    assert on_ranks(2, run) == [(2, True)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"megatron_lm_plugin": object()}, "megatron_lm_plugin"),
        ({"mixed_precision": "fp12"}, "fp12"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"even_batches": False}, "DataLoaderConfiguration"),
        ({"rng_types": ["dice"]}, "dice"),
        ({"log_with": "aim"}, "aim"),
        ({"kwargs_handlers": [object()]}, "builtins.object"),
        ({"kwargs_handlers": [AutocastKwargs(), AutocastKwargs()]}, "more than one"),
        ({"dataloader_config": {"even_batches": False}}, "DataLoaderConfiguration"),
        ({"dataloader_config": DataLoaderConfiguration(data_seed=1)}, "use_seedable_sampler"),
        ({"fsdp_plugin": object(), "deepspeed_plugin": object()}, "not both"),
        (
            {"gradient_accumulation_plugin": GradientAccumulationPlugin(adjust_scheduler=False)},
            "adjust_scheduler",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        Accelerator(**options)


def test_a_misspelt_argument_gets_a_hint():
    with pytest.raises(TypeError, match="Did you mean 'mixed_precision'"):
        Accelerator(mixed_precison="bf16")


def test_code_for_some_ranks(tmp_path):
    def run():
        accelerator = Accelerator()
        for name in ("main_process_first", "local_main_process_first"):
            with getattr(accelerator, name)():
                if accelerator.is_main_process:
                    (tmp_path / name).touch()
                assert (tmp_path / name).exists()
        triggers = [accelerator.check_trigger()]
        if accelerator.is_last_process:
            accelerator.set_trigger()
        assert [*triggers, accelerator.check_trigger(), accelerator.check_trigger()] == [0, 1, 0]
        decorators = (
            accelerator.on_main_process,
            accelerator.on_local_main_process,
            accelerator.on_process(process_index=1),
            accelerator.on_local_process(local_process_index=2),
        )
        return [decorate(lambda word: word)("ran") for decorate in decorators]

    assert on_ranks(3, run) == [
        ["ran", "ran", None, None],
        [None, None, "ran", None],
        [None, None, None, "ran"],
    ]


def test_print_and_the_logger_speak_on_rank_0_unless_told(tmp_path):
    def run():
        accelerator, logger = Accelerator(), get_logger("job", log_level="info")
        rank = accelerator.process_index
        with open(tmp_path / "printed", "a") as file:
            accelerator.print(rank, file=file)
        logger.logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
        handler.setFormatter(logging.Formatter("%(funcName)s %(message)s"))
        logger.debug("hidden")
        logger.info("main %d", rank)
        for _ in range(2):
            logger.warning_once("once")
        logger.info("turn %d", rank, main_process_only=False, in_order=True)

    on_ranks(3, run)
    assert (tmp_path / "printed").read_text() == "0\n"
    lines = ["main 0", "once", "turn 0", "turn 1", "turn 2"]
    assert (tmp_path / "log").read_text().splitlines() == [f"run {line}" for line in lines]


def test_seeds_and_shared_generators():
    def draws():
        return torch.rand(()).item(), np.random.rand()

    def run():
        set_seed(3, device_specific=True)
        own = draws()
        generator = torch.Generator().manual_seed(PartialState().process_index)
        synchronize_rng_states(["torch", "numpy", "generator"], generator)
        shared = *draws(), torch.rand((), generator=generator).item()
        set_seed(3, device_specific=True)
        loader = Accelerator(rng_types=["torch"]).prepare(loader_of(4, 1))
        return own, shared, [torch.rand(()).item() for _ in loader]

    first, second = on_ranks(2, run)
    set_seed(4)
    assert first[0] != second[0] == draws()
    assert first[1:] == second[1:]


def test_free_memory_lets_go_of_what_was_prepared():
    accelerator, model = Accelerator(mixed_precision="bf16"), Net()
    model, optimizer = accelerator.prepare(model, sgd(model))
    weight = weakref.ref(model.head.weight)
    model, optimizer = accelerator.free_memory(model, optimizer)
    assert (model, optimizer, weight()) == (None, None, None)


def test_profile_writes_a_trace_for_each_rank(tmp_path):
    def run():
        handler = ProfileKwargs(activities=["cpu"], output_trace_dir=tmp_path / "traces")
        with Accelerator(kwargs_handlers=[handler]).profile() as profile:
            nn.Linear(2, 2)(torch.ones(2))
        assert "aten::linear" in profile.key_averages().table()

    on_ranks(2, run)
    for rank in (0, 1):
        assert json.loads((tmp_path / f"traces/profile_{rank}.json").read_text())["traceEvents"]


def shrinking_job(ranks, prepare_inside):
    accelerator, tried = Accelerator(), []
    outside = accelerator.prepare(Net())

    @find_executable_batch_size(starting_batch_size=12 // ranks + 2)
    def train(batch_size, epochs):
        tried.append(batch_size)
        model = accelerator.prepare(Net()) if prepare_inside else outside
        optimizer, loader = accelerator.prepare(sgd(model), loader_of(48, batch_size))
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                loss = mse(model(x), y)
                if batch_size > 12 // ranks and accelerator.is_last_process:
                    torch.empty(2**60, dtype=torch.uint8)
                accelerator.backward(loss)
                optimizer.step()
        return weights(model)

    result = train(2)
    assert gather_object([tried[-1]]) == [12 // ranks] * ranks
    return result


@pytest.mark.parametrize(("ranks", "prepare_inside"), [(1, True), (2, False), (3, True)])
def test_all_ranks_shrink_when_one_runs_out_of_memory(ranks, prepare_inside):
    assert_all_close(on_ranks(ranks, shrinking_job, ranks, prepare_inside), plain_training(48, 12))


def test_shrinking_stops_at_other_errors_and_at_zero():
    def fail(batch_size, error):
        if PartialState().is_last_process:
            raise error

    with pytest.raises(RankError, match=r"(?s)rank 1.*a bug"):
        on_ranks(2, find_executable_batch_size(fail), RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="No executable batch size"):
        find_executable_batch_size(fail, 2)(torch.OutOfMemoryError())
    with pytest.raises(TypeError, match="first argument"):
        find_executable_batch_size(fail)(4, MemoryError())


def test_loader_settings_can_be_read_from_the_accelerator():
    config = nbaccel.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = Accelerator(dataloader_config=config)
    assert (accelerator.use_seedable_sampler, accelerator.non_blocking) == (True, False)


def test_every_name_of_utils_exists():
    assert all(hasattr(nbaccel.utils, name) for name in nbaccel.utils.__all__)


SCRIPT = """
import sys
import torch
from nbaccel import Accelerator
import nbaccel.utils

Accelerator()
heavy = "IPython", "torch._dynamo", "safetensors", "nbaccel._checkpoint", "nbaccel._driver"
heavy += "yaml", "psutil"
assert not [name for name in heavy if name in sys.modules]

from tests.engine.test_accelerator import shrinking_job
torch.save(shrinking_job(2, False), f"{sys.argv[1]}/{Accelerator().process_index}")
"""


def test_a_script_needs_only_torchruns_variables_and_imports_little(tmp_path, pytestconfig):
    # torchrun's own store would listen on every interface.
    store = serve("127.0.0.1", 0)
    shared = {
        **os.environ,
        "PYTHONPATH": str(pytestconfig.rootpath),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    processes = [subprocess.Popen(command, env={**shared, "RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = [torch.load(tmp_path / str(rank)) for rank in (0, 1)]
    assert_all_close(results, plain_training(48, 12))
