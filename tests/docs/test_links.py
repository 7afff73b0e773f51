"""Whatever the manual points at is there, and so is whatever points at the manual."""

import re

import pytest

from tests.docs.manual import PAGES, README, ROOT

BY_PATH = {page.path.resolve(): page for page in PAGES}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in page.links
        if not file.exists() or (anchor and anchor not in BY_PATH[file.resolve()].anchors)
    ]
    assert broken == []


@each_page
def test_no_two_headings_share_an_anchor(page):
    assert [anchor for anchor in page.anchors if page.anchors.count(anchor) > 1] == []


@each_page
def test_named_source_files_exist(page):
    shape = r"(pytest_lemans|miniswen|benchmarks|bin|example_bench|session|trial|tests/(?!files/)\w+(?=/))/[\w./-]+"
    named = [span for span in page.code_spans if re.fullmatch(shape, span)]
    assert [name for name in named if not (ROOT / name).exists() and not (ROOT / "pytest_lemans" / name).exists()] == []


def test_the_readme_leads_to_every_page():
    assert BY_PATH.keys() - {file for file, _ in README.links} == {README.path.resolve()}


def test_pages_that_the_product_names_exist():
    sources = [path for pattern in ("*.py", "*.template") for path in (ROOT / "pytest_lemans").rglob(pattern)]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
