"""The example notebooks, from top to bottom in a real kernel."""

import pytest

from tests.support import notebooks


@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        pytest.param("distributed_cells", marks=pytest.mark.integration),
        pytest.param("colab_kaggle_starter", marks=pytest.mark.integration),
    ],
)
def test_the_digits_are_learnt(new_kernel, name):
    cells = notebooks.run(kernel := new_kernel(), f"{name}.ipynb")
    assert kernel.value("type(model) is Net and accuracy > 0.9")
    assert not any(cell.stream("stderr") for cell in cells)


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_language_model_improves_and_generates(new_kernel):
    notebooks.run(kernel := new_kernel(**notebooks.HUGE_PAGES), "finetune_language_model.ipynb")
    assert kernel.value("after < 0.9 * before")
    # Measured again by transformers' own loss, in the kernel.
    for model, reported in (("model", "before"), ("tuned", "after")):
        again = kernel.value(f"{model}.eval()(held_out, labels=held_out).loss.exp().item()")
        assert again == pytest.approx(kernel.value(reported), rel=1e-3)
    assert len(kernel.value("sample")) > len("A class definition") + 20


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_trainer_teaches_a_pretrained_model_topics(new_kernel):
    notebooks.run(kernel := new_kernel(**notebooks.HUGE_PAGES), "finetune_with_trainer.ipynb")
    before, after = kernel.value("float(before), float(after)")
    assert before < 0.6 and after > 0.8
    # Measured again, in the kernel.
    kernel.run("""
        held_out = data["test"][:]
        batch = tokenizer.pad({"input_ids": held_out["input_ids"]}, return_tensors="pt")
        right = tuned.eval()(**batch).logits.argmax(1) == torch.tensor(held_out["label"])
    """)
    assert kernel.value("right.double().mean().item()") == pytest.approx(after)
