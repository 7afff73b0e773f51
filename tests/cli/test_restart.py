import json
import shutil

import pytest

from pytest_lemans.cli.main import main
from tests.session.project import Project
from tests.support.benches import GREETING, THREE_STEPS
from tests.support.provider import COST_PER_REPLY, PRICES, bash, borrow_shared_gateway, failure, shared_provider, submit

# Its instruction names the file to write. It fails at a step while the host has a file `down-N`.
STEPPER = """
import json, os
from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.results.model import Usage

class Stepper(Agent):
    recoverable = True

    def run(self, context):
        word = context.step.instruction.split()[-1].lower().strip(".")
        open("calls.log", "a").write(f"{word} {context.history} {context.cost_limit}\\n")
        down = os.path.exists(f"down-{word}")
        context.sandbox.exec(f"printf '{'half' if down else 'whole'}\\\\r\\\\n' >> {word}", cwd="/app")
        usage = Usage(input_tokens=10, output_tokens=1, steps=2, cost_usd=1)
        return AgentResponse("agent_error" if down else "completed", None, usage, {"word": word}, json.dumps(word))

def pytest_lemans_agents():
    return {"stepper": Stepper, "forgetful": type("Forgetful", (Stepper,), {"recoverable": False})}
"""
COUNTING = {
    "instruction.md": THREE_STEPS,
    "verify.1": "#!/bin/sh\necho first > $LOGS/note.txt; test -e one\n",
    "tests/test.sh": "cat one two three\n",
}


@pytest.fixture
def project(pytester):
    project = Project(pytester)
    project.write({"bench/conftest.py": STEPPER})
    project.bench({"count": COUNTING}, agent={"name": "stepper", "model": "a/m", "cost_limit": 10})
    return project


def lemans(command, *arguments):
    return main([command, "--bench", "bench", "-c", "1", "--no-proof", *arguments])


def first_trial(project, down=None):
    if down:
        project.write({f"down-{down}": ""})
    assert lemans("run") == bool(down)
    (project.path / f"down-{down}").unlink(missing_ok=True)
    (project.path / "calls.log").unlink()
    [result] = project.results()
    return result


def newest(project, source):
    [result] = [each for each in project.results() if each.get("restarted_from", {}).get("trial") == source["trial"]]
    return result, project.path / "runs/m" / result["trial"]


def calls(project):
    log = project.path / "calls.log"
    return log.read_text().splitlines() if log.exists() else []


def test_a_plain_restart_keeps_the_settled_steps_and_runs_the_rest(project, capsys):
    source = first_trial(project, down="two")
    before = {path: path.read_bytes() for path in (project.path / "runs/m" / source["trial"]).iterdir()}

    assert lemans("restart", f"runs/m/{source['trial']}/") == 0

    result, directory = newest(project, source)
    assert calls(project) == ["two None 9.0", "three None 8.0"]
    assert (directory / "verifier.log").read_bytes() == b"whole\r\n" * 3
    assert result["restarted_from"] == {"trial": source["trial"], "step": 2}
    assert (result["reward"], result["index"], len(result["steps"])) == (1, 1, 3)
    assert (result["usage"]["cost_usd"], result["inherited_usage"]["cost_usd"]) == (3, 1)
    assert [phase["name"] for phase in result["phases"]][:4] == [
        "environment_setup",
        "agent.1",
        "verifier.1",
        "agent.2",
    ]
    times = [time for phase in result["phases"] for time in (phase["started_at"], phase["finished_at"])]
    assert times == sorted(times)
    for name in ("note.1.txt", "trajectory.1.json", "agent.1.patch"):
        assert (directory / name).read_bytes() == before[directory.with_name(source["trial"]) / name]
    assert before == {path: path.read_bytes() for path in before}
    assert "2 trials: 1 scored, 1 invalid, 1 solved (100%) · $4.0000" in capsys.readouterr().out


def test_a_recovery_goes_on_with_the_partial_work_and_the_conversation(project):
    source = first_trial(project, down="two")

    assert lemans("restart", "--recover", source["trial"]) == 0

    result, directory = newest(project, source)
    assert calls(project) == ['two "two" 9.0', "three None 7.0"]
    assert (directory / "verifier.log").read_bytes() == b"whole\r\nhalf\r\nwhole\r\nwhole\r\n"
    assert b"+half" in (directory / "agent.2.patch").read_bytes()
    assert [step["usage"]["cost_usd"] for step in result["steps"]] == [1, 2, 1]
    assert [phase["name"] for phase in result["phases"]].count("agent.2") == 1
    assert (result["restarted_from"]["mode"], result["inherited_usage"]["cost_usd"]) == ("recover", 2)


def test_reverifying_grades_the_stored_work_with_todays_tests_and_goes_on(project):
    project.write({"bench/tasks/count/verify.1": "#!/bin/sh\nexit 1\n"})
    source = first_trial(project)
    project.write({"bench/tasks/count/verify.1": COUNTING["verify.1"]})

    assert lemans("restart", "--reverify", source["trial"]) == 0

    result, directory = newest(project, source)
    assert (source["reward"], result["reward"]) == (0, 1)
    assert calls(project) == ["two None 9.0", "three None 8.0"]
    assert json.loads((directory / "trajectory.1.json").read_text())["word"] == "one"
    assert (directory / "note.1.txt").exists()


def test_one_refusal_stops_the_batch_before_anything_runs(project, capsys):
    early = first_trial(project, down="one")["trial"]
    project.write({"down-two": ""})
    lemans("run")
    [late] = {result["trial"] for result in project.results()} - {early}
    (project.path / "down-two").unlink()
    lemans("run")
    [scored] = {result["trial"] for result in project.results()} - {early, late}

    for arguments, reason in [
        ([late, early], f"{early}: none of its steps is settled"),
        ([late, scored], "pass --allow-scored"),
        (["--reverify", early], "never reached grading"),
        ([late, "count__nothere"], "count__nothere: there is no such trial in runs"),
        (["--recover", "--agent=forgetful", late], "forgetful cannot continue a conversation"),
        (["--recover", "--reverify", late], "not allowed with"),
    ]:
        capsys.readouterr()
        assert lemans("restart", *arguments) == 1
        assert reason in capsys.readouterr().err
    assert len(project.results()) == 3

    assert lemans("restart", "--allow-scored", "--agent=forgetful", scored, scored) == 0
    assert newest(project, {"trial": scored})[0]["agent"] == "forgetful"


def test_miniswen_recovers_from_an_outage_and_reverifying_needs_no_key(project, monkeypatch):
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    outage = [failure(400, "Down.")]
    script = shared_provider().script(
        bash("echo hello > greeting.txt"), lambda request: outage.pop() if outage else submit()
    )
    shutil.rmtree(project.path / "bench")
    project.bench({"a": GREETING}, agent={"name": "miniswen", "model": script.model, "prices": {script.model: PRICES}})
    with monkeypatch.context() as while_keys_are_needed:
        borrow_shared_gateway(while_keys_are_needed)
        assert lemans("run") == 1
        [source] = project.results()

        assert lemans("restart", "--recover", source["trial"]) == 0

    recovered, _ = newest(project, source)
    assert (recovered["reward"], recovered["usage"]["steps"], len(script.requests)) == (1, 2, 3)
    assert recovered["usage"]["cost_usd"] == pytest.approx(2 * COST_PER_REPLY)

    monkeypatch.delenv("OPENAI_API_KEY")
    assert lemans("restart", "--reverify", recovered["trial"]) == 0
    again, _ = newest(project, recovered)
    assert (again["reward"], again["usage"], again["inherited_usage"]) == (1, recovered["usage"], recovered["usage"])
