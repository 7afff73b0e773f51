import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pytest_lemans.reports.statistics.leaderboard import leaderboard
from pytest_lemans.reports.statistics.pages import leaderboard_page
from pytest_lemans.viewer.catalogue import Catalogue
from pytest_lemans.viewer.overview import overview_page, score_against_cost, trials_page
from pytest_lemans.viewer.rendering import Site
from tests.support.stored import store

GEM_RUNS = Path(__file__).parents[3] / "shared/data/gem-runs"
HOSTILE = "</script><img src=x onerror=alert(1)>\"'&#?"
PATIENCE = 60_000


@pytest.fixture
def runs(tmp_path):
    store(tmp_path, "add__1", 1.0, 0.5)
    store(tmp_path, "add__2", 0.0, 2.0)
    store(tmp_path, "add__3", None, None)
    store(tmp_path, "add__4", 1.0, 10.0, variant="terse")
    store(tmp_path, "sub__5", 1.0, 0.1, model="other/m")
    return tmp_path


def visit(page, base, path):
    page.goto(f"{base}/{path}")


def listed(page):
    return page.locator("#rows td:last-child").all_inner_texts()


def test_cells_lead_to_exactly_their_trials(browser_page, serve, runs):
    page = browser_page
    visit(page, serve(runs), "index.html")
    links = page.locator("#grid td a")
    assert links.all_inner_texts() == ["1/2 1 invalid", "1/1", "1/1"]
    assert links.nth(1).get_attribute("href") == "trials/add__4.html"
    links.first.click()
    expect(page.locator("#rows td:last-child")).to_have_text(["1", "2", "3"], timeout=PATIENCE)


def test_filters_sorting_and_stars_live_in_the_address_and_in_storage(browser_page, serve, runs):
    page, base = browser_page, serve(runs)
    visit(page, base, "trials.html")
    page.locator("#sort-cost").press("Enter")
    assert listed(page) == ["4", "2", "1", "5", "3"]
    page.keyboard.press("Enter")
    assert listed(page) == ["5", "1", "2", "4", "3"]
    page.fill("#q", "ADD")
    page.select_option("#outcome", "completed")
    assert page.url.endswith("?q=ADD&outcome=completed&sort=cost&reverse=1")
    visit(page, base, "trials.html")
    assert listed(page) == ["1", "2", "4"]
    page.get_by_label("Star add__2").press("Space")
    page.check("#starred")
    assert listed(page) == ["2"]
    visit(page, base, "trials.html?model=other/m&sort=nonsense&page=9")
    assert listed(page) == ["5"]
    page.select_option("#variant", "terse")
    assert page.inner_text("#count") == "No trial matches these filters."
    page.click("#clear")
    assert len(listed(page)) == 5


def test_a_long_list_is_drawn_a_page_at_a_time(browser_page, serve, tmp_path):
    for number in range(102):
        store(tmp_path, f"add__{number}")
    visit(browser_page, serve(tmp_path), "trials.html?sort=trial")
    assert len(listed(browser_page)) == 100
    browser_page.click("#next")
    browser_page.reload()
    assert listed(browser_page) == ["100", "101"]


def test_the_list_follows_a_run_and_keeps_focus_and_filters(browser_page, serve, runs):
    page = browser_page
    visit(page, serve(runs), "trials.html?q=sub&sort=trial")
    page.get_by_label("Star sub__5").focus()
    store(runs, "sub__0")
    expect(page.locator("#rows td:last-child")).to_have_text(["0", "5"], timeout=PATIENCE)
    expect(page.get_by_label("Star sub__5")).to_be_focused()
    assert "6 trials" in page.inner_text("#summary")


def test_the_overview_says_what_to_do_and_then_follows_the_run(browser_page, serve, tmp_path):
    page = browser_page
    visit(page, serve(tmp_path), "index.html")
    assert "lemans run" in page.inner_text("main")
    store(tmp_path, "sub__1")
    link = page.locator("#grid td a[href='trials/sub__1.html']")
    link.focus(timeout=PATIENCE)
    store(tmp_path, "add__2")
    expect(page.locator("#grid td a")).to_have_count(2, timeout=PATIENCE)
    expect(link).to_be_focused()


def test_names_stay_text_and_fit_a_narrow_window(browser_page, serve, tmp_path):
    for number in range(2):
        store(tmp_path, f"a__{number}", task=HOSTILE, agent=HOSTILE, model=HOSTILE, variant=HOSTILE + "\u202e")
    (store(tmp_path, "<img src=x>__AAAAAAA") / "result.json").write_text("{")
    page = browser_page
    page.set_viewport_size({"width": 380, "height": 700})

    def check(task):
        expect(page.locator(task).first).to_have_text(HOSTILE, timeout=PATIENCE)
        assert "<img src=x>__AAAAAAA" in page.inner_text("#unreadable")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 380

    visit(page, serve(tmp_path), "index.html")
    check("#grid tbody th")
    page.click("#grid td a")
    check("#rows .name")
    assert len(listed(page)) == 2


@pytest.mark.parametrize("source", ["product", "gem"])
def test_real_runs_show_the_figures_of_the_reports(browser_page, serve, request, source):
    if source == "gem" and not GEM_RUNS.is_dir():
        pytest.skip("the gem's stored runs are not in ../shared/data")
    runs = GEM_RUNS if source == "gem" else request.getfixturevalue("made_runs")
    page, base, trials = browser_page, serve(runs), Catalogue(runs).current().trials
    visit(page, base, "index.html")
    cells = [text.strip() for text in page.locator("#leaderboard :is(th, td)").all_text_contents()]
    assert cells == [cell for line in leaderboard_page(leaderboard(trials)).tables[0] for cell in line]
    visit(page, base, "trials.html?grade=solved")
    assert page.inner_text("#count").startswith(f"{sum(trial.row.solved for trial in trials)} of {len(trials)} trials")


def test_scores_only_pages_hold_nothing_of_a_task(tmp_path):
    for number in range(2):
        outcome = {"name": "completed", "detail": "SECRET"}
        secrets = {"features": {"SECRET": True}, "tags": ["SECRET"], "settings": {"verifier": {"SECRET": number}}}
        store(tmp_path, f"add__{number}", outcome=outcome, **secrets)
    (store(tmp_path, "add__AAAAAAA", folder="SECRET") / "result.json").write_text(json.dumps(["SECRET"]))
    listing = Catalogue(tmp_path).current()
    assert (len(listing.entries), len(listing.left_out), len(listing.unreadable)) == (1, 1, 1)
    for page in (overview_page, trials_page):
        assert "SECRET" in page(listing, Site())
        assert "SECRET" not in page(listing, Site(live=False, scores_only=True))


@pytest.mark.parametrize("costs", [[0], [0.3], [4, 4, 4], [0, 50], [0.001, 90]])
def test_the_plot_places_what_has_a_cost_and_names_the_rest(tmp_path, costs):
    for number, cost in enumerate(costs):
        store(tmp_path, f"add__{number}", cost=cost, model=f"m{number}")
    store(tmp_path, "add__unpriced", cost=None, model="unpriced")
    store(tmp_path, "add__weak", 0.0, 1.0, model="weak")
    store(tmp_path, "add__lost", None, 1.0, model="lost")
    trials = Catalogue(tmp_path).current().trials
    plot = score_against_cost(leaderboard(trials).standings, trials)
    assert plot.left_out == ["unpriced (cost unknown)", "lost (nothing scored)"]
    assert [point.cost for point in plot.points] == [f"${cost:g}" for cost in (*costs, 1)]
    assert len({(point.label_x, point.label_y) for point in plot.points}) == len(costs) + 1
    across = [plot.x_ticks[0][0], *sorted(point.x for point in plot.points), plot.x_ticks[-1][0]]
    assert across == sorted(across)
    assert [point.x for point in plot.points[:-1]] == sorted(point.x for point in plot.points[:-1])
