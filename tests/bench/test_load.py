import json
import os
from pathlib import Path

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import (
    AgentSettings,
    EnvironmentSettings,
    Network,
    Prices,
    Resources,
    Setup,
    VerifierSettings,
)
from pytest_lemans.bench.textfiles import FileChangedError
from tests.support.benches import write_files

EVERY_KEY = """
version: 1
tasks: cases
setup: [bench]
environment:
  backend: docker
  image: python:3.12
  workdir: /srv/app/
  resources: {cpus: 4, memory: 2G, storage: 10GB}
  build_timeout: 5m
  sandbox_ttl: 2h
  network: {mode: none}
  setup: legacy
agent:
  name: miniswen
  model: [a/b#max, c/d, c/d]
  timeout: 1h30m
  step_limit: 0
  cost_limit: 2.5
  exec_timeout: 10
  max_output_tokens: 4096
  prices: {a/b: {input: 1, output: 0, cached_input: 0.1}}
  environment: {network: {mode: allowlist, hosts: [example.test]}}
verifier:
  timeout: 1m
  setup: {commands: [prepare]}
  preverify: check || exit 2
  command: A=b grade
  restore: ./test/
  logs_dir: /out
  verification: common
  isolation: shared
  keep_processes: true
  environment: {network: {}}
"""


def contents(files):
    return {file.name: file.read().decode() for file in files}


def test_defaults(load):
    bench = load()
    (task,) = bench.tasks
    assert (bench.models, bench.warnings) == (("openrouter/z-ai/glm-5.2",), ())
    assert task.environment == EnvironmentSettings("local")
    assert task.agent == AgentSettings("miniswen")
    assert task.verifier == VerifierSettings()
    assert (task.name, task.difficulty, task.steps[0].instruction) == ("t", "easy", "Say hi.\n")


def test_every_key(load):
    bench = load(
        {"bench.yml": EVERY_KEY, "cases/c/instruction.md": "Go.", "cases/c/tests/own": "", "common/shared": ""}
    )
    (task,) = bench.tasks
    assert (bench.models, bench.warnings) == (("a/b#max", "c/d"), ())
    assert task.environment.image.reference == "python:3.12"
    assert task.environment == EnvironmentSettings(
        backend="docker",
        image=task.environment.image,
        workdir="/srv/app",
        resources=Resources(4, 2048, 10240),
        build_timeout=300,
        sandbox_ttl=7200,
        network=Network("none"),
        setup=Setup(commands=("legacy", "bench")),
    )
    assert task.agent == AgentSettings(
        "miniswen",
        5400,
        0,
        2.5,
        10,
        4096,
        Network("allowlist", ("example.test",)),
        {"a/b": Prices(1, 0, 0.1)},
        written_network="allowlist",
    )
    assert task.verifier == VerifierSettings(
        60, Setup(commands=("prepare",)), "check || exit 2", "A=b grade", ("test",), "/out", Network(), "shared", True
    )
    assert list(contents(task.steps[0].tests)) == ["own", "shared"]


def test_the_sandbox_outlives_every_timeout(task):
    assert task({"bench.yml": "agent: {name: nop, timeout: 2h}"}).environment.sandbox_ttl == 600 + 7200 + 600 + 600


def test_flags_beat_every_file(load):
    files = {
        "bench.yml": "agent: {model: a/b}",
        "tasks/t/bench.yml": "{agent: {name: nop, max_output_tokens: 9}, environment: {backend: docker}}",
    }
    bench = load(files, agent="oracle", models=("x/y",), backend="local", isolation="fresh", max_output_tokens=0)
    (task,) = bench.tasks
    assert bench.models == ("x/y",)
    assert (task.agent.name, task.agent.max_output_tokens) == ("oracle", 0)
    assert (task.environment.backend, task.verifier.isolation) == ("local", "fresh")


def test_an_agent_section_needs_no_model(load):
    assert load({"bench.yml": "agent: {name: oracle}"}).models == ()


def test_the_default_backend(task, monkeypatch):
    assert task({"bench.yml": "environment: {image: x}"}).environment.backend == "docker"
    monkeypatch.setenv("DAYTONA_TOKEN", "not-a-key")
    assert task().environment.backend == "daytona"
    assert task({"bench.yml": "environment: {image: x, backend: local}"}).environment.backend == "local"
    assert task({"bench.yml": ""}).environment.backend == "local"


def test_image_choice(task, tmp_path):
    def dockerfile(files):
        return str(task(files).environment.image.dockerfile.relative_to(tmp_path))

    assert dockerfile({"environment/Dockerfile": "FROM a"}) == "environment/Dockerfile"
    assert task({"bench.yml": "environment: {image: x}"}).environment.image.reference == "x"
    both = "environment: {image: x, dockerfile: d/Other, profiles: {big: {image: y}}}"
    assert dockerfile({"bench.yml": both, "d/Other": "FROM b"}) == "d/Other"
    assert task({"tasks/t/instruction.md": "---\nenvironment: big\n---\nGo."}).environment.image.reference == "y"
    own = {"tasks/t/instruction.md": "Go.", "tasks/t/environment/Dockerfile": "FROM c"}
    assert dockerfile(own) == "tasks/t/environment/Dockerfile"


def test_frontmatter(task):
    instruction = """---
# a comment first
name: My Task
description: >
  Folded
  text
difficulty: hard
tags: [a, 7]
metadata: {made: 2026-03-01, at: !!timestamp 2026-03-02, 3: [.nan, !!set {b, a}], on: {x: ~}}
---
Above.
---
Below.
"""
    loaded = task({"tasks/t/instruction.md": instruction})
    assert (loaded.name, loaded.description, loaded.difficulty) == ("My Task", "Folded text\n", "hard")
    assert loaded.tags == ("a", "7")
    assert loaded.steps[0].instruction == "Above.\n---\nBelow.\n"
    plain = {"made": "2026-03-01", "at": "2026-03-02", "3": ["nan", ["a", "b"]], "true": {"x": None}}
    assert loaded.metadata == json.loads(json.dumps(loaded.metadata, allow_nan=False)) == plain


def test_crlf_and_a_bom_change_nothing(task):
    loaded = task(
        {
            "bench.yml": "\ufeffagent:\r\n  name: nop\r\n",
            "tasks/t/instruction.md": "\ufeff---\r\ntags: a\r\n---\r\nGo.\r\n",
        }
    )
    assert (loaded.agent.name, loaded.tags, loaded.steps[0].instruction) == ("nop", ("a",), "Go.\n")


def test_the_tasks_setup_follows_the_benchs(task):
    blocks = "setup: {files: [%s], commands: %s}\nverifier: {setup: %s}\n"
    loaded = task(
        {
            "bench.yml": blocks % ("db/a.sql", "one", "three"),
            "db/a.sql": "a",
            "tasks/t/instruction.md": "---\n" + blocks % ("[../../db/a.sql, b.sql]", "two", "four") + "---\nGo.",
            "tasks/t/environment.patch": "patch\n",
        }
    )
    assert contents(loaded.environment.setup.files) == {"db/a.sql": "a", "b.sql": "a"}
    assert loaded.environment.setup.commands == ("one", "two")
    assert loaded.verifier.setup.commands == ("three", "four")
    assert loaded.environment.patch.read() == b"patch\n"


@pytest.mark.parametrize(("written", "restored"), [("~", ("test",)), ("[]", ()), ("spec", ("spec",))])
def test_a_task_replaces_the_restore_list(task, written, restored):
    files = {"bench.yml": "verifier: {restore: test}", "tasks/t/instruction.md": f"---\nrestore: {written}\n---\nGo."}
    assert task(files).verifier.restore == restored


def test_both_layouts_and_shared_files(task):
    flat = {
        "verification_test.py": "test.sh verification_test.rb",
        "verification_test.rb": "rb",
        "solution.patch": "flat\n",
        "notes.md": "",
    }
    folder = {"tests/.env": "dot", "tests/lib/a.py": "own", "tests/.DS_Store": "", "tests/__pycache__/a.pyc": ""}
    shared = {"verification/lib/a.py": "shared", "verification/lib/b.py": "shared"}
    (step,) = task({f"tasks/t/{name}": text for name, text in (flat | folder).items()} | shared).steps
    assert contents(step.tests) == {
        ".env": "dot",
        "lib/a.py": "own",
        "lib/b.py": "shared",
        "test.sh": "exit 0\n",
        "verification_test.py": "test.sh verification_test.rb",
        "verification_test.rb": "rb",
    }
    assert contents(step.solution) == {"solution.patch": "flat\n"}

    write_files(".", {"tasks/t/solution/solve": "run"})
    os.chmod("tasks/t/solution/solve", 0o755)
    (solve,) = task().steps[0].solution
    assert (solve.name, solve.executable) == ("solve", True)


def test_a_file_edited_after_loading_is_refused(task):
    (test,) = task().steps[0].tests
    Path("tasks/t/tests/test.sh").write_text("exit 1\n")
    with pytest.raises(FileChangedError):
        test.read()


def test_tasks_are_sorted_and_litter_is_not_one(load):
    files = {f"tasks/{name}/{file}": "x" for name in ("b", "B", "a") for file in ("instruction.md", "tests/verify")}
    litter = {"tasks/README.md": "", "tasks/.git/HEAD": "", "tasks/gone/__pycache__/a.pyc": ""}
    assert [task.name for task in load(files | litter).tasks] == ["B", "a", "b", "t"]


def test_a_file_stands_for_its_folder(load, tmp_path):
    load({"other.yml": "agent: {name: nop}"})
    assert load_bench(Path("bench.yml")).warnings == ()
    bench = load_bench(Path("other.yml"))
    assert (bench.directory, bench.tasks[0].agent.name) == (tmp_path, "miniswen")
    assert bench.warnings[0].startswith("other.yml: the bench is read from bench.yml")


def test_every_folder_with_the_benchs_files_is_listed(tmp_path):
    files = {"b/bench.yml": "{inherit_from: ../base, tasks: ../cases}", "base/bench.yml": "", "hidden/verify": "true"}
    write_files(tmp_path, files | {"linked/instruction.md": "Go.", "cases/README.md": ""})
    (tmp_path / "cases/t").symlink_to("../linked")
    (tmp_path / "linked/tests").symlink_to("../hidden")
    bench = load_bench(tmp_path / "b")
    assert [folder.name for folder in bench.source_directories] == ["b", "base", "cases", "hidden", "linked"]
    assert list(contents(bench.tasks[0].steps[0].tests)) == ["verify"]
