import sys

import psutil
import pytest
import torch
from torch import nn

from nbaccel import (
    Accelerator,
    CheckpointError,
    ConfigError,
    FullyShardedDataParallelPlugin,
    estimate_memory,
    load_checkpoint_and_dispatch,
)
from nbaccel._bigmodel.preparing import keeps_its_placement
from tests.bigmodel.support import IDS, Net, empty, gpt2, llama, save, seeded

each_width = pytest.mark.parametrize("quantization", ["int8", "int4"])


@pytest.fixture(autouse=True, scope="module")
def needs_torchao():
    pytest.importorskip("torchao", minversion="0.18")  # which the oldest torch cannot import


def stored_bytes(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def test_int8_is_torchaos_own(resident, file):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = load_checkpoint_and_dispatch(empty(), file, quantization="int8")
    quantize_(resident.blocks, Int8WeightOnlyConfig(set_inductor_config=False))
    assert torch.equal(model(IDS), resident(IDS))
    assert model.head.weight is model.embed.weight


@each_width
@pytest.mark.parametrize("build", [gpt2, llama])
def test_outputs_are_close_and_the_same_under_any_map(tmp_path, build, quantization):
    reference = seeded(build)
    file, folder = save(reference, tmp_path / "w.safetensors"), tmp_path / "offload"
    kept, offloaded = (
        load_checkpoint_and_dispatch(
            empty(build), file, place, offload_folder=folder, quantization=quantization
        )(IDS).logits
        for place in ("cpu", "disk")
    )
    exact = reference(IDS).logits
    assert 0 < (kept - exact).norm() / exact.norm() < {"int8": 0.01, "int4": 0.15}[quantization]
    assert torch.equal(offloaded, kept)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU pads int4 weights")
@each_width
def test_maps_and_estimates_count_the_bytes_that_are_stored(tmp_path, quantization):
    file = save(seeded(llama), tmp_path / "w.safetensors")
    size = estimate_memory(empty(llama))["inference", quantization, "single"].weights
    options = {"dtype": "bfloat16", "quantization": quantization}
    model = load_checkpoint_and_dispatch(empty(llama), file, "auto", {"cpu": size}, **options)
    assert model.hf_device_map == {"": "cpu"}
    assert sum(map(stored_bytes, [*model.parameters(), *model.buffers()])) == size


@each_width
def test_the_gradient_is_that_of_the_quantised_layer(tmp_path, quantization):
    file = save(seeded(nn.Linear, 64, 32), tmp_path / "w.safetensors")
    layer = load_checkpoint_and_dispatch(empty(nn.Linear, 64, 32), file, quantization=quantization)
    x, weights = torch.rand(3, 64, requires_grad=True), torch.rand(32)
    (layer(x) * weights).sum().backward()
    slopes = (layer(x[0] + torch.eye(64)) - layer(x[0])) @ weights
    torch.testing.assert_close(x.grad[0], slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:TorchaoLoraLinear", "ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("build", "quantization", "place", "dtype"),
    [
        (llama, "int8", "cpu", "float32"),
        (llama, "int4", "disk", "bfloat16"),
        (gpt2, "int4", "cpu", "float32"),
        (gpt2, None, "disk", "bfloat16"),
    ],
)
def test_lora_trains_on_top(tmp_path, build, quantization, place, dtype):
    from peft import LoraConfig, get_peft_model

    file = save(seeded(build), tmp_path / "w.safetensors")
    model = load_checkpoint_and_dispatch(
        empty(build), file, place, offload_folder=tmp_path, dtype=dtype, quantization=quantization
    )
    model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    assert keeps_its_placement(model, world_size=1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, lr=1e-2), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    assert all(parameter.grad.any() for parameter in trained)
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")
def test_loading_never_holds_the_model_in_full_precision(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32)))

    def anonymous_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    file = save(dict.fromkeys(empty(build).state_dict(), torch.rand(1024, 1024)), tmp_path / "w.pt")
    model, before = empty(build), anonymous_memory()
    load_checkpoint_and_dispatch(model, file, quantization="int8")
    assert anonymous_memory() - before < 1.5 * 32 * 1024 * 1024


@each_width
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_checkpoint_holds_quantised_weights_without_a_pickle(tmp_path, quantization, place):
    def prepared(model, name):
        file, accelerator = save(model, tmp_path / f"{name}.safetensors"), Accelerator(cpu=True)
        model = load_checkpoint_and_dispatch(
            empty(), file, place, offload_folder=tmp_path, quantization=quantization
        )
        return accelerator, accelerator.prepare(model.requires_grad_(False))

    other = Net().eval() if place == "cpu" else seeded()  # Offloaded weights may be unchangeable.
    (first, saved), (second, loaded) = prepared(seeded(), "a"), prepared(other, "b")
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert torch.equal(loaded(IDS), saved(IDS))
    with pytest.raises(CheckpointError, match=r"blocks.0.up.weight, which is quantised"):
        first.save_model(saved, tmp_path / "export")


def test_fsdp_refuses_a_quantised_weight_that_is_offloaded(file, tmp_path):
    model = load_checkpoint_and_dispatch(
        empty(), file, "disk", offload_folder=tmp_path, quantization="int8"
    )
    model.requires_grad_(False)
    with pytest.raises(ConfigError, match="FSDP cannot shard it: it is offloaded"):
        Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin()).prepare(model)


def test_int8_in_fp16_does_not_overflow_where_the_result_would_not(tmp_path):
    file = save({"weight": torch.full((2, 64), 0.5)}, tmp_path / "w.safetensors")
    layer = nn.Linear(64, 2, bias=False)
    load_checkpoint_and_dispatch(layer, file, dtype="float16", quantization="int8")
    assert layer(torch.full((1, 64), 10.0).half()).tolist() == [pytest.approx([320, 320], rel=0.01)]


def test_a_model_with_nothing_to_quantise_is_refused(tmp_path):
    file = save(nn.Linear(5, 3), tmp_path / "w.safetensors")
    with pytest.raises(ConfigError, match="no linear layer that can be stored as int4"):
        load_checkpoint_and_dispatch(nn.Linear(5, 3), file, quantization="int4")
