"""A transformers model with peft's LoRA, under the strategies that shard it."""

import pytest
import torch

from nbaccel import Accelerator, DeepSpeedPlugin, notebook_launcher
from nbaccel import FullyShardedDataParallelPlugin as Fsdp
from nbaccel.state import AcceleratorState

pytestmark = pytest.mark.integration

TOKENS = torch.randint(50, (4, 9), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def pretrained(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=3)).train()
    return model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=5.0)


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp_plugin": Fsdp(activation_checkpointing=True)},
        {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=3)},
    ],
    ids=["fsdp", "zero3"],
)
def test_lora_trains_generates_and_saves_an_adapter_that_peft_opens(base, tmp_path, options):
    from peft import PeftModel

    def train():
        accelerator = Accelerator(cpu=True, **options)
        plugin = AcceleratorState().deepspeed_plugin
        if "deepspeed_plugin" in options:
            assert plugin is accelerator.deepspeed_plugin and plugin.zero3_init_flag
            with plugin.zero3_init_context_manager(enable=False):
                assert all(parameter.numel() for parameter in pretrained(base).parameters())
        model = pretrained(base)
        if "deepspeed_plugin" in options:
            assert all(parameter.numel() == 0 for parameter in model.parameters())
        model, optimizer = accelerator.prepare(*with_lora(model))
        mine = TOKENS.chunk(2)[accelerator.process_index]
        for _ in range(3):
            accelerator.backward(model(mine, labels=mine).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.unwrap_model(model).save_pretrained(
            tmp_path,
            state_dict=accelerator.get_state_dict(model),
            is_main_process=accelerator.is_main_process,
        )
        return model, model.eval().generate(TOKENS, **GREEDY)

    expected, optimizer = with_lora(pretrained(base))
    for _ in range(3):
        expected(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    logits = expected.eval()(TOKENS).logits
    assert not torch.allclose(logits, pretrained(base)(TOKENS).logits, atol=1e-3)

    returned, generated = notebook_launcher(train, num_processes=2)
    assert type(returned) is type(expected)
    assert torch.equal(generated, expected.generate(TOKENS, **GREEDY))
    for model in (returned, PeftModel.from_pretrained(pretrained(base), tmp_path)):
        torch.testing.assert_close(model(TOKENS).logits, logits, atol=1e-5, rtol=0)


def test_an_empty_model_loads_generates_and_is_saved_for_from_pretrained(base, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    from nbaccel import init_empty_weights, load_checkpoint_in_model

    def generate():
        accelerator = Accelerator(cpu=True, fsdp_plugin=Fsdp())
        with init_empty_weights():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        model = accelerator.prepare(model)
        load_checkpoint_in_model(model, base)
        generated = model.generate(TOKENS, **GREEDY)
        accelerator.save_model(model, tmp_path)
        return generated

    expected = pretrained(base)
    assert torch.equal(notebook_launcher(generate, (), 2), expected.generate(TOKENS, **GREEDY))
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, expected(TOKENS).logits)
