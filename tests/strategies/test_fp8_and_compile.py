"""fp8 and compilation change how a model computes, and nothing that is saved or returned."""

import sys

import pytest
import torch
from safetensors import safe_open
from torch import nn

from nbaccel import Accelerator, ConfigError, notebook_launcher
from nbaccel import FullyShardedDataParallelPlugin as Fsdp
from nbaccel.utils import AORecipeKwargs, TorchDynamoPlugin
from tests.strategies import loops, support
from tests.strategies.support import assert_ordinary, assert_same_weights, plain_training

EMULATED = {
    "cpu": True,
    "mixed_precision": "fp8",
    "kwargs_handlers": [AORecipeKwargs(emulate=True)],
}


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))


def test_fp8_is_refused_at_once_where_it_cannot_run(monkeypatch):
    with pytest.raises(ConfigError, match=r"cannot run on this device \(cpu\)"):
        Accelerator(cpu=True, mixed_precision="fp8")
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ConfigError, match=r'pip install "nbaccel\[torchao\]"'):
        Accelerator(**EMULATED)


def test_fp8_computes_what_torchao_does_in_all_but_the_first_and_last_layers():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    x, expected = torch.randn(16, 16), stack()
    convert_to_float8_training(
        expected,
        module_filter_fn=lambda _, name: name in "12",
        config=Float8LinearConfig(emulate=True),
    )
    with torch.autocast("cpu", torch.bfloat16):
        wanted, in_bf16 = expected(x).float(), stack()(x).float()
    model = Accelerator(**EMULATED).prepare(stack())
    output = model(x)
    assert torch.equal(output, wanted) and not torch.equal(wanted, in_bf16)
    output.sum().backward()
    wanted.sum().backward()
    assert torch.equal(model[1].weight.grad, expected[1].weight.grad)


def test_fp8_warns_when_it_finds_no_layer():
    with pytest.warns(UserWarning, match="No layer of this Linear runs in fp8"):
        Accelerator(**EMULATED).prepare(nn.Linear(16, 16))


@pytest.mark.integration
@pytest.mark.parametrize("options", [{}, {"fsdp_plugin": Fsdp()}], ids=["ddp", "fsdp"])
def test_a_model_trained_in_fp8_comes_back_ordinary(options):
    model = notebook_launcher(lambda: loops.Training(**EMULATED, **options).run().model, (), 2)
    expected = plain_training()[0]
    assert_ordinary(model, expected)
    assert 1e-3 < support.error(model, expected) < 0.2


@pytest.mark.gpu
def test_fp8_trains_on_a_gpu_that_has_it():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 units")
    model = notebook_launcher(lambda: loops.Training(mixed_precision="fp8").run().model, (), 1)
    assert 1e-3 < support.error(model, plain_training()[0]) < 0.2


@pytest.mark.parametrize(("regional", "layers"), [(False, 4), (True, 1)])
def test_the_whole_model_is_compiled_or_one_block_for_all(regional, layers):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    plugin = TorchDynamoPlugin(backend, use_regional_compilation=regional)
    model, x = Accelerator(cpu=True, dynamo_plugin=plugin).prepare(stack()), torch.randn(2, 16)
    assert torch.equal(model(x.requires_grad_()), stack()(x))
    assert [graph.code.count("linear(") for graph in graphs] == [layers]


def test_many_compiled_models_are_all_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    count = torch._dynamo.config.recompile_limit + 2
    for number in range(count):
        kind = type(f"Net{number}", (nn.Linear,), {})
        accelerator = Accelerator(cpu=True, dynamo_plugin=TorchDynamoPlugin(backend))
        accelerator.prepare(kind(2, 2))(torch.ones(2))
    assert len(graphs) == count


def test_a_compiled_model_trains_and_is_saved_under_its_own_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("NBACCEL_DYNAMO_CONFIG", '{"dynamo_backend": "AOT_EAGER"}')

    def train():
        training = loops.Training(cpu=True).run()
        training.accelerator.save_model(training.model, tmp_path)
        return training.model, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    model, graphs = notebook_launcher(train, num_processes=2)
    expected = plain_training()[0]
    assert graphs > 0
    assert_ordinary(model, expected)
    assert_same_weights(model.state_dict(), expected)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert set(file.keys()) == set(expected.state_dict()) - {"head.weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamo_backend": "inducter"}, "inductor"),
        ({"dynamo_backend": "nothing_like_it"}, "Choose from"),
        ({"dynamo_plugin": TorchDynamoPlugin("eager", mode="fast")}, "reduce-overhead"),
    ],
)
def test_a_mistake_in_compiling_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        Accelerator(cpu=True, **options).prepare(stack())
