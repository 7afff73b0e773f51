"""The agent's network is closed unless the bench or a flag opens it."""

import json
import shutil
from pathlib import Path

import yaml

from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Network, Overrides
from tests.session.project import BENCH
from tests.session.test_format_1_run import STORED
from tests.session.test_resume import RESUME, rewrite
from tests.support.benches import GREETING, write_bench
from tests.support.provider import shared_provider

FETCHER = """
from pytest_lemans import Agent, AgentResponse

class Fetcher(Agent):
    def run(self, context):
        context.sandbox.exec("curl -sS http://index.invalid/")
        return AgentResponse()

def pytest_lemans_agents():
    return {"fetcher": Fetcher}
"""


def test_the_summary_names_a_refused_host_and_the_line_that_allows_it(project, on_backend):
    project.write({"conftest.py": FETCHER})
    project.bench(agent={"name": "fetcher", "environment": {}}, environment=on_backend)
    text = project.run(BENCH, "--lemans-no-proof").text
    line = text.partition("in 1 trial the agent was refused index.invalid; allow that in bench.yml, under `agent`: ")[2]
    bench = project.bench(agent=yaml.safe_load(line.splitlines()[0]))
    assert load_bench(bench).tasks[0].agent.network == Network("allowlist", ("index.invalid",))


def test_the_flags_hold_for_either_format(tmp_path):
    toml = {**GREETING, "task.toml": '[environment]\ndocker_image = "debian:12.5"\n'}
    bench = write_bench(tmp_path, {"a": GREETING, "b": toml}, agent={"environment": {}})
    assert [task.agent.network.mode for task in load_bench(bench).tasks] == ["none", "public"]
    assert {task.agent.network for task in load_bench(bench, Overrides(network="none")).tasks} == {Network("none")}
    opened = load_bench(bench, Overrides(network="public", private_hosts=("10.0.0.0/8",))).tasks
    assert {task.agent.network for task in opened} == {Network("public", ("10.0.0.0/8",))}
    assert [task.verifier.network.hosts for task in opened] == [(), ("10.0.0.0/8",)]


def test_a_trial_of_the_gems_does_not_pass_for_one_with_a_closed_network(project):
    project.scripted_bench({"a": "solve"}, agent={"environment": {}})
    project.run(BENCH)
    rewrite(project, project.results()[0], settings=None)
    shared = (*RESUME, "--lemans-isolation=shared")
    assert "with 1 of 1 trial already scored" in project.run(*shared, "--lemans-network=public").text
    assert "will not be reused. What differs: agent.network.mode" in project.run(*shared).text


def test_the_changelogs_lines_reuse_a_run_whose_agent_had_the_old_default(project, monkeypatch):
    shutil.copytree(STORED / "bench", "bench")
    shutil.copytree(STORED / "stored", "runs")
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    # The stored bench closes the network. This makes it and its trials what they would be had it said nothing.
    for path in Path("runs").glob("*/*/result.json"):
        result = json.loads(path.read_text())
        if result["task"] != "toml":
            result["settings"]["agent"]["network"]["mode"] = "public"
        path.write_text(json.dumps(result))
    bench = yaml.safe_load(Path("bench/bench.yml").read_text())
    del bench["agent"]["environment"]

    def plan(lines):
        sections = {name: {**bench.get(name, {}), **section} for name, section in lines.items()}
        Path("bench/bench.yml").write_text(yaml.safe_dump(bench | sections))
        return project.run(*RESUME, "--lemans-dry-run", "--lemans-private-host=0.0.0.0/0").text

    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    lines = yaml.safe_load(changelog.partition("```yaml\n")[2].partition("```")[0])
    assert "0 trials would run, and 6 would be reused" in plan(lines)
    assert "4 trials would run, and 2 would be reused" in plan({"verifier": lines["verifier"]})
