import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.session.options import at_once
from tests.session.project import BENCH, assert_refused, words
from tests.support.benches import GREETING
from tests.support.provider import wait_until

# Each ends only once the other is under way.
MEETING = {"a": "touch:a+wait:b+solve", "b": "touch:b+wait:a+solve"}


@pytest.fixture(params=[(), ("-n1",)], ids=["one process", "a worker"])
def many(request):
    return (BENCH, "--lemans-concurrency=3", *request.param)


def test_trials_meet_and_each_keeps_its_status_and_its_output(project, many):
    project.scripted_bench(
        {
            "a": "touch:a+wait:b+say:apple+wait:c+solve",
            "b": "wait:a+say:banana+touch:b+wait:c+idle",
            "c": "wait:b+say:cherry+touch:c+fail",
            "d": "exit",
            "e": "solve",
        }
    )

    result = project.run(*many, "-v", "-ojunit_logging=all")

    expected = {"a": "SOLVED", "b": "UNSOLVED", "c": "INVALID", "d": "INVALID", "e": "SOLVED"}
    assert words(result) == {f"{task}[scripted-1]": word for task, word in expected.items()}
    assert list(dict(sorted(project.verdicts().items())).values()) == ["pass", "failure", "error", "error", "pass"]
    cases = {case.get("name")[0]: "".join(case.itertext()) for case in ElementTree.parse("junit.xml").iter("testcase")}
    for task, own in zip("abc", ("apple", "banana", "cherry"), strict=True):
        assert [word for word in ("apple", "banana", "cherry") if word in cases[task]] == [own]
        assert all(f"{verb} {own}" in cases[task] for verb in ("printed", "complained", "logged"))
    assert "printed apple" not in result.text


def test_each_trial_runs_between_its_own_hooks_and_a_marker_keeps_it_from_starting(project, many):
    project.scripted_bench({**MEETING, "c": "solve"})
    project.write(
        {
            "bench/conftest.py": """
import pathlib, pytest

def note(item, what):
    stored = [path.read_text() for path in pathlib.Path("runs").glob(f"*/{item.name[0]}__*/result.json")]
    with open(f"{item.name[0]}.log", "a") as log:
        print(what, len(stored), file=log)

def pytest_collection_modifyitems(items):
    items[-1].add_marker(pytest.mark.skip)

@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.addfinalizer(lambda: note(item, "finalizer"))
    note(item, "before")
    try:
        return (yield)
    finally:
        note(item, "after")
"""
        }
    )

    project.run(*many).assert_outcomes(passed=2, skipped=1)

    assert [(project.path / f"{task}.log").read_text() for task in "ab"] == ["before 0\nafter 1\nfinalizer 1\n"] * 2
    assert project.count("c") == 0


def test_under_x_those_in_flight_finish_and_lf_runs_what_failed(project, many):
    others = {name: f"touch:{name}+wait:failed+solve" for name in "bc"}
    project.scripted_bench({"a": "wait:b+wait:c+idle solve", **others, "d": "solve"})
    hook = "def pytest_runtest_logreport(report):\n    if report.failed: open('failed', 'w').close()\n"
    project.write({"bench/conftest.py": hook})

    project.run(*many, "-x").assert_outcomes(passed=2, failed=1)
    assert project.count("d") == 0

    project.run(*many, "--lf").assert_outcomes(passed=1)
    assert project.verdicts() == {"a[scripted-1]": "pass"}


def test_ordinary_tests_run_beside_them_as_ever(project, many):
    project.scripted_bench(MEETING)
    project.write(
        {
            "test_plain.py": "import os, threading\n\ndef test_plain(capfd):\n    os.write(1, b'x')\n"
            "    assert capfd.readouterr().out == 'x' and 'test_plain' in os.environ['PYTEST_CURRENT_TEST']\n"
            "    assert threading.current_thread() is threading.main_thread()\n"
        }
    )

    project.run("-olemans_bench=bench", "--lemans-agent=scripted", *many[1:]).assert_outcomes(passed=3)


def test_a_worker_that_dies_takes_no_trial_with_it_for_good(project):
    project.scripted_bench({"a": "touch:a+hang solve", "b": "wait:a+crash solve", "c": "solve"})

    project.run(BENCH, "-n1", "--lemans-concurrency=2", "--lemans-retries=1").assert_outcomes(passed=3)

    assert [task for task, outcome in project.outcomes() if outcome == "harness_crash"] == ["a", "b"]


def processes_with(text):
    return subprocess.run(["pgrep", "-f", text], capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    ("workers", "number"), [("-n0", signal.SIGINT), ("-n1", signal.SIGTERM), ("-n0", signal.SIGKILL)]
)
def test_being_stopped_in_any_phase_loses_no_finished_trial_and_no_dollar(project, workers, number):
    sleep = f"sleep 600.{os.getpid()}"
    project.scripted_bench({"a": "spend:1+solve", "b": "spend:2+sh:sleep", "c": "spend:4+solve", "d": "solve"})
    project.write({"sleep": sleep, "bench/tasks/c/bench.yml": f"verifier: {{preverify: {sleep}1}}"})
    project.write({"bench/tasks/d/bench.yml": f"environment: {{setup: [{sleep}2]}}"})

    with project.start(BENCH, workers, "--lemans-concurrency=4") as process:
        try:
            wait_until(lambda: len(processes_with(f"^{sleep}")) == 3 and ("a", "completed") in project.outcomes())
            run_id = project.results()[0]["run_id"]
            os.kill(process.pid, number)
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()

    wait_until(lambda: not [each for each in LocalBackend().leftovers() if run_id in each.labels.values()])
    assert not processes_with(f"^{sleep}")
    ending = "pending" if number == signal.SIGKILL else "cancelled"
    assert project.outcomes() == [("a", "completed"), *((task, ending) for task in "bcd")], output
    ledgers = [json.loads(path.read_text()) for path in project.path.glob("runs/*/*/spend.jsonl")]
    assert sum(spend["cost_usd"] for spend in ledgers) == 7
    if ending == "cancelled":
        assert (process.returncode, project.summary()["cost_usd"], "Traceback" in output) == (2, 7, False)
        assert list(dict(sorted(project.verdicts().items())).values()) == ["pass", "error", "error", "error"]


def test_time_in_the_queue_counts_against_no_limit_and_is_no_part_of_a_duration(project):
    """On one core, b's command waits for all of a's, which takes longer than b has."""
    project.scripted_bench({"a": "wait:b+sh:spin+solve", "b": "touch:b+wait:spinning+solve"})
    project.write({"spin": "while ((SECONDS < 6)); do :; done", "bench/tasks/b/bench.yml": "agent: {timeout: 4}"})
    backend = """
import pathlib
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import Machine

class OneCore(LocalBackend):
    def machine(self):
        return Machine(1, 100_000, False)

    def start(self, spec):
        sandbox = super().start(spec)
        run = sandbox.exec
        def exec(command, **rest):
            if "SECONDS < 6" in command:
                pathlib.Path("spinning").touch()
            return run(command, **rest)
        sandbox.exec, sandbox.cpu_seconds = exec, lambda: None
        return sandbox

def pytest_lemans_backends():
    return {"one-core": OneCore}
"""
    project.write({"bench/conftest.py": backend})

    project.run(BENCH, "--lemans-concurrency=2", "--lemans-backend=one-core").assert_outcomes(passed=2)

    b = project.results()[1]
    assert (b["outcome"]["name"], b["reward"]) == ("completed", 1)
    assert b["queue_wait"] > 4 > b["duration"]


def test_a_grader_that_times_out_beside_what_another_agent_left_running_gets_a_second_try(project):
    project.scripted_bench({"a": "sh:spin+wait:timed-out", "b": "wait:seen+solve"}, verifier={"timeout": 1})
    project.write({"spin": "while :; do :; done &"})
    slow_once = "mkdir /tmp/first && sleep 60; grep -qx hello greeting.txt"
    spy = """
from pathlib import Path
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import Machine
from pytest_lemans.trial.queue import Queue

class TwoCores(LocalBackend):
    def machine(self):
        return Machine(2, 100_000, False)

def pytest_lemans_backends():
    return {"two-cores": TwoCores}

def pytest_configure(config):
    for name, kind, mark in (("hold", "program", "seen"), ("take", "second try", "timed-out")):
        def spy(self, trial, need, real=getattr(Queue, name), kind=kind, mark=mark):
            answer = real(self, trial, need)
            if need and need.kind == kind:
                Path(mark).touch()
            return answer
        config.add_cleanup(lambda name=name, real=getattr(Queue, name): setattr(Queue, name, real))
        setattr(Queue, name, spy)
"""
    project.write({"bench/conftest.py": spy, "bench/tasks/b/tests/test.sh": slow_once})

    project.run(BENCH, "--lemans-concurrency=2", "--lemans-backend=two-cores")

    assert [(result["task"], result["reward"]) for result in project.results()] == [("a", 0), ("b", 1)]


def test_a_models_cap_holds_in_one_process(project):
    project.scripted_bench(dict.fromkeys("abc", "solve"), agent={"model": "m", "concurrency": {"m": 1}})

    project.run(BENCH, "--lemans-concurrency=3").assert_outcomes(passed=3)

    spans = sorted((each["phases"][0]["started_at"], each["phases"][-1]["finished_at"]) for each in project.results())
    assert [time for span in spans for time in span] == sorted(time for span in spans for time in span)


def test_it_must_be_a_count(project):
    project.bench({"greeting": GREETING})

    assert_refused(project.run(BENCH, "--lemans-concurrency=0"), "--lemans-concurrency must be 1 or more")


@pytest.mark.parametrize(("cores", "trials", "processes"), [(2, 128, 0), (64, 32, 0), (8, 128, 2), (64, 100, 4)])
def test_lemans_run_adds_processes_only_where_there_are_cores_for_them(monkeypatch, cores, trials, processes):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)

    assert at_once(trials) == [f"--lemans-concurrency={trials}", *[f"--numprocesses={processes}"] * bool(processes)]
