"""Extensions, and the variants and options that steer them. The agent and the backend are the manual's own."""

import re
from pathlib import Path

import pytest

from tests.session.project import BENCH, assert_refused
from tests.support.benches import GREETING

MANUAL = Path(__file__).parents[2] / "docs/extensions.md"
TODAYS_AGENTS, BACKEND = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
# As the manual of the first release has it. It takes the name of an agent that is built in now.
AGENT = """from pytest_lemans.agents.protocol import Agent, AgentResponse
from pytest_lemans.errors import ConfigError


class CommandAgent(Agent):
    def __init__(self, settings, model):
        if "command" not in settings.options:
            raise ConfigError("the agent `command` needs agent.options.command")
        self.command = settings.options["command"]

    def run(self, context):
        ran = context.sandbox.exec(
            self.command,
            timeout=context.task.agent.timeout,
            env={"INSTRUCTION": context.step.instruction},
            cwd=context.task.environment.workdir,
        )
        return AgentResponse(artifacts={"command.log": ran.output.encode()})


def pytest_lemans_agents():
    return {"command": CommandAgent}
"""
REQUIRE = "--lemans-require=agent.py"


@pytest.mark.parametrize(("name", "source"), [("command", AGENT), ("fixer", TODAYS_AGENTS)], ids=["released", "today"])
def test_the_manuals_agent_and_backend_work_in_a_worker(project, name, source):
    project.write({"agent.py": source, "conftest.py": BACKEND, "tools/greet": "#!/bin/sh\necho hello\n"})
    (project.path / "tools/greet").chmod(0o755)
    options = {"command": 'greet > greeting.txt; echo "${INSTRUCTION:-none}"'}
    project.bench(agent={"name": name, "options": options}, environment={"backend": "toolbox"})

    project.run(BENCH, REQUIRE, REQUIRE, "-n1", "--lemans-no-proof").assert_outcomes(passed=1)

    [log] = project.path.glob(f"runs/*/*/{name}.log")
    assert log.read_text().strip() == (GREETING["instruction.md"].strip() if name == "command" else "none")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "agent.py: there is no such extension"),
        ({"agent.py": "\nimport nothing_like_it\n"}, "agent.py:2: the extension failed to load: ModuleNotFoundError"),
        ({"agent.py": "def pytest_lemans_agents(what): pass\n"}, "the extension failed to load"),
        ({"agent.py": AGENT}, "needs agent.options.command"),
    ],
)
def test_an_extension_that_cannot_work_is_one_usage_error(project, files, message):
    project.write(files)
    project.bench(agent={"name": "command"})
    assert_refused(project.run(BENCH, REQUIRE), message)


@pytest.fixture
def varied(project):
    project.write({"pytest.ini": "[pytest]\nlemans_no_proof = true\n"})
    project.write({"agent.py": AGENT, "bench/skills/word.txt": "hello\n", "bench/note.txt": "hello\n"})
    variants = {
        "baseline": None,
        "home": {"files": [["skills", "~/skills"]], "options": {"command": "cp ~/skills/word.txt greeting.txt"}},
        "noted": {"files": ["note.txt", ["note.txt", "/opt/note"]], "model": "b/other", "cost_limit": None},
    }
    options = {"command": "cmp note.txt /opt/note && cp note.txt greeting.txt"}
    project.bench(agent={"name": "command", "model": "a/m", "cost_limit": 2, "options": options, "variants": variants})
    return project


def test_variants_are_an_axis_of_ids_results_reports_and_resume(varied):
    run = varied.run(BENCH, REQUIRE)

    verdicts = {"greeting[m+baseline-1]": "failure", "greeting[m+home-1]": "pass", "greeting[other+noted-1]": "pass"}
    assert varied.verdicts() == verdicts
    results = {result["variant"]: result for result in varied.results()}
    assert len({result["settings_digest"] for result in results.values()}) == 3
    assert [results[name]["settings"]["agent"]["cost_limit"] for name in ("home", "noted")] == [2, None]
    assert "note.txt" not in (varied.path / "runs/other" / results["noted"]["trial"] / "agent.patch").read_text()
    run.stdout.re_match_lines([r"m baseline +1 trial: .* 0 solved", r"m home +1 trial: .* 1 solved"])
    assert "warning" not in run.text
    assert (varied.path / "runs/report.csv").read_text().splitlines()[0].endswith(",detail,variant")

    varied.write({"bench/skills/word.txt": "goodbye\n"})
    varied.run(BENCH, REQUIRE, "--lemans-resume").assert_outcomes(passed=1, failed=2)
    assert sorted(result["variant"] for result in varied.results()) == ["baseline", "home", "home", "noted"]


def test_flags_and_task_files_meet_variants_in_order(varied):
    assert [nodeid.split("::")[1] for nodeid in varied.ids(BENCH, "--lemans-agent=oracle")] == ["greeting[m-1]"]
    varied.write({"bench/tasks/greeting/bench.yml": "agent: {cost_limit: 5, variants: {noted: {timeout: 7}}}"})

    varied.run(BENCH, REQUIRE, "--lemans-model=c/x", "-k", "noted or home").assert_outcomes(passed=2, deselected=1)

    settings = {result["variant"]: result["settings"]["agent"] for result in varied.results()}
    limits = {name: (agent["model"], agent["cost_limit"], agent["timeout"]) for name, agent in settings.items()}
    assert limits == {"home": ("c/x", 5, 1800), "noted": ("c/x", None, 7)}


def test_a_variants_faults_are_named_by_its_key(project):
    variants = {"a": {"files": ["nowhere"]}, "b": {"timeout": "soon", "environment": {"network": {"hosts": ["x.y"]}}}}
    project.bench(agent={"variants": variants})
    run = project.run(BENCH)
    assert run.ret == 4
    for key in ("a.files", "b.timeout", "b.environment.network"):
        assert f"agent.variants.{key}" in run.text


def test_the_summary_shows_what_agents_say_of_themselves(project):
    project.scripted_bench({"a": "note", "b": "note"})
    assert "scripted, in 2 trials: ran on: the host" in project.run(BENCH).outlines
