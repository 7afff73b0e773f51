import json
import math
import threading

import pytest

from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import Usage
from pytest_lemans.results.store import Store
from pytest_lemans.trial import agent
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import GREETING, adding, stored_results, write_bench
from tests.support.trials import request_for, run_task, running

TOO = "It broke on an untouched sandbox too."
SOLVE = "echo hello > greeting.txt"


def doing(work):
    return type("Scripted", (Agent,), {"run": lambda self, context: work(context)})


def test_a_solved_trial_is_stored_in_the_gems_format(tmp_path):
    frontmatter = "---\ntags: [easy]\nmetadata: {area: words}\n---\nSay hello.\n"
    trial = run_task(tmp_path, {**GREETING, "instruction.md": frontmatter}, agent={"model": "acme/big#max"})
    [stored] = stored_results(tmp_path / "runs")
    assert trial.directory.path == tmp_path / "runs" / "big-max" / stored["trial"]
    assert {path.name for path in trial.directory.path.iterdir()} == {"result.json", "agent.patch", "verifier.log"}
    assert stored["outcome"] == {"name": "completed", "scored": True}
    assert [phase["name"] for phase in stored["phases"]] == ["environment_setup", "agent", "verifier"]
    expected = {"format": 2, "task": "task", "agent": "oracle", "model": "acme/big#max", "index": 1, "reward": 1.0}
    expected |= {"credit": 1.0, "tags": ["easy"], "metadata": {"area": "words"}, "backend": "local"}
    assert expected.items() <= stored.items()
    assert stored["usage"]["cost_usd"] == 0
    assert "+hello" in (trial.directory.path / "agent.patch").read_text()


@pytest.mark.parametrize("lines", [3, 20_000], ids=["printed with its tree", "copied as a file"])
def test_a_patch_holds_every_byte(tmp_path, lines):
    trial = run_task(tmp_path, GREETING, running(f"seq -f $'\\xff%g\\r' {lines} > bytes"))
    added = b"".join(b"+\xff%d\r\n" % number for number in range(1, lines + 1))
    patch = (trial.directory.path / "agent.patch").read_bytes()
    assert patch.startswith(b"diff --git a/bytes b/bytes\n")
    assert patch.endswith(b" @@\n" + added)


def test_doing_nothing_scores_0(tmp_path):
    result = run_task(tmp_path, GREETING, by="nop").result
    assert (result.outcome.name, result.reward) == ("completed", 0)


@pytest.mark.parametrize(
    "solution",
    [
        {"solution/solve": f"#!/bin/sh\n{SOLVE}\n", "solution/solve.sh": "exit 1\n"},
        {"solution/solution.patch": adding({"greeting.txt": "hello"})},
        {"solution.patch": adding({"greeting.txt": "hello"})},
    ],
)
def test_the_oracle_applies_each_kind_of_solution_and_leaves_none_behind(tmp_path, solution):
    grader = '#!/bin/sh\ntest -z "$(ls -A /solution 2>/dev/null)" && grep -qx hello greeting.txt\n'
    assert run_task(tmp_path, {"tests/verify": grader, **solution}).result.solved


def test_a_solution_that_fails_is_called_a_broken_task(tmp_path):
    result = run_task(tmp_path, {**GREETING, "solution/solve.sh": "echo no such tool; exit 3\n"}).result
    assert (result.outcome.name, result.reward) == ("agent_error", None)
    assert result.outcome.detail == "broken task: its own solution exited with status 3\nno such tool"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"tests/test.sh": "true\n"}, "no solution"),
        ({"tests/data.txt": "1\n", "solution/solve.sh": "true\n"}, "nothing would run the tests"),
    ],
)
def test_a_task_that_cannot_work_is_refused_before_it_runs(tmp_path, files, complaint):
    with pytest.raises(ConfigError, match=complaint):
        preflight(request_for(write_bench(tmp_path, {"task": files}), tmp_path / "runs"))


def test_setup_runs_in_order_and_leaves_no_trace_of_itself(tmp_path):
    setup = "{files: [seed.txt], commands: [cat /lemans/setup/seed.txt >> /app/order]}"
    files = {
        **GREETING,
        "instruction.md": f"---\nsetup: {setup}\n---\nGo",
        "seed.txt": "task\n",
        "environment.patch": adding({"order": "patch", "lib/old.txt": "old"}),
    }
    agent = running("cat order", "ls -A /lemans /tests 2>/dev/null | grep -v '^/'", "git log --format='%an %s'")
    run_task(tmp_path, files, by=agent, setup=["echo bench >> /app/order"])
    assert [result.output.strip() for result in agent.results] == ["patch\nbench\ntask", "", "lemans Initial commit"]


@pytest.mark.parametrize(
    ("files", "sections", "outcome", "detail"),
    [
        ({}, {"setup": ["echo oops; exit 9"]}, "environment_error", "failed with status 9\noops"),
        ({"environment.patch": "not a patch\n"}, {}, "environment_error", "applying environment.patch failed"),
        ({}, {"verifier": {"setup": ["false"]}}, "verifier_error", "the setup command `false` failed"),
        ({}, {"verifier": {"preverify": "echo registry down; exit 2"}}, "verifier_error", "registry down"),
        ({"tests/test.sh": "echo dying; kill -9 $$\n"}, {}, "verifier_error", "status 137"),
        ({"tests/test.sh": "echo nan > $LOGS/reward.txt\n"}, {}, "verifier_error", "holds 'nan\\n'"),
        ({"tests/test.sh": "sleep 999\n"}, {"verifier": {"timeout": 0.5}}, "verifier_error", "ran out of time"),
    ],
)
def test_the_benchs_own_failures_are_invalid(tmp_path, files, sections, outcome, detail):
    result = run_task(tmp_path, {**GREETING, **files}, **sections).result
    assert (result.outcome.name, result.reward, result.credit) == (outcome, None, None)
    assert detail in result.outcome.detail


def test_a_grader_that_dies_keeps_its_log_and_files(tmp_path):
    grader = "mkdir $LOGS/shots; echo png > $LOGS/shots/a.png; echo last words; exit 5\n"
    trial = run_task(tmp_path, {**GREETING, "tests/test.sh": grader})
    assert trial.result.outcome.detail == "the grader exited with status 5 and gave no verdict\nlast words\n" + TOO
    assert (trial.directory.path / "verifier.log").read_text() == "last words\n"
    assert (trial.directory.path / "shots/a.png").read_text() == "png\n"


def test_a_failed_preverify_scores_0_without_running_the_tests(tmp_path):
    trial = run_task(tmp_path, {**GREETING, "tests/test.sh": "echo ran\n"}, verifier={"preverify": "echo lint; false"})
    assert (trial.result.reward, trial.result.grade_detail) == (0, "preverify exited with status 1")
    assert (trial.directory.path / "verifier.log").read_text() == "lint\n"


def test_restore_undoes_changes_to_its_paths_only(tmp_path):
    start = {"spec/a.txt": "a", "conf/deep/b.txt": "b", "free.txt": "free"}
    grader = "grep -r . spec conf/deep/b.txt free.txt; ls planted.cfg; [[ ! -L conf ]]\n"
    agent = running(
        "echo x | tee spec/a.txt spec/new.txt planted.cfg free.txt; chmod 000 spec",
        "mv conf /tmp/conf && ln -s /tmp/conf conf && echo x > conf/deep/b.txt",
    )
    trial = run_task(
        tmp_path,
        {"environment.patch": adding(start), "tests/test.sh": grader},
        by=agent,
        verifier={"restore": ["spec", "conf/deep/b.txt", "planted.cfg"]},
    )
    *found, missing = (trial.directory.path / "verifier.log").read_text().splitlines()
    assert found == ["spec/a.txt:a", "conf/deep/b.txt:b", "free.txt:x"]
    assert "No such file" in missing
    assert trial.result.solved
    assert "planted.cfg" in (trial.directory.path / "agent.patch").read_text()


def test_the_patch_holds_all_work_but_ignored_files(tmp_path):
    files = {**GREETING, "environment.patch": adding({".gitignore": "*.log", "old.txt": "old", "gone.txt": "gone"})}
    agent = running(
        "echo new > old.txt; echo old.txt >> .gitignore; rm gone.txt; echo noise > run.log; printf '\\0\\1' > blob",
        "git add -A; git -c user.name=a -c user.email=a@b commit -qm work; git init -q inner; echo deep > inner/file",
    )
    patch = (run_task(tmp_path, files, by=agent).directory.path / "agent.patch").read_text()
    changed = [line.split(" b/")[-1] for line in patch.splitlines() if line.startswith("diff --git")]
    assert changed == [".gitignore", "blob", "gone.txt", "inner/file", "old.txt"]
    assert "GIT binary patch" in patch
    assert "+new" in patch


def test_losing_the_patch_does_not_lose_the_grade(tmp_path):
    files = {**GREETING, "environment.patch": adding({"a": "a"})}
    result = run_task(tmp_path, files, by=running(f"{SOLVE}; yes $(seq 999) | head -c 40M | tee big > bigger")).result
    assert result.solved
    assert result.warnings[0].startswith("agent.patch is missing")


@pytest.mark.parametrize(("keep", "alive"), [(False, "sleep 901"), (True, "sleep 901\nsleep 902\nsleep 903")])
def test_the_agents_processes_end_before_grading_and_those_of_setup_do_not(tmp_path, keep, alive):
    grader = (
        "for p in /proc/[0-9]*; do tr '\\0' ' ' <$p/cmdline; echo; done 2>/dev/null | grep -o '^sleep 9..' | sort\n"
    )
    trial = run_task(
        tmp_path,
        {"tests/test.sh": grader},
        by=running("sleep 902 & (setsid sleep 903 &); sleep 0.2"),
        setup=["sleep 901 &"],
        verifier={"isolation": "shared", "keep_processes": keep},
    )
    assert (trial.directory.path / "verifier.log").read_text().strip() == alive


def test_work_done_before_the_time_limit_is_graded(tmp_path):
    agent = running(SOLVE, "sleep 999", "rm greeting.txt")
    result = run_task(tmp_path, GREETING, by=agent, agent={"timeout": 3}).result
    assert (result.outcome.name, result.reward) == ("agent_timeout", 1)


def test_an_agent_that_never_returns_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "GRACE_SECONDS", 0.1)
    release = threading.Event()
    result = run_task(tmp_path, GREETING, by=doing(lambda _: release.wait()), agent={"timeout": 0.1}).result
    release.set()
    assert (result.outcome.name, result.reward) == ("agent_timeout", 0)


@pytest.mark.parametrize(
    ("response", "outcome", "cost"),
    [
        (AgentResponse(usage=Usage(input_tokens=9, steps=3, cost_usd=0.5)), "completed", 0.5),
        (AgentResponse(usage=Usage(input_tokens=9, steps=3, cost_usd=1.5)), "cost_ceiling_reached", 1.5),
        (AgentResponse(usage=Usage(input_tokens=9, steps=3)), "accounting_error", None),
        (AgentResponse("agent_error", "lost", Usage(input_tokens=9, steps=3, cost_usd=0.5)), "agent_error", 0.5),
    ],
)
def test_spend_that_an_agent_reports_is_stored_and_held_to_the_limit(tmp_path, response, outcome, cost):
    trial = run_task(tmp_path, GREETING, by=doing(lambda _: response), agent={"cost_limit": 1})
    usage = trial.result.usage
    assert (trial.result.outcome.name, usage.cost_usd, usage.input_tokens, usage.steps) == (outcome, cost, 9, 3)
    assert (trial.directory.path / "agent.patch").exists()


def test_a_bug_is_a_harness_crash_with_its_place(tmp_path):
    result = run_task(tmp_path, GREETING, by=doing(lambda _: 1 / 0)).result
    assert result.outcome.name == "harness_crash"
    assert result.outcome.detail.startswith(f"ZeroDivisionError: division by zero\n{__file__}")


@pytest.mark.parametrize(("error", "outcome"), [(KeyboardInterrupt, "cancelled"), (ConfigError, "agent_error")])
def test_what_stops_the_run_is_stored_first(tmp_path, error, outcome):
    def stop(_):
        raise error

    with pytest.raises(error):
        run_task(tmp_path, GREETING, by=doing(stop))
    assert [result["outcome"]["name"] for result in stored_results(tmp_path / "runs")] == [outcome]


def test_a_running_trial_is_on_disk_as_pending_with_its_history(tmp_path):
    seen = []

    def look(context):
        context.journal({"turn": 1})
        [trial] = Store(tmp_path / "runs").read().trials
        seen.extend([trial.result.outcome.name, json.loads((trial.directory.path / "agent.history.jsonl").read_text())])
        return AgentResponse()

    run_task(tmp_path, GREETING, by=doing(look))
    assert seen == ["pending", {"turn": 1}]


def test_a_trial_is_graded_by_the_tests_that_its_digest_describes(tmp_path):
    request = request_for(write_bench(tmp_path / "bench"), tmp_path / "runs", doing(lambda _: edit()))

    def edit():
        (request.task.directory / "tests/test.sh").write_text("exit 0\n")
        return AgentResponse()

    assert run_trial(request).result.reward == 0
    later = run_trial(request).result
    assert later.outcome.name == "environment_error"
    assert "test.sh changed during the run" in later.outcome.detail


def test_no_key_of_the_host_reaches_a_stored_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "sk-0123456789")
    files = {"tests/test.sh": "cat leak | tee $LOGS/copy; exit 3\n"}
    trial = run_task(tmp_path, files, by=running("echo sk-0123456789 > leak"))
    stored = {path.name: path.read_text() for path in trial.directory.path.iterdir()}
    assert {name for name, text in stored.items() if "<filtered>" in text} == {
        "result.json",
        "agent.patch",
        "verifier.log",
        "copy",
    }
    assert not any("sk-0123456789" in text for text in stored.values())


def test_a_trial_cannot_read_the_bench_the_runs_or_the_hosts_home_and_variables(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "diary").write_text("private")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HOST_ONLY", "visible")
    paths = [tmp_path / "bench/tasks/task/tests/test.sh", tmp_path / "runs", home / "diary"]
    agent = running(*(f"test -e {path}" for path in paths), "env; cat /proc/*/environ")
    run_task(tmp_path, GREETING, by=agent)
    assert all(path.exists() for path in paths)
    assert [result.exit_code for result in agent.results[:3]] == [1, 1, 1]
    assert "PATH=" in agent.results[3].output
    assert "HOST_ONLY" not in agent.results[3].output


def test_a_junit_report_is_stored_as_checks(tmp_path):
    report = '<testsuite><testcase name="a"/><testcase name="b"><failure/></testcase></testsuite>'
    trial = run_task(tmp_path, {**GREETING, "tests/test.sh": f"echo '{report}' > $LOGS/junit.xml\n"})
    assert trial.result.reward == 0
    assert json.loads((trial.directory.path / "checks.json").read_text())["checks"] == {"a": "pass", "b": "fail"}


def test_a_command_without_a_timeout_of_its_own_ends_with_the_agents_time(tmp_path):
    ran = []

    def work(context):
        ran.append(context.sandbox.exec(f"{SOLVE}; echo started; sleep 999", timeout=math.inf, cwd="/app"))
        return AgentResponse(notes={"version": "1.2\n3"})

    result = run_task(tmp_path, GREETING, by=doing(work), agent={"timeout": 2}).result
    assert (result.outcome.name, result.reward, result.agent_notes) == ("agent_timeout", 1, {"version": "1.2"})
    assert (ran[0].timed_out, ran[0].exit_code, ran[0].output) == (True, 124, "started\n")
