import json
import os
import warnings

import pytest
import torch
from torch import nn

from nbaccel import (
    ConfigError,
    dispatch_model,
    init_empty_weights,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
)
from tests.bigmodel.support import IDS, Net, empty, gpt2, llama, resnet, save, save_shards, seeded

MIXED = {"": "cpu", "blocks.1": "disk", "blocks.3.up.weight": "disk"}


def old_format(model, folder):
    torch.save(model.state_dict(), folder / "old.pth", _use_new_zipfile_serialization=False)
    return folder / "old.pth"


FORMATS = {
    "safetensors": lambda model, folder: save(model, folder / "w.safetensors"),
    "pth": lambda model, folder: save(model, folder / "w.pth"),
    "bin in a folder": lambda model, folder: save(model, folder / "pytorch_model.bin").parent,
    "index": save_shards,
    "shards in a folder": lambda model, folder: str(save_shards(model, folder).parent),
    "bin shards": lambda model, folder: save_shards(model, folder, ".bin"),
    "before torch 1.6": old_format,
}


@pytest.mark.parametrize("device_map", [None, MIXED, "disk"], ids=str)
@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_resident_models_output(resident, tmp_path, write, device_map):
    path, folder = write(resident, tmp_path), tmp_path / "offload"
    model = load_checkpoint_and_dispatch(empty(), path, device_map, offload_folder=folder)
    assert torch.equal(model(IDS), resident(IDS))
    assert model.head.weight is model.embed.weight
    assert folder.exists() == (write is old_format and device_map is not None)


@pytest.mark.parametrize("policy", ["auto", "balanced", "balanced_low_0", "sequential"])
def test_each_policy_offloads_what_the_budget_cannot_hold(resident, file, policy):
    model = load_checkpoint_and_dispatch(empty(), file, policy, {"cpu": "60KB"}, ["Residual"])
    assert [model.hf_device_map[f"blocks.{n}"] for n in range(4)] == ["cpu"] + ["disk"] * 3
    assert torch.equal(model(IDS), resident(IDS))


@pytest.mark.parametrize("device_map", ["cpu", MIXED, "disk"], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, "float64"])
def test_dtype_applies_wherever_a_weight_is(resident, file, device_map, dtype):
    model = load_checkpoint_and_dispatch(empty(), file, device_map, dtype=dtype)
    expected = resident.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)(IDS)
    assert torch.equal(model(IDS), expected)
    with torch.inference_mode():
        assert torch.equal(model(IDS), expected)


def test_loading_and_dispatching_in_two_steps_writes_nothing(resident, file):
    model = empty()
    load_checkpoint_in_model(model, file, MIXED)
    assert torch.equal(dispatch_model(model, MIXED)(IDS), resident(IDS))


def test_resident_weights_do_not_depend_on_the_file(resident, file):
    model = load_checkpoint_and_dispatch(empty(), file, "cpu")
    with file.open("r+b") as raw:
        raw.write(bytes(file.stat().st_size))
    assert torch.equal(model(IDS), resident(IDS))


def test_an_optimizer_built_before_loading_still_trains_the_model(resident, file):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    load_checkpoint_in_model(model, file)
    assert torch.equal(model.scale, resident.scale)
    model(IDS).sum().backward()
    optimizer.step()
    assert not torch.equal(model.scale, resident.scale)


def test_one_bar_covers_all_the_shards(resident, tmp_path, capsys):
    load_checkpoint_in_model(empty(), save_shards(resident, tmp_path))
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "Loading: 100%" in shown


@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_generates_the_same_text(tmp_path, build, dtype):
    seeded(build).save_pretrained(tmp_path, max_shard_size="200KB")
    reference = type(empty(build)).from_pretrained(tmp_path, dtype=dtype)
    budget = {"cpu": 115_000 * dtype.itemsize}
    model = load_checkpoint_and_dispatch(empty(build), tmp_path, "auto", budget, dtype=dtype)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    texts = [m.generate(IDS, max_new_tokens=6, do_sample=False) for m in (model, reference)]
    assert torch.equal(*texts)
    assert torch.equal(model(IDS).logits, reference(IDS).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_a_resnet_runs_from_the_disk(tmp_path, dtype, offload_buffers):
    reference, images = seeded(resnet), torch.rand(2, 3, 32, 32)
    reference.train()(images)
    file = save(reference.eval(), tmp_path / "w.safetensors")
    model = load_checkpoint_and_dispatch(
        empty(resnet), file, "disk", dtype=dtype, offload_buffers=offload_buffers
    )
    images = images.to(dtype)
    assert torch.equal(model(images).logits, reference.to(dtype)(images).logits)


@pytest.mark.parametrize("has_accelerate", [True, False])
def test_an_encoder_and_decoder_generate(tmp_path, monkeypatch, has_accelerate):
    from transformers import T5Config, T5ForConditionalGeneration

    def build():
        sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2, "vocab_size": 64}
        return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))

    if not has_accelerate:
        monkeypatch.setattr("nbaccel._bigmodel.routing.find_spec", lambda name: None)
        monkeypatch.delattr("transformers.generation.utils.add_hook_to_module")
    reference = seeded(build)
    reference.save_pretrained(tmp_path)
    model = load_checkpoint_and_dispatch(empty(build), tmp_path, "disk")
    assert torch.equal(*(m.generate(IDS, max_new_tokens=4) for m in (model, reference)))
    halved = load_checkpoint_and_dispatch(empty(build), tmp_path, dtype="float16")
    layer = halved.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_the_base_model_prefix_is_added_or_removed(tmp_path):
    reference = seeded(gpt2)
    bare = save(reference.transformer, tmp_path / "bare.safetensors")
    model = load_checkpoint_and_dispatch(empty(gpt2), bare, strict=True)
    assert torch.equal(model(IDS).logits, reference(IDS).logits)
    with pytest.warns(UserWarning, match=r"lm_head\.weight"):
        base = load_checkpoint_and_dispatch(
            empty(gpt2).transformer, save(reference, tmp_path / "whole.pth")
        )
    assert torch.equal(base(IDS)[0], reference.transformer(IDS)[0])


def test_either_name_of_a_tied_weight_is_enough(resident, tmp_path):
    state = resident.state_dict()
    del state["embed.weight"]
    model = load_checkpoint_and_dispatch(empty(), save(state, tmp_path / "w.pth"))
    assert torch.equal(model(IDS), resident(IDS))


def test_unexpected_weights_give_one_warning_or_a_strict_error(resident, tmp_path):
    state = resident.state_dict() | {"extra.a": torch.ones(1), "extra.b": torch.ones(1)}
    file = save(state, tmp_path / "w.safetensors")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_checkpoint_and_dispatch(empty(), file)
    assert [("extra.a, extra.b" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ]
    with pytest.raises(ConfigError, match=r"extra\.a"):
        load_checkpoint_and_dispatch(empty(), file, strict=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "shift"}, "missing.*shift.*one shard"),
        (lambda s: {f"module.{k}": v for k, v in s.items()}, r"missing.*scale.*module\..*DDP"),
        (lambda s: s | {"scale": torch.ones(3)}, r"scale is \(3,\) there and \(32,\).*config"),
        (lambda s: s | {"scale": torch.ones(32, dtype=torch.int8)}, "scale.*already quantised"),
        (lambda s: s | {"head.weight": torch.ones(50, 32)}, "tied in the model, but differ"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(resident, tmp_path, spoil, message):
    model = Net()
    before = model(IDS)
    file = save(spoil(dict(resident.state_dict())), tmp_path / "w.safetensors")
    with pytest.raises(ConfigError, match=message):
        load_checkpoint_and_dispatch(model, file, "auto")
    assert torch.equal(model.cpu()(IDS), before)


def test_nothing_is_left_empty_silently(file):
    with init_empty_weights(include_buffers=True):
        model = Net()
    with pytest.raises(ConfigError, match=r"order.*include_buffers"):
        load_checkpoint_and_dispatch(model, file)
    model = empty()
    model.table = torch.empty(3, device="meta")
    with pytest.raises(ConfigError, match="table"):
        load_checkpoint_and_dispatch(model, file)
    with pytest.raises(ConfigError, match="empty: scale"):
        dispatch_model(empty(), {"": "cpu"})


@pytest.mark.parametrize("name", ["w.safetensors", "w.pth"])
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(resident, tmp_path, name, kept):
    file = save(resident, tmp_path / name)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=f"{name} is truncated.*interrupted"):
        load_checkpoint_in_model(empty(), file)


def test_code_in_a_pickle_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ConfigError, match="could run code"):
        load_checkpoint_in_model(
            nn.Linear(1, 1), save({"weight": MakesFolder()}, tmp_path / "w.pt")
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entry", ["../model.safetensors", "{file}", "link/model.safetensors"])
def test_an_index_cannot_point_outside_its_folder(resident, file, tmp_path, entry):
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path)
    files = dict.fromkeys(resident.state_dict(), entry.format(file=file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ConfigError, match="outside its folder"):
        load_checkpoint_in_model(empty(), folder)


def test_a_missing_shard_is_named(resident, tmp_path):
    index = save_shards(resident, tmp_path)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors"):
        load_checkpoint_in_model(empty(), index)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "balance"}, "must be one of 'auto'"),
        ({"device_map": {"": "cpu", "block.0": "disk"}}, "'block.0'.*misspelt"),
        ({"device_map": {"blocks": "cpu"}}, "no place for scale"),
        ({"device_map": {"": 99}}, "GPU 99"),
        ({"device_map": {"": "ssd"}}, "'ssd' is not a device"),
        ({"device_map": "meta"}, "would be lost"),
        ({"dtype": torch.int8}, "quantization='int8'"),
        ({"quantization": "nf4"}, "'int8', 'int4'"),
        ({"quantization": "int8", "device_map": "disk"}, "quantised.*offload_folder"),
        ({"broadcast_from_rank0": True}, "not supported"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_loaded(file, options, message):
    if options.get("quantization") == "int8":
        pytest.importorskip("torchao", minversion="0.18")  # An older one is refused first.
    model = empty()
    with pytest.raises(ConfigError, match=message):
        load_checkpoint_and_dispatch(model, file, **options)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_quantising_with_an_old_torchao_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("nbaccel._bigmodel.quantizing.version", lambda _: "0.9.0")
    torch.save(torch.nn.Linear(32, 32).state_dict(), tmp_path / "layer.pth")
    with pytest.raises(ConfigError, match=r"torchao 0\.18 or later, and this is 0\.9\.0"):
        load_checkpoint_and_dispatch(
            torch.nn.Linear(32, 32), tmp_path / "layer.pth", "cpu", quantization="int8"
        )
