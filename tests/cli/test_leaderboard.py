import csv
import json
from pathlib import Path

import pytest

from pytest_lemans.cli.main import main
from tests.reports.statistics.stores import store, sweep

GEM_RUNS = Path(__file__).parents[3] / "shared/data/gem-runs"


@pytest.fixture
def shown(tmp_path, capsys):
    def run(*flags, runs=tmp_path):
        assert main(["leaderboard", str(runs), *flags]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def board(shown):
    return lambda *flags, **where: json.loads(shown("--format", "json", *flags, **where))


def test_tasks_weigh_the_same_and_invalid_trials_are_in_one_rate_only(tmp_path, board, shown):
    sweep(tmp_path, "1110 0 1-0 --", duration=60)
    found = board()
    (row,) = found["standings"]
    assert row["solve_rate"]["value"] == pytest.approx((3 / 4 + 0 + 1 / 2) / 3)
    assert row["solve_rate_with_invalid"] == pytest.approx((3 / 4 + 0 + 1 / 3 + 0) / 4)
    assert (found["k"], row["tasks_with_k"], row["pass_at_k"], row["pass_all_k"]) == (2, 2, 1, 0.25)
    assert (row["cost_per_solve_usd"], row["seconds_per_trial"]) == (10 / 4, 60)
    assert found["warnings"] == ["m has only invalid trials of 1 task: t3"]
    assert "100.0% (2 tasks)  25.0% (2 tasks)  27.1%         3/4    7/10    $2.5        1m 0s" in shown()
    assert board("-k", "5")["standings"][0]["pass_at_k"] is None


def test_ties_share_a_rank_and_the_oracle_has_none(tmp_path, board, shown):
    for model, tasks in {"low": "0 0", "one": "1 0", "two": "0 1", "down": "- -"}.items():
        sweep(tmp_path, tasks, model=model)
    sweep(tmp_path, "1 1 1", agent="oracle", model=None, cost=0)
    found = board()
    ranks = [(row["rank"], row["model"]) for row in found["standings"]]
    assert ranks == [(1, "one"), (1, "two"), (3, "low"), (None, "down"), (None, None)]
    assert found["tasks"] == 2
    lines = list(csv.DictReader(shown("--format", "csv").splitlines()))
    assert [line["solve_rate"] for line in lines] == ["0.5", "0.5", "0.0", "", "1.0"]


@pytest.mark.parametrize(
    ("tasks", "ranks"),
    [
        ("1", [(1, "high"), (2, "low"), (None, "new")]),
        ("1 - - - -", [(1, "high"), (2, "low"), (None, "new")]),
        ("1 1 1 1", [(1, "new"), (2, "high"), (3, "low")]),
        ("1 1 1 0", [(1, "high"), (2, "low"), (None, "new")]),
        ("1 0 0 0 0", [(1, "high"), (2, "low"), (2, "new")]),
    ],
)
def test_a_rank_that_missing_tasks_could_change_is_not_given(tmp_path, board, tasks, ranks):
    for model, own in {"high": "1 1 1 0 0", "low": "1 0 0 0 0", "new": tasks}.items():
        sweep(tmp_path, own, model=model)
    found = board()
    assert [(row["rank"], row["model"]) for row in found["standings"]] == ranks
    assert any(line.startswith("no rank") for line in found["warnings"]) == (ranks[-1][0] is None)


def test_a_score_on_tasks_that_have_since_changed_wins_no_rank(tmp_path, board):
    for day, (model, tasks) in enumerate({"early": "1 1", "late": "1 0"}.items(), 1):
        phases = [{"name": "agent", "started_at": f"2020-01-0{day}T00:00:00Z"}]
        sweep(tmp_path, tasks, model=model, task_digest=model, phases=phases)
    assert [(row["rank"], row["model"]) for row in board()["standings"]] == [(1, "late"), (None, "early")]


def test_unknown_spend_gives_no_cost(tmp_path, board):
    store(tmp_path, "a", 1)
    store(tmp_path, "a", None, cost=None)
    (row,) = board()["standings"]
    assert (row["cost_usd"], row["cost_per_solve_usd"], row["known_cost_usd"]) == (None, None, 1)


@pytest.mark.parametrize(("first", "second", "solved"), [(None, 1, 1), (0, 1, 1), (1, 0, 0), (1, None, 1)])
def test_a_restart_and_its_source_are_one_attempt(tmp_path, board, first, second, solved):
    source = store(tmp_path, "a", first, cost=3)
    store(tmp_path, "a", second, cost=5, restarted_from={"trial": source.id}, inherited_usage={"cost_usd": 2})
    found = board()
    (row,) = found["standings"]
    assert (row["trials"], row["invalid"], row["solved"], row["cost_usd"]) == (1, 0, solved, 6)
    assert bool(found["warnings"]) == (None not in (first, second))


def test_warnings_name_only_what_should_be_equal(tmp_path, board):
    def settings(model, timeout):
        return {"model": model, "settings_digest": model, "settings": {"agent": {"model": model, "timeout": timeout}}}

    sweep(tmp_path, "1 1", task_digest="old", **settings("a", 60))
    sweep(tmp_path, "1 1", task_digest="old", **settings("b", 60))
    assert board()["warnings"] == []
    sweep(tmp_path, "1", task_digest="new", **settings("c", 90))
    assert board()["warnings"] == [
        "c did not face 1 task of 2: t1",
        "agent.timeout (60, 90) differs between trials of 1 task: t0",
        "task_digest differs between trials of 1 task: t0",
        "no rank, since missing or changed tasks could change it: c",
    ]
    assert board("--model", "a", "--task", "t1")["standings"][0]["trials"] == 1


def test_by_task_finds_what_tells_no_models_apart(tmp_path, board, shown):
    store(tmp_path, "hard", 0, model="a", checks={"easy": "pass", "split": "pass", "<b>|x": "fail"})
    store(tmp_path, "hard", 0, model="b", checks={"easy": "pass", "split": "fail", "<b>|x": "fail (allowed)"})
    store(tmp_path, "hard", 1, agent="oracle", model=None, checks={"easy": "pass", "<b>|x": "pass"})
    store(tmp_path, "free", 1, model="a")
    damaged = store(tmp_path, "free", 1, model="b")
    damaged.write("checks.json", "{")
    found = board("--by", "task")
    hard, free = found["tasks"]
    assert (hard["solved_by"], hard["always_passed"], hard["never_passed"]) == ("none", ["easy"], ["<b>|x"])
    assert (free["solved_by"], free["trials_with_checks"]) == ("all", 0)
    assert found["warnings"] == [f"the checks of 1 trial could not be read: {damaged.id}"]
    assert "| hard | none of 2 trials | `<b>\\|x` |" in shown("--by", "task", "--format", "markdown")
    assert shown("--by", "task", "--format", "csv").splitlines()[1] == "hard,0.0,none,2,2,0,2,3,1,1"


def test_a_folder_named_twice_counts_once_and_damage_is_named(tmp_path, board):
    store(tmp_path, "a", 1)
    damaged = store(tmp_path, "a", 0)
    damaged.write("result.json", "{")
    found = board("--runs-dir", str(tmp_path))
    assert found["standings"][0]["trials"] == 1
    assert found["warnings"] == [f"1 unreadable result left out: {damaged.path}/result.json"]


@pytest.mark.parametrize(("flags", "message"), [([], "no results in"), (["-k", "0"], "give 1 or more")])
def test_bad_input(tmp_path, capsys, flags, message):
    assert main(["leaderboard", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not GEM_RUNS.is_dir(), reason="the gem's stored runs are not beside the repository")
def test_the_gems_runs(board):
    assert sum(row["trials"] for row in board(runs=GEM_RUNS)["standings"]) == 15


def test_the_oracles_score_is_not_shown_beside_the_benchs_model(tmp_path, shown, capsys):
    store(tmp_path, "a", 1, agent="oracle", model="host/unused")
    assert "unused" not in shown()
    assert main(["compare", "oracle", "oracle", "--runs-dir", str(tmp_path)]) == 0
    assert "unused" not in capsys.readouterr().out
