"""The example notebooks and the manual's examples, from top to bottom in a real kernel."""

import re

import pytest

from tests.support import notebooks
from tests.support.kernel import Kernel
from tests.test_docs import PAGES

START_OVER = """
%load_ext nbaccel
%nbaccel stop
%unload_ext nbaccel
import os
os.chdir({folder!r})
os.environ.pop("NBACCEL_CPU", None)
%reset -f
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Starting a kernel and importing its libraries takes longer than most examples."""
    folder = tmp_path_factory.mktemp("examples")
    # Without huge pages, a pretrained model spends a fifth of its time in page faults.
    kernel = Kernel(folder, XDG_CONFIG_HOME=str(folder), GLIBC_TUNABLES="glibc.malloc.hugetlb=1")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared, tmp_path):
    """It has no names, magics, ranks or files from another example."""
    shared.run(START_OVER.format(folder=str(tmp_path)))
    return shared


@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        pytest.param("distributed_cells", marks=pytest.mark.integration),
        pytest.param("colab_kaggle_starter", marks=pytest.mark.integration),
    ],
)
def test_the_digits_are_learnt(kernel, name):
    cells = notebooks.run(kernel, f"{name}.ipynb")
    assert kernel.value("type(model) is Net and accuracy > 0.9")
    assert not any(cell.stream("stderr") for cell in cells)


@pytest.mark.integration
def test_the_policy_over_split_candidates_has_exact_gradients_and_learns(kernel):
    notebooks.run(kernel, "candidates_across_devices.ipynb")
    assert kernel.value("difference") < 1e-5
    assert kernel.value("after > before + 0.5")


def examples(page):
    """A fragment that cannot run by itself is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.integration
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_manuals_examples_run_in_order(kernel, page):
    kernel.run("__import__('os').environ['NBACCEL_CPU'] = '1'")
    for example in examples(page):
        assert "UsageError" not in kernel.run(example).stream("stderr")


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_language_model_improves_and_generates(kernel):
    notebooks.run(kernel, "finetune_language_model.ipynb")
    assert kernel.value("after < 0.9 * before")
    # Measured again by transformers' own loss, in the kernel.
    for model, reported in (("model", "before"), ("tuned", "after")):
        again = kernel.value(f"{model}.eval()(held_out, labels=held_out).loss.exp().item()")
        assert again == pytest.approx(kernel.value(reported), rel=1e-3)
    assert len(kernel.value("sample")) > len("A class definition") + 20


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_trainer_teaches_a_pretrained_model_topics(kernel):
    notebooks.run(kernel, "finetune_with_trainer.ipynb")
    before, after = kernel.value("float(before), float(after)")
    assert before < 0.6 and after > 0.8
    # Measured again, in the kernel.
    kernel.run("""
        held_out = data["test"][:]
        batch = tokenizer.pad({"input_ids": held_out["input_ids"]}, return_tensors="pt")
        right = tuned.eval()(**batch).logits.argmax(1) == torch.tensor(held_out["label"])
    """)
    assert kernel.value("right.double().mean().item()") == pytest.approx(after)


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_offloaded_model_generates_and_the_quantised_one_learns(kernel):
    cells = notebooks.run(kernel, "big_models.ipynb")
    assert "FSDP" in cells[1].text and "disk" in cells[2].text
    assert len(kernel.value("text")) > len("The lighthouse keeper") + 10
    assert "counts the waves" in kernel.value('complete(model, "The lighthouse keeper")')


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_mesh_notebook_improves_a_pretrained_model_on_two_meshes(kernel):
    notebooks.run(kernel, "mesh.ipynb")
    staged, divided = kernel.value("staged[1:], divided[1:]")
    assert staged[0] < 0.8 and divided[0] < 0.8
    assert staged[1] == pytest.approx(divided[1], rel=1e-3)
    assert kernel.value("after < 0.9 * before")
    assert kernel.value("after") == pytest.approx(divided[1], rel=1e-3)


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_lora_notebook_improves_a_pretrained_model(kernel):
    notebooks.run(kernel, "fsdp_lora.ipynb")
    assert kernel.value("held / total") == pytest.approx(0.5, abs=0.01)
    assert kernel.value("after < 0.9 * before")
    # The adapter, as peft opened it from the disk, does as well as the ranks said.
    again = kernel.value("tuned(held_out, labels=held_out).loss.exp().item()")
    assert again == pytest.approx(kernel.value("after"), rel=1e-3)
