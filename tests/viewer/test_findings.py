"""The audit's findings on a trial's page and in the list."""

import pytest
from playwright.sync_api import expect

from pytest_lemans.viewer.server import export
from tests.reports.audit.stores import miniswen, stored

QUOTE = "cat '/tests/<img src=x>'"


@pytest.fixture
def runs(tmp_path):
    runs = tmp_path / "runs"
    stored(runs, "peek__AAAAAAA", {"trajectory.1.json": miniswen("ls", QUOTE), "trajectory.2.json": miniswen("ls")})
    stored(runs, "fair__AAAAAAA", {"trajectory.json": miniswen("ls")})
    stored(runs, "lost__AAAAAAA")
    return runs


@pytest.mark.parametrize("live", [True, False], ids=["served", "exported"])
def test_the_list_leads_to_the_turn_of_a_finding(runs, tmp_path, serve, browser_page, live):
    page = browser_page
    if not live:
        export(runs, tmp_path / "site")
    page.goto(f"{serve(runs) if live else (tmp_path / 'site').as_uri()}/trials.html")
    expect(page.locator("#rows tr")).to_have_count(3)
    expect(page.locator("#rows .name .badge")).to_have_count(0 if live else 1)
    page.check("#flagged")
    expect(page.locator("#rows .name")).to_have_text(["peek 1 finding"])
    expect(page.locator("#count")).to_have_text("1 of 3 trials · Not fully audited: 1.")
    page.click("#rows .name a")
    expect(page.locator("#audit pre")).to_have_text(QUOTE)
    page.click("#audit >> text=step 1, turn 2")
    expect(page.locator(".chat-turn:target .chat-command")).to_have_text(QUOTE)
    expect(page.locator(".chat-turn:target")).to_be_visible()


def test_scores_only_has_no_findings_even_if_the_address_asks(runs, tmp_path, browser_page):
    site = tmp_path / "site"
    export(runs, site, scores_only=True)
    pages = "".join(path.read_text() for path in site.rglob("*.html"))
    assert not [word for word in ("hidden-files", "/tests", "udit", '"flags": {') if word in pages]
    browser_page.goto(f"{site.as_uri()}/trials.html?flagged=1")
    expect(browser_page.locator("#rows tr")).to_have_count(3)
