from dataclasses import replace

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.trial.procedure import run_trial
from pytest_lemans.trial.regrade import IncompleteWork, plan_replay, regraded_by
from pytest_lemans.trial.restart import plan_restart, task_as_it_was_run
from tests.support.benches import THREE_STEPS, adding, write_files
from tests.support.docker import test_image
from tests.support.trials import request_for, run_task, running, stepping

KEY = "sk-proj-Zx81kQ0pLm"
IGNORING = {"environment.patch": adding({".gitignore": "build/\n*.cfg\n__pycache__/\n", "site.cfg": "old"})}
BUILT = "cd /app && mkdir -p build && echo old >build/old"


def attempt(root, work, test="true", **sections):
    return run_task(root, {**IGNORING, "tests/test.sh": test}, by=running(work), **sections)


def replayed(root, trial):
    task = task_as_it_was_run(load_bench(root / "bench"), trial.result)
    request = request_for(root / "bench", root / "runs")
    scratch = replace(request.run, runs_directory=root / "replays")
    return regraded_by(trial, run_trial(replace(request, task=task, run=scratch, restart=plan_replay(trial, task))))


def patch_of(trial):
    return (trial.directory.path / "agent.patch").read_text()


def test_a_plain_word_that_a_key_holds_stays_in_the_patch(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "placeholder")
    monkeypatch.setenv("SORT_KEY", "created_at")
    words = "placeholder created_at <filtered>"
    trial = attempt(tmp_path, f"echo '{words}' >a", f"grep -x '{words}' a")

    assert f"+{words}" in patch_of(trial)
    assert (trial.result.incomplete_work, replayed(tmp_path, trial).result.reward) == (None, 1)


def test_a_patch_that_lost_a_secret_is_never_replayed(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    trial = attempt(tmp_path, f"echo {KEY} >a")

    assert not any(KEY in path.read_text() for path in trial.directory.path.iterdir())
    with pytest.raises(ConfigError, match=r"incomplete \(agent.patch had a secret"):
        replayed(tmp_path, trial)


@pytest.mark.parametrize(
    ("on_backend", "setup"),
    [("local", "true"), ("docker", "cd /app && rm -rf .git && git init -q && git add -f .gitignore site.cfg")],
    indirect=["on_backend"],
    ids=["patch", "setup"],
)
def test_a_tracked_file_that_is_also_ignored_is_in_the_patch(tmp_path, on_backend, setup):
    trial = attempt(tmp_path, "echo new >site.cfg", "git diff | grep -x +new", setup=setup, environment=on_backend)

    assert "-old\n+new" in patch_of(trial)
    assert (trial.result.reward, trial.result.incomplete_work) == (1, None)


def test_an_environment_patch_keeps_what_the_old_repository_tracked(tmp_path):
    repository = "git init -q && echo '*.cfg' >.gitignore && touch a.cfg b.cfg && git add -f a.cfg"
    files = {
        "environment/Dockerfile": f"FROM {test_image('plain')}\nWORKDIR /app\nRUN {repository}\n",
        "environment.patch": adding({"c.cfg": "c"}),
        "tests/test.sh": "git ls-files",
    }
    trial = run_task(tmp_path, files, by="nop", environment={"backend": "docker"})

    assert (trial.directory.path / "verifier.log").read_text().split() == [".gitignore", "a.cfg", "c.cfg"]


@pytest.mark.parametrize(
    ("work", "named"),
    [
        ("echo new >build/new", "build/new"),
        ("echo new >build/old", "build/old"),
        ("rm build/old; touch build/.keep; rm build/.keep", "build/old"),
        ("echo x >new.cfg", "new.cfg"),
        ("mkdir -p out/empty", "out/empty/"),
        ("mkdir env; touch env/pyvenv.cfg; echo env >>.gitignore", "env/pyvenv.cfg"),
    ],
)
def test_work_that_no_patch_holds_is_named_and_never_replayed(tmp_path, work, named):
    trial = attempt(tmp_path, work, setup=BUILT)

    assert named in trial.result.incomplete_work
    with pytest.raises(ConfigError, match="its stored work is incomplete"):
        replayed(tmp_path, trial)


def test_caches_and_untouched_ignored_files_are_no_work(tmp_path, on_backend):
    work = "mkdir __pycache__ .pytest_cache; echo '*' >.pytest_cache/.gitignore; touch __pycache__/a.pyc empty/a"
    trial = attempt(tmp_path, f"{work}; cat build/old", setup=f"{BUILT} && mkdir empty", environment=on_backend)

    assert trial.result.incomplete_work is None


def test_a_grade_that_the_same_tests_cannot_give_again_stands(tmp_path):
    trial = attempt(tmp_path, "touch ~/outside", "test -e ~/outside")

    with pytest.raises(IncompleteWork, match="the same tests give its patch 0 where they gave its sandbox 1"):
        replayed(tmp_path, trial)


def test_a_restart_may_still_use_the_steps_before_the_incomplete_one(tmp_path):
    files = {**IGNORING, "instruction.md": THREE_STEPS, "tests/test.sh": "true"}
    trial = run_task(tmp_path, files, by=stepping("touch one", "touch two", "touch three.cfg"))
    task = load_bench(tmp_path / "bench").tasks[0]

    assert plan_restart(trial, task, None, allow_scored=True).step == 3
    with pytest.raises(ConfigError, match=r"agent\.3\.patch lacks work .*three\.cfg"):
        plan_restart(trial, task, "reverify")


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    root = tmp_path_factory.mktemp("solved")
    return root, attempt(root, "touch a")


def as_stored_before(solved, patch, **changes):
    root, trial = solved
    write_files(trial.directory.path, {"agent.patch": patch})
    return root, StoredTrial(
        trial.directory, trial.result.model_copy(update={"format": 1, "files_digest": None, **changes})
    )


GEM = {"format": None, "settings": None, "settings_digest": None, "instruction_digest": None}


@pytest.mark.parametrize(
    ("patch", "changes", "reason"),
    [
        (adding({"a": "ORDER BY <filtered>"}), {}, "holds <filtered>"),
        ("", {"warnings": ["agent.patch leaves out 2 path(s): .pytest_cache/, data.bin"]}, "leaves out 2"),
        (adding({"lib": "Subproject commit 0123"}), GEM, "a nested repository"),
        (adding({"lib/.gitignore": "*"}), GEM, "changes a .gitignore"),
    ],
)
def test_an_older_patch_that_shows_a_loss_is_never_replayed(solved, patch, changes, reason):
    with pytest.raises(ConfigError, match=reason):
        replayed(*as_stored_before(solved, patch, **changes))


def test_a_regrade_stamps_todays_task_only_on_a_trial_that_is_known_to_have_had_it(solved):
    root, trial = as_stored_before(solved, "", warnings=["agent.patch leaves out 1 path(s): .pytest_cache/"])
    write_files(root, {"bench/tasks/task/tests/test.sh": "false", "bench/verification/helper": ""})
    today = load_bench(root / "bench").tasks[0]

    new = replayed(root, trial).result
    assert (new.reward, new.task_digest, new.files_digest) == (0, today.task_digest, today.files_digest)
    assert new.settings["verifier"] != trial.result.settings["verifier"]

    of_the_gem = replayed(*as_stored_before(solved, "", **GEM))
    assert (of_the_gem.result.reward, of_the_gem.resumable) == (0, False)
    assert of_the_gem.result.task_digest not in (today.task_digest, trial.result.task_digest)
