"""Big-model features under an `Accelerator`, in real ranks."""

import os

import pytest
import torch

from nbaccel import (
    Accelerator,
    RankError,
    estimate_memory,
    load_checkpoint_and_dispatch,
    notebook_launcher,
)
from tests.bigmodel.measuring import LiveTensors
from tests.bigmodel.support import IDS, empty, llama, save, seeded

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks share the CPU"),
]


def train(accelerator, model, ids, steps):
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    model, optimizer = accelerator.prepare(model.train(), torch.optim.AdamW(trained, lr=1e-2))
    losses = []
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("length", [8, 128])
def test_estimates_for_two_ranks_are_within_a_tenth(length):
    ids = torch.zeros(2, length, dtype=torch.long)

    def build():  # Deep, since gloo's threads may keep one layer's buffer a moment longer.
        return llama(hidden_size=256, intermediate_size=768, num_hidden_layers=10)

    def measure(strategy, precision):
        os.environ["NBACCEL_STRATEGY"] = strategy
        mixed_precision = "bf16" if precision == "mixed" else "no"
        accelerator = Accelerator(mixed_precision=mixed_precision)
        with LiveTensors() as live:
            train(accelerator, build(), ids, steps=2)
        return live.peak

    estimate = estimate_memory(empty(build), {"input_ids": ids, "labels": ids}, num_devices=2)
    choices = [(s, p) for s in ("ddp", "fsdp") for p in ("fp32", "mixed")]
    measured = {choice: notebook_launcher(measure, choice, num_processes=2) for choice in choices}
    estimated = {(s, p): estimate["full", p, s].peak for s, p in choices}
    print({c: round(estimated[c] / measured[c], 3) for c in choices})
    assert estimated == pytest.approx(measured, rel=0.1)


def test_lora_trains_on_quantised_weights_in_two_ranks_but_not_on_offloaded_ones(tmp_path):
    file = save(seeded(llama), tmp_path / "w.safetensors")

    def tune(device_map, quantization):
        from peft import LoraConfig, get_peft_model

        model = load_checkpoint_and_dispatch(
            empty(llama), file, device_map, quantization=quantization
        )
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
        return train(Accelerator(), model, IDS, steps=8)

    for ranks, options in ((2, ("cpu", "int8")), (2, ("cpu", "int4")), (1, ("disk", None))):
        losses = notebook_launcher(tune, options, num_processes=ranks)
        assert losses[-1] < losses[0] - 0.3
    with pytest.raises(RankError, match="cannot also be replicated in 2 processes"):
        notebook_launcher(tune, ("disk", None), num_processes=2)
