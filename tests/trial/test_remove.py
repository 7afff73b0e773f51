"""`agent.remove`, from bench.yml to the grader."""

import pytest

from pytest_lemans.bench.digests import stored_settings
from pytest_lemans.bench.load import load_bench
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.trial.record import identity_of
from pytest_lemans.trial.restart import task_as_it_was_run
from tests.support.benches import GREETING, adding, write_bench, write_files
from tests.support.trials import run_task, running

FILES = {"AGENTS.md": "the advice", "notes/a b.md": "the advice, again", "kept.txt": "kept"}
TASK = {**GREETING, "environment.patch": adding(FILES)}
GRADER = "[[ -e greeting.txt && -e kept.txt && ! -e AGENTS.md && -e 'notes/a b.md' ]] || exit 1\n"


def test_neither_the_agent_nor_its_git_nor_its_patch_has_them(tmp_path):
    write_files(tmp_path / "bench", {"ours.md": "the advice"})
    agent = running(
        "git status --short; git checkout -q .; git reset -q --hard; ls",
        "git cat-file --batch --batch-all-objects | grep -ac advice; git log --format=%s",
        "echo hello > greeting.txt",
    )
    settings = {"files": ["ours.md"], "remove": ["AGENTS.md", "notes/", "ours.md", "gone"]}
    files = {**TASK, "tests/test.sh": GRADER}
    trial = run_task(tmp_path, files, agent, agent=settings, setup=["true"], verifier={"restore": ["notes"]})

    assert [each.output for each in agent.results[:2]] == ["kept.txt\n", "0\nInitial commit\n"]
    assert trial.result.reward == 1
    assert (trial.directory.path / "agent.patch").read_text().count("diff --git") == 1
    assert trial.result.warnings == ["agent.remove names `gone`, and the task's workdir has no such path"]

    # A regrade starts from the workdir that the agent had, whatever the bench says by then.
    today = load_bench(write_bench(tmp_path / "bench", {}))
    assert task_as_it_was_run(today, trial.result).agent.remove == ("AGENTS.md", "gone", "notes", "ours.md")


def test_a_tasks_own_history_stays_and_does_not_bring_them_back(tmp_path):
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm own"
    agent = running("git status --short; git diff; git checkout -q .; git reset -q --hard; ls; git log --format=%s")
    sections = {"agent": {"remove": "AGENTS.md"}, "verifier": {"isolation": "fresh"}}
    files = {**GREETING, "tests/test.sh": "[[ -e kept.txt && ! -e AGENTS.md ]] || exit 1\n"}
    trial = run_task(tmp_path, files, agent, setup=[f"touch AGENTS.md kept.txt && {commit}"], **sections)
    assert (agent.results[0].output, trial.result.reward) == ("kept.txt\nown\n", 1)


def test_nothing_is_removed_through_a_link_out_of_the_workdir(tmp_path):
    trial = run_task(tmp_path, GREETING, agent={"remove": "out/a"}, setup=["touch /tmp/a && ln -s /tmp out"])
    assert trial.result.outcome.name == "environment_error"
    assert "outside the workdir" in trial.result.outcome.detail


def test_it_counts_in_the_identity_only_when_it_is_set(tmp_path):
    toml = {"task.toml": "", "tests/test.sh": "true\n", "environment/Dockerfile": "FROM scratch\n"}
    variants = {"variants": {"without": {"remove": ["AGENTS.md"]}}}
    tasks = load_bench(write_bench(tmp_path, {"a": TASK, "b": toml}, agent=variants)).tasks
    assert len(tasks) == 2
    for task in tasks:
        assert "remove" not in stored_settings(task, None)["agent"]
        usual, without = (identity_of(task.as_variant(name), None, Redactor([])) for name in (None, "without"))
        assert usual.differences(without) == without.differences(usual) == ["agent.remove"]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"remove": ["../a"]}, "is not below its folder"),
        ({"remove": ["/etc"]}, "is not below its folder"),
        ({"remove": ["*.md"]}, "is a pattern"),
        ({"remove": ["AGENT.md"]}, "agent.variants.v.remove: no task has AGENT.md"),
        ({"remove": ["notes"], "files": [["bench.yml", "notes/new.md"]]}, "would take notes/new.md away again"),
    ],
)
def test_a_removal_that_cannot_be_meant_is_refused(tmp_path, variant, message):
    with pytest.raises(ConfigError, match=message):
        load_bench(write_bench(tmp_path, {"a": TASK}, agent={"variants": {"v": variant}}))
