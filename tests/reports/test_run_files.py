import json

from pytest_lemans.reports.run_files import write_run_files
from tests.support.rows import row


def test_the_three_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-12345678")
    rows = [row("a", cost=1), row("b", None, cost=0.5, detail="refused sk-12345678")]
    write_run_files(tmp_path / "runs", "run-1", rows, superseded=[row("a", None, 0.25, trial="earlier")], skipped=3)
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
    }
    assert sorted(files) == ["report.csv", "summary.json", "summary.md"]
    assert json.loads(files["summary.json"]) == {
        "format": 1,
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
    write_run_files(tmp_path, "run-1", [row(reward=None, cost=None)])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[key] for key in ("solve_rate", "credit", "cost_usd", "unknown_costs")] == [None, None, None, 1]


def test_a_model_name_cannot_leave_the_summarys_code_block(tmp_path):
    write_run_files(tmp_path, "run-1", [row(model="```"), row(model="b")])
    assert "\n````text\n```  " in (tmp_path / "summary.md").read_text()
