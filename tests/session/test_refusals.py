import pytest

from tests.session.project import BENCH, assert_refused
from tests.support.benches import GREETING


@pytest.mark.parametrize(
    ("workers", "argument", "message"),
    [
        (
            "-n0",
            "--lemans-agent=claud",
            "one of: aider, claude-code, codex, command, mini-swe-agent, miniswen, miniswen-installed, nop, openhands",
        ),
        ("-n0", "--lemans-backend=dokcer", "one of: counting, "),
        ("-n0", "--lemans-agent=miniswen", "needs a model"),
        ("-n0", "--lemans-agent=oracle", "solution"),
        ("-n2", "--lemans-agent=oracle", "solution"),
    ],
)
def test_what_cannot_run_is_refused_before_any_trial(project, workers, argument, message):
    project.scripted_bench({"a": "solve"})
    project.write({"bench/tasks/z/instruction.md": "solve", "bench/tasks/z/tests/test.sh": "exit 1"})

    result = project.run(BENCH, argument, workers)

    assert result.ret == 4
    [error] = filter(None, result.errlines)
    assert message in error
    assert not (project.path / "runs").exists()


def test_a_task_that_is_not_selected_is_not_checked(project, workers):
    project.bench({"sound": GREETING, "unsolvable": {"tests/test.sh": "exit 1"}})

    assert project.run(BENCH, "-k", "sound", workers).ret == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lemans-task=greting"], "Did you mean 'greeting'?"),
        (["--lemans-tag=quick"], "has no tag 'quick'"),
        (["--lemans-attempts=1000000000"], "is 1 x 1 x 1,000,000,000, and a run holds at most 1,000,000 trials"),
        (["--lemans-attempts=500001", "--lemans-model=a/b", "--lemans-model=c/d"], "is 1 x 2 x 500,001"),
        (["--lemans-attempts=0"], "--lemans-attempts must be 1 or more"),
        (["-o", "lemans_retries=many"], "pytest.ini: lemans_retries cannot be read"),
        (["--lemans-fail-under=80"], "must be a rate from 0 to 1"),
        (["--lemans-fail-under=nan"], "must be a rate from 0 to 1"),
        (["--lemans-max-invalid=0.1"], "only loosens --lemans-fail-under"),
        (["--lemans-model="], "--lemans-model is empty"),
        (["--lemans-host-path=nowhere"], "must name a folder"),
        (["--lemans-runs-dir=pytest.ini/runs"], "trials cannot be stored in"),
        (["bench/tasks/greting"], "not found: bench/tasks/greting"),
        (["--lemans-bench=nowhere", "-n2"], "ERROR: "),
        (["bench/tasks/greeting/instruction.md::greeting[nop-1]", "-n1"], "not found"),
    ],
)
def test_a_bad_option_is_one_usage_error(project, arguments, message):
    project.bench()

    assert_refused(project.run(BENCH, *arguments), message)
    assert not project.results()


def test_a_broken_bench_file(project, workers):
    project.bench(agent={"timeout": "soon"})

    assert_refused(project.run(BENCH, workers), "agent.timeout")


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_config_error_in_a_trial_stops_the_run_with_one_message(project, workers):
    project.scripted_bench(dict.fromkeys("abcdef", "refuse"))

    result = project.run(BENCH, workers, "--lemans-retries=3", "--lemans-fail-under=0")

    assert_refused(result, "the key was refused")
    assert 1 <= len(project.results()) <= 2
    assert project.summary()["invalid"] == len(project.results())


def test_a_missing_bubblewrap_is_one_message_with_the_fix(project, monkeypatch):
    project.bench()
    monkeypatch.setenv("PATH", str(project.path))

    result = project.run(BENCH)

    assert_refused(result, "needs bubblewrap (bwrap), which is not installed. Install it with: sudo ")
    assert not project.results()
