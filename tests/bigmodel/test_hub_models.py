"""Published models, as downloaded."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from nbaccel import estimate_memory, init_empty_weights, load_checkpoint_and_dispatch
from tests.bigmodel.measuring import peak_bytes, train_twice

pytestmark = pytest.mark.integration


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def build(auto, folder):
    return auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def load(auto, folder, budget, **options):
    with init_empty_weights():
        model = build(auto, folder)
    load_checkpoint_and_dispatch(model, folder, "auto", {"cpu": budget}, strict=True, **options)
    return model


def test_gpt2_generates_the_same_text():
    folder, auto = download("openai-community/gpt2"), transformers.AutoModelForCausalLM
    model, reference = load(auto, folder, "260MB"), auto.from_pretrained(folder)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("Once upon a", return_tensors="pt")
    assert torch.equal(model(**prompt).logits, reference(**prompt).logits)
    assert torch.equal(*(m.generate(**prompt, max_new_tokens=20) for m in (model, reference)))


def test_resnet_50_gives_the_same_scores():
    folder, auto = download("microsoft/resnet-50"), transformers.AutoModelForImageClassification
    model, images = load(auto, folder, "40MB"), torch.rand(2, 3, 224, 224)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert torch.equal(model(images).logits, auto.from_pretrained(folder)(images).logits)


@pytest.mark.parametrize(("quantization", "worse_by"), [("int8", 0.05), ("int4", 0.5)])
def test_quantised_gpt2_still_predicts_text(quantization, worse_by):
    folder, auto = download("openai-community/gpt2"), transformers.AutoModelForCausalLM
    text = "The capital of France is Paris, and the capital of Italy is Rome. Both lie on rivers."
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    model = load(auto, folder, "300MB", quantization=quantization)
    assert model.hf_device_map == {"": "cpu"}
    exact = auto.from_pretrained(folder)(ids, labels=ids).loss
    assert model(ids, labels=ids).loss < exact + worse_by


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with the CPU's allocator")
def test_an_estimate_by_name_is_within_a_tenth_of_a_real_step():
    length = 256  # so that both weights and activations count
    name, ids = "distilbert/distilgpt2", torch.zeros(2, length, dtype=torch.long)
    estimate = estimate_memory(name, batch_size=2, sequence_length=length)
    auto, batch = transformers.AutoModelForCausalLM, {"input_ids": ids, "labels": ids}
    measured = peak_bytes(lambda: train_twice(build(auto, name), batch))
    assert estimate["full", "fp32", "single"].peak == pytest.approx(measured, rel=0.1)
