"""No rate mixes trials that measured different things."""

import json

import pytest

from pytest_lemans.cli.main import main
from pytest_lemans.reports.rows import read_rows
from tests.support.stored import store

SETTINGS = {"agent": {"timeout": 60, "files": []}, "verifier": {"isolation": "shared", "timeout": 60}}
OURS = {"format": 2, "task_digest": "t", "profile_digest": "p", "settings": SETTINGS, "endpoint": "a.example"}
GEM = {"format": None, "settings": None, "endpoint": None}
MINISWEN = {"agent": "miniswen"}
READ_NOTES = {"agent_notes": {"AGENTS.md": "read"}}


def setting(section, **values):
    return {"settings": SETTINGS | {section: SETTINGS[section] | values}}


def on(day):
    return f"2026-01-{day:02}T00:00:00Z"


def trial(runs, day, reward=1.0, cost=1.0, **fields):
    store(runs, f"a__{day:07}", reward, cost, **OURS | {"phases": [{"name": "agent", "started_at": on(day)}]} | fields)


def days(rows):
    return [row.started_at.day for row in rows]


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ({}, {"task_digest": "u"}, "the task's files"),
        ({}, setting("agent", files=[{"name": "AGENTS.md", "sha256": "1"}]), "agent.files"),
        ({}, setting("verifier", isolation="fresh"), "verifier.isolation"),
        (setting("agent", options={"fast": True}), setting("agent", options={"fast": 1}), "agent.options.fast"),
        ({}, {"endpoint": "b.example"}, "the model's endpoint"),
        ({}, {"profile_digest": "q", "settings_digest": "other"}, None),
        ({"files_digest": "f"}, {"files_digest": "f", "task_digest": "u"}, None),
        ({}, {"settings": dict(reversed(SETTINGS.items()))}, None),
        ({"endpoint": None}, {}, None),
        ({}, setting("agent", user=None), None),
        ({}, setting("agent", user="nobody"), "agent.user"),
        (MINISWEN | {"format": 1}, MINISWEN, None),
        (MINISWEN | {"format": 1}, MINISWEN | READ_NOTES, "whether miniswen reads AGENTS.md"),
        (MINISWEN, MINISWEN | READ_NOTES, None),
        (GEM, {}, None),
        (GEM, {"profile_digest": "q"}, "the bench's files"),
        (GEM, setting("verifier", isolation="fresh"), "verifier.isolation"),
    ],
)
def test_what_makes_a_trial_older(tmp_path, old, new, differs):
    trial(tmp_path, 1, **old)
    trial(tmp_path, 2, **new)
    rows, _, left_out = read_rows([tmp_path])
    assert (days(rows), [row.differs for row in left_out]) == (([2], [(differs,)]) if differs else ([1, 2], []))


def test_one_of_the_gems_does_not_join_two_of_ours(tmp_path):
    trial(tmp_path, 1, **setting("agent", timeout=1))
    trial(tmp_path, 2, **GEM)
    trial(tmp_path, 3)
    assert days(read_rows([tmp_path]).rows) == [2, 3]


def test_a_regrade_renews_the_grading_and_not_the_agents_settings(tmp_path):
    def regraded(day):
        return {"task_digest": "mended", "previous_grades": [{"task_digest": "t", "replaced_at": on(day)}]}

    trial(tmp_path, 1, **regraded(9), **setting("agent", timeout=1))
    trial(tmp_path, 2, **regraded(8))
    trial(tmp_path, 3)
    assert days(read_rows([tmp_path]).rows) == [2]


@pytest.fixture
def mended(tmp_path, monkeypatch, capsys):
    """A lenient grader gave 1, and the mended one gives 0."""
    monkeypatch.chdir(tmp_path)
    trial(tmp_path / "runs", 1, 1.0, 2)
    trial(tmp_path / "runs", 2, 0.0, 3, task_digest="mended")

    def lemans(*arguments):
        assert main(list(arguments)) == 0
        return "".join(capsys.readouterr())

    return lemans


def test_every_report_uses_the_newest_and_counts_all_spend(mended, tmp_path):
    said = "1 older trial left out, which measured something else (the task's files)"
    assert "1 trial: 1 scored, 0 invalid, 0 solved (0%) · $5.0000" in mended("report")
    for command in (
        ["report", "-A"],
        ["report", "--format=csv"],
        ["leaderboard"],
        ["leaderboard", "--by=task"],
        ["compare", "runs", "runs"],
        ["view", "--export=site"],
    ):
        assert said in mended(*command)
    [standing] = json.loads(mended("leaderboard", "--format=json"))["standings"]
    assert (standing["solve_rate"]["value"], standing["cost_usd"], standing["older_trials"]) == (0, 5, 1)
    assert [page.name for page in tmp_path.glob("site/trials/*")] == ["a__0000002.html"]
    for page in ("index", "trials"):
        assert "1 older trial left out" in (tmp_path / f"site/{page}.html").read_text()


def test_all_versions_are_rows_of_their_own(mended, tmp_path):
    report = json.loads(mended("report", "-A", "model", "--all-versions", "--format=json"))
    assert [(row["version"], row["solved"]) for row in report["rows"]] == [("newest", 0), ("older 1", 1)]
    assert (report["summary"]["solve_rate"], report["summary"]["cost_usd"]) == (0, 5)
    standings = json.loads(mended("leaderboard", "--all-versions", "--format=json"))["standings"]
    assert [(each["rank"], each["older"], each["solved"]) for each in standings] == [(1, 0, 0), (None, 1, 1)]
    assert "a (older 1)" in mended("leaderboard", "--all-versions", "--by=task")
    assert "1 task changed between A and B" in mended("compare", "m~1", "m", "--all-versions")
    mended("view", "--export=site", "--all-versions")
    assert "older 1" in (tmp_path / "site/index.html").read_text()
    assert len(list(tmp_path.glob("site/trials/*"))) == 2
