"""`lemans init --ci github`, and the workflow that it writes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_lemans.cli.main import main
from tests.session.project import Project
from tests.support.benches import write_bench, write_files

WORKFLOW = ".github/workflows/lemans.yml"


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments], check=True)


@pytest.fixture
def repository(pytester):
    git("init", "-q")
    return pytester.path


def steps_of(repository):
    steps = yaml.safe_load((repository / WORKFLOW).read_text())["jobs"]["ab"]["steps"]
    return {step.get("name") or step["uses"]: step for step in steps}


def test_a_new_bench_gets_a_workflow_that_keeps_its_key_to_itself(repository, capsys):
    git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/trunk")
    assert main(["init", "evals/it's #1", "--backend", "local", "--ci", "github"]) == 0
    assert "gh secret set ANTHROPIC_API_KEY" in capsys.readouterr().out
    workflow, steps = yaml.safe_load((repository / WORKFLOW).read_text()), steps_of(repository)
    assert (repository / workflow["env"]["BENCH"] / "bench.yml").is_file()
    # YAML reads `on` as true.
    assert workflow[True] == {"pull_request": None, "push": {"branches": ["trunk"]}}
    assert "if" not in workflow["jobs"]["ab"], "GitHub counts a skipped job as passed"
    assert steps["actions/checkout@v4"]["with"]["persist-credentials"] is False
    assert [step.get("id") for step in steps.values() if "secrets." in str(step)] == ["ab", "store"]
    assert not [step for step in steps.values() if "${{" in step.get("run", "")]
    assert "Set up bubblewrap" in steps


def test_an_existing_bench_and_an_existing_workflow_stay(repository, capsys):
    agent = {"name": "miniswen", "model": "openai/a#high", "variants": {"b": {"model": "openrouter/z/b"}}}
    bench = write_bench(repository / "bench", agent=agent, environment={"backend": "docker", "image": "debian"})
    before = sorted(bench.rglob("*"))
    assert main(["init", "bench", "--ci", "github"]) == 0
    assert sorted(bench.rglob("*")) == before
    steps = steps_of(repository)
    assert list(steps["Compare with the base"]["env"]) == ["OPENAI_API_KEY", "OPENROUTER_API_KEY"]
    assert "Set up bubblewrap" not in steps

    (repository / WORKFLOW).write_text("mine")
    for directory in ("bench", "new"):
        assert main(["init", directory, "--ci", "github", *(["--backend=local"] if directory == "new" else [])]) == 1
        assert "lemans.yml exists" in capsys.readouterr().err
    assert ((repository / WORKFLOW).read_text(), (repository / "new").exists()) == ("mine", False)


def test_outside_a_repository_nothing_is_written(tmp_path, capsys):
    assert main(["init", str(tmp_path / "bench"), "--backend", "local", "--ci", "github"]) == 1
    assert "git init" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", ["local", "docker", "daytona"])
def test_actionlint_finds_nothing(repository, backend):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    assert main(["init", "--backend", backend, "--ci", "github"]) == 0
    linted = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, check=False)
    assert (linted.returncode, linted.stdout) == (0, "")


def test_a_pull_request_that_gets_no_key_fails_only_if_it_changes_the_agent(repository, monkeypatch, capsys):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "")
    assert main(["init", "bench", "--backend", "local"]) == 0
    git("add", ".")
    git("commit", "-qm", "base")
    compare, settings = ["ab", "--base", "HEAD", "--bench", "bench"], repository / "bench/bench.yml"
    assert main(compare) == 0

    settings.write_text(settings.read_text().replace("step_limit: 40", "step_limit: 1"))

    assert main(compare) == 2
    assert "ANTHROPIC_API_KEY" in capsys.readouterr().err


def test_its_commands_store_trials_and_post_only_this_commits_verdict(repository, pytester):
    project = Project(pytester)
    project.scripted_bench({"a": "solve"})
    assert main(["init", "bench", "--ci", "github"]) == 0
    write_files(repository, {"tools/gh": '#!/bin/sh\necho "$@" > gh.arguments && cp "$5" comment.md\n'})
    (repository / "tools/gh").chmod(0o755)
    git("add", ".")
    git("commit", "-qm", "base")
    variables = os.environ | yaml.safe_load((repository / WORKFLOW).read_text())["env"]
    variables |= {"ATTEMPTS": "1", "NUMBER": "7", "RUNNER_TEMP": str(repository), "GITHUB_STEP_SUMMARY": "step.md"}
    variables["PATH"] = os.pathsep.join(
        [str(repository / "tools"), str(Path(sys.executable).parent), variables["PATH"]]
    )
    steps = steps_of(repository)

    def run(name, more="", **given):
        command = ["bash", "-e", "-c", steps[name]["run"] + more]
        return subprocess.run(command, env=variables | given, check=False).returncode

    def posted(outcome):
        Path("step.md").write_text("")
        assert run("Post the verdict", OUTCOME=outcome) == 0
        assert Path("step.md").read_text() == Path("comment.md").read_text()
        return Path("comment.md").read_text()

    scripted = " --require conftest.py --no-proof -c 1"
    assert run("Store the default branch's trials", scripted) == 0
    assert (project.outcomes(), Path("runs/summary.md").is_file()) == ([("a", "completed")], True)

    # That summary came with the cache, whether the job failed before the comparison or in it.
    assert "no verdict" in posted("skipped")
    assert run("Forget the last verdict") == 0
    assert "no verdict" in posted("failure")

    git("commit", "-qm", "harmless", "--allow-empty")
    assert run("Compare with the base", scripted) == 0
    assert "no different" in posted("success").lower()
    assert Path("gh.arguments").read_text() == "pr comment 7 --body-file runs/summary.md --edit-last --create-if-none\n"
    assert project.count("a") == 1
