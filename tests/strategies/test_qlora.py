"""LoRA adapters train under FSDP on a quantised base, as they do in one process."""

import pytest
import torch

from nbaccel import (
    Accelerator,
    CheckpointError,
    FullyShardedDataParallelPlugin,
    init_empty_weights,
    load_checkpoint_and_dispatch,
    notebook_launcher,
)
from tests.mesh.support import batches, build

pytestmark = pytest.mark.integration

TOKENS = batches()[0]


def with_adapters(folder, quantization):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

    if quantization == "nf4":
        four_bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=four_bits, device_map="cpu"
        )
    else:
        with init_empty_weights():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        load_checkpoint_and_dispatch(model, folder, quantization=quantization)
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "down_proj"])).train()
    return model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def train(folder, quantization, precision="no"):
    plugin = FullyShardedDataParallelPlugin(activation_checkpointing=quantization == "int4")
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, mixed_precision=precision)
    model, optimizer = accelerator.prepare(*with_adapters(folder, quantization))
    mine = TOKENS.chunk(2)[accelerator.process_index]
    for step in range(3):
        accelerator.backward(model(mine, labels=mine).loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder / "state")
    accelerator.load_state(folder / "state")
    with pytest.raises(CheckpointError, match="which is quantised"):
        accelerator.save_model(model, folder / "export")
    integers = [p for p in model.parameters() if not p.is_floating_point()]
    share = sum(p.to_local().numel() for p in integers) / sum(p.numel() for p in integers)
    return model, set(accelerator.get_state_dict(model)), share


@pytest.mark.parametrize(
    ("quantization", "precision"), [("int8", "no"), ("int4", "no"), ("nf4", "no"), ("int8", "fp16")]
)
def test_adapters_match_one_process_and_each_rank_has_half_the_base(
    tmp_path, quantization, precision
):
    if quantization == "nf4":
        pytest.importorskip("bitsandbytes")
    else:
        pytest.importorskip("torchao", minversion="0.18")
    build("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    expected, optimizer = with_adapters(tmp_path, quantization)
    before = expected(TOKENS).logits
    for _ in range(2):
        expected(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = expected(TOKENS).logits

    model, keys, share = notebook_launcher(train, (tmp_path, quantization, precision), 2)
    assert share == 0.5
    assert keys == set(expected.state_dict())
    assert [type(p) for p in model.parameters()] == [type(p) for p in expected.parameters()]
    error = model(TOKENS).logits.dist(after) / before.dist(after)
    assert error < (1e-4 if precision == "no" else 0.05)
