"""Each guide, followed from top to bottom in an empty home folder, prints what it shows."""

import shutil

import pytest

from tests.docs.manual import ROOT, Page
from tests.support.benches import GREETING, write_bench
from tests.support.streams import message, messages_script

MODEL = "anthropic/claude-haiku-4-5"
GREET = """sed -i 's/return .*/return f"Hello, {name}!"/' greeting.py"""


def guide(name):
    return Page(ROOT / f"docs/guides/{name}.md")


def script_miniswen(command):
    """A model that looks around, runs the command, and submits."""
    commands = ("ls", command, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    messages_script(*(message(calls=[("bash", {"command": each})]) for each in commands), model=MODEL)


def cart(code, *assertions):
    tests = "".join(f"  def test_{name}\n    assert_equal {rest}\n  end\n" for name, rest in assertions)
    test = f'require "minitest/autorun"\nrequire "cart"\nclass CartTest < Minitest::Test\n{tests}end\n'
    return {"Rakefile": "", "lib/cart.rb": f"def total(prices)\n  {code}\nend\n", "test/cart_test.rb": test}


@pytest.mark.skipif(not shutil.which("ruby"), reason="needs Ruby")
def test_mine_your_repository(reader, monkeypatch):
    # With an engine, it would ask a registry for Ruby's image.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{reader.home}/none")
    tests = [("sum", "3, total([1, 2])"), ("empty", "0, total([])")]
    reader.commit("shop", "Start", cart("prices.reduce(:+)", *tests[:1]))
    reader.commit("shop", "The total of an empty cart is 0", cart("prices.sum", *tests))
    reader.commit("shop", "Describe the shop", {"README.md": "A shop.\n"})
    script_miniswen("sed -i 's/reduce(:+)/sum/' lib/cart.rb")
    reader.follow(guide("mine"))


def test_bring_your_agent(reader):
    messages_script(message(GREET), message("DONE"), model=MODEL)
    reader.follow(guide("agent"))


def test_run_a_published_bench(reader):
    grader = "if grep -qx hello greeting.txt; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
    task = {**GREETING, "task.toml": "", "tests/test.sh": grader}
    files = {f"tasks/greeting/{name}": text for name, text in task.items()}
    # Docker would print the same, and take five times as long.
    reader.commit("acme/tasks", "Publish", files | {"tasks/bench.yml": "tasks: .\nenvironment: {backend: local}\n"})
    reader.type("git -C acme/tasks tag v1.0")
    reader.type(f"git config --global url.{reader.home.as_uri()}/.insteadOf https://example.org/")
    script_miniswen("echo hello > greeting.txt")
    reader.follow(guide("published"))


def test_gate_a_pull_request(reader):
    reader.commit("project", "Start", {"README.md": "An agent.\n"})
    # The example tasks' pytest grader would treble the time of its twenty trials.
    agent = {"name": "miniswen", "model": MODEL, "step_limit": 40}
    write_bench(reader.home / "project/bench", {"hello-world": GREETING}, agent=agent)
    reader.type("cd project")
    script_miniswen("echo hello > greeting.txt")
    reader.follow(guide("gate"))
