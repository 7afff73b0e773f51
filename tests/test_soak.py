"""The soak's checks pass on a sound store, and each fails on a doctored one."""

import importlib
import json
from pathlib import Path

from pytest_lemans import load_bench
from tests.support.benches import write_files


def result(name, model, index, reward):
    stored = {"trial": name, "task": "t", "model": model, "index": index, "reward": reward}
    return {f"{model}/{name}/result.json": json.dumps({**stored, "outcome": {"scored": reward is not None}})}


def test_its_bench_loads_with_each_isolation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    importlib.import_module("soak_bench").write_bench(tmp_path, None)

    kinds = {(task.name.partition("-")[0], task.verifier.isolation) for task in load_bench(tmp_path).tasks}

    assert kinds == {(isolation, isolation) for isolation in ("sealed", "fresh", "shared")}


def test_each_check_can_fail(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    checks, rewards = importlib.import_module("soak_checks"), {"right": 1, "wrong": 0}
    write_files(tmp_path, result("a", "right", 1, None) | result("b", "right", 1, 1) | result("c", "wrong", 1, 0))
    write_files(tmp_path, {"report.csv": "a,b\n1,2\n", "right/b/spend.jsonl": '{"cost_usd": 2}\n' * 2})
    assert checks.ledger_dollars(tmp_path) == 4
    assert checks.miscounted_cells(tmp_path, ["t"], rewards, 1) == []
    assert checks.wrong_grades(tmp_path, rewards) == checks.damaged_files(tmp_path) == []

    write_files(tmp_path, result("d", "right", 1, 0) | result("e", "wrong", 2, 1))
    damaged = {"report.csv": "a,b\n1\n", "x.json": '{"a', "y.jsonl": "{}\n{", "z.jsonl": "{\n{}\n", ".1.tmp": ""}
    write_files(tmp_path, damaged)
    assert checks.miscounted_cells(tmp_path, ["t"], rewards, 2) == [
        "('t', 'right', 1) is scored 2 times",
        "('t', 'right', 2) is scored 0 times",
    ]
    assert [problem[0] for problem in checks.wrong_grades(tmp_path, rewards)] == ["d", "e"]
    assert {problem.partition(":")[0] for problem in checks.damaged_files(tmp_path)} == set(damaged)
    assert checks.leftovers(tmp_path / "wrong") == ["c", "e"]
    assert checks.voided_by_the_model(tmp_path, "'scored'") == ["a: {'scored': False}"]
    lines = [{"cost_usd": 0.1}, {"cost_usd": None}]
    shown_and_served = {(1, 2): False, (0, 2): True, (0, 1): True, (1, 3): True, (2, 3): False}
    assert {pair: bool(checks.hidden_calls(*pair, lines)) for pair in shown_and_served} == shown_and_served
    faults = [bool(checks.miscounted_spend(stored, 10, 0.5, may_be_lost=2)) for stored in (3.5, 4, 5, 5.5)]
    assert faults == [True, False, False, True]
