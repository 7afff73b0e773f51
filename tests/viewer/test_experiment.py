import json
import re
from urllib.error import HTTPError
from urllib.parse import unquote
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from pytest_lemans.cli.main import main as lemans
from pytest_lemans.results.unfinished import mark_unfinished
from pytest_lemans.viewer.catalogue import Catalogue
from pytest_lemans.viewer.overview import overview_page
from pytest_lemans.viewer.rendering import Site
from pytest_lemans.viewer.server import export
from tests.support.benches import write_files
from tests.support.stored import store

HOSTILE = "</svg><img src=x onerror=alert(1)>\"'&#?"
FLIP = {"task": HOSTILE, "pairs": 4, "solved_a": 4, "solved_b": 1, "trial_a": "add__old", "trial_b": "add__new"}
AB = {
    "verdict": "worse",
    "lines": [f"SECRET {HOSTILE}"],
    "margin": 0.1,
    "pairs": 64,
    "change": -0.25,
    "low": -0.4,
    "high": -0.1,
    "a": {"name": "main", "solved": 40},
    "b": {"name": HOSTILE, "solved": 24},
    "history": [[1, -1, -1, 1], [32, -0.2, -0.5, 0.15], [64, -0.25, -0.4, -0.1]],
    "per_solved": {"cost_usd": {"a": 2, "b": 1.4, "ratio": 0.7, "low": 0.5, "high": 0.9}, "seconds": None},
    "flipped": [FLIP, FLIP | {"task": "gone", "trial_a": "../x"}],
}


def summarise(runs, **changes):
    summary = {"finished_at": "2020-01-01T00:00:00Z", "trial_ids": ["add__new"], "ab": AB | changes}
    write_files(runs, {"summary.json": json.dumps(summary)})


@pytest.fixture
def runs(tmp_path):
    """A's trial is of an older version than B's, as with --base. Only it has checks."""
    runs = tmp_path / "runs"
    for day, (name, reward) in enumerate([("old", 1), ("new", 0)], 1):
        version = {"settings": {"agent": {"step_limit": day}}, "started_at": f"2020-01-0{day}T00:00:00Z"}
        files = {
            "agent.patch": f"--- a/f\n+++ b/f\n@@ -0,0 +1 @@\n+SECRET {name}\n",
            "trajectory.json": json.dumps({"steps": [{"source": "agent", "message": f"{name} {HOSTILE}"}]}),
        }
        write_files(store(runs, f"add__{name}", reward, day, task=HOSTILE, **version), files)
    write_files(runs / "m/add__old", {"checks.json": json.dumps({"checks": {"SECRET": "pass"}})})
    summarise(runs)
    assert [row.trial for row in Catalogue(runs).current().left_out] == ["add__old"]
    return runs


@pytest.mark.parametrize("served", [True, False])
def test_the_verdict_leads_to_a_flipped_pair(browser_page, serve, runs, tmp_path, served):
    page, complaints = browser_page, []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    if not served:
        export(runs, tmp_path / "site")
    page.goto(f"{serve(runs) if served else (tmp_path / 'site').as_uri()}/index.html")

    def box(selector):
        return page.locator(selector).first.evaluate("node => node.getBoundingClientRect().toJSON()")

    def fits_a_phone():
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.set_viewport_size({"width": 1200, "height": 700})

    assert page.locator("h2").first.inner_text() == "B is worse than A"
    assert "−25.0 points (−40.0 to −10.0)" in page.inner_text(".outcome")
    assert page.inner_text("#verdict-lines") == AB["lines"][0]
    assert page.locator("#per-solved tbody td").all_inner_texts() == ["$2", "$1.4", "0.7× (0.5× to 0.9×)"]
    assert page.locator("#flipped .name").all_inner_texts() == [HOSTILE, "gone (trials not found)"]
    zero, dot = box(".zero")["y"], box(".funnel circle")
    ten_points = zero - box(".margin")["y"]
    assert ten_points > 0
    assert (dot["y"] + dot["height"] / 2 - zero) / ten_points == pytest.approx(2.5, abs=0.1)
    assert page.locator("img").count() == 0
    fits_a_phone()

    page.click("#flipped a")
    expect(page.locator(".side > header h2")).to_have_text(["A: main", f"B: {HOSTILE}"])
    page.wait_for_load_state()
    assert page.locator(".verdict h2").all_inner_texts() == ["Solved", "Not solved"]
    assert page.locator(".diff .added").all_inner_texts() == ["+SECRET old", "+SECRET new"]
    for part in ("verdict", "figures", "patch-1", "conversation-1"):
        left, right = box(f"#left-{part}"), box(f"#right-{part}")
        assert left["y"] == right["y"]
        assert left["right"] < right["left"]
    page.fill("#right-conversation-1 .chat-search", "old")
    assert page.locator(".chat-count").all_inner_texts() == ["", "0 of 1 messages"]
    assert page.locator("img").count() == 0
    fits_a_phone()
    page.get_by_role("link", name="add__old").click()
    expect(page.locator(".whose")).to_contain_text("older version")
    assert complaints == []


def test_a_served_trial_opens_beside_the_others_of_its_task(browser_page, serve, tmp_path):
    for trial, reward in {"add__1": 1, "add__2": 1, "add__3": 0, "sub__4": 0}.items():
        store(tmp_path, trial, reward)
    page, base = browser_page, serve(tmp_path)
    page.goto(f"{base}/trials/add__1.html")
    page.click("#others summary")
    assert page.locator("#others a").all_inner_texts() == ["add__3", "add__2"]
    page.locator("#others a").first.click()
    expect(page.locator(".side > header a")).to_have_text(["add__1", "add__3"])
    for other in ("add__1", "sub__4", "nothing"):
        with pytest.raises(HTTPError, match="404") as refusal:
            urlopen(f"{base}/pairs/add__1/{other}.html")
        refusal.value.close()


def test_an_export_has_all_that_it_links_to_and_keeps_a_task_secret(runs, tmp_path):
    site = tmp_path / "site"
    for scores_only in (False, True):
        export(runs, site, scores_only=scores_only)
        assert [path.name for path in site.glob("pairs/*/*")] == ["add__new.html"]
        for page in site.rglob("*.html"):
            for link in re.findall(r'(?:href|src)="([^"#?]+)', page.read_text()):
                assert link.startswith("data:") or (page.parent / unquote(link)).is_file(), (page, link)
        assert any("SECRET" in page.read_text() for page in site.rglob("*.html")) != scores_only
        assert "B is worse than A" in (site / "index.html").read_text()


def test_a_verdict_is_withdrawn_once_another_run_begins(runs):
    catalogue = Catalogue(runs)
    before = catalogue.current()
    mark_unfinished(runs, None)
    after = catalogue.current()
    html = overview_page(after, Site())
    assert after.version != before.version
    assert "has not finished" in html
    assert "worse" not in html


def test_a_verdict_is_withdrawn_while_a_grade_behind_it_is_changed(runs):
    catalogue = Catalogue(runs)

    def is_shown_after(trial, change):
        assert lemans(["invalidate", str(runs / "m" / trial), change]) == 0
        return "B is worse than A" in overview_page(catalogue.current(), Site())

    assert is_shown_after("add__old", "--reason=it cheated")
    assert not is_shown_after("add__new", "--reason=it cheated")
    assert is_shown_after("add__new", "--undo")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"verdict": "great"}, "cannot be read (ab.verdict"),
        ({"low": float("nan")}, "cannot be read"),
        ({"pairs": 10**400}, "cannot be read"),
        ({"history": [[1, 0, 0, 0]] * 201}, "cannot be read (ab.history"),
        ({"flipped": [None]}, "cannot be read (ab.flipped.0"),
        ({"verdict": "undecided", "pairs": 0, "change": None, "history": [], "flipped": []}, "Undecided"),
        ({"verdict": "no_different", "pairs": 10**9, "low": 0, "high": 0, "history": []}, "within 10 points"),
        ({"verdict": "better", "margin": 0, "low": -100, "high": 100}, "B is better"),
    ],
)
def test_an_odd_summary_still_gives_a_page(runs, changes, words):
    summarise(runs, **changes)
    html = overview_page(Catalogue(runs).current(), Site())
    assert words in html
    assert "Leaderboard" in html
