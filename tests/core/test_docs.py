"""Links within the manual, and the source's mentions of its pages, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = (".ci", "docker", "flows", "infra", "omnigrpo/core", "pipelines", "scripts", "tasks")


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def relative_links(page):
    return re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))


def resolves(link, page):
    """Whether the link's file exists, with a heading to which GitHub gives the link's anchor."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_every_page_that_the_source_mentions_exists():
    files = [ROOT / "Makefile", *(file for name in SOURCE_FOLDERS for file in (ROOT / name).rglob("*"))]
    mentions = [
        (str(file.relative_to(ROOT)), link)
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="ignore"))
    ]
    assert mentions
    assert [(file, link) for file, link in mentions if not resolves(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page_and_a_page_shows_every_picture():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(relative_links(PAGES[0]))
    linked = {page.parent / link for page in PAGES for link in relative_links(page)}
    assert set((ROOT / "docs/images").iterdir()) <= linked
