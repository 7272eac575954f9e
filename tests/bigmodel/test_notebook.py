"""The example notebook, from top to bottom in a real kernel."""

import pytest

from tests.support import notebooks


@pytest.mark.integration
@pytest.mark.timeout(1200)
def test_the_offloaded_model_generates_and_the_quantised_one_learns(new_kernel):
    cells = notebooks.run(kernel := new_kernel(**notebooks.HUGE_PAGES), "big_models.ipynb")
    assert "FSDP" in cells[1].text and "disk" in cells[2].text
    assert len(kernel.value("text")) > len("The lighthouse keeper") + 10
    assert "counts the waves" in kernel.value('complete(model, "The lighthouse keeper")')
