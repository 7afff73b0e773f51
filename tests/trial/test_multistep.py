import json

import pytest

from pytest_lemans.agents.protocol import AgentResponse
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import Usage
from tests.support.benches import THREE_STEPS, adding
from tests.support.trials import run_task, stepping

ASK_THE_SERVICE = "echo ping > /tmp/requests && [[ $(cat /tmp/answers) == pong ]]"
SERVICE = "mkfifo /tmp/requests /tmp/answers; while :; do read -r _ </tmp/requests; echo pong >/tmp/answers; done &"
COUNTING = {
    "instruction.md": THREE_STEPS,
    "verify.1": f"#!/bin/bash\necho seen > $LOGS/note.txt; {ASK_THE_SERVICE} && test -e one\n",
    "verification_test.py": f"""
import os, subprocess, pytest
BASE_CREDIT = 0.5
def test_all(): assert {{"one", "two", "three"}} <= set(os.listdir())
def test_service(): subprocess.run(["bash", "-c", {ASK_THE_SERVICE!r}], check=True)
@pytest.mark.allow_failure(points=1)
def test_met(): pass
@pytest.mark.feature("more")
@pytest.mark.allow_failure(points=3)
def test_four(): assert os.path.exists("four")
""",
    "solve.1.sh": "echo 1 > one\n",
    "solution.2.patch": adding({"two": "2"}),
    "solution.3/solve.sh": "echo 3 > three\n",
}


def changed_files(patch):
    return [line.split(" b/")[-1] for line in patch.read_text().splitlines() if line.startswith("diff --git")]


def test_three_steps_with_a_service_from_setup_score_by_the_formula(tmp_path, on_backend):
    trial = run_task(tmp_path, COUNTING, environment=on_backend, setup=[SERVICE])
    result, directory = trial.result, trial.directory.path

    assert (result.reward, result.credit, result.features) == (1, 0.63, {"more": False})
    phases = ["environment_setup", "agent.1", "verifier.1", "agent.2", "agent.3", "verifier"]
    assert [phase.name for phase in result.phases] == phases
    assert ([step.outcome.name for step in result.steps], result.total_steps) == (["completed"] * 3, 3)
    patches = {path.name: changed_files(path) for path in directory.glob("*.patch")}
    assert patches == {
        "agent.1.patch": ["one"],
        "agent.2.patch": ["two"],
        "agent.3.patch": ["three"],
        "agent.patch": ["one", "three", "two"],
    }
    others = {path.name for path in directory.iterdir()} - set(patches)
    assert others == {
        "result.json",
        "verifier.sealed.1.log",
        "verifier.1.log",
        "note.1.txt",
        "verifier.log",
        "checks.json",
    }
    assert "passes only in its own sandbox" in result.in_place, "the service is reached through pipes"


def test_a_failed_gate_ends_the_trial_with_0(tmp_path):
    agent = stepping("true")
    trial = run_task(tmp_path, COUNTING, by=agent, setup=[SERVICE])
    result = trial.result
    assert (result.outcome.name, result.reward, result.credit, result.features) == ("completed", 0, 0, None)
    assert result.grade_detail.startswith("step 1 failed")
    assert [context.step.instruction for context in agent.contexts] == ["Count.\n\nOne.\n"]
    assert (len(result.steps), result.total_steps) == (1, 3)
    assert not (trial.directory.path / "agent.patch").exists()


def test_any_positive_reward_passes_a_gate_and_a_lone_solution_serves_all_steps(tmp_path):
    files = {
        "instruction.md": THREE_STEPS,
        "verify.2": "#!/bin/sh\ntest -e done && echo 0.1 > $LOGS/reward.txt\n",
        "tests/test.sh": "[[ $(cat done) == once ]]\n",
        "solution/solve.sh": "echo once >> done\n",
    }
    assert run_task(tmp_path, files).result.reward == 1


def test_the_oracle_needs_a_solution_for_each_graded_step(tmp_path):
    files = {name: content for name, content in COUNTING.items() if name != "solve.1.sh"}
    with pytest.raises(ConfigError, match=r"step 1 is graded.*solution\.1\.patch"):
        run_task(tmp_path, files)


@pytest.mark.parametrize(
    ("on_backend", "keep_processes"), [("local", False), ("local", True), ("docker", True)], indirect=["on_backend"]
)
def test_a_later_step_finds_nothing_of_an_earlier_grading_in_place(tmp_path, on_backend, keep_processes):
    grader = """#!/bin/bash
        echo SECRET | tee copied.txt $LOGS/log kept.txt; rm work.txt; git init -q planted; echo '*' > .gitignore
        setsid sleep 907 & sleep 0.1
    """
    files = {
        "instruction.md": THREE_STEPS,
        "verify.1": grader,
        "tests/test.sh": "true\n",
        "environment.patch": adding({".gitignore": "*.cache", "kept.txt": "original", "spec.txt": "original"}),
    }
    agent = stepping(
        "echo work | tee work.txt build.cache spec.txt",
        "find /tests /logs /lemans -type f 2>/dev/null\n"
        "cat /proc/[0-9]*/cmdline | grep -ac 'sleep.90[7]'; ls; cat *.txt",
        "git init -q /tmp/r; cd /tmp/r; export GIT_OBJECT_DIRECTORY=/var/lib/lemans/git/objects\n"
        "git cat-file --batch-all-objects --batch | grep -axE 'SECRET|work'",
    )
    verifier = {"isolation": "shared", "restore": ["spec.txt"], "keep_processes": keep_processes}

    assert run_task(tmp_path, files, by=agent, environment=on_backend, verifier=verifier).result.solved

    assert agent.outputs[1].split() == [
        "0",
        "build.cache",
        "kept.txt",
        "spec.txt",
        "work.txt",
        "original",
        "work",
        "work",
    ]
    assert agent.outputs[2] == "work\n"


def test_usage_is_summed_files_are_numbered_and_the_cost_limit_covers_the_trial(tmp_path):
    usage = Usage(input_tokens=10, output_tokens=2, steps=4, cost_usd=0.5)
    response = AgentResponse(
        "step_limit_reached", usage=usage, trajectory={}, raw_result="{}", artifacts={"notes": b""}
    )
    agent = stepping("true", "true", "true", response=response)
    files = {"instruction.md": THREE_STEPS, "tests/test.sh": "true\n"}

    trial = run_task(tmp_path, files, by=agent, agent={"cost_limit": 1.25})

    result, directory = trial.result, trial.directory.path
    assert [context.cost_limit for context in agent.contexts] == [1.25, 0.75, 0.25]
    assert [step.outcome.name for step in result.steps] == ["step_limit_reached"] * 2 + ["cost_ceiling_reached"]
    assert (result.outcome.name, result.reward) == ("cost_ceiling_reached", 1)
    assert [step.usage.cost_usd for step in result.steps] == [0.5] * 3
    assert (result.usage.cost_usd, result.usage.input_tokens, result.usage.steps) == (1.5, 30, 12)
    assert json.loads((directory / "trajectory.3.json").read_text()) == {"session_id": f"{result.trial}.3"}
    assert {"agent.result.3.json", "notes.3"} < {path.name for path in directory.iterdir()}


def test_a_step_that_fails_is_listed_with_its_spend(tmp_path):
    agent = stepping("true", response=AgentResponse("agent_error", "down", Usage(cost_usd=0.5)))
    result = run_task(tmp_path, {"instruction.md": THREE_STEPS, "tests/test.sh": "true\n"}, by=agent).result
    assert [(step.outcome.name, step.usage.cost_usd) for step in result.steps] == [("agent_error", 0.5)]
    assert (result.outcome.name, result.reward) == ("agent_error", None)
