"""The manual's links lead somewhere, and its reference is current."""

import re
from pathlib import Path

import pytest

from tests.support import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
