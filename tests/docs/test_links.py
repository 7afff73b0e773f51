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
    reached = [README.path.resolve()]
    for path in reached:
        reached += {file for file, _ in BY_PATH[path].links if file in BY_PATH} - set(reached)
    assert BY_PATH.keys() - set(reached) == set()


def test_the_manual_stays_short():
    written = [README.path, *ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")]
    words = {path.relative_to(ROOT).as_posix(): len(path.read_text().split()) for path in written}
    assert {name: count for name, count in words.items() if "guides/" in name and count >= 700} == {}
    assert sum(words.values()) <= 15_000, words


def test_pages_that_the_product_names_exist():
    sources = [path for pattern in ("*.py", "*.template") for path in (ROOT / "pytest_lemans").rglob(pattern)]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
