"""An agent that wrecks its sandbox scores 0. One whose sandbox somebody else ends gets no score."""

import os
import signal

import pytest

from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.sandboxes.local import commands
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import GREETING, THREE_STEPS, write_bench
from tests.support.docker import test_image
from tests.support.provider import PRICES, USAGE, bash, shared_gateway, shared_provider, submit
from tests.support.trials import request_for, run_task, running, stepping

SOLVE = "echo hello >greeting.txt"
# The kernel answers with SIGKILL, just as an outsider would. It sees process 1 use time only if a tick of its
# clock falls on the reaping of a child, so no fixed number of children is enough.
STARVE_PROCESS_1 = "prlimit --pid 1 --cpu=0:0; while :; do (sleep 0 &); done"
FILL = "for i in {1..40}; do head -c 5M /dev/zero >/tmp/filler$i; sleep 0.05; done"
SMALL = {"resources": {"storage": "20MB"}}
RUNS_THE_WORK = GREETING | {"tests/test.sh": "[[ -f work.sh ]] || exit 1\nbash work.sh"}


def assert_wrecked(result, words):
    assert (result.scored, result.reward) == (True, 0), result.outcome
    assert "wrecked its sandbox" in result.grade_detail
    assert words in result.grade_detail


def test_solving_the_task_does_not_make_up_for_breaking_the_shell(tmp_path):
    agent = running(f"{SOLVE}; rm /lib/*-linux-gnu/libc.so.6")
    result = run_task(tmp_path, GREETING, agent, environment={"backend": "docker", "image": test_image("full")}).result
    assert_wrecked(result, "takes no more commands")


def test_a_kill_that_comes_back_with_the_agents_commands_is_its_own(tmp_path, on_backend):
    result = run_task(tmp_path, GREETING, running(SOLVE, STARVE_PROCESS_1), environment=on_backend).result
    assert_wrecked(result, "commands are run again")


def test_a_kill_from_outside_is_no_score(tmp_path, on_backend):
    class Victim(Agent):
        def run(self, context):
            context.sandbox.exec(SOLVE, cwd="/app")
            sandbox = context.sandbox._sandbox.sandbox
            if on_backend["backend"] == "docker":
                sandbox._api.kill(sandbox._name)
            else:
                os.kill(sandbox._server_pid, signal.SIGKILL)
            context.sandbox.exec("sleep 1")
            return AgentResponse()

    result = run_task(tmp_path, GREETING, Victim, environment=on_backend).result
    assert (result.outcome.name, result.reward) == ("agent_error", None)


def test_a_sandbox_is_stopped_when_it_outgrows_its_storage(tmp_path, on_backend):
    result = run_task(tmp_path, GREETING, running(SOLVE, f"{FILL}; sleep 50"), environment=on_backend | SMALL).result
    assert_wrecked(result, "resources.storage, which is 20 MB")
    assert result.granted["storage"] == 20


def test_what_the_setup_wrote_is_not_the_agents(tmp_path):
    agent = running(f"{SOLVE}; head -c 15M /dev/zero >/tmp/own")
    result = run_task(tmp_path, GREETING, agent, environment=SMALL, setup=["head -c 40M /dev/zero >/opt/data"]).result
    assert result.reward == 1, result.outcome


@pytest.mark.parametrize(
    ("name", "deed", "words"),
    [
        ("miniswen", "prlimit --pid 1 --nofile=0:0", "process 1 broke down"),
        ("miniswen-installed", STARVE_PROCESS_1, "commands are run again"),
    ],
    ids=["on the host", "installed"],
)
def test_a_later_step_loses_all_and_keeps_the_spend(tmp_path, name, deed, words):
    paid = {"usage": {**USAGE, "cost": 0.25}}
    scripted = shared_provider().script(
        bash(f"if [[ -f greeting.txt ]]; then {deed}; fi; {SOLVE}", **paid), submit(**paid)
    )
    agent = {"name": name, "model": scripted.model, "prices": {scripted.model: PRICES}}
    bench = write_bench(tmp_path / "bench", {"task": GREETING | {"instruction.md": THREE_STEPS}}, agent=agent)
    result = run_trial(request_for(bench, tmp_path / "runs", gateway=shared_gateway())).result
    assert_wrecked(result, words)
    assert result.usage.cost_usd == 0.25 * len(scripted.requests) > 0
    assert [step.outcome.name for step in result.steps] == ["completed"] * 2


def test_keeping_a_gate_from_being_undone_scores_0(tmp_path):
    gate = {"instruction.md": THREE_STEPS, "verify.1": "#!/bin/bash\nbash work.sh\n"}
    agent = stepping("echo 'mkdir kept; touch kept/file; chmod 555 kept' >work.sh", SOLVE, SOLVE)
    result = run_task(tmp_path, GREETING | gate, agent, verifier={"isolation": "shared"}).result
    assert result.reward == 0, result.outcome
    assert "from being undone" in result.grade_detail


def test_a_local_sandbox_cannot_take_all_of_the_hosts_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "PROCESS_LIMIT", 40)
    hog = "import os, time\nfor _ in range(80):\n  try: os.fork() or time.sleep(300)\n  except OSError: print('full')"
    hog = f'python3 -uc "{hog}\n  time.sleep(0.01)\ntime.sleep(300)" >log & until [[ -s log ]]; do :; done; echo full'
    agent = running(hog)
    result = run_task(tmp_path, GREETING, agent, verifier={"isolation": "shared"}).result
    assert agent.results[0].output == "full\n"
    assert (result.scored, result.reward) == (True, 0), result.outcome


@pytest.mark.parametrize(
    ("isolation", "deed", "words"),
    [("sealed", STARVE_PROCESS_1, "patch is graded"), ("fresh", FILL, "storage"), ("shared", FILL, "storage")],
    ids=["sealed", "fresh", "shared"],
)
def test_work_that_wrecks_the_graders_sandbox_scores_0(tmp_path, isolation, deed, words):
    agent = running(f"echo '{deed}' >work.sh")
    result = run_task(tmp_path, RUNS_THE_WORK, agent, environment=SMALL, verifier={"isolation": isolation}).result
    assert_wrecked(result, words)


def test_a_grader_that_wrecks_its_own_sandbox_gives_no_score(tmp_path):
    result = run_task(tmp_path, GREETING | {"tests/test.sh": FILL}, running(SOLVE), environment=SMALL).result
    assert (result.outcome.name, result.reward) == ("verifier_error", None)


@pytest.mark.parametrize(("isolation", "network", "reward"), [("fresh", "none", 0), ("sealed", "public", None)])
def test_exit_2_is_believed_only_where_something_can_be_down(tmp_path, isolation, network, reward):
    verifier = {"command": "bash /tests/test.sh", "isolation": isolation, "environment": {"network": {"mode": network}}}
    result = run_task(tmp_path, RUNS_THE_WORK, running("echo exit 2 >work.sh"), verifier=verifier).result
    assert result.reward == reward, result.outcome
