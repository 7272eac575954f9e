import json
import subprocess
import sys
from functools import cache, partial

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from nbaccel import ConfigError, estimate_memory, load_checkpoint_and_dispatch
from nbaccel._cli.estimate import estimate_memory as command
from tests.bigmodel.measuring import peak_bytes, train_twice
from tests.bigmodel.support import IDS, empty, gpt2, llama, resnet, save, seeded

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares with the CPU's allocator")

TOKENS = torch.arange(128).view(2, 64)
CASES = {
    "gpt2": (partial(gpt2, n_embd=128, n_layer=2), {"input_ids": TOKENS, "labels": TOKENS}),
    "llama": (
        partial(llama, hidden_size=256, intermediate_size=512, num_hidden_layers=2),
        {"input_ids": TOKENS, "labels": TOKENS},
    ),
    "resnet": (
        resnet,
        {"pixel_values": torch.rand(16, 3, 64, 64), "labels": torch.ones(16).long()},
    ),
}


@cache
def estimated(case):
    build, batch = CASES[case]
    return estimate_memory(empty(build), batch, num_devices=1)


@on_cpu
@pytest.mark.parametrize(
    ("case", "task", "precision"),
    [
        *(
            (case, "full", precision)
            for case in ("gpt2", "llama")
            for precision in ("fp32", "mixed", "bf16")
        ),
        pytest.param("resnet", "full", "fp32", marks=pytest.mark.integration),
        ("gpt2", "lora", "fp32"),
        ("llama", "lora", "bf16"),
    ],
)
def test_the_peak_is_within_a_tenth_of_a_real_step(case, task, precision):
    from peft import LoraConfig, get_peft_model

    build, batch = CASES[case]

    def run():
        model = build().to(torch.bfloat16 if precision == "bf16" else torch.float32)
        if task == "lora":
            model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
        train_twice(model, batch, autocast=precision == "mixed")

    assert estimated(case)[task, precision, "single"].peak == pytest.approx(
        peak_bytes(run), rel=0.1
    )


@on_cpu
def test_inference_is_within_a_tenth_of_a_real_pass():
    build, batch = CASES["llama"]
    measured = peak_bytes(torch.no_grad()(lambda: build().eval()(**batch)))
    assert estimated("llama")["inference", "fp32", "single"].peak == pytest.approx(
        measured, rel=0.1
    )


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adam", torch.optim.Adam),
        ("momentum", partial(torch.optim.SGD, momentum=0.9)),
        ("sgd", torch.optim.SGD),
    ],
)
def test_each_part_is_what_a_real_model_holds(resident, name, build):
    resident.blocks[0].requires_grad_(False)
    row = estimate_memory(resident, optimizer=name)["full", "fp32", "single"]
    optimizer = build(resident.parameters())
    resident(IDS).sum().backward()
    optimizer.step()
    states = [t for state in optimizer.state.values() for t in state.values() if t.ndim]
    assert row.weights == sum(t.nbytes for t in [*resident.parameters(), *resident.buffers()])
    assert row.gradients == sum(p.grad.nbytes for p in resident.parameters() if p.requires_grad)
    assert row.optimizer == sum(t.nbytes for t in states)


def test_sharding_follows_the_bytes_per_parameter_of_zero():
    model = empty(lambda: nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(10))))
    estimate = estimate_memory(model, num_devices=4, device_memory="100MB")
    expected = {
        "ddp": (4, 4, 8),
        "zero1": (2, 2, 12 / 4),
        "zero2": (2, 2 / 4, 12 / 4),
        "zero3": (2 / 4, 2 / 4, 12 / 4),
        "fsdp": (4 / 4, 4 / 4, 8 / 4),
    }
    for strategy, parts in expected.items():
        row = estimate["full", "mixed", strategy]
        assert (row.weights / 1e7, row.gradients / 1e7, row.optimizer / 1e7) == parts
        assert row.fits == (strategy != "ddp")
    assert estimate["inference", "fp32", "split"].weights < 0.4 * 4e7


def test_estimating_leaves_the_model_and_the_random_state_alone(resident, file):
    before, state = resident(IDS), torch.get_rng_state()
    with torch.inference_mode():
        rows = estimate_memory(resident, IDS, device_memory="1GB").rows
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(resident(IDS), before)
    assert not resident.training
    assert all(p.grad is None and p.requires_grad for p in resident.parameters())
    offloaded = load_checkpoint_and_dispatch(empty(), file, "disk", dtype="bfloat16")
    assert estimate_memory(offloaded, IDS, device_memory="1GB").rows == rows


def test_a_folder_needs_only_its_config_and_a_file_only_its_header(tmp_path):
    model = seeded(llama)
    model.save_pretrained(tmp_path)
    weights = (tmp_path / "model.safetensors").rename(tmp_path / "elsewhere.safetensors")
    expected = estimate_memory(model, device_memory="1GB")
    assert estimate_memory(tmp_path, device_memory="1GB").rows == expected.rows
    from_file = estimate_memory(weights, device_memory="1GB")
    assert from_file.parameters == model.num_parameters()
    assert [r.peak for r in from_file.rows] == pytest.approx([r.peak for r in expected.rows], 0.01)


def test_the_tables_say_what_fits_and_escape_the_name(resident, tmp_path):
    file = save(resident, tmp_path / "<b>&.safetensors")
    estimate = estimate_memory(file, num_devices=2, device_memory="200KB")
    verdicts = [row.fits for row in (*estimate.rows, *estimate.meshes)]
    assert set(verdicts) == {True, False}
    assert repr(estimate).count("B yes") == verdicts.count(True)
    assert estimate._repr_html_().count("fits: no") == verdicts.count(False)
    assert "&lt;b&gt;&amp;.safetensors" in estimate._repr_html_()
    assert "Activations are not counted" in repr(estimate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_devices": 0}, "num_devices is 0"),
        ({"optimizer": "lion"}, "'adam'"),
        ({"device_memory": "big"}, "device_memory"),
        ({"batch_size": 2}, "with a sequence length"),
        ({"sequence_length": 2}, "reads text"),
        ({"batch": {"tokens": IDS}}, "could not be traced.*tokens"),
    ],
)
def test_a_bad_argument_is_named(resident, options, message):
    with pytest.raises(ConfigError, match=message):
        estimate_memory(resident, **options)


def test_the_command_prints_tables_json_and_plain_errors(tmp_path):
    seeded(gpt2, n_layer=1).save_pretrained(tmp_path)
    run = CliRunner().invoke
    assert "ZeRO-3" in run(command, [str(tmp_path), "--num-devices", "4"]).stdout
    rows = json.loads(run(command, [str(tmp_path), "--sequence-length=8", "--json"]).stdout)["rows"]
    assert all(row["activations"] > 0 for row in rows)
    failed = run(command, [str(tmp_path / "absent")])
    assert (failed.exit_code, "There is no file or folder" in failed.output) == (1, True)


def test_the_commands_module_does_not_import_torch():
    code = "import sys, nbaccel._cli.estimate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_model_that_makes_fp32_tensors_of_its_own_is_traced_in_every_precision():
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.RNN(8, 8), nn.Linear(8, 512)

        def forward(self, x):
            return self.head(self.rnn(x + torch.arange(8.0))[0])

    estimate = estimate_memory(Positioned(), torch.zeros(2, 64, 8), num_devices=1)
    outputs = 2 * 64 * 512
    assert estimate["full", "fp32", "single"].activations >= 4 * outputs
    assert estimate["full", "bf16", "single"].activations >= 2 * outputs


def test_tied_weights_in_a_pickled_file_count_once(tmp_path):
    model = seeded(gpt2)
    found = estimate_memory(save(model, tmp_path / "pytorch_model.bin"))
    assert found.parameters == sum(parameter.numel() for parameter in model.parameters())
