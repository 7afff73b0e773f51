import json

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from pytest_lemans.reports.rows import read_rows
from pytest_lemans.results.model import Outcome, Result, Usage
from pytest_lemans.results.store import Store
from tests.support.benches import stored_results, write_bench


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(tmp_path, outcome="completed", **fields):
    directory = Store(tmp_path / "runs").create("greeting", "oracle", None)
    grade = {"reward": 1.0, "credit": 0.5, "features": {"f": True}, "outcome": Outcome(name=outcome)}
    usage = Usage(cost_usd=2.5)
    directory.save(Result(trial=directory.id, task="greeting", agent="oracle", usage=usage, **grade, **fields))
    return directory


def test_trials_lose_their_grade_keep_their_spend_and_come_back_exactly(tmp_path):
    trials = [stored(tmp_path), stored(tmp_path, "agent_timeout")]
    before = [(trial.path / "result.json").read_bytes() for trial in trials]
    names = [trials[0].id, f"{trials[1].path}/", str(trials[0].path)]

    assert main(["invalidate", *names, "--reason", "it cheated"]) == 0
    for trial in trials:
        result = trial.load()
        assert (result.outcome.name, result.outcome.detail) == ("cancelled", "it cheated")
        assert (result.reward, result.credit, result.features, result.usage.cost_usd) == (None, None, None, 2.5)
        assert [(grade.reward, grade.credit) for grade in result.previous_grades] == [(1, 0.5)]
    assert [row.scored for row in read_rows([tmp_path / "runs"]).rows] == [False, False]

    assert main(["invalidate", *names, "--undo"]) == 0
    assert [(trial.path / "result.json").read_bytes() for trial in trials] == before
    assert [file.name for file in trials[0].path.iterdir()] == ["result.json"]


def test_undoing_keeps_an_edit_made_meanwhile(tmp_path):
    trial = stored(tmp_path)
    main(["invalidate", trial.id, "--reason", "why"])
    file = trial.path / "result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tags": ["seen"]}))
    main(["invalidate", trial.id, "--undo"])
    result = trial.load()
    assert (result.solved, result.credit, result.tags, result.previous_grades) == (True, 0.5, ["seen"], None)


def test_a_resume_runs_an_invalidated_trial_again(tmp_path, pytester):
    task = load_bench(write_bench(tmp_path / "bench", verifier={"isolation": "shared"})).tasks[0]
    trial = stored(tmp_path, task_digest=task.task_digest, profile_digest=task.profile_digest)
    resume = (tmp_path / "bench", "--lemans-resume", f"--lemans-runs-dir={tmp_path / 'runs'}")
    assert pytester.runpytest(*resume).ret == 0
    assert len(stored_results(tmp_path / "runs")) == 1
    assert main(["invalidate", str(trial.path), "--reason", "why"]) == 0
    assert pytester.runpytest(*resume).ret == 0
    assert sorted(result["outcome"]["name"] for result in stored_results(tmp_path / "runs")) == [
        "cancelled",
        "completed",
    ]


def test_one_refusal_leaves_every_named_trial_as_it_was(tmp_path, capsys):
    sound, running, invalidated = stored(tmp_path), stored(tmp_path, "pending"), stored(tmp_path)
    main(["invalidate", invalidated.id, "--reason", "first"])
    for arguments, message in [
        ([running.id, "--reason", "why"], "still running"),
        ([invalidated.id, "--reason", "why"], "already invalidated"),
        (["absent", "--reason", "why"], "no readable trial absent"),
        ([invalidated.id, "--undo"], "nothing to undo"),
        (["--reason", " "], "is empty"),
        ([], "--reason"),
    ]:
        assert main(["invalidate", sound.id, *arguments]) == 1
        assert message in capsys.readouterr().err
        assert sound.load().solved
        assert invalidated.load().outcome.detail == "first"
