"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors of its headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields each relative link as it is written, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [link for link, file, anchor in links(page) if not resolves(file, anchor)]


def resolves(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("name", [str(page.relative_to(ROOT)) for page in PAGES])
def test_the_links_of_a_page_resolve(name):
    assert not broken_links(ROOT / name)


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `POST /a`\n```\n# b\n```\n[1](#post-a) [2](page.md#b) [3](gone.md) [4](https://a.test)"
    )
    assert broken_links(page) == ["page.md#b", "gone.md"]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.resolve() for page in MANUAL if page != index} <= {file for _, file, _ in links(index)}
