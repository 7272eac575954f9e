"""What is decided before any rank works: shapes, settings, plans, stages and estimates."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbaccel import (
    Accelerator,
    ConfigError,
    DeepSpeedPlugin,
    ParallelismConfig,
    estimate_memory,
    init_empty_weights,
)
from nbaccel._bigmodel.weights import list_weights
from nbaccel._cli import flags
from nbaccel._cli.launch import launch
from nbaccel._config import files, resolve
from nbaccel._config.mesh_shape import MeshShape
from nbaccel._strategies.mesh import context, plans
from nbaccel._strategies.mesh.pipeline import microbatches
from nbaccel._strategies.mesh.stages import Split
from nbaccel.utils import MegatronLMPlugin
from tests.mesh.support import PLAN, Plain, build


@given(st.tuples(*[st.integers(1, 3)] * 5), st.sampled_from(MeshShape._fields))
def test_ranks_lie_as_in_a_reshaped_range(sizes, name):
    shape, axis = MeshShape(*sizes), MeshShape._fields.index(name)
    grid = torch.arange(torch.Size(sizes).numel()).view(sizes)
    assert shape.lines(name) == grid.movedim(axis, -1).reshape(-1, sizes[axis]).tolist()
    assert all(grid[shape.place_of(rank)] == rank for rank in range(grid.numel()))


def test_a_product_that_is_not_the_number_of_ranks_gets_sizes_that_are():
    with pytest.raises(
        ConfigError, match=r"num_processes=2, or use \(dp_shard_size=3, tp_size=2\)"
    ):
        MeshShape(tp=2).fitted(6)
    with pytest.raises(ConfigError, match=r"has 4 place\(s\), and 1 rank"):
        Accelerator(parallelism_config=ParallelismConfig(tp_size=2, pp_size=2))
    assert MeshShape(dp_shard=-1, tp=2).fitted(6) == MeshShape(dp_shard=3, tp=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ParallelismConfig(tp_size=0), "tp_size"),
        (lambda: ParallelismConfig(pp_size=1.5), "pp_size"),
        (lambda: ParallelismConfig(sp_size=2), "Use cp_size"),
        (lambda: ParallelismConfig(pp_split_points="blocks.1"), "takes a list"),
        (lambda: MegatronLMPlugin(2, sequence_parallelism=True), "sequence_parallelism"),
        (lambda: MegatronLMPlugin(pp_degree=0), "pp_degree"),
        (
            lambda: Accelerator(
                parallelism_config=ParallelismConfig(tp_size=2), deepspeed_plugin=DeepSpeedPlugin()
            ),
            "cannot be combined with the strategy 'deepspeed'",
        ),
    ],
)
def test_a_bad_option_is_refused_by_name(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "distributed_type: FSDP\nparallelism_config: {parallelism_config_dp_shard_size: 2, "
            "parallelism_config_cp_size: 2, parallelism_config_cp_comm_strategy: alltoall}",
            MeshShape(dp_shard=2, cp=2),
        ),
        ("distributed_type: FSDP\nparallelism_config: {dp_shard_size: 2}", MeshShape()),
        (
            "distributed_type: MEGATRON_LM\nmegatron_lm_config: {megatron_lm_pp_degree: 2, "
            "megatron_lm_recompute_activations: false}",
            MeshShape(pp=2, dp_replicate=-1),
        ),
    ],
)
def test_accelerates_files_give_a_mesh_that_can_be_saved_again(tmp_path, text, expected):
    (file := tmp_path / "config.yaml").write_text(text)
    assert MeshShape.asked((settings := resolve.stored(file)).parallelism_config) == expected
    assert resolve.stored(files.save(settings, file)) == settings


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--use-parallelism-config --parallelism-config-tp-size 2", MeshShape(tp=2)),
        ("--use-megatron-lm --megatron-lm-pp-degree 3", MeshShape(pp=3, dp_replicate=-1)),
    ],
)
def test_accelerates_flags_give_a_mesh(words, expected):
    given = launch.make_context("launch", [*words.split(), "train.py"]).params
    assert MeshShape.asked(flags.explain(given).settings.parallelism_config) == expected


def test_the_rank_properties_and_the_context_work_without_a_mesh():
    accelerator, tokens = Accelerator(), torch.ones(2, 3)
    with accelerator.maybe_context_parallel([tokens], [1]):
        assert tokens.shape == (2, 3)
    assert accelerator.torch_device_mesh is accelerator.parallelism_config is None
    assert accelerator.tensor_parallel_rank == accelerator.data_parallel_rank == 0
    with pytest.raises(ConfigError, match="must return a mean"):
        accelerator.forward_backward(torch.nn.Linear(3, 1), tokens, None, lambda y, _: y)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "declares no plan"),
        ({"blocks.up": "colwise"}, "matches no module"),
        ({"blocks.*.up": "diagonal"}, "style 'diagonal', of blocks.0.up"),
        ({"norm": "colwise"}, "norm is a LayerNorm"),
        ({"words": "embedding_colwise", "head": "colwise_gather_output"}, "are tied"),
    ],
)
def test_a_bad_plan_is_refused(plan, message):
    with pytest.raises(ConfigError, match=message):
        plans.choose(Plain(), plan, 2)


def test_a_tied_embedding_follows_its_head():
    assert plans.choose(model := Plain(), PLAN, 2)[model.words] == "embedding_rowwise"


@pytest.mark.integration
def test_heads_that_do_not_divide_get_sizes_that_would():
    model = build("llama")
    with pytest.raises(ConfigError, match=r"num_key_value_heads=2\). tp_size can be 1 or 2"):
        plans.choose(model, None, 4)
    with pytest.raises(ConfigError, match="cp_size can be 1 or 2"):
        context.check(model, 4, plans.choose(model, None, 2), 2)


def test_stages_are_as_even_as_the_blocks_allow_or_where_the_user_says():
    def stages(count, points=None):
        split = Split(model := Plain(), (), count, points, ())
        of = {weight.name: split.stages_of(weight) for weight in list_weights(model)}
        names = "words", "places", "blocks.0.up", "blocks.1.up", "blocks.2.up", "norm"
        return [of[f"{name}.weight"] for name in names]

    assert stages(2) == [(0, 1), (0,), (0,), (0,), (1,), (0, 1)]
    assert stages(2, ["blocks.1"]) == [(0, 1), (0,), (0,), (1,), (1,), (0, 1)]
    assert stages(3) == [(0, 2), (0,), (0,), (1,), (2,), (0, 1, 2)]
    with pytest.raises(ConfigError, match="pp_size can be at most 3"):
        stages(4)
    with pytest.raises(ConfigError, match=r"The blocks are blocks\.0, blocks\.1, blocks\.2"):
        stages(3, ["blocks.2", "blocks.1"])


def test_only_tensors_with_the_batchs_rows_are_cut():
    parts = microbatches({"x": torch.arange(5), "mask": torch.ones(1, 5), "flag": True}, 5, 2)
    assert [part["x"].tolist() for part in parts] == [[0, 1, 2], [3, 4]]
    assert all(part["mask"].shape == (1, 5) and part["flag"] for part in parts)


def test_the_estimate_suggests_the_simplest_mesh_that_fits():
    with init_empty_weights():
        model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(4)))
    model._tp_plan = {"*": "colwise_gather_output"}

    def suggested(memory, **options):
        estimate = estimate_memory(model, num_devices=4, device_memory=memory, **options)
        return estimate.mesh("full", "fp32")

    # 16 MB of weights, as much of gradients, twice that of moments, and Adam's scratch space.
    assert suggested("81MB").sizes == {"dp_replicate_size": 4}
    assert suggested("79MB").sizes == {"dp_shard_size": 4}
    assert (suggested("21MB").sizes, suggested("21MB").peak) == ({"tp_size": 4}, 20_000_000)
    assert not suggested("19MB").fits
    assert suggested("1GB", parallelism_config=ParallelismConfig(pp_size=4)).peak == 20_000_000
