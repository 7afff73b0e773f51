"""Benches that are named by a git URL or a registry, and collections in which some tasks are bad."""

import json
import subprocess
from ipaddress import ip_address

import pytest

from pytest_lemans.bench.fetch import bench_at
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Overrides
from pytest_lemans.cli.main import main
from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.egress.rules import Rules
from tests.session.project import BENCH, assert_refused, words
from tests.support.benches import GREETING, write_files
from tests.support.provider import borrow_shared_gateway

ORACLE = ("--lemans-agent=oracle", "--lemans-backend=local", "--lemans-isolation=shared", "--lemans-no-proof")
IMAGE = '[environment]\ndocker_image = "any"'
HOST_CODE = "raise SystemExit('the code of a fetched bench ran on the host')\n"


def toml_task(folder, settings=""):
    files = {"task.toml": settings, "instruction.md": "Wait.", "solution/solve.sh": "#!/bin/sh\n"}
    files["tests/test.sh"] = "#!/bin/sh\necho 1 > /logs/verifier/reward.txt\n"
    return {f"{folder}/{name}": text for name, text in files.items()}


def gem_task(folder):
    return {f"{folder}/{name}": text for name, text in GREETING.items()}


def commit(repository, files):
    write_files(repository, files)
    script = "git init -q -b main && git add -A && git -c user.name=t -c user.email=t@t commit -qm t && git rev-parse @"
    return subprocess.run(script, shell=True, cwd=repository, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "published"


def test_a_bench_runs_by_url_at_its_commit_and_none_of_its_code_runs_on_the_host(project, repository, monkeypatch):
    folders = ("", "bench/", "bench/group/", "bench/group/deep/", "bench/tests/")
    traps = {f"{folder}{name}": HOST_CODE for folder in folders for name in ("conftest.py", "__init__.py")}
    traps |= {"bench/pytest.ini": "[pytest]\naddopts = -p conftest\n", "bench/test_it.py": HOST_CODE}
    first = commit(repository, toml_task("bench/flat") | toml_task("bench/group/deep") | traps)
    commit(repository, toml_task("bench/later"))
    monkeypatch.setenv("COMMIT_SHA", "of-the-users-own-project")
    url = f"git+file://{repository}@{first[:8]}#subdirectory=bench"

    project.run(f"--lemans-bench={url}", *ORACLE, "-n1").assert_outcomes(passed=2)

    assert [result["revision"] for result in project.results()] == [{"commit": first, "dirty": False}] * 2
    repository.rename(repository.with_name("gone"))
    assert project.ids(f"--lemans-bench={url}", *ORACLE) == [
        f"published/bench/{folder}/instruction.md::{folder.rpartition('/')[2]}[oracle-1]"
        for folder in ("flat", "group/deep")
    ]
    assert main(["run", f"--bench={url}", "--agent=oracle", "--backend=local", "--dry-run"]) == 0


def test_a_model_without_a_price_is_told_where_a_fetched_bench_takes_one(project, repository, monkeypatch, capsys):
    commit(repository, toml_task("a"))
    borrow_shared_gateway(monkeypatch)

    assert main(["run", f"--bench=git+file://{repository}", "--model=openai/my-own", "--backend=local"]) == 1

    assert "a bench.yml of your own, which names it as `tasks: git+URL`" in capsys.readouterr().err


def test_a_registrys_entry_takes_tasks_from_several_repositories(project, repository):
    other = repository.with_name("other")
    pinned = commit(other, toml_task("far"))
    tasks = [{"name": "near", "path": "sets/near"}]
    tasks += [{"name": "far", "git_url": f"file://{other}", "git_commit_id": pinned, "path": "far"}]
    entries = [
        {"name": "set", "version": "1.9", "tasks": tasks[:1]},
        {"name": "set", "version": "1.10", "tasks": tasks},
    ]
    head = commit(repository, toml_task("sets/near") | {"sets/registry.json": json.dumps(entries)})
    commit(other, {"far/task.toml": "not TOML"})
    registry = f"--lemans-registry=git+file://{repository}#subdirectory=sets/registry.json"

    project.run("--lemans-bench=set", registry, *ORACLE).assert_outcomes(passed=2)

    assert {each["task"]: each["revision"]["commit"] for each in project.results()} == {"near": head, "far": pinned}
    assert project.tasks("--lemans-bench=set@1.9", registry, *ORACLE) == ["near"]
    assert_refused(project.run("--lemans-bench=set@2", registry), "has no version '2' of set")
    assert_refused(project.run("--lemans-bench=sett", registry), "give --lemans-bench one of: set")


def test_a_bench_file_of_ones_own_sets_limits_for_fetched_tasks(repository, tmp_path):
    head = commit(repository, toml_task("tasks/a", IMAGE))
    settings = f"tasks: git+file://{repository}#subdirectory=tasks\nagent: {{name: nop, cost_limit: 2}}\n"
    write_files(tmp_path, {"mine/bench.yml": settings})

    (task,) = load_bench(tmp_path / "mine").tasks

    assert (task.name, task.agent.cost_limit, task.commit) == ("a", 2, head)


@pytest.mark.parametrize(
    ("settings", "link", "message"),
    [
        ("agent: {name: nop, files: [[SECRET, copy]]}", None, "lies outside the fetched repository"),
        ("agent: {name: nop}\nsetup: {files: [[../../../../../secret, copy]]}", None, "lies outside"),
        ("agent: {name: claude-code, expose_credentials: true}", None, "may not ask for your login"),
        ("agent: {name: nop}", "tasks/a/tests/data", "leads out of the fetched repository"),
        ("agent: {name: nop}", "verification/data", "leads out of the fetched repository"),
    ],
)
def test_a_fetched_bench_gets_nothing_of_the_users(repository, tmp_path, settings, link, message):
    (secret := tmp_path / "secret").write_text("key")
    if link:
        (repository / link).parent.mkdir(parents=True)
        (repository / link).symlink_to(secret)
    commit(repository, gem_task("tasks/a") | {"bench.yml": settings.replace("SECRET", str(secret))})

    with pytest.raises(ConfigError, match=message):
        load_bench(bench_at(f"git+file://{repository}"))


@pytest.mark.parametrize("link", ["notes/key", "tasks"])
def test_nor_does_it_by_a_link_beside_tasks_that_have_a_task_toml(repository, tmp_path, link):
    write_files(tmp_path / "private", toml_task("a", IMAGE) | {"key": "secret"})
    (repository / link).parent.mkdir(parents=True)
    (repository / link).symlink_to(tmp_path / ("private" if link == "tasks" else "private/key"))
    settings = {"bench.yml": "agent: {name: nop, files: [notes]}", "notes/plain": ""}
    commit(repository, settings | ({} if link == "tasks" else toml_task("tasks/a", IMAGE)))

    with pytest.raises(ConfigError, match="leads out of the fetched repository"):
        load_bench(bench_at(f"git+file://{repository}"))


def test_a_fetched_bench_sets_no_price_and_opens_no_private_host(repository):
    free = {"prices": {"openai/gpt-5": {"input": 0, "output": 0}}}
    allowed = {"network": {"mode": "allowlist", "hosts": ["example.com", "10.0.0.0/8", "localhost"]}}
    agent = {"name": "miniswen", "model": "openai/gpt-5", "environment": allowed, "variants": {"v": free}} | free
    settings = {"agent": agent, "environment": {"network": {"mode": "public", "hosts": ["0.0.0.0/0"]}}}
    commit(repository, gem_task("tasks/a") | {"bench.yml": json.dumps(settings)})

    bench = load_bench(bench_at(f"git+file://{repository}"), Overrides(private_hosts=("10.0.0.7",)))

    (task,) = bench.tasks
    assert task.agent.prices == task.variants["v"].prices == {}
    assert "agent.prices" in "".join(bench.warnings)
    assert task.environment.network.hosts == ("10.0.0.7",)
    leads = {"93.184.215.14": True, "10.0.0.7": True, "10.0.0.8": False, "192.168.1.1": False}
    rules = Rules(task.agent.network)
    assert {each: not rules.refusal("example.com", ip_address(each)) for each in leads} == leads
    assert "--lemans-private-host" in rules.refusal("localhost", ip_address("127.0.0.1"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("git+https://[no-address/bench", "is not a URL"),
        ("git+file://REPOSITORY@no-such-branch", "cannot be fetched"),
        ("git+file://REPOSITORY@--upload-pack=id", "not the name of a branch"),
        ("git+file://REPOSITORY#subdirectory=../..", "its top folders are: tasks"),
        ("git+file://REPOSITORY#subdir=tasks", "write #subdirectory=DIR"),
        ("file://REPOSITORY@main", r"is not a folder.*git\+URL"),
        ("https://me:secret@127.0.0.1/bench", r"^https://127.0.0.1/bench is not a folder.*git\+URL"),
    ],
)
def test_a_url_that_names_no_bench_is_explained(repository, url, message):
    commit(repository, toml_task("tasks/a"))

    with pytest.raises(ConfigError, match=message):
        bench_at(url.replace("REPOSITORY", str(repository)))


def test_a_bad_task_spoils_only_itself_and_namesakes_are_told_apart(project, capsys):
    named = '[task]\nname = "org/same"\n'
    files = toml_task("one", named) | toml_task("group/two", named) | toml_task("same", named)
    files |= toml_task("garbled", "not TOML") | toml_task("mute") | {"mute/instruction.md": ""}
    project.write({f"bench/{name}": text for name, text in files.items()})

    result = project.run(BENCH, *ORACLE, "-v", "--lemans-fail-under=0")

    solved = dict.fromkeys(["org/same", "org/same@one", "org/same@group/two"], "SOLVED")
    expected = solved | {"garbled": "BROKEN", "mute": "BROKEN"}
    assert words(result) == {f"{name}[oracle-1]": word for name, word in expected.items()}
    assert "the task is broken: instruction.md: the agent gets no text" in result.text
    assert (result.ret, len(project.summary()["broken"])) == (1, 2)
    assert len(project.ids(BENCH, *ORACLE, "--lemans-task=org/same")) == 3
    assert main(["check", "--bench=bench", "--backend=local", "--static"]) == 1
    assert "garbled" in capsys.readouterr().out
