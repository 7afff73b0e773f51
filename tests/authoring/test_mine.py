"""`lemans mine` on small repositories of our own, and its grader under each real runner that is at hand."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from pytest_lemans.authoring.fairness.rules import Case, unmentioned
from pytest_lemans.authoring.mine.stacks import STACKS, Project
from pytest_lemans.authoring.mine.survey import Patches, grader_files
from pytest_lemans.authoring.repository import opened
from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main
from tests.support.benches import stored_results, write_files
from tests.support.provider import COST_PER_REPLY, PRICES, bash, borrow_shared_gateway, reply, shared_provider, submit

GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@t", "-c", "init.defaultBranch=main"]


class History:
    def __init__(self, folder):
        self.folder, self.day = folder, 0
        folder.mkdir()
        self.git("init", "-q")

    def git(self, *arguments):
        when = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"2025-01-{self.day or 1:02}T12:00:00Z")
        subprocess.run([*GIT, *arguments], cwd=self.folder, env=os.environ | when, check=True, capture_output=True)

    def commit(self, message, files):
        self.day += 1
        write_files(self.folder, files)
        self.git("add", "-A")
        self.git("commit", "-qm", message)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return History(tmp_path / "shop")


def ruby(name, code, **tests):
    cases = "".join(f"  def test_{title}\n    {body}\n  end\n" for title, body in tests.items())
    test = f'require "minitest/autorun"\nrequire "{name}"\nclass {name.title()}Test < Minitest::Test\n{cases}end\n'
    return {f"lib/{name}.rb": code, f"test/{name}_test.rb": test}


def start(shop):
    total = ruby("total", "def total(prices)\n  prices.reduce(:+)\nend\n", sum="assert_equal 3, total([1, 2])")
    shop.commit("Start", total | {"Rakefile": ""})
    tests = {"sum": "assert_equal 3, total([1, 2])", "empty": "assert_equal 0, total([])", "never": "flunk"}
    # It passes on its first run in a sandbox, and on no other.
    tests["flaky"] = 'refute File.exist?("/tmp/ran"); File.write("/tmp/ran", "")'
    shop.commit("The total of no prices should be 0", ruby("total", "def total(prices)\n  prices.sum\nend\n", **tests))


def test_fair_changes_become_proven_tasks_and_a_second_mining_goes_on(shop, monkeypatch, capsys):
    start(shop)
    shop.commit("Describe it", {"README.md": "A shop."})
    shop.commit("Tidy", ruby("tidy", "# Nothing yet.\n") | {"test/tidy_test.rb": "# Nothing yet.\n"})
    check = "def check(price)\n  raise 'a negative price is no bargain' if price < 0\nend\n"
    refusal = "assert_equal 'a negative price is no bargain', assert_raises { check(-1) }.message"
    shop.commit("Refuse negative prices", ruby("check", check, refusal=refusal))
    shop.git("checkout", "-qb", "halve")
    shop.commit("Add a way to halve a price", {"lib/halve.rb": "def halve(price)\n  price / 2\nend\n"})
    shop.commit("Test it", ruby("halve", "def halve(price)\n  price / 2\nend\n", half="assert_equal 2, halve(4)"))
    shop.git("checkout", "-q", "main")
    shop.git("merge", "-q", "--no-ff", "-m", "Merge branch 'halve'", "halve")

    assert main(["mine", "shop", "--backend=local", "--limit=1"]) == 0
    capsys.readouterr()
    assert main(["mine", "shop"]) == 0

    out, progress = capsys.readouterr()
    assert "halve" not in progress
    for line in (
        "6  commits and merged",
        "2  kept and proven",
        "1    demands what it does not",
        "1    its deciding tests",
    ):
        assert line in out
    halve, total = load_bench(bench := shop.folder.with_name("shop-bench")).tasks
    assert "Add a way to halve a price" in halve.steps[0].instruction
    assert "halve(price)" in halve.steps[0].instruction
    plan = json.loads((total.directory / "tests/hidden/plan.json").read_text())
    assert [plan[key] for key in ("fail_to_pass", "pass_to_pass", "left_out")] == [
        ["TotalTest#test_empty"],
        ["TotalTest#test_sum"],
        ["TotalTest#test_flaky", "TotalTest#test_never"],
    ]
    assert "no bargain" in next(bench.glob("set-aside/*/REASON")).read_text()
    assert (total.metadata["date"], total.environment.source) == ("2025-01-02", halve.environment.source)

    # The archive is of the newest commit. An agent must find nothing of it, and must not win by editing the tests.
    look = "! grep -rqs -e halve -e prices.sum /app /environment /lemans && git log -p --all | grep -vq prices.sum"
    cheat = "sed -i '/assert/d' test/*; echo 'def total(prices) = 0' >lib/total.rb"
    run = ["run", "--bench=shop-bench", f"--task={total.name}", "--no-proof", "-c1"]
    model = shared_provider().script(bash(f"{look} && {{ {cheat}; }}"), submit(), model="openai/gpt-4o").model
    borrow_shared_gateway(monkeypatch)
    assert main([*run, f"--model={model}"]) == 0
    (result,) = stored_results(bench.with_name("runs"))
    checks = json.loads(next(bench.with_name("runs").rglob("checks.json")).read_text())
    assert (result["reward"], checks["failures"]) == (0, ["TotalTest#test_sum"])
    assert main(["report", "--metadata=date:..2025-01-03"]) == 0
    assert main(["report", "--metadata=date:2025-01-03.."]) == 1


def test_on_docker_a_model_writes_the_instruction_and_never_sees_the_fix(shop, monkeypatch, capsys):
    from tests.support.docker import test_image

    start(shop)
    script = shared_provider().script(
        reply("Fix this by using `prices.sum` instead."), reply("No prices must total 0.")
    )
    borrow_shared_gateway(monkeypatch)
    settings = {"agent": {"name": "miniswen", "model": script.model, "prices": {script.model: PRICES}}}
    write_files(shop.folder.parent, {"bench/bench.yml": json.dumps(settings)})
    mine = ["mine", "shop", "--bench=bench", f"--image={test_image('full')}", f"--model={script.model}"]

    assert main(mine) == 0

    (task,) = load_bench(shop.folder.with_name("bench")).tasks
    assert "No prices must total 0." in task.steps[0].instruction
    assert (task.environment.backend, task.metadata["instruction"]) == ("docker", "model-written")
    first, second = map(json.dumps, script.requests)
    assert ("test_empty" in first, "prices.sum" in first, "A check found" in second) == (True, False, True)
    assert f"have cost ${2 * COST_PER_REPLY:.4f}" in capsys.readouterr().out


def test_a_fix_that_is_installed_makes_no_task(shop, tmp_path, capsys):
    start(shop)
    shutil.copytree(shop.folder / "lib", tmp_path / "gems/shop-1.0")

    assert main(["mine", "shop", "--backend=local", f"--host-path={tmp_path / 'gems'}"]) == 1

    assert "1    an installed release has its fix" in capsys.readouterr().out


def test_what_is_no_whole_repository_is_named(shop, capsys):
    assert main(["mine", "shop"]) == 1
    start(shop)
    shop.git("clone", "-q", "--depth=1", shop.folder.as_uri(), "../shallow")
    assert (main(["mine", "shop/lib"]), main(["mine", "shallow"])) == (1, 1)

    said = capsys.readouterr().err
    assert ("has no commit yet" in said, "name its top" in said, "--unshallow" in said) == (True, True, True)


def test_tests_that_cannot_run_end_in_the_flags_to_give(shop, capsys):
    start(shop)
    for number in range(4):
        shop.commit("Change", ruby(f"part{number}", "", it="assert true"))

    assert main(["mine", "shop", "--backend=local", "--test-cmd=no-such-runner", "-c1"]) == 1

    said = capsys.readouterr().err
    assert ("no-such-runner: command not found" in said, "--setup CMD" in said) == (True, True)


@pytest.mark.parametrize(
    ("message", "is_fair"),
    [("Changes for release 2.0", False), ("", False), ("Crash on an empty cart", True), ("Mend grand_total", True)],
)
def test_a_message_must_speak_of_what_decides(message, is_fair):
    def new(path, *lines):
        return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)

    tests = new("test_a.py", "def test_empty():", "    assert grand_total([]) == 0")
    solution = new("a.py", "def grand_total(prices):", "    return sum(prices)")

    deciding = ["test_a.py::test_older", "test_a.py::test_empty"]
    assert (not unmentioned(Case(message, tests, solution, {}, deciding))) == is_fair


PYTHON = "import pytest\ndef test_good(): pass\ndef test_bad(): assert 0\n@pytest.mark.skip\ndef test_skipped(): pass\n"
SUBTESTS = """import unittest
class T(unittest.TestCase):
    def test_parts(self):
        for n in (0, 1):
            with self.subTest(n): assert not n
"""
TEST_UNIT = "require 'test/unit'\nclass A < Test::Unit::TestCase\n def test_good; end\n def test_bad; flunk; end\nend\n"
NODE = "const test = require('node:test'); test('good', () => {}); test('bad', () => { throw 1 })"
GO = 'package a\nimport "testing"\nfunc TestGood(t *testing.T) {}\nfunc TestBad(t *testing.T) { t.Fail() }\n'
CARGO = {"Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n', "src/lib.rs": ""}


@pytest.mark.parametrize(
    ("language", "files", "passed", "others"),
    [
        ("python", {"tests/test_a.py": PYTHON + SUBTESTS}, "tests/test_a.py::test_good", 3),
        ("ruby", {"test/test_a.rb": TEST_UNIT}, "A#test_good", 1),
        ("node", {"test/a.js": NODE}, "test::good", 1),
        ("go", {"a_test.go": GO, "go.mod": "module a\n"}, "a::TestGood", 1),
        ("rust", {"tests/a.rs": "#[test] fn good() {}\n#[test] fn bad() { panic!() }", **CARGO}, "tests/a.rs::good", 1),
    ],
)
def test_each_runner_gives_checks(shop, tmp_path, language, files, passed, others):
    (stack,) = [stack for stack in STACKS if stack.name == language]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    if not shutil.which(stack.program, path=path):
        pytest.skip(f"{stack.program} is not installed")
    shop.commit("Start", files)
    with opened(shop.folder) as repository:
        command = stack.command(
            Project(repository, repository.files(repository.commit("HEAD").sha)), [*files][:1], True
        )
    write_files(tmp_path / "grader", grader_files(Patches(b"", b"", b"", {})))
    (plan := tmp_path / "plan").write_text(json.dumps({"command": command, "first": False}))

    grader = [sys.executable, tmp_path / "grader/grade.py", "--survey", plan]
    subprocess.run(grader, cwd=shop.folder, env=os.environ | {"PATH": path}, check=True)

    seen = json.loads(plan.read_text())
    assert ([name for name, (good, _) in seen.items() if good], len(seen)) == ([passed], 1 + others)


def test_a_python_projects_own_files_say_what_its_tests_need(shop):
    project = '[project]\nname = "shop"\ndependencies = ["six"]\n[project.optional-dependencies]\ndocs = ["myst"]\n'
    project += 'tests = ["freezegun>=1", "shop[docs]"]\n[dependency-groups]\ndev = ["ruff", "hypothesis"]\n'
    files = {"pyproject.toml": project, "requirements-dev.txt": "-e .\nresponses==0.25  # for the API\n"}
    shop.commit("Start", files | {"uv.lock": '[[package]]\nname = "six"\nversion = "1.16.0"\n'})

    with opened(shop.folder) as repository:
        inputs = STACKS[0].inputs(Project(repository, repository.files(repository.commit("HEAD").sha)))

    assert inputs["wanted.txt"].split() == ["pytest", "six", "freezegun>=1", "hypothesis", "responses==0.25"]
    assert inputs["constraints.txt"] == "six==1.16.0"
