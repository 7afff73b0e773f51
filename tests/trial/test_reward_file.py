"""Tasks that are graded by their reward file, with their artifacts and a grader's own sandbox."""

from dataclasses import replace

import pytest

from pytest_lemans.bench.task import FROM_IMAGE, Artifact, Collector, Resources, Setup
from pytest_lemans.graders.checks import Labels
from pytest_lemans.results.regrades import invalidate, undo_invalidation
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.regrade import plan_regrade
from tests.support.benches import write_bench
from tests.support.trials import request_for, run_task, running, stepping

REWARD = "/logs/verifier/reward.txt"


def attempt(root, test, by, *, files=None, backend=None, environment=None, own=None, **verifier):
    """`own` is what the grader's own environment has other than the agent's."""
    files = {"tests/test.sh": f"#!/bin/bash\n{test}\n", **(files or {})}
    bench = write_bench(root / "bench", {"task": files}, environment=backend or {}, verifier={"command": "replaced"})
    request = request_for(bench, root / "runs", by)
    task = request.task
    settings = replace(task.environment, needs_git=False, resources=Resources(None, None, None), **(environment or {}))
    if own is not None:
        verifier |= {"isolation": "fresh", "environment": replace(settings, **own)}
    verifier = replace(task.verifier, by_reward_file=True, command="/tests/test.sh", keep_processes=True, **verifier)
    return run_trial(replace(request, task=replace(task, environment=settings, verifier=verifier)))


def text_of(trial, name="verifier.log"):
    return (trial.directory.path / name).read_text()


def artifacts_of(trial):
    root = trial.directory.path / "artifacts"
    assert not any(path.is_symlink() for path in root.rglob("*"))
    return {str(path.relative_to(root)): path.read_text().strip() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    agent = running(
        "mkdir -p out/cache /tests /logs/verifier; echo a > out/a.txt; echo c > out/cache/c; echo o > out/x.o\n"
        "echo r > result.json; echo d > /logs/artifacts/d; ln -s /etc/passwd out/link; ln -s a.txt alias\n"
        "touch /tests/planted /logs/verifier/planted; sleep 600 & echo $! > /tmp/pid"
    )
    test = """
        echo "$A $B [$RUBYOPT$TESTS$LOGS$WORKDIR]" $(ls -A /tests /logs/verifier); kill -0 $(cat /tmp/pid) && echo alive
        cd /logs/verifier; echo '{"a": 1, "b": 0.5}' > reward.json; echo 1 > reward.txt; mkdir junit.xml
        echo '{"checks": {"x": "pass"}}' > checks.json; exit 2
    """
    artifacts = (
        Artifact("out", exclude=("cache", "*.o")),
        Artifact("/app/result.json"),
        Artifact("/tmp/state", "state/now.txt"),
        *map(Artifact, ("/app/absent", "alias", "/")),
    )
    return attempt(
        tmp_path_factory.mktemp("shared"),
        test,
        agent,
        files={"tests/verification_test.py": "def test_never_run(): assert False\n"},
        environment={"variables": {"A": "env", "B": "env"}},
        isolation="shared",
        variables={"B": "verifier"},
        collectors=(Collector("echo $B > /tmp/state"), Collector("echo down; exit 3")),
        artifacts=artifacts,
    )


def test_only_the_reward_file_decides(shared):
    assert (shared.result.reward, shared.result.rewards) == (0.75, {"a": 1, "b": 0.5})
    assert text_of(shared, "reward.json") == '{"a": 1, "b": 0.5}\n'


def test_the_grader_meets_the_tasks_variables_and_services_and_nothing_of_the_harness(shared):
    assert text_of(shared) == "env verifier [] /logs/verifier: /tests: test.sh verification_test.py\nalive\n"


def test_artifacts_are_stored_and_trouble_with_them_is_a_warning(shared):
    assert artifacts_of(shared) == {
        "app/out/a.txt": "a",
        "app/result.json.txt": "r",
        "state/now.txt": "env",
        "logs/artifacts/d": "d",
    }
    warnings = "\n".join(shared.result.warnings)
    for part in ("status 3: down", "/app/absent is missing", "alias is a link", "whole file system", "out/link"):
        assert part in warnings


def test_a_static_regrade_leaves_it_alone(shared, tmp_path):
    (tmp_path / "mapping.json").write_text('{"checks": {"x": "fail"}}')
    solved = replace(shared, result=shared.result.model_copy(update={"reward": 1}))

    plan = plan_regrade([solved], Labels.from_mapping(tmp_path / "mapping.json"), None)

    assert [reason for _, reason in plan.skipped] == ["its reward file is its whole verdict, whatever the checks say"]


def test_an_invalidation_takes_the_rewards_away_until_it_is_undone(shared):
    assert invalidate(shared.directory, "a flaky grader").rewards is None
    assert undo_invalidation(shared.directory).rewards == {"a": 1, "b": 0.5}


def stating(content, name="$LOGS/reward.json"):
    return f"echo '{content}' > {name}\n"


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        (stating('{"reward": 0}'), 0),
        (stating('{"reward": 0.5, "why": "half"}') + "exit 1", 0.5),
        (stating('{"style": 0, "tests": 1}'), 0.5),
        (stating('{"reward": 0}') + stating(1, "$LOGS/reward.txt"), 0),
        (stating("[]") + stating(1, "$LOGS/reward.txt"), 1),
        (stating("none"), None),
        # As the agent's code might, where the task never speaks of that file.
        (stating('{"reward": 1}', "$LOGS/reward.js'on'") + "exit 1", 0),
    ],
)
def test_reward_json_counts_without_a_task_toml_too(tmp_path, script, reward):
    assert run_task(tmp_path, {"tests/test.sh": script}, by="nop").result.reward == reward


def test_an_artifact_that_the_agent_deleted_is_absent_for_the_grader_too(tmp_path):
    image = Setup(commands=("mkdir -p /app/old/deep && cd /app && touch secret linked kept old/deep/a",))
    trial = attempt(
        tmp_path,
        f"ls -A /app; echo 1 > {REWARD}",
        running("rm -r secret old; ln -sf kept linked"),
        environment={"setup": image},
        own={},
        artifacts=tuple(map(Artifact, ("secret", "old", "linked", "never/made", "/tests/test.sh"))),
    )

    assert (trial.result.reward, text_of(trial)) == (1, "kept\n")


@pytest.mark.parametrize(
    ("work", "outcome", "reward", "said"),
    [("exit 2", "completed", 0, "wrote neither"), ("given=7", "verifier_error", None, "reward = 7")],
)
def test_no_reward_is_the_works_fault_but_one_above_1_is_not(tmp_path, work, outcome, reward, said):
    result = attempt(
        tmp_path, f". ./work.sh; echo ${{given:-0}} > {REWARD}", running(f"echo '{work}' > work.sh")
    ).result

    assert (result.outcome.name, result.reward) == (outcome, reward)
    assert said in (result.grade_detail or result.outcome.detail)


def test_a_graders_own_sandbox_gets_only_the_artifacts(tmp_path):
    agent = running(
        "mkdir -p out/cache /opt/way; echo one > out/twin; echo c > out/cache/c; echo no > other; echo f > /tmp/file\n"
        "echo x > out/setid; chmod 6750 out/setid; mkfifo out/pipe; ln -s twin out/in; ln -s /tests out/away\n"
        f"echo 1 > {REWARD}; echo 'echo forged' | tee /tests/test.sh /opt/way/test.sh; echo d > /logs/artifacts/d"
    )
    test = f"""
        find /app /logs/verifier /logs/artifacts ! -type d | sort; stat -c %a /app/out/setid
        echo $WHERE $(cat /app/out/in /tmp/file); echo 0.5 > {REWARD}
    """
    # The image holds the tests, a link to them, and a file that the agent's folder replaces.
    image = f"cat > /tests/test.sh <<'END'\n{test}\nEND\nln -s /tests /opt/way; mkdir /app/out; touch /app/out/old"
    sources = ("/tmp/file", "/tests/test.sh", "/logs", "/opt/way/test.sh", "/app/absent")

    trial = attempt(
        tmp_path,
        "echo uploaded",
        agent,
        environment={"variables": {"WHERE": "agent"}},
        own={"variables": {"WHERE": "own"}, "setup": Setup(commands=(image,))},
        artifacts=(Artifact("out", exclude=("cache",)), *map(Artifact, sources)),
        tests_in_image=True,
    )

    assert trial.result.reward == 0.5, trial.result.outcome
    assert text_of(trial).splitlines() == [
        *("/app/out/in", "/app/out/setid", "/app/out/twin", "/logs/artifacts/d"),
        *("750", "own one f"),
    ]


def test_the_untouched_check_carries_the_artifacts_that_the_task_begins_with(tmp_path):
    trial = attempt(
        tmp_path,
        f"cat /app/given || exit; echo 0 > {REWARD}",
        running("rm given"),
        environment={"setup": Setup(commands=("echo given > /app/given",))},
        own={"setup": Setup()},
        artifacts=(Artifact("given"),),
    )

    assert (trial.result.reward, text_of(trial, "verifier.untouched.log")) == (0, "given\n")


def test_a_place_that_can_take_no_artifact_never_scores(tmp_path):
    own = {"workdir": "/srv/judge"}

    trial = attempt(tmp_path, f"echo 0 > {REWARD}", running("touch a"), own=own, artifacts=(Artifact("a"),))

    assert (trial.result.outcome.name, trial.result.reward) == ("environment_error", None)


def test_each_step_keeps_its_artifacts_and_one_that_breaks_its_grader_is_not_the_last(tmp_path):
    test = f". ./work.sh; echo 1 > {REWARD}"
    request = request_for(write_bench(tmp_path / "bench", {"task": {"tests/test.sh": test}}), tmp_path / "runs")
    verifier = replace(request.task.verifier, by_reward_file=True, artifacts=(Artifact("work.sh"),))
    task = replace(request.task, steps=request.task.steps * 2, verifier=verifier, scoring="mean")

    trial = run_trial(replace(request, task=task, agent=stepping("echo exit > work.sh", "echo true > work.sh")))

    assert trial.result.reward == 0.5
    assert artifacts_of(trial) == {"step-1/app/work.sh": "exit", "step-2/app/work.sh": "true"}


@pytest.fixture
def not_root():
    from tests.support.docker import test_image

    return {"backend": "docker", "image": test_image("nonroot")}


def test_a_grader_that_is_not_root_reads_private_artifacts(tmp_path, not_root):
    agent = running("umask 077; mkdir -p /root/out/skipped; cd /root/out; echo key > skipped/a; ln skipped/a z")

    trial = attempt(
        tmp_path,
        f"echo $(id -un) $PWD $(stat -c %a /root/out/*) $(cat /root/out/z); echo 1 > {REWARD}",
        agent,
        backend=not_root,
        own={"workdir": FROM_IMAGE},
        user=FROM_IMAGE,
        artifacts=(Artifact("/root/out", exclude=("./skipped",)),),
    )

    assert (trial.result.reward, text_of(trial)) == (1, "tester /home/tester/project 600 key\n")


def test_a_workdir_that_holds_the_system_cannot_cross(tmp_path, not_root):
    agent = running("true")

    trial = attempt(tmp_path, "true", agent, backend=not_root, environment={"workdir": "/"}, isolation="fresh")

    assert (trial.result.outcome.name, agent.results) == ("environment_error", [])
    assert "`shared` isolation" in trial.result.outcome.detail
