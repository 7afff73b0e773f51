"""Runs that start a gateway, against the scripted provider on loopback."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.session.project import BENCH, assert_refused
from tests.support.provider import (
    COST_PER_REPLY,
    PRICES,
    Held,
    bash,
    borrow_shared_gateway,
    shared_provider,
    submit,
    wait_until,
)

WATCHER = """
import os
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    if controller := session.config.pluginmanager.get_plugin("lemans-controller"):
        print("gateway:", bool(controller.run.plan.gateway_address))
    else:
        open("worker.pid", "w").write(str(os.getpid()))
    return (yield)
"""


@pytest.fixture
def bench_for(project, monkeypatch):
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    project.write({"conftest.py": WATCHER, "pytest.ini": "[pytest]\nlemans_no_proof = true\n"})
    return lambda model: project.bench(agent={"name": "miniswen", "model": model, "prices": {model: PRICES}})


def test_workers_share_one_gateway_which_starts_only_when_it_is_needed(project, bench_for):
    script = shared_provider().script(bash("echo hello > greeting.txt"), submit())
    bench_for(script.model)
    arguments = (BENCH, "-n2", "--lemans-attempts=2", "--lemans-resume")

    result = project.run(*arguments)

    result.assert_outcomes(passed=2)
    assert "gateway: True" in result.text
    assert project.summary()["cost_usd"] == pytest.approx(4 * COST_PER_REPLY)
    assert [(case["model"], case["tokens"]) for case in project.junit().values()] == [(script.model, "2200")] * 2

    assert "gateway: False" in project.run(*arguments).text
    assert "gateway: False" in project.run(BENCH, "-n1", "--lemans-agent=oracle").text
    assert len(script.requests) == 4


def test_a_missing_key_is_refused_before_any_trial(project, bench_for, monkeypatch):
    bench_for("openrouter/some/model")
    monkeypatch.delenv("OPENROUTER_API_KEY")

    assert_refused(project.run(BENCH, "-n1", "-o", "lemans_no_proof=false"), "OPENROUTER_API_KEY")
    assert not project.results()


def test_each_price_of_a_model_is_checked(project, bench_for, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    script = shared_provider().script(submit())
    bench_for(script.model)
    task = {"instruction.md": "Greet.", "tests/test.sh": "exit 1", "bench.yml": "agent: {prices: ~}"}
    project.write({f"bench/tasks/unpriced/{name}": text for name, text in task.items()})

    assert_refused(project.run(BENCH), "has no known price")
    assert not script.requests


def test_a_call_in_flight_when_its_worker_dies_is_counted(project, bench_for):
    held = Held(submit())
    bench_for(shared_provider().script(held).model)

    with project.start(BENCH, "-n1") as process:
        try:
            assert held.arrived.wait(120)
            os.kill(int((project.path / "worker.pid").read_text()), signal.SIGKILL)
            [path] = project.path.glob("runs/*/*/result.json")
            wait_until(lambda: json.loads(path.read_text())["outcome"]["name"] == "harness_crash")
            held.release.set()
            process.communicate(timeout=120)
        finally:
            process.kill()

    assert project.results()[0]["usage"]["cost_usd"] == pytest.approx(COST_PER_REPLY)
    assert project.summary()["cost_usd"] == pytest.approx(COST_PER_REPLY)


def test_miniswen_solves_an_example_task_and_the_cost_is_tokens_times_price(project, bench_for, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    bench = shutil.copytree(Path(__file__).parents[2] / "example_bench", project.path / "bench")
    task = bench / "tasks/fix-invoice-total"
    script = shared_provider().script(bash(f"git apply <<'END'\n{(task / 'solution.patch').read_text()}END"), submit())
    (task / "bench.yml").write_text(json.dumps({"agent": {"prices": {script.model: PRICES}}}))

    project.run(BENCH, f"--lemans-task={task.name}", f"--lemans-model={script.model}").assert_outcomes(passed=1)

    [usage] = [result["usage"] for result in project.results()]
    assert (usage["steps"], usage["cached_tokens"]) == (2, 0)
    dollars = (usage["input_tokens"] * PRICES["input"] + usage["output_tokens"] * PRICES["output"]) / 1e6
    assert usage["cost_usd"] == pytest.approx(dollars)
    assert dollars > 0
