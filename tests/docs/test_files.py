"""The files that the manual shows are read by the real readers, and its code runs in real trials."""

import json
import shutil

import pytest

from pytest_lemans.bench.load import load_bench
from pytest_lemans.cli.main import main as lemans
from pytest_lemans.session.extensions import builtin_agents
from tests.docs.manual import BLOCKS, blocks
from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, adding, write_bench, write_files

FILES_THAT_EXAMPLES_NAME = {
    "bench/seed.sql": "",
    "data/big.csv": "",
    "bench/notes/conventions.md": "",
    "bench/skills/review/SKILL.md": "",
}
# Work that passes every grader's required checks. Its hint is wrong, to show an optional check failing.
CART = {
    "cart.py": "def total(prices, coupon=None):\n return sum(prices)\ndef has_hint(prices): return False\n",
    "report.py": "print('3 items')\n",
    "lib/cart.rb": "module Cart\n def self.total(prices, coupon: nil) = prices.sum\n def self.hint(_) = ''\nend\n",
    "sum.sh": "awk '{ sum += $1 } END { print sum }'\n",
    "cart.js": "exports.total = (prices) => prices.reduce((a, b) => a + b)\n",
}
CART_TEST = """
const { total } = require("/app/cart");
require("node:test")("total", () => require("assert").equal(total([1, 2]), 3));
"""
HIDDEN = {"tests/numbers.txt": "40\n2\n", "tests/cart.test.js": CART_TEST}


def each(kind):
    return pytest.mark.parametrize("block", blocks(kind), ids=lambda block: block.place)


def test_every_block_is_of_a_kind_that_is_tested_or_is_output():
    assert [block.place for block in BLOCKS if block.kind is None] == []


@each("bench file")
def test_a_bench_file_loads_and_its_agent_takes_it(block, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "made-up")
    write_bench(tmp_path / "bench", {"fix-cart": {**GREETING, "environment.patch": adding({"AGENTS.md": "Be brief."})}})
    write_files(tmp_path, FILES_THAT_EXAMPLES_NAME | {f"bench/{block.file or 'bench.yml'}": block.text})
    bench = load_bench(tmp_path / "bench")
    assert bench.warnings == ()
    [task] = bench.tasks
    builtin_agents()[task.agent.name](task.agent, next(iter(bench.models), "openrouter/any-model"))


@each("instruction")
def test_an_instruction_loads(block, tmp_path):
    bench = load_bench(write_bench(tmp_path, {"fix-cart": {**GREETING, "instruction.md": block.text}}))
    assert bench.warnings == ()
    [task] = bench.tasks
    assert task.steps[-1].instruction.strip().endswith(block.text.splitlines()[-1])


@each("task.toml")
def test_a_task_toml_loads(block, tmp_path):
    write_files(tmp_path / "one", {**GREETING, "task.toml": block.text})
    bench = load_bench(tmp_path)
    assert (bench.warnings, [task.unsupported for task in bench.tasks]) == ((), [None])


@pytest.mark.skipif(not (shutil.which("ruby") and shutil.which("node")), reason="needs Ruby and Node")
def test_the_graders_pass_right_work_and_write_the_checks_that_are_shown(pytester):
    graders = {block.place.replace("/", "-").replace(":", "-"): block for block in blocks("grader")}
    project = Project(pytester)

    def task(grader):
        named = {path: text for path, text in HIDDEN.items() if path.rpartition("/")[2] in grader.text}
        return {**named, grader.file: grader.text, "solution.patch": adding(CART)}

    project.bench({name: task(grader) for name, grader in graders.items()})
    project.run(BENCH).assert_outcomes(passed=len(graders))

    def stored_checks(task):
        return [json.loads(path.read_text()) for path in project.path.glob(f"runs/*/{task}__*/checks.json")]

    [shown] = blocks("checks")
    [in_python] = [name for name, block in graders.items() if block.language == "python"]
    [stored] = stored_checks(in_python)
    stored["allowed_failures"] = {name: text.splitlines()[0] for name, text in stored["allowed_failures"].items()}
    assert stored == json.loads(shown.text)

    [mapping] = blocks("mapping")
    minitest = next(name for name, block in graders.items() if block.language == "ruby")
    project.write({mapping.file: mapping.text})
    assert lemans(["regrade", "--task", minitest, "--mapping", mapping.file]) == 0
    [regraded] = [result for result in project.results() if result["task"] == minitest]
    assert (regraded["previous_grades"][0]["credit"], regraded["credit"]) == (0.6, 0.5)


def test_the_extensions_run_a_trial(pytester):
    agent, backend = blocks("extension")
    project = Project(pytester)
    project.write({"agent.py": agent.text, "backend.py": backend.text, "tools/greeting": "hello\n"})
    options = {"command": f"cp '{project.path}/tools/greeting' greeting.txt"}
    project.bench(agent={"name": "fixer", "options": options}, environment={"backend": "toolbox"})
    required = ("--lemans-require=agent.py", "--lemans-require=backend.py")
    project.run(BENCH, *required, "--lemans-no-proof").assert_outcomes(passed=1)


@each("conformance")
def test_the_conformance_example_tests_a_backend(block, pytester):
    stand_in = "from pytest_lemans.sandboxes.local.backend import LocalBackend as MyBackend\nIMAGE = power_off = None\n"
    project = Project(pytester)
    project.write({block.file: block.text, "my_backend.py": stand_in})
    first, *_ = project.ids(block.file)
    project.run(first).assert_outcomes(passed=1)
