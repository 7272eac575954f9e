"""FSDP's options, in the spellings of both its versions, and the blocks that they choose."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.fsdp import wrap

from nbaccel import ConfigError
from nbaccel import FullyShardedDataParallelPlugin as Plugin
from nbaccel._config.resolve import resolve
from nbaccel._strategies.fsdp import blocks, plugin
from tests.strategies.support import Block, Net


def options(given=None, **config):
    """For two machines of four ranks."""
    return plugin.options(given, resolve(fsdp_config=config).fsdp_config, 8, 4)


def chosen(model, **arguments):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in blocks.choose(model, options(Plugin(**arguments)).wrapping)]


@pytest.mark.parametrize(
    ("name", "shard_size", "reshard"),
    [
        ("FULL_SHARD", 8, True),
        ("SHARD_GRAD_OP", 8, False),
        ("NO_SHARD", 1, False),
        ("HYBRID_SHARD", 4, True),
        ("_HYBRID_SHARD_ZERO2", 4, False),
    ],
)
def test_the_first_versions_strategies_are_translated(name, shard_size, reshard):
    member, name = torch_fsdp.ShardingStrategy[name], name.lstrip("_")
    for found in (
        options(Plugin(sharding_strategy=member)),
        options(Plugin(fsdp_version=1, reshard_after_forward=name)),
        options(fsdp_sharding_strategy=name),
        options(fsdp_sharding_strategy=member.value),
        options(fsdp_reshard_after_forward=name),
    ):
        assert (found.shard_size, found.reshard) == (shard_size, reshard)


def test_the_plugin_wins_over_the_config_field_by_field():
    config = {"fsdp_reshard_after_forward": "HYBRID_SHARD", "fsdp_offload_params": "true"}
    found = options(Plugin(reshard_after_forward=False), **config)
    assert (found.reshard, found.shard_size, found.offload) == (False, 8, True)
    assert not options(Plugin(cpu_offload=torch_fsdp.CPUOffload(False)), **config).offload
    assert not options(fsdp_reshard_after_forward=False).reshard
    assert options(Plugin(reshard_after_forward="false")).reshard is False


def test_precision_is_given_in_any_of_four_forms():
    half, full = torch.bfloat16, torch.float32
    for policy in (
        {"param_dtype": half, "reduce_dtype": full},
        torch_fsdp.MixedPrecision(half, full),
        torch_fsdp.MixedPrecisionPolicy(half, full),
    ):
        found = options(Plugin(mixed_precision_policy=policy)).precision
        assert torch_fsdp.MixedPrecisionPolicy(**found) == torch_fsdp.MixedPrecisionPolicy(
            half, full
        )
    assert options(Plugin(mixed_precision_policy="bf16")).precision["param_dtype"] is half


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sharding_strategy": "FULL_SHRAD"}, "FULL_SHARD"),
        ({"fsdp_version": 3}, "fsdp_version"),
        ({"mixed_precision_policy": {"dtype": torch.half}}, "param_dtype"),
        ({"shard_size": 3}, "does not divide the 8 ranks"),
        ({"ignored_modules": "("}, "not a valid pattern"),
        ({"auto_wrap_policy": 7}, "policy's name"),
        ({"transformer_cls_names_to_wrap": ["Blok"]}, "has none. Its classes are Block, "),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        chosen(Net(), **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"transformer_cls_names_to_wrap": "Block"},
        {"auto_wrap_policy": wrap.transformer_auto_wrap_policy},
        {"auto_wrap_policy": wrap.ModuleWrapPolicy({Block})},
        {"auto_wrap_policy": "size_based_wrap", "min_num_params": 1000},
        {"auto_wrap_policy": partial(wrap.size_based_auto_wrap_policy, min_num_params=1000)},
        # The embedding is tied to the head, so neither can be gathered without the other.
        {"transformer_cls_names_to_wrap": ["Block", "Embedding"]},
    ],
)
def test_every_policy_finds_the_blocks(arguments):
    assert chosen(Net(), **arguments) == ["blocks.0", "blocks.1", "blocks.2"]


def test_repeated_layers_of_a_sequence_are_blocks():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU(), nn.LayerNorm(2))
    assert chosen(model) == ["0", "2"]
    assert chosen(model, auto_wrap_policy="NO_WRAP") == []


def test_a_layer_that_is_read_but_never_called_is_no_block():
    found = chosen(nn.TransformerEncoderLayer(8, 2, 16), min_num_params=20)
    assert found == ["self_attn", "linear1", "linear2"]
