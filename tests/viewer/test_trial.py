import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pytest_lemans.reports.trial_files import file_diffs
from pytest_lemans.viewer.catalogue import Catalogue
from pytest_lemans.viewer.rendering import Site, trial_page
from pytest_lemans.viewer.trial import trial_page_html

GEM_RUNS = Path(__file__).parents[3] / "shared/data/gem-runs"
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"
DONE = {"outcome": {"name": "completed"}}
PAGE = "/trials/cart__Ab3dE9x.html"


def store(runs, files=(), **result):
    directory = runs / "model/cart__Ab3dE9x"
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in dict(files).items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    record = {"trial": directory.name, "task": "cart", "agent": "miniswen", "reward": 0} | DONE | result
    (runs / "next.json").write_text(json.dumps(record))
    (runs / "next.json").replace(directory / "result.json")


def html_of(runs, **site):
    return trial_page_html(Catalogue(runs).current().entries[0], Site(**site))


def test_the_trials_of_a_run(browser_page, serve, made_runs):
    page, url = browser_page, serve(made_runs)
    pages = {entry.row.task: f"{url}/{trial_page(entry.key)}" for entry in Catalogue(made_runs).current().entries}
    page.goto(pages["solved"])
    assert page.inner_text("#verdict h2") == "Solved"
    assert page.locator(".diff .added").all_inner_texts() == ["+hello"]
    assert "no please" in page.inner_text("#checks-1")
    assert "One file will do." in page.text_content("#conversation-1")
    assert page.eval_on_selector(".shots img", "image => image.naturalWidth") == 1
    assert page.locator("#timeline .of-agent").count() == 1
    page.goto(pages["invalid"])
    assert "The grader gave no verdict." in page.inner_text("#verdict")
    assert "the grader broke" in page.inner_text("#log-1")

    page.goto(pages["multistep"])
    page.get_by_role("tab", selected=True).press("ArrowLeft")
    assert page.url.endswith("?step=2")
    page.reload()
    assert page.get_by_role("tabpanel").get_attribute("id") == "step-2"
    assert page.is_visible("#conversation-2")
    page.goto(f"{pages['multistep']}#{page.locator('#step-1 .chat-turn').first.get_attribute('id')}")
    assert page.get_by_role("tabpanel").get_attribute("id") == "step-1"


def test_what_was_stored_stays_text(browser_page, serve, tmp_path):
    checks = {"checks": {MARKUP: MARKUP}, "allowed_failures": {MARKUP: MARKUP}, "features": {MARKUP: [MARKUP]}}
    files = {
        "agent.patch": f"--- a/{MARKUP}\n+++ b/{MARKUP}\n@@ -0,0 +1 @@\n+{MARKUP}\n",
        "checks.json": json.dumps(checks),
        "verifier.log": MARKUP,
        '"><img src=x>.png': MARKUP,
        "page.html": MARKUP,
    }
    everywhere = dict.fromkeys(("task", "model", "grade_detail"), MARKUP)
    phases = [{"name": MARKUP, "started_at": "2026-01-01T00:00:00Z"}]
    store(tmp_path, files, warnings=[MARKUP], features={MARKUP: True}, phases=phases, **everywhere)
    browser_page.goto(serve(tmp_path) + PAGE)
    for part in ("h1", "#verdict", "#figures", "#timeline", "#checks-1", "#patch-1", "#log-1", "#record"):
        assert MARKUP in browser_page.text_content(part)
    assert browser_page.locator("main img, main script").count() == 0
    browser_page.get_by_role("link", name="page.html").click()
    assert MARKUP in browser_page.inner_text("body")
    assert browser_page.evaluate("window.ran") is None


def test_a_pending_trial_updates_and_keeps_its_folds(browser_page, serve, tmp_path):
    store(tmp_path, outcome={"name": "pending"}, reward=None)
    browser_page.goto(serve(tmp_path) + PAGE)
    assert browser_page.inner_text("#verdict h2") == "Pending"
    browser_page.click("#record summary")
    store(tmp_path, {"verifier.log": "all well"}, reward=1, steps=[DONE, DONE], backend="docker")
    expect(browser_page.locator("#verdict h2")).to_have_text("Solved", timeout=60_000)
    assert "all well" in browser_page.get_by_role("tabpanel").text_content()
    assert "docker" in browser_page.inner_text("#record")


def test_a_search_outlasts_an_update(browser_page, serve, tmp_path):
    def say(*messages):
        steps = [{"source": "agent", "message": message} for message in messages]
        store(tmp_path, {"trajectory.json": json.dumps({"steps": steps})}, outcome={"name": "pending"})

    say("apples")
    browser_page.goto(serve(tmp_path) + PAGE)
    browser_page.fill(".chat-search", "pears")
    say("apples", "pears")
    expect(browser_page.locator(".chat-count")).to_have_text("1 of 2 messages", timeout=60_000)
    expect(browser_page.locator(".chat-search")).to_be_focused()


@pytest.mark.parametrize(
    ("files", "result", "words"),
    [
        ({"checks.1.json": '{"failures": ["a"]}'}, {"steps": [DONE], "total_steps": 3}, "gate after step 1 of 3"),
        ({"checks.1.json": '{"failures": ["a"]}'}, {"steps": [DONE], "total_steps": 3}, "1 check failed"),
        ({}, {"steps": [DONE], "phases": [{"name": "verifier.1"}]}, "gate after step 1,"),
        ({}, {"steps": [DONE, DONE], "total_steps": 2}, "a reward of 0, and solving takes 1"),
        ({}, {"outcome": {"name": "agent_timeout"}}, "met its time limit"),
        ({}, {"previous_grades": [{"reward": 1, **DONE}]}, "It was regraded."),
        ({}, {"outcome": {"name": "cancelled"}, "previous_grades": [{"invalidated": True}]}, "Invalidated"),
        ({"checks.json": "[", "trajectory.json": b"\xff"}, {}, "is damaged"),
        ({"agent.patch": b"\xff\x00"}, {}, "This is not a diff."),
        ({"agent.patch": "--- a\n+++ b\n@@ -0,0 +1,99999 @@\n" + "+x\n" * 99_999}, {}, "Only its start"),
        ({"verifier.log": "x" * 2_000_000 + "the sum"}, {}, "the sum"),
    ],
)
def test_the_page_explains(tmp_path, files, result, words):
    store(tmp_path, files, **result)
    html = html_of(tmp_path)
    assert words in html
    assert len(html) < 500_000


def test_scores_only_gives_nothing_away(tmp_path):
    files = {"agent.patch": "secret", "verifier.log": "secret", "checks.json": '{"failures": ["secret"]}', "secret": ""}
    outcome = {"name": "completed", "detail": "secret"}
    store(tmp_path, files, outcome=outcome, grade_detail="secret", features={"secret": True}, tags=["secret"])
    assert "secret" in html_of(tmp_path)
    html = html_of(tmp_path, scores_only=True)
    assert "Not solved" in html
    assert "secret" not in html


@pytest.mark.skipif(not GEM_RUNS.is_dir(), reason="the gem's stored runs are not here")
def test_the_gems_results(browser_page, serve):
    url, entries = serve(GEM_RUNS), Catalogue(GEM_RUNS).current().entries
    for entry in entries:
        assert ("<h2>Solved</h2>" in trial_page_html(entry, Site())) == entry.row.solved
    browser_page.goto(f"{url}/{trial_page(entries[0].key)}")
    assert entries[0].row.outcome in browser_page.inner_text("#figures")


def test_a_diff_is_split_by_its_hunks_not_by_its_looks():
    edited, image = file_diffs(
        "diff --git a/a b.sql b/a b.sql\n--- a/a b.sql\t\n+++ b/a b.sql\t\n@@ -7,2 +7,2 @@\n--- old\n+++ new\n same\n"
        'diff --git "a/\\303\\251.png" "b/\\303\\251.png"\nnew file mode 100644\nGIT binary patch\nliteral 1\nIc\n'
    )
    assert edited.name == "a b.sql"
    assert edited.lines[1:] == [
        ("removed", "--- old", 7, None),
        ("added", "+++ new", None, 7),
        ("context", " same", 8, 8),
    ]
    assert (image.name, image.notes, image.lines) == ("é.png", ["new", "binary"], [])
