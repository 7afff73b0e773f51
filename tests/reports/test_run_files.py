import json
from unittest.mock import ANY

from pytest_lemans.reports.run_files import RunFiles
from tests.support.rows import row


def test_the_three_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-12345678")
    rows = [row("a", cost=1), row("b", None, cost=0.5, detail="refused sk-12345678")]
    earlier = row("a", None, 0.25, trial="earlier")
    RunFiles(run_id="run-1", rows=rows, superseded=[earlier], skipped=3).write(tmp_path / "runs")
    files = {path.name: path.read_text() for path in (tmp_path / "runs").iterdir()}

    figures = {
        "trials": 2,
        "scored": 1,
        "invalid": 1,
        "solved": 1,
        "solve_rate": 1.0,
        "solve_rate_with_invalid": 0.5,
        "credit": 1.0,
        "cost_usd": 1.75,
        "known_cost_usd": 1.75,
        "unknown_costs": 0,
        "unknown_calls": 0,
        "replaced_invalid": 1,
        "older_trials": 0,
    }
    assert sorted(files) == ["report.csv", "summary.json", "summary.md"]
    assert json.loads(files["summary.json"]) == {
        "format": 2,
        "finished_at": ANY,
        "run_id": "run-1",
        **figures,
        "skipped": 3,
        "groups": [{"agent": "miniswen", "model": "host/m", "variant": None, **figures}],
        "trial_ids": ["a__abcdefg", "b__abcdefg"],
        "superseded_trial_ids": ["earlier"],
    }
    for text in ("2 trials: 1 scored, 1 invalid, 1 solved (100%) · $1.7500", "3 trials skipped", "| a | miniswen |"):
        assert text in files["summary.md"]
    assert files["report.csv"].endswith(",refused <filtered>\n")


def test_unknown_figures_are_null(tmp_path):
    RunFiles(run_id="run-1", rows=[row(reward=None, cost=None)]).write(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[key] for key in ("solve_rate", "credit", "cost_usd", "unknown_costs")] == [None, None, None, 1]


def test_a_model_name_cannot_leave_the_summarys_code_block(tmp_path):
    RunFiles(run_id="run-1", rows=[row(model="```"), row(model="b")]).write(tmp_path)
    assert "\n````text\n```  " in (tmp_path / "summary.md").read_text()
