"""MCP servers and skills, from a bench's files to each agent's model."""

import json
import os
import threading
from dataclasses import replace
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from pytest_lemans.agents import mcp_client
from pytest_lemans.agents.miniswen import MiniswenAgent
from pytest_lemans.bench.digests import stored_settings
from pytest_lemans.bench.load import load_bench
from pytest_lemans.errors import ConfigError, UnsupportedError
from pytest_lemans.results.identity import Identity, settings_text
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.support.atif import assert_valid
from tests.support.benches import GREETING, write_bench, write_files
from tests.support.docker import test_image
from tests.support.mcp_server import Handler
from tests.support.provider import PRICES, bash, reply, shared_gateway, shared_provider, submit
from tests.support.streams import message, messages_script, response, responses_script
from tests.support.toml_tasks import grader, simple
from tests.support.trials import request_for, running

SERVER = Path(__file__).parents[1].joinpath("support/mcp_server.py").read_text()
STDIO = {"command": "python3", "args": ["/tmp/server.py"], "env": {"COLOUR": "teal"}}
HTTP = {"url": "http://localhost:8123/mcp", "headers": {"Authorization": "Bearer ${DESK_PASS:-}"}}
SSE = {"url": "http://localhost:8123/sse", "transport": "sse"}
OWN = '[[environment.mcp_servers]]\nname = "desk"\ntransport = "http"\nurl = "http://desk:8000/mcp"\n'
script = shared_provider().script


def skill(name):
    return f"---\nname: {name}\ndescription: >\n  How to\n  {name}.\n---\nThe body of {name}.\n"


def call(name, /, **arguments):
    return reply("Calling it.", calls=[(f"mcp__{name}", json.dumps(arguments) if arguments else "")])


def seen(trial):
    stored = json.loads((trial.directory.path / "trajectory.json").read_text())
    assert_valid(stored)
    return [each["content"] for step in stored["steps"] for each in step.get("observation", {}).get("results", ())]


def ending(trial):
    assert trial.result.outcome.name == "completed", trial.result.outcome.detail
    return trial.result.reward


@pytest.fixture
def request_of(tmp_path):
    def request_of(name, scripted=None, by=None, tasks=None, **settings):
        agent = {"name": name, "skills": {"wave": "wave"}, **settings}
        agent |= {"model": scripted.model, "prices": {scripted.model: PRICES}} if scripted else {}
        write_files(tmp_path / "bench", {"server.py": SERVER, "wave/SKILL.md": skill("wave")})
        commands = ["cp /lemans/setup/server.py /tmp", "cd /app; python3 /tmp/server.py 8123 &>/dev/null &"]
        setup = {"files": ["server.py"], "commands": commands}
        bench = write_bench(tmp_path / "bench", tasks, agent=agent, setup=setup, verifier={"isolation": "shared"})
        return request_for(bench, tmp_path / "runs", by, gateway=shared_gateway() if scripted else None)

    return request_of


@pytest.mark.parametrize("agent", ["miniswen", "miniswen-installed"])
def test_miniswen_calls_tools_over_each_transport_and_is_told_of_skills(request_of, monkeypatch, agent):
    monkeypatch.setenv("DESK_PASS", "open-sesame")
    scripted = script(
        call("a__greet", word="hello"),
        call("a__variable", name="COLOUR"),
        call("b__variable", name="HEADER"),
        call("c__submit"),
        bash("cat /var/lib/lemans/skills/wave/SKILL.md"),
        submit(),
    )
    request = request_of(agent, scripted, mcp_servers={"a": STDIO, "b": HTTP, "c": SSE})

    trial = run_trial(replace(request, run=replace(request.run, host_variables=("DESK_PASS",))))

    assert ending(trial) == 1
    outputs = [json.loads(text)["output"] for text in seen(trial)]
    assert outputs[:3] == ["wrote in /app", "teal", "Bearer open-sesame"[::-1]]
    assert outputs[4] == skill("wave")
    first = scripted.requests[0]
    assert len(first["tools"]) == 1 + 3 * 6
    prompt = first["messages"][1]["content"]
    assert "- wave (/var/lib/lemans/skills/wave/SKILL.md): How to wave.\n" in prompt
    assert ("Greet first." in prompt, "only tool" in prompt, "The body" in prompt) == (True, False, False)
    assert not any("open-sesame" in path.read_text() for path in trial.directory.path.glob("*.json*"))
    assert (trial.result.agent_notes or {}).get("ran_on", "sandbox") == "sandbox"


def test_a_server_that_stalls_floods_or_is_killed_fails_only_that_call(request_of):
    def kill(request):
        return bash(f"kill -9 {json.loads(request['messages'][-1]['content'])['output']}")

    turns = [call("a__flood"), call("b__flood"), call("a__pid"), kill, call("a__pid"), call("b__pid"), kill]
    turns += [call("b__pid"), call("a__greet", word="hello"), call("a__stall"), submit()]
    scripted = script(*turns)

    trial = run_trial(request_of("miniswen", scripted, mcp_servers={"a": STDIO, "b": HTTP}, exec_timeout=2, skills={}))

    assert ending(trial) == 1
    assert [json.loads(text)["returncode"] for text in seen(trial)] == [1, 1, 0, 0, 1, 0, 0, 1, 0, 124, 0]
    assert all("more than 16 MB" in text for text in seen(trial)[:2])
    assert "Skills" not in scripted.requests[0]["messages"][1]["content"]


@pytest.mark.parametrize(
    ("agent", "server", "words"),
    [
        ("miniswen", {"command": "python3", "args": ["-c", "import absent"]}, "No module named 'absent'"),
        ("miniswen", {"url": "http://localhost:8124/mcp"}, "Connection refused"),
        ("command", {"command": "absent"}, "absent: command not found"),
    ],
)
def test_a_server_that_does_not_come_up_is_invalid_and_costs_nothing(request_of, monkeypatch, agent, server, words):
    monkeypatch.setattr(mcp_client, "LISTEN_PATIENCE", 0)
    scripted, options = script(submit()), {"command": "cat $MCP_CONFIG"} if agent == "command" else {}

    result = run_trial(request_of(agent, scripted, mcp_servers={"desk": server}, options=options)).result

    assert (result.outcome.scored, result.reward, scripted.requests) == (False, None, [])
    assert "the MCP server `desk` did not come up" in result.outcome.detail
    assert words in result.outcome.detail


@pytest.mark.parametrize("network", [{"mode": "allowlist", "hosts": ["127.0.0.2"]}, {"mode": "none"}])
def test_a_server_outside_is_reached_only_if_the_agents_network_allows_it(request_of, monkeypatch, network):
    monkeypatch.setattr(mcp_client, "LISTEN_PATIENCE", 0)
    monkeypatch.setenv("HEADER", "untouched")
    with ThreadingHTTPServer(("127.0.0.2", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        servers = {"a": {"url": f"http://127.0.0.2:{server.server_port}/mcp"}}
        scripted = script(call("a__pid"), submit())
        trial = run_trial(request_of("miniswen", scripted, mcp_servers=servers, environment={"network": network}))
        server.shutdown()

    if network["mode"] == "none":
        assert (trial.result.outcome.scored, os.environ["HEADER"]) == (False, "untouched")
    else:
        assert json.loads(seen(trial)[0]) == {"returncode": 0, "output": str(os.getpid())}


def test_a_server_that_the_agent_broke_in_an_earlier_step_does_not_void_the_trial(request_of):
    task = GREETING | {"instruction.md": "---\nmultistep: true\n---\nBoth.\n---\nOne.\n---\nTwo.\n"}
    scripted = script(bash("rm -f /tmp/server.py"), submit())

    trial = run_trial(request_of("miniswen", scripted, tasks={"t": task}, mcp_servers={"a": STDIO}))

    assert (ending(trial), [len(each["tools"]) for each in scripted.requests]) == (0, [7, 7, 1, 1])
    assert "did not come up" in trial.result.agent_notes["mcp"]


def test_a_recovered_conversation_keeps_its_tool_calls_and_its_tools(request_of):
    class Interrupted(MiniswenAgent):
        def run(self, context):
            first = replace(context, task=replace(context.task, agent=replace(context.task.agent, step_limit=1)))
            return super().run(replace(context, history=super().run(first).raw_result))

    scripted = script(call("a__pid"), call("a__greet", word="hello"), submit())

    trial = run_trial(request_of("miniswen", scripted, by=Interrupted, mcp_servers={"a": STDIO}))

    assert (ending(trial), len(seen(trial)), len(scripted.requests)) == (1, 3, 3)
    assert json.dumps(scripted.requests[-1]).count("How to wave.") == 1


def test_a_command_gets_a_standard_file_and_a_folder(request_of):
    options = {"command": 'cat "$MCP_CONFIG"; ls "$SKILLS_DIR" >greeting.txt'}

    trial = run_trial(request_of("command", mcp_servers={"a": STDIO, "c": SSE}, options=options))

    assert json.loads((trial.directory.path / "command.log").read_text()) == {
        "mcpServers": {"a": {"type": "stdio", **STDIO}, "c": {"type": "sse", "url": SSE["url"], "headers": {}}}
    }
    assert "+wave" in (trial.directory.path / "agent.patch").read_text()


def test_claude_code_calls_the_tools_and_offers_the_skill(request_of):
    calls = [("mcp__a__greet", {"word": "hello"}), ("mcp__b__pid", {}), ("mcp__c__submit", {})]
    scripted = messages_script(message("On it.", calls=calls), message("Done."))

    trial = run_trial(request_of("claude-code", scripted, mcp_servers={"a": STDIO, "b": HTTP, "c": SSE}))

    assert ending(trial) == 1
    greeted, pid, submitted = seen(trial)
    assert ("wrote in /app" in greeted, pid.split()[0].isdecimal(), "COMPLETE" in submitted) == (True, True, True)
    assert "How to wave." in json.dumps(scripted.requests[0])


def test_codex_calls_the_tools_and_offers_the_skill(request_of):
    def item(server, name, **arguments):
        names = {"call_id": name, "namespace": f"mcp__{server}", "name": name}
        return {"type": "function_call", **names, "arguments": json.dumps(arguments)}

    pytest.importorskip("codex_cli_bin")
    scripted = responses_script(
        response(items=[item("a", "greet", word="hello"), item("b", "submit")]), response("Done.")
    )

    trial = run_trial(request_of("codex", scripted, mcp_servers={"a": STDIO, "b": HTTP}))

    assert ending(trial) == 1, seen(trial)
    assert "COMPLETE" in seen(trial)[1]
    offered = json.dumps(scripted.requests[0])
    assert ("How to wave." in offered, "mcp__a" in offered) == (True, True)


@pytest.mark.parametrize(
    ("agent", "settings", "words"),
    [
        ("aider", {}, "would not use the task's skills"),
        ("mini-swe-agent", {"mcp_servers": {"a": STDIO}}, "would not use the task's MCP servers"),
        ("command", {"mcp_servers": {"a": STDIO}, "options": {"command": "ls $SKILLS_DIR"}}, "must name .MCP_CONFIG"),
        ("codex", {"mcp_servers": {"a": SSE}}, "speaks sse"),
        ("miniswen", {"mcp_servers": {"a": STDIO}, "options": {"tool_calls": False}}, "tool_calls: false"),
        ("miniswen", {"mcp_servers": {"a": {**STDIO, "env": {"A": "${HOME}"}}}}, "--lemans-env HOME"),
        ("mine", {"by": running("true")}, "would not use the task's skills"),
    ],
)
def test_an_agent_that_cannot_take_them_skips_the_task(request_of, agent, settings, words):
    with pytest.raises(UnsupportedError, match=words):
        preflight(request_of(agent, script(submit()), **settings))


def toml_bench(root, agent, files=None):
    task = simple()
    task["task.toml"] += f'skills_dir = "/skills"\n{OWN}'
    task = {f"tasks/t/{name}": text for name, text in (files or task).items()}
    write_files(root, {**task, "bench.yml": f"agent:\n  name: miniswen\n  {agent}\n", "wave/SKILL.md": skill("wave")})
    return root


def test_variants_add_and_remove_them_and_older_results_imply_none(tmp_path):
    variants = {
        "more": {"mcp_servers": {"b": SSE}, "skills": {"bow": "wave"}},
        "less": {"mcp_servers": {"desk": None}, "skills": {"nod": None, "wave": None}},
        "none": {"mcp_servers": None, "skills": None},
        "only": {"mcp_servers": {"*": None, "b": SSE}},
    }
    agent = f"skills: {{wave: wave}}\n  mcp_servers: {{a: {{command: x}}}}\n  variants: {json.dumps(variants)}"
    [task] = load_bench(toml_bench(tmp_path, agent)).tasks

    assert {
        name: (list(each.mcp_servers), [file.name for file in each.skills], each.removed_skills, each.has_skills)
        for name, each in task.variants.items()
    } == {
        "more": (["desk", "a", "b"], ["bow/SKILL.md", "wave/SKILL.md"], ("bow", "wave"), True),
        "less": (["a"], [], ("nod", "wave"), True),
        "none": ([], [], ("*",), False),
        "only": (["b"], ["wave/SKILL.md"], ("wave",), True),
    }

    def identity(settings):
        return Identity("t", "t", "p", settings_text(settings), None)

    usual, only = (identity(stored_settings(task.as_variant(name), None)) for name in (None, "only"))
    assert "agent.mcp_servers.desk" in usual.differences(only)
    now = stored_settings(load_bench(write_bench(tmp_path / "plain")).tasks[0], None)
    before = {key: value for key, value in now["agent"].items() if "skills" not in key and "mcp" not in key}
    assert identity(now).differences(identity(now | {"agent": before})) == []


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        ("skills:", "agent.skills: a value is missing"),
        ("skills: {a: tasks}", "holds no SKILL.md"),
        ("skills: {../a: wave}", "is not a name here"),
        ("mcp_servers: {a: {args: x}}", "exactly one of `command` and `url`"),
        ("mcp_servers: {a: {url: 'desk:80'}}", "needs a `url`"),
        ("mcp_servers: {a: {url: 'http://a', headers: {X-Api-Key: abc}}}", "would be stored with each result"),
    ],
)
def test_faulty_settings_are_named(tmp_path, agent, words):
    with pytest.raises(ConfigError, match=words):
        load_bench(toml_bench(tmp_path, agent))


def test_a_removed_skill_is_out_of_reach_and_nobodys_work_and_a_server_runs_as_the_agent(tmp_path):
    scripted = script(
        bash("grep -rls 'The body of' /app /opt /var/lib/lemans/skills | sort"),
        call("desk__greet", word="hello"),
        bash("stat -c %U greeting.txt"),
        submit(),
    )
    task = {
        "task.toml": '[agent]\nuser = "nobody"\n'
        '[environment]\nskills_dir = "/app/skills"\nnetwork_mode = "no-network"\n'
        '[[environment.mcp_servers]]\nname = "desk"\ntransport = "stdio"\ncommand = "python3"\nargs = ["/server.py"]\n',
        "instruction.md": "Greet.\n",
        "environment/Dockerfile": f"FROM {test_image('full')}\nCOPY server.py /\nCOPY skills /app/skills\n"
        "COPY skills/nod /opt/nod\nRUN chmod 777 /app\nWORKDIR /app\n",
        "environment/server.py": SERVER,
        **{f"environment/skills/{name}/SKILL.md": skill(name) for name in ("nod", "bow")},
        "solution/solve.sh": "echo hello >greeting.txt",
        "tests/test.sh": grader("grep -qx hello greeting.txt"),
    }
    agent = f"model: {scripted.model}\n  prices: {json.dumps({scripted.model: PRICES})}\n  skills: {{nod: ~}}"

    trial = run_trial(request_for(toml_bench(tmp_path / "b", agent, task), tmp_path / "runs", None, shared_gateway()))

    assert (ending(trial), trial.result.held_back or None) == (1, None)
    found, _, owner, _ = (json.loads(text)["output"].split() for text in seen(trial))
    assert (found, owner) == (["/app/skills/bow/SKILL.md", "/var/lib/lemans/skills/bow/SKILL.md"], ["nobody"])
    assert "nod" not in (trial.directory.path / "agent.patch").read_text()
    assert "How to nod" not in json.dumps(scripted.requests)
