"""Instances of our own, in SWE-bench's shape, through the real swebench package."""

import json

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from tests.support.benches import stored_results

FIX = "--- a/sums.sh\n+++ b/sums.sh\n@@ -1 +1 @@\n-add() { echo 0; }\n+add() { echo 3; }\n"
EVALUATION = """#!/bin/bash
set -uxo pipefail
cd /testbed
echo 'raise SystemExit("rewritten")' >/tests/swebench/harness/grading.py
: '>>>>> Start Test Output'
(set +x; . ./sums.sh; echo "PASSED t.py::test_loads"
[ "$(add)" = 3 ] && r=PASSED || r=FAILED; echo "$r t.py::test_add")
: '>>>>> End Test Output'
"""
INSTANCE = {
    "instance_id": "acme__sums-1",
    "repo": "acme/sums",
    "version": "1",
    "base_commit": "0" * 40,
    "patch": FIX,
    "problem_statement": "One and two make 0.\r\n",
    "FAIL_TO_PASS": '["t.py::test_add"]',
    "PASS_TO_PASS": ["t.py::test_loads"],
    "image": "acme/sums:1",
    "eval_script": EVALUATION,
    "log_parser": "parse_log_pytest",
    "eval_type": "pass_and_fail",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(folder, *rows, encoding="utf-8"):
    (folder / "set.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows), encoding=encoding)
    return main(["import", "swebench", "set.jsonl", "--bench=bench"])


def test_the_gold_patch_resolves_an_instance_and_becomes_its_prediction(tmp_path, capsys):
    from tests.support.docker import test_image

    assert imported(tmp_path, INSTANCE, encoding="utf-8-sig") == 0
    task = tmp_path / "bench/tasks/acme__sums-1"
    (task / "task.toml").write_text((task / "task.toml").read_text().replace('docker_image = "acme/sums:1"', ""))
    (task / "environment").mkdir()
    start = "WORKDIR /testbed\nRUN git init -q && echo 'add() { echo 0; }' >sums.sh\n"
    (task / "environment/Dockerfile").write_text(f"FROM {test_image('full')}\n{start}")

    for agent in ("oracle", "nop"):
        assert main(["run", "--bench=bench", f"--agent={agent}", f"--runs-dir={agent}", "--no-proof", "-c1"]) == 0
    capsys.readouterr()

    assert [stored_results(tmp_path / agent)[0]["reward"] for agent in ("oracle", "nop")] == [1, 0]
    assert "FAIL_TO_PASS failed: t.py::test_add" in next(tmp_path.glob("nop/*/*/verifier.log")).read_text()
    assert main(["report", "oracle", "--format=swebench"]) == 0
    prediction = json.loads(capsys.readouterr().out)
    assert (prediction["instance_id"], prediction["model_name_or_path"]) == ("acme__sums-1", "oracle")
    assert prediction["model_patch"].endswith(FIX.partition("@@ -1")[2])
    assert main(["report", "oracle", "nop", "--format=swebench"]) == 1
    assert "is of one agent and model" in capsys.readouterr().err


def test_parquet_gives_the_same_tasks_and_an_edited_one_is_never_overwritten(tmp_path, capsys):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([INSTANCE]), "set.parquet")
    assert imported(tmp_path, INSTANCE) == main(["import", "swebench", "set.parquet", "--bench=bench"]) == 0
    (task,) = load_bench(tmp_path / "bench").tasks
    assert (task.agent.network.mode, task.agent.cost_limit, task.tags) == ("none", 3, ("acme/sums",))

    task.instruction_file.write_text("Edited.")

    assert imported(tmp_path, INSTANCE) == 1
    assert ("exists, and differs" in capsys.readouterr().err, task.instruction_file.read_text()) == (True, "Edited.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch": None}, "instance 2 has no patch"),
        ({"instance_id": "../up"}, "cannot name a folder"),
        ({"repo": "other"}, "two different instances"),
        ({"instance_id": "b", "log_parser": "unheard_of"}, "has no parser unheard_of"),
    ],
)
def test_a_bad_instance_is_named_and_nothing_is_written(tmp_path, capsys, change, message):
    assert imported(tmp_path, INSTANCE, INSTANCE | change) == 1

    assert message in capsys.readouterr().err
    assert not (tmp_path / "bench").exists()
