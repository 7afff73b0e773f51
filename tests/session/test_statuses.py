import pytest

from tests.session.project import BENCH, words
from tests.support.benches import GREETING

HOSTILE = r"printf '\377\000\033[31m]]><b>\n::error::forged\n'; seq 100000 | tr -d '\n'; printf '\n\033[2Jlast'; exit 1"
CHECKED = "def test_fine(): pass\n\ndef test_total(): assert 1 + 1 == 3\n"
TASKS = {
    "sound": GREETING,
    "half": {**GREETING, "tests/test.sh": 'echo 0.5 > "$LOGS/reward.txt"'},
    "wrong": {"verification_test.py": CHECKED, "solution/solve.sh": "true"},
    "hostile": {**GREETING, "tests/test.sh": HOSTILE},
    "no-setup": {**GREETING, "instruction.md": "---\nsetup: [\"printf 'one\\\\n::error::two'; exit 7\"]\n---\nGreet."},
}


def test_the_oracles_statuses_in_the_terminal_and_in_junit(project, workers):
    project.bench(TASKS, remarks={})

    result = project.run(BENCH, "-v", workers)

    assert result.ret == 1
    assert words(result) == {
        "sound[oracle-1]": "SOLVED",
        "half[oracle-1]": "PARTIAL",
        "wrong[oracle-1]": "BROKEN",
        "hostile[oracle-1]": "BROKEN",
        "no-setup[oracle-1]": "INVALID",
    }
    result.stdout.fnmatch_lines(
        [
            "lemans: bench */bench (5 tasks*",
            "lemans: agent oracle; backend local; isolation sealed",
            "*warning*remarks*",
        ]
    )
    result.stdout.fnmatch_lines(
        [
            "*_ wrong[[]oracle-1] _*",
            "*task is broken*",
            "failed checks:",
            "  - *test_total",
            "end of*",
            "trial: */wrong__*",
        ]
    )
    result.stdout.fnmatch_lines(["5 trials: 4 scored, 1 invalid, 1 solved*", "broken tasks, *: hostile, wrong"])
    assert "pytest_lemans/" not in result.text
    assert r"\x1b[2Jlast" in result.text
    assert not {"\x1b", "\x00"} & set(result.text)
    assert not [line for line in result.outlines if line.lstrip().startswith("::")]
    assert len(result.text) < 30_000

    cases = project.junit()
    assert {name.partition("[")[0]: case["verdict"] for name, case in cases.items()} == {
        "sound": "pass",
        "half": "failure",
        "wrong": "failure",
        "hostile": "failure",
        "no-setup": "error",
    }
    [stored] = [result for result in project.results() if result["task"] == "sound"]
    copied = {
        key: stored[key] for key in ("trial", "task", "agent", "task_digest", "profile_digest", "settings_digest")
    }
    figures = {"reward": "1.0", "credit": "1.0", "outcome": "completed", "cost_usd": "0.0", "steps": "0", "tokens": "0"}
    assert cases["sound[oracle-1]"] == {"verdict": "pass", **copied, **figures}
    assert cases["no-setup[oracle-1]"]["outcome"] == "environment_error"
    assert len((project.path / "runs/report.csv").read_text().strip().split("\n")) >= 6
    assert "1 invalid" in (project.path / "runs/summary.md").read_text()


def test_nop_passes_when_it_is_rejected(project):
    project.bench({"sound": GREETING, "half": TASKS["half"]})

    result = project.run(BENCH, "-v", "--lemans-agent=nop", "--lemans-fail-under=0.5")

    assert words(result) == {"sound[nop-1]": "REJECTED", "half[nop-1]": "UNEARNED"}
    assert "broken tasks, which reward doing nothing: half" in result.text
    assert result.ret == 0


def test_one_solved_and_one_invalid_shows_the_rate_both_ways(project):
    project.scripted_bench({"a": "solve", "b": "fail"})

    result = project.run(BENCH, "-q")

    result.stdout.fnmatch_lines(["2 trials: 1 scored, 1 invalid, 1 solved (100%)*", "*counted as 0: 1/2 solved (50%)"])
    assert "agent_error: the provider is down" in result.text


@pytest.mark.parametrize(
    ("arguments", "exit_code", "reason"),
    [
        (["-k", "not invalid", "--lemans-fail-under=0.5"], 0, "is met: 1 of 2 scored trials passed"),
        (["-k", "not invalid", "--lemans-fail-under=0.51"], 1, "is not met: 1 of 2"),
        (["--lemans-fail-under=0.5"], 1, "1 of 3 trials invalid"),
        (["--lemans-fail-under=0.5", "--lemans-max-invalid=0.34", "-n1"], 0, "is met"),
        (["-k", "invalid", "--lemans-fail-under=0", "--lemans-max-invalid=1"], 1, "no trial was scored"),
        (["-k", "nothing", "--lemans-fail-under=0"], 1, "no trial was scored"),
        (["-x", "--lemans-fail-under=0", "--lemans-max-invalid=1"], 1, "no result for 1 trial"),
        (["test_other.py", "-k", "good or other", "--lemans-fail-under=0"], 1, "is met"),
    ],
)
def test_fail_under(project, arguments, exit_code, reason):
    project.scripted_bench({"a-good": "solve", "b-bad": "idle", "c-invalid": "fail"})
    project.write({"test_other.py": "def test_other(): assert False"})

    result = project.run("bench", *arguments)

    assert reason in result.text
    assert result.ret == exit_code


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_retries_replace_only_invalid_tries_and_their_spend_counts(project, workers):
    scripts = {"flaky": "spend:1+fail spend:2+solve", "down": "fail", "unsolved": "idle solve"}
    project.scripted_bench(scripts, environment={"backend": "counting"})

    result = project.run(BENCH, "-v", "--lemans-retries=2", workers)

    assert words(result) == {
        "flaky[scripted-1]": "SOLVED",
        "down[scripted-1]": "INVALID",
        "unsolved[scripted-1]": "UNSOLVED",
    }
    assert [task for task, _ in project.outcomes()] == ["down"] * 3 + ["flaky"] * 2 + ["unsolved"]
    summary = project.summary()
    assert (summary["trials"], summary["cost_usd"], len(summary["superseded_trial_ids"])) == (3, 3, 3)
    assert project.count("sandboxes") == 6
    assert [project.count(f"checked-{task}") for task in scripts] == [1, 1, 1]
