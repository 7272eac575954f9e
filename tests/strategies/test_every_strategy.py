"""One loop gives the results of one plain process under every strategy."""

from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from nbaccel import DeepSpeedPlugin, ParallelismConfig, notebook_launcher
from nbaccel import FullyShardedDataParallelPlugin as Fsdp
from tests.strategies import loops, support, xla
from tests.strategies.support import assert_ordinary, assert_same_weights


@dataclass
class Way:
    type: str
    ranks: int = 2
    options: dict = field(default_factory=dict)


def fsdp(ranks=2, **options):
    return Way("FSDP", ranks, {"fsdp_plugin": Fsdp(fsdp_version=2, **options)})


def zero(stage, ranks=2, **options):
    # By default, ZeRO-3 leaves weights as small as these whole.
    small = {"zero_optimization": {"stage3_param_persistence_threshold": 20}}
    plugin = DeepSpeedPlugin(small, zero_stage=stage, **options)
    return Way("DEEPSPEED", ranks, {"deepspeed_plugin": plugin})


def mesh(**sizes):
    plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "embedding": "embedding_rowwise"}
    config = ParallelismConfig(tp_plan=plan, **sizes)
    return Way("FSDP", config.total_size, {"parallelism_config": config})


QUICK = {
    "tp-pp": mesh(tp_size=2, pp_size=2),
    "ddp": Way("MULTI_CPU", options={"cpu": True}),
    "fsdp": fsdp(ranks=3),
    "fsdp-offloaded": fsdp(
        cpu_offload=True, reshard_after_forward=False, activation_checkpointing_offload=True
    ),
}
SLOW = {
    "fsdp-alone": fsdp(ranks=1),
    "fsdp-hybrid": fsdp(ranks=4, sharding_strategy="HYBRID_SHARD", shard_size=2),
    "fsdp-unsharded": fsdp(sharding_strategy="NO_SHARD", ignored_modules=r"blocks\.2"),
    "fsdp-compiled": Way("FSDP", 2, {"fsdp_plugin": Fsdp(), "dynamo_backend": "aot_eager"}),
    "tp-three": mesh(tp_size=3),
    "pp-three": mesh(pp_size=3),
    "tp-fsdp": mesh(tp_size=2, dp_shard_size=2),
    "pp-fsdp": mesh(pp_size=2, dp_shard_size=2),
    "zero1": zero(1),
    "zero2": zero(2, ranks=3),
    "zero3": zero(3, ranks=3),
    "zero2-offloaded": zero(2, offload_optimizer_device="cpu"),
    "zero3-offloaded": zero(3, offload_optimizer_device="cpu", offload_param_device="cpu"),
    "xla-one-core": Way("XLA", ranks=1),
    "xla-two-cores": Way("XLA"),
}


@pytest.fixture(scope="module")
def plain():
    return support.plain_training()


@pytest.fixture(scope="module")
def plain_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    loops.Training(cpu=True).run(1).accelerator.save_state(folder)
    return folder


def launch(ways, folders, plain_checkpoint):
    """Each rank's results of `ways`, which have equally many ranks, one after the other."""

    def each_way():
        return {
            name: loops.everything(folders[name], plain_checkpoint, **way.options)
            for name, way in ways.items()
        }

    [ranks] = {way.ranks for way in ways.values()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBACCEL_CPU", "1")
        results = notebook_launcher(each_way, (), ranks, results="all")
    return {name: ([each[name] for each in results], folders[name]) for name in ways}


@pytest.fixture(scope="module")
def finished():
    return {}


@pytest.fixture(
    scope="module",
    params=[*QUICK, *(pytest.param(name, marks=pytest.mark.integration) for name in SLOW)],
)
def run(request, tmp_path_factory, plain_checkpoint, finished):
    name, way = request.param, (QUICK | SLOW)[request.param]
    if way.type == "XLA":
        kernel, folder = request.getfixturevalue("xla_kernel"), tmp_path_factory.mktemp(name)
        ranks = xla.launch(kernel, loops.everything, folder, plain_checkpoint, ranks=way.ranks)
        finished[name] = ranks, folder
    elif name not in finished:
        ways = {name: way}
        if way.type == "DEEPSPEED":  # Each new rank would take seconds to import it.
            ways = {n: w for n, w in SLOW.items() if (w.type, w.ranks) == (way.type, way.ranks)}
        finished |= launch(ways, {n: tmp_path_factory.mktemp(n) for n in ways}, plain_checkpoint)
    ranks, folder = finished[name]
    assert [each["type"] for each in ranks] == [way.type] * way.ranks
    return ranks, folder


def test_accumulating_and_clipping_match_one_process(run, plain):
    model, _, norms = plain
    assert min(norms) < support.MAX_NORM < max(norms)
    for rank in run[0]:
        assert rank["norms"] == pytest.approx(norms, abs=1e-5)
        assert_same_weights(rank["weights"], model)


def test_gathered_predictions_have_each_sample_once(run, plain):
    expected = plain[0](support.dataset(23).tensors[0])
    for rank in run[0]:
        torch.testing.assert_close(rank["predictions"], expected, atol=1e-5, rtol=0)


def test_the_returned_model_is_whole_and_ordinary(run, plain):
    for rank in run[0]:
        assert rank["model"] is rank["unwrapped"]
        assert_ordinary(rank["model"], plain[0])
        assert_same_weights(rank["model"].state_dict(), plain[0])


def test_the_returned_optimizer_trains_the_returned_model(run, plain):
    model, optimizer = run[0][0]["model"], run[0][0]["optimizer"]
    assert type(optimizer) is torch.optim.AdamW
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    assert held == set(map(id, model.parameters()))
    state, expected = optimizer.state_dict(), plain[1].state_dict()
    torch.testing.assert_close(state["state"], expected["state"], atol=1e-5, rtol=0)
    assert state["param_groups"][1]["lr"] == expected["param_groups"][1]["lr"]


def test_the_saved_model_opens_without_nbaccel(run, plain):
    model = support.Net()
    load_model(model, run[1] / "model" / "model.safetensors")
    assert_same_weights(model.state_dict(), plain[0])


def test_a_resumed_run_ends_exactly_where_an_unbroken_one_does(run):
    for rank in run[0]:
        torch.testing.assert_close(rank["resumed"], rank["weights"], atol=0, rtol=0)


def test_checkpoints_move_to_and_from_one_plain_process(run, plain):
    assert_same_weights(run[0][0]["resumed_from_plain"], plain[0])
    assert_same_weights(loops.resume(run[1] / "halfway", cpu=True), plain[0])
    assert_same_weights(loops.resume(run[1] / "meanwhile", cpu=True), plain[0])


def test_a_loop_that_manages_its_own_gradients_matches_one_process(run):
    model = support.build()
    optimizer = support.adam(model)
    batches = list(DataLoader(support.dataset(), support.BATCH))

    def loss(number):
        return cross_entropy(model(batches[number][0]), batches[number][1])

    (loss(0) + loss(1)).backward()
    torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    ((loss(3) + 3 * loss(4)) / 4).backward()
    optimizer.step()
    assert_same_weights(run[0][0]["uneven"], model)


def test_bf16_rounds_but_learns_the_same_and_comes_back_in_fp32(run, plain):
    result = run[0][0]["bf16"]
    assert result["dtype"] is torch.float32
    assert_ordinary(result["model"], plain[0])
    assert 1e-4 < support.error(result["model"], plain[0]) < 0.05
