"""Tasks whose steps have their own setup, limits and share of the score, and that may take variables from the host."""

import hashlib
from dataclasses import replace

import pytest

from pytest_lemans.bench.task import FROM_IMAGE, AgentTerms, Healthcheck, HostVariable, Image, Network, Step
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.results import redaction
from pytest_lemans.trial.environment import preflight, sandbox_spec
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.record import grading_lines
from pytest_lemans.trial.regrade import plan_replay
from pytest_lemans.trial.restart import plan_restart
from tests.support.benches import write_bench
from tests.support.docker import test_image
from tests.support.trials import request_for, stepping

SECRET = "postgres://me:hunter2@db"


def files(root, contents):
    made = []
    for name, text in contents.items():
        digest = hashlib.sha256(text.encode()).hexdigest()
        (root / digest).write_text(text)
        made.append(TaskFile(name, root / digest, digest))
    return tuple(made)


def step(root, rewards='{"reward": 1}', *, test="", solve="", **settings):
    script = f"#!/bin/bash\n{test}\necho '{rewards}' > /logs/verifier/reward.json\n"
    solution = files(root, {"solve.sh": solve}) if solve else ()
    return Step("Work.", files(root, {"test.sh": script}), solution, **settings)


def request_of(root, steps, by="oracle", *, scoring="mean", allowed=(), user=None, isolation="sealed", **environment):
    request = request_for(write_bench(root / "bench"), root / "runs", by)
    task = request.task
    task = replace(
        task,
        steps=tuple(steps),
        scoring=scoring,
        agent=replace(task.agent, user=user),
        environment=replace(task.environment, needs_git=False, **environment),
        verifier=replace(
            task.verifier, by_reward_file=True, command="/tests/test.sh", keep_processes=True, isolation=isolation
        ),
    )
    return replace(request, task=task, run=replace(request.run, host_variables=allowed))


def on_docker(request, kind):
    from pytest_lemans.sandboxes.docker.backend import DockerBackend

    image = Image(test_image(kind), test_image(kind))
    environment = replace(request.task.environment, backend="docker", image=image, workdir=FROM_IMAGE)
    return replace(request, backend=DockerBackend(), task=replace(request.task, environment=environment))


def text_of(trial, name):
    return (trial.directory.path / name).read_text()


def changed_files(trial, name):
    return [line.split(" b/")[-1] for line in text_of(trial, name).splitlines() if line.startswith("diff --git")]


@pytest.fixture(autouse=True)
def forgetting_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secret_names", set())


def test_steps_share_a_sandbox_and_the_score_until_one_misses_its_minimum(tmp_path):
    agent = stepping(
        "cat given ready; echo 1 > one; sleep 600 & echo $! > /tmp/pid",
        "ls -A . /logs/*; ls -A /tests 2>/dev/null; kill -0 $(cat /tmp/pid) && echo alive; cat made; echo 2 > two",
    )
    second = step(
        tmp_path,
        '{"reward": 0.5}',
        test="echo the second grading",
        files=files(tmp_path, {"setup.sh": "echo $WHO > made"}),
        setup=("bash setup.sh",),
        healthcheck=Healthcheck("test -e made"),
        agent=AgentTerms(77, Network("none"), None),
        min_rewards={"reward": 0.6},
    )
    first = step(tmp_path, '{"reward": 1, "style": 0.5}', test="touch by-grader", min_rewards={"style": 0.5})
    request = request_of(
        tmp_path,
        [first, second, step(tmp_path)],
        agent,
        isolation="shared",
        variables={"WHO": "the task"},
        files=files(tmp_path, {"given": "given\n"}),
        healthcheck=Healthcheck("echo $WHO >> ready; [[ $(wc -l < ready) == 2 ]]", interval=0),
    )
    trial = run_trial(request)
    result = trial.result

    assert (result.outcome.name, result.reward, result.credit) == ("completed", 0.75, 0.75)
    assert result.rewards == {"reward": 0.75, "style": 0.25}
    assert [each.reward for each in result.steps] == [1, 0.5]
    assert result.grade_detail.startswith("step 2 got a reward of 0.5, and the next step takes 0.6; the mean of")
    assert "the second grading" in "\n".join(grading_lines(trial))
    assert agent.outputs[0] == "given\nthe task\nthe task\n"
    workdir = ".: by-grader given made one ready setup.sh"
    assert agent.outputs[1].split() == f"{workdir} /logs/agent: /logs/artifacts: /logs/verifier: alive the task".split()
    assert [context.task.agent.timeout for context in agent.contexts] == [request.task.agent.timeout, 77]
    assert [changed_files(trial, f"agent.{number}.patch") for number in (1, 2)] == [["one"], ["two"]]

    for mode in (None, "recover", "reverify"):
        with pytest.raises(ConfigError, match="the grading was not sealed"):
            plan_restart(trial, request.task, mode, allow_scored=True)
    with pytest.raises(ConfigError, match="the grading was not sealed"):
        plan_replay(trial, request.task)


@pytest.mark.parametrize("earned", [0.25, 1])
def test_work_that_breaks_the_next_steps_setup_gets_0_for_that_step(tmp_path, earned):
    steps = [step(tmp_path, f'{{"reward": {earned}}}'), step(tmp_path, setup=("test ! -e broken",))]
    result = run_trial(request_of(tmp_path, steps, stepping("touch broken"))).result

    assert (result.scored, result.reward, len(result.steps)) == (True, earned / 2, 1)
    assert result.grade_detail.startswith("step 2 could not begin")
    assert "`test ! -e broken` failed with status 1" in result.warnings[0]


@pytest.mark.parametrize(
    ("is_down", "ending"),
    [
        ("true", ("environment_error", None, 1)),
        ("[[ -e worked ]] && mkdir once", ("completed", 1, 2)),
        ("[[ -e worked ]]", ("completed", 0.5, 1)),
    ],
    ids=["for all", "for a moment", "only after the work"],
)
def test_a_download_that_fails_in_a_later_steps_setup_is_not_the_agents_failure(tmp_path, is_down, ending):
    fetch = f"if {is_down}; then echo 'E: Failed to fetch x'; exit 100; fi; : apt-get install x"
    steps = [step(tmp_path, '{"reward": 1}'), step(tmp_path, '{"reward": 1}', setup=(fetch,))]

    result = run_trial(request_of(tmp_path, steps, stepping("touch worked", ":"))).result

    assert (result.outcome.name, result.reward, len(result.steps)) == ending


@pytest.mark.parametrize("whose", ["environment", "first step"])
def test_a_health_check_that_fails_before_any_work_is_an_environment_error(tmp_path, whose):
    check = {"healthcheck": Healthcheck("echo refused; exit 7", interval=0, retries=2)}
    steps = [step(tmp_path, **(check if whose == "first step" else {}))]
    result = run_trial(request_of(tmp_path, steps, **(check if whose == "environment" else {}))).result

    assert (result.outcome.name, result.reward) == ("environment_error", None)
    assert result.outcome.detail.endswith("failed 2 time(s), and last exited with status 7\nrefused")


def test_the_oracle_obeys_the_shebang_is_graded_after_a_failure_and_leaks_no_host_value(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE", SECRET)
    monkeypatch.setenv("UNLISTED", "from the host")
    only = step(
        tmp_path,
        solve='#!/bin/sh -e\necho "$DB, $OTHER, $MODE" | tee seen\nfalse\necho not reached\n',
        test=f"grep -q '^{SECRET[:-3]}' seen && test -r /solution/solve.sh && echo all there $DB",
        solution_variables={"MODE": "solving"},
    )
    variables = {"DB": HostVariable("DATABASE"), "OTHER": HostVariable("UNLISTED", "default")}
    trial = run_trial(request_of(tmp_path, [only], allowed=("DATABASE",), isolation="shared", variables=variables))

    assert (trial.result.outcome.name, trial.result.reward) == ("completed", 1)
    assert trial.result.outcome.detail.startswith("the task's own solution exited with status 1")
    assert text_of(trial, "oracle.log") == "<filtered>, default, solving\n"
    assert text_of(trial, "verifier.log") == "all there <filtered>\n"
    assert [path for path in trial.directory.path.rglob("*") if path.is_file() and SECRET in path.read_text()] == []


def test_preflight_skips_what_cannot_run_and_stops_for_an_unset_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("ABSENT", raising=False)
    steps = [step(tmp_path, solve="true", solution_variables={"A": HostVariable("ABSENT")})]
    request = request_of(tmp_path, steps, "nop")
    preflight(request)
    with pytest.raises(UnsupportedError, match="needs a GPU"):
        preflight(replace(request, task=replace(request.task, unsupported="it needs a GPU")))
    with pytest.raises(UnsupportedError, match="pass --lemans-env ABSENT"):
        preflight(request_of(tmp_path, steps))
    with pytest.raises(ConfigError, match="ABSENT, which a task needs") as raised:
        preflight(request_of(tmp_path, steps, allowed=("ABSENT",)))
    assert not isinstance(raised.value, UnsupportedError)
    with pytest.raises(UnsupportedError, match="has no solution"):
        preflight(request_of(tmp_path, [step(tmp_path)]))


def test_each_sandbox_is_asked_for_what_its_steps_need(tmp_path):
    request = request_of(tmp_path, [], "nop", user=FROM_IMAGE)
    task, hosts = request.task, Network("allowlist", ("example.test",))
    own = replace(task.environment, variables={"A": "1"})
    apart = replace(task.verifier, isolation="fresh", environment=own, user="judge", network=Network("public"))
    steps = (step(tmp_path), step(tmp_path, agent=AgentTerms(9, hosts, "worker"), verifier=apart))
    request = replace(request, task=replace(task, steps=steps, agent=replace(task.agent, network=Network("none"))))

    agents, graders = sandbox_spec(request, "trial"), sandbox_spec(request, "trial", own)
    assert (agents.users, agents.policies, agents.variables) == ((FROM_IMAGE, "worker"), (Network("none"), hosts), {})
    assert (graders.users, graders.policies, graders.variables) == (("judge",), (Network("public"),), {"A": "1"})
    with pytest.raises(ConfigError, match="judge"):
        preflight(replace(request, task=replace(request.task, steps=(step(tmp_path, verifier=apart),))))


def test_an_agent_that_is_not_root_owns_its_files_and_cannot_read_the_record(tmp_path):
    solve = """#!/bin/bash
        echo $(id -un) $PWD $(ls -A); echo more >> ~/.config/tool && touch ~/.config/new mine /logs/{agent,artifacts}/x
        echo wrote $?; ls /var/lib/lemans/git &>/dev/null || echo closed
    """
    request = on_docker(request_of(tmp_path, [step(tmp_path, solve=solve)], user=FROM_IMAGE), "nonroot")
    agent = replace(request.task.agent, files=files(tmp_path, {"~/.config/tool": "setting\n"}))
    trial = run_trial(replace(request, task=replace(request.task, agent=agent)))

    assert text_of(trial, "oracle.log") == "tester /home/tester/project\nwrote 0\nclosed\n"
    assert (trial.result.reward, changed_files(trial, "agent.patch")) == (1, ["mine"])


@pytest.mark.parametrize(
    ("kind", "workdir", "reason"),
    [
        ("plain", FROM_IMAGE, "the workdir / holds more than the task's files"),
        ("no-git", "/app", "the image has no git"),
    ],
)
def test_a_trial_that_can_have_no_patch_is_graded_and_says_so(tmp_path, kind, workdir, reason):
    request = on_docker(request_of(tmp_path, [step(tmp_path, solve="touch made", test="ls made || exit")]), kind)
    environment = replace(request.task.environment, workdir=workdir)
    trial = run_trial(replace(request, task=replace(request.task, environment=environment)))

    assert (trial.result.reward, trial.result.warnings) == (1, [f"there is no agent.patch: {reason}"])
    assert not list(trial.directory.path.glob("*.patch"))
