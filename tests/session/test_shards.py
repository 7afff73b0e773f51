import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_lemans.cli.main import main
from pytest_lemans.session.plan import Shard
from tests.session.project import BENCH, assert_refused

JOBS = yaml.safe_load((Path(__file__).parents[2] / "docs/shards.yml").read_text())["jobs"]


def arguments_of(job, program):
    [command] = [step["run"] for step in JOBS[job]["steps"] if step.get("run", "").startswith(program)]
    return command


@given(size=st.integers(0, 200), count=st.integers(1, 20))
def test_shards_are_disjoint_complete_and_even(size, count):
    shards = [Shard(number, count, "") for number in range(1, count + 1)]
    shares = [[number for number in range(size) if shard.holds(SimpleNamespace(number=number))] for shard in shards]
    assert sorted(number for share in shares for number in share) == list(range(size))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_no_shard_gets_only_one_models_trials(project):
    project.scripted_bench(dict.fromkeys("abcd", "solve"), agent={"model": ["x/one", "x/two"]})
    models = Counter(re.search(r"\[(\w+)-", nodeid)[1] for nodeid in project.ids(BENCH, "--lemans-shard=1/2"))
    assert models == {"one": 2, "two": 2}


def test_the_manuals_workflow_merges_by_copying_and_gates_on_all_shards(project, capsys):
    project.scripted_bench({"a": "spend:1+solve", "b": "solve", "c": "solve", "d": "solve", "e": "idle"})
    for number in JOBS["shard"]["strategy"]["matrix"]["shard"]:
        command = arguments_of("shard", "pytest").replace("${{ matrix.shard }}", str(number))
        assert project.run(*shlex.split(command)[1:], "-n0").ret == 0
        shutil.move("runs", f"artifact-{number}")
    gate = shlex.split(arguments_of("gate", "lemans"))[1:]

    def verdict(*more):
        capsys.readouterr()
        status = main([*gate, *more])
        return status, "".join(capsys.readouterr())

    for number in (1, 3):
        shutil.copytree(f"artifact-{number}", "runs", dirs_exist_ok=True)
    status, said = verdict()
    assert (status, "missing from runs: shard 2/3" in said) == (1, True)

    shutil.copytree("artifact-2", "runs", dirs_exist_ok=True)
    status, said = verdict()
    assert (status, "the gate passes: 4 of 5 scored trials passed" in said) == (0, True)
    assert (project.summary()["trials"], project.summary()["cost_usd"]) == (5, 1)
    assert "5 trials: 5 scored" in Path("runs/summary.md").read_text()
    assert len(list(Path("runs").glob("junit-*.xml"))) == 3
    assert verdict("--fail-under=0.9")[0] == 1

    shutil.rmtree(next(Path("runs").glob("*/e__*")))
    status, said = verdict()
    assert (status, "lacks a readable e__" in said) == (1, True)

    project.run(BENCH, "--lemans-shard=2/3", "--lemans-task=a")
    status, said = verdict()
    assert (status, "not of one run" in said) == (1, True)


def test_a_shard_never_reuses_another_shards_trial(project):
    project.scripted_bench({"a": "solve"})
    for number in (1, 2, 1, 2):
        project.run(BENCH, "--lemans-attempts=2", f"--lemans-shard={number}/2", "--lemans-resume")
    assert [result["index"] for result in project.results()] == [1, 2]


def test_a_shard_gets_its_share_of_the_budget_and_a_cut_fails_the_gate(project, capsys):
    project.scripted_bench(dict.fromkeys("abcd", "solve+bill:2"), agent={"cost_limit": 2})
    for number in (1, 2):
        project.run(BENCH, f"--lemans-shard={number}/2", "--lemans-max-cost=6").assert_outcomes(passed=1, skipped=1)
    assert main(["gate"]) == 1
    assert "the gate fails: the budget cut the grid" in capsys.readouterr().out


def test_a_shard_without_trials_passes_and_is_heard_from(project, workers):
    project.bench()
    assert project.run(BENCH, "--lemans-shard=2/2", "--lemans-fail-under=1", workers).ret == 0
    assert json.loads((project.path / "runs/shards/2-of-2/summary.json").read_text())["trials"] == 0
    assert main(["run", "--bench=bench", "-c1", "--shard=1/2"]) == 0
    assert main(["gate", "--fail-under=1"]) == 0


@pytest.mark.parametrize("share", ["0/2", "3/2", "2", "1/0", "a/b"])
def test_a_share_that_is_not_i_of_n_is_refused(project, share):
    project.bench()
    assert_refused(project.run(BENCH, f"--lemans-shard={share}"), "must be I/N with I from 1 to N")


@pytest.fixture
def yesterdays(project):
    project.scripted_bench({"a": "solve", "b": "solve"})
    for number in (1, 2):
        project.run(BENCH, f"--lemans-shard={number}/2")
    return project


def test_yesterdays_summary_does_not_stand_in_for_a_shard_that_died(yesterdays, capsys):
    second = "--lemans-shard=2/2"
    deaths = [
        lambda: yesterdays.run(BENCH, second, "--lemans-atempts=2"),
        lambda: yesterdays.run(BENCH, second, "--lemans-attempts=two"),
        lambda: yesterdays.run("--lemans-bench=nowhere", second),
        lambda: yesterdays.run(BENCH, "--lemans-shard=/2"),
        lambda: main(["run", "--bench=bench", "--shard", "2/2", "--atempts=2"]),
    ]
    for die in deaths:
        die()
        capsys.readouterr()
        assert main(["gate"]) == 1
        assert "left over from an earlier run" in capsys.readouterr().err
        for number in (1, 2):
            yesterdays.run(BENCH, f"--lemans-shard={number}/2", "--lemans-resume")
    yesterdays.run(BENCH, second, "--collect-only")
    yesterdays.run(BENCH, second, "--lemans-dry-run")
    assert main(["gate"]) == 0


def test_nor_for_one_that_never_began(yesterdays):
    assert [main(["gate"]), main(["gate"])] == [0, 0]
    yesterdays.run(BENCH, "--lemans-shard=1/2")
    assert main(["gate"]) == 1
    assert "left over from an earlier run in runs: shard 2/2" in Path("runs/summary.md").read_text()
    yesterdays.run(BENCH, "--lemans-shard=2/2")
    assert main(["gate"]) == 0


def test_a_resume_that_changes_nothing_leaves_no_shard_behind(yesterdays):
    assert main(["gate"]) == 0
    yesterdays.run(BENCH, "--lemans-shard=1/2", "--lemans-resume")
    assert main(["gate"]) == 0


def test_one_shard_may_be_run_again_to_mend_a_red_gate(project):
    project.scripted_bench({"a": "solve", "b": "fail solve"})
    for number, verdict in ((1, 1), (2, 1), (2, 0)):
        project.run(BENCH, f"--lemans-shard={number}/2")
        assert main(["gate"]) == verdict
