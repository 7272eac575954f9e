"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A fragment that cannot run by itself is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.integration
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_in_order(new_kernel, tmp_path, page):
    kernel = new_kernel(NBACCEL_CPU="1", XDG_CONFIG_HOME=str(tmp_path))
    for example in examples(page):
        assert "UsageError" not in kernel.run(example).stream("stderr")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page_and_notebook():
    index = ROOT / "docs" / "README.md"
    pages = [page.name for page in PAGES if page.name != index.name]
    notebooks = [f"../notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb")]
    assert [link for link in pages + notebooks if f"({link})" not in index.read_text()] == []


def test_the_reference_is_what_the_code_says():
    assert reference.PAGE.read_text() == reference.render(), reference.__doc__
