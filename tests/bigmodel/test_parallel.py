import pytest
import torch

from nbaccel import ConfigError, cpu_offload, dispatch_model, load_checkpoint_and_dispatch
from nbaccel._bigmodel.preparing import keeps_its_placement
from tests.bigmodel.support import IDS, empty, llama, save, seeded


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def spread(other):
    return dispatch_model(seeded(), {"": "cpu", "blocks.1": other, "blocks.2": other}, "cpu")


def test_a_model_on_two_devices_trains_as_on_one(resident, other):
    model = spread(other)
    assert [block.up.weight.device.type for block in model.blocks] == ["cpu", "lazy", "lazy", "cpu"]
    assert keeps_its_placement(model, world_size=1)
    torch.testing.assert_close(train(model), train(resident))


def test_every_block_of_a_list_gets_its_input_and_the_output_comes_back(resident, other):
    model = dispatch_model(seeded(), {"": "cpu", "blocks": other}, "cpu")
    assert model(IDS.to(other)).device == other
    torch.testing.assert_close(model(IDS), resident(IDS))
    assert torch.equal(model.cpu()(IDS), resident(IDS))


def test_skipped_keys_and_modules_are_not_moved(other):
    class Reports(torch.nn.Linear):
        def forward(self, **inputs):
            return {key: getattr(x, "weight", x).device.type for key, x in inputs.items()}

    model = dispatch_model(Reports(1, 1), {"": other}, skip_keys="kept", force_hooks=True)
    seen = model(moved=torch.ones(1), kept=torch.ones(1), module=torch.nn.Linear(1, 1))
    assert seen == {"moved": "lazy", "kept": "cpu", "module": "cpu"}


def test_a_tie_across_devices_is_refused(resident, other):
    with pytest.raises(ConfigError, match=r"embed\.weight and head\.weight are one tied weight"):
        dispatch_model(resident, {"": "cpu", "head": other}, "cpu")


def test_preparing_in_a_way_that_cannot_work_is_refused(resident, file, other):
    assert not keeps_its_placement(resident, world_size=2)
    assert not keeps_its_placement(dispatch_model(resident, {"": "cpu"}), world_size=2)
    with pytest.raises(ConfigError, match="replicated in 2 processes"):
        keeps_its_placement(torch.nn.Sequential(spread(other)), world_size=2)
    for dtype in (torch.float32, torch.float64):
        device_map = {"": "cpu", "blocks.2": "disk"}
        model = load_checkpoint_and_dispatch(empty(), file, device_map, dtype=dtype)
        with pytest.raises(ConfigError, match=r"blocks\.2\.norm\.weight is offloaded"):
            keeps_its_placement(model, world_size=1)
        model.blocks[2].requires_grad_(False)
        assert keeps_its_placement(model, world_size=1)


@pytest.mark.gpu(2, distinct=True)
def test_a_model_on_two_gpus_trains_as_on_the_cpu(resident, file):
    model = load_checkpoint_and_dispatch(empty(), file, "balanced", None, ["Residual"])
    assert len({parameter.device for parameter in model.parameters()}) > 1
    torch.testing.assert_close(train(model), train(resident), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_offloading_from_a_gpu_changes_no_output(tmp_path, quantization):
    if quantization == "int4" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    file = save(seeded(llama), tmp_path / "w.safetensors")
    options = {"dtype": torch.bfloat16, "quantization": quantization, "offload_folder": tmp_path}
    reference = load_checkpoint_and_dispatch(empty(llama), file, 0, **options)
    device_map = {"": 0, "model.layers.1": "cpu", "model.layers.2": "disk"}
    model = load_checkpoint_and_dispatch(empty(llama), file, device_map, **options)
    expected = reference(IDS.cuda()).logits.cpu()
    for _ in range(3):
        assert torch.equal(model(IDS).logits, expected)
    assert torch.equal(cpu_offload(reference)(IDS).logits, expected)
