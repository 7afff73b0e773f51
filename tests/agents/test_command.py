"""The agent `command`: real sandboxes, the gateway and a scripted provider."""

import io
import json
import re
import shlex
import zipfile
from dataclasses import replace

import pytest

from pytest_lemans import CommandAgent
from pytest_lemans.agents import command as command_module
from pytest_lemans.errors import ConfigError
from pytest_lemans.sandboxes.leftovers import RUN, sweep
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.session.project import BENCH, Project
from tests.support.benches import GREETING, write_bench, write_files
from tests.support.docker import test_image
from tests.support.provider import (
    COST_PER_REPLY,
    KEY,
    PRICES,
    bash,
    borrow_shared_gateway,
    failure,
    reply,
    shared_gateway,
    shared_provider,
)
from tests.support.trials import request_for

SOLVE = "echo hello > greeting.txt"
HELLO = [{"role": "user", "content": "Hello"}]
LATER = [*HELLO, {"role": "assistant", "content": "Yes?"}, *HELLO]
RETOLD = [{"role": "user", "content": 'You said: I will look at\nthe "café" first.'}]
WEB_SEARCH = {"web_search_options": {"search_context_size": "low"}}


def call(messages=HELLO, **fields):
    body = shlex.quote(json.dumps({"model": "any", "messages": messages, **fields}))
    return f'curl -s -H "Authorization: Bearer $OPENAI_API_KEY" -d {body} "$OPENAI_BASE_URL/chat/completions"'


@pytest.fixture
def request_of(tmp_path):
    def request_of(options, model=None, task=(), sections=(), by=None, **settings):
        agent = {"name": "command", "options": options, **settings}
        agent |= {"model": model, "prices": {model: PRICES}} if model else {}
        bench = write_bench(tmp_path / "bench", {"task": GREETING | dict(task)}, agent=agent, **dict(sections))
        request = request_for(bench, tmp_path / "runs", by, gateway=model and shared_gateway())
        return replace(request, run=replace(request.run, run_id=tmp_path.name, scratch=tmp_path))

    return request_of


def ending(trial):
    return trial.result.outcome.name, trial.result.reward


def stored(trial, name="command.log"):
    return (trial.directory.path / name).read_text()


def patched(trial):
    return re.findall(r"^diff --git a/(\S+)", stored(trial, "agent.patch"), re.M)


CLIENTS = """
import os, anthropic, litellm, openai
from google import genai

model, text = os.environ["MODEL"], os.environ["INSTRUCTION"]
assert text == open(os.environ["INSTRUCTION_FILE"]).read()
messages = [{"role": "user", "content": text}]
openai.OpenAI().chat.completions.create(model=model, messages=messages)
anthropic.Anthropic().messages.create(model=model, messages=messages, max_tokens=100)
with genai.Client() as client:
    client.models.generate_content(model=model, contents=text)
for name in (model, "anthropic/claude-x", "gemini/gemini-x", "openrouter/some/model"):
    litellm.completion(model=name, messages=messages)
"""


def test_the_usual_clients_reach_the_model_of_any_provider_whatever_the_image_sets(request_of):
    script = shared_provider().script(reply("Hi."), model="groq/for-every-client")
    instruction = "--help 'it' \"$(touch pwned)\" `id` $MODEL é\\\n"
    options = {"command": f'python "$AGENT_DIR/in/clients.py" && {SOLVE}; env', "files": {"in/clients.py": CLIENTS}}
    request = request_of(
        options | {"env": {"MINE": "${MODEL_ID} $HOME"}}, script.model, {"instruction.md": instruction}
    )
    variables = {"ANTHROPIC_AUTH_TOKEN": "stale", "GOOGLE_API_KEY": "stale", "no_proxy": "example.com"}
    task = replace(request.task, environment=replace(request.task.environment, variables=variables))

    trial = run_trial(replace(request, task=task))

    assert ending(trial) == ("completed", 1), stored(trial)
    assert trial.result.usage.cost_usd == pytest.approx(7 * COST_PER_REPLY)
    assert all(json.dumps(instruction.strip())[1:-1] in json.dumps(each["messages"]) for each in script.requests)
    assert {"MINE=for-every-client $HOME", "MODEL=openai/groq/for-every-client"} < set(stored(trial).splitlines())
    assert KEY not in stored(trial)
    assert patched(trial) == ["greeting.txt"]


@pytest.mark.parametrize(
    ("command", "second", "expected", "said"),
    [
        ("no-such-agent", None, ("agent_error", None), "no-such-agent: command not found"),
        (f"{SOLVE}; echo All done.", None, ("agent_error", None), "status 0 before the model had answered once\nAll"),
        (f"{call()}; {call(LATER, **WEB_SEARCH)}; echo Bye.", None, ("agent_error", None), "(?s)web_search.*Bye"),
        (f"{call()}; {call(LATER)}", failure(500, "It is down."), ("agent_error", None), "It is down"),
        (f"{call()}; {call(**WEB_SEARCH)}; exit 1", None, ("agent_error", None), "web_search"),
        (f"{call()}; {call(LATER, **WEB_SEARCH)}; kill $BASHPID", None, ("completed", 0), "status 143"),
        (f"{call()}; {SOLVE}; {call(LATER)}", failure(400, "prompt is too long"), ("completed", 1), "context window"),
    ],
    ids=["not found", "no call", "unserved", "outage", "after a title", "forged and killed", "overflow"],
)
def test_whose_fault_an_ending_is(request_of, command, second, expected, said):
    script = shared_provider().script(reply("Hi."), second)

    trial = run_trial(request_of({"command": command}, script.model))

    assert ending(trial) == expected
    assert re.search(said, trial.result.outcome.detail)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (call(LATER, **WEB_SEARCH), ("completed", 0)),
        (f"{call(RETOLD, **WEB_SEARCH)}; {call(**WEB_SEARCH)}", ("agent_error", None)),
    ],
    ids=["forged", "retold, and then a stray one"],
)
def test_once_the_model_has_acted_only_a_request_that_holds_its_reply_is_the_programs(request_of, last, expected):
    script = shared_provider().script(bash("ls", text='I will look at\nthe "café" first.'))

    assert ending(run_trial(request_of({"command": f"{call()}; {last}"}, script.model))) == expected


def test_a_program_that_stops_waiting_for_a_rate_limit_has_not_measured_the_model(request_of):
    script = shared_provider().script(reply("Hi."), failure(429, "Slow down.", retry_after=300))

    trial = run_trial(request_of({"command": f"{call()}; {call(LATER)} --max-time 2"}, script.model))

    assert ending(trial) == ("agent_error", None)
    assert "Slow down." in trial.result.outcome.detail


def test_a_program_that_crashes_on_the_first_tool_call_has_not_measured_the_model(request_of):
    script = shared_provider().script(reply(calls=[("bash", "{}")]))

    trial = run_trial(request_of({"command": f"{call()}; echo No price is known.; exit 1"}, script.model))

    assert ending(trial) == ("agent_error", None)
    assert "No price is known." in trial.result.outcome.detail


def test_a_program_that_retries_at_its_limit_is_ended_and_its_server_is_graded(request_of, monkeypatch):
    monkeypatch.setattr(command_module, "_GRACE_SECONDS", 0.5)
    script = shared_provider().script(reply("Hi."))
    serve = f"{SOLVE}; (python -m http.server 8123 &>/dev/null &); until curl -so /dev/null localhost:8123; do :; done"
    command = f"{serve}; bash -c {shlex.quote(f'while :; do {call()}; sleep 0.2; done')} | cat; rm greeting.txt"
    task = {"tests/test.sh": "curl -s localhost:8123/greeting.txt | grep -qx hello || exit 1\n"}

    trial = run_trial(request_of({"command": command}, script.model, task, cost_limit=2 * COST_PER_REPLY, timeout=100))

    assert ending(trial) == ("cost_ceiling_reached", 1)
    assert trial.result.duration < 100
    assert len(script.requests) == 2
    assert json.loads(stored(trial, "trajectory.json"))["final_metrics"]["total_steps"] == 2


def test_an_instruction_that_no_variable_holds_needs_the_file(request_of):
    task = {"instruction.md": "é" * 70_000 + f"\n{SOLVE}\n"}

    refused = run_trial(request_of({"command": 'echo "$INSTRUCTION"'}, task=task))
    read = run_trial(request_of({"command": 'grep greeting "$INSTRUCTION_FILE" | sh'}, task=task))

    assert ending(refused) == ("agent_error", None)
    assert "$INSTRUCTION_FILE" in refused.result.outcome.detail
    assert ending(read) == ("completed", 1)


def wheel():
    files = {
        "greeter.py": "def main():\n    print('hello')\n",
        "greeter-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n",
        "greeter-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeter-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreeter = greeter:main\n",
        "greeter-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


class Greeter(CommandAgent):
    uses_model = False
    defaults = {
        "version": "0.9",
        "install": 'pip install -q --no-index -f /opt "greeter==$VERSION"\necho $RANDOM$RANDOM >$INSTALL_DIR/stamp',
        "command": "cat $INSTALL_DIR/stamp; id -u; ! echo spoiled 2>&- >$INSTALL_DIR/stamp"
        " && python3 -c 'import greeter' && ! sh -c 'python3 -c \"import greeter\"' 2>/dev/null"
        " && greeter >greeting.txt",
    }


@pytest.mark.parametrize("backend", ["local", "docker"])
def test_a_run_installs_once_where_no_trial_can_write_and_the_models_python_is_the_tasks(request_of, tmp_path, backend):
    name = "greeter-1.0-py3-none-any.whl"
    write_files(tmp_path / "bench", {name: wheel()})
    task = {"environment/Dockerfile": f"FROM {test_image('full')}\n"} if backend == "docker" else {}
    sections = {"environment": {"backend": backend}}
    request = request_of({"version": "1.0"}, None, task, sections, Greeter, files=[[name, f"/opt/{name}"]])

    try:
        first, second = run_trial(request), run_trial(request)
    finally:
        swept = sweep(request.backend, lambda labels: labels.get(RUN) == tmp_path.name)

    assert ending(first) == ending(second) == ("completed", 1), first.result.outcome.detail
    assert stored(first) == stored(second)
    assert (patched(first), first.result.agent_notes) == (["greeting.txt"], {"version": "1.0"})
    assert (len(swept.removed), swept.failures) == (backend == "docker", [])


@pytest.mark.parametrize("isolation", ["sealed", "shared"])
def test_what_an_install_changes_elsewhere_is_no_work(request_of, isolation):
    options = {
        "install": "echo new >/opt/library; rm /opt/old; mkdir /opt/agent; echo hello >/opt/agent/word; touch litter",
        "command": "cp /opt/agent/word greeting.txt; cp /opt/library /opt/agent/seen",
    }
    untouched = "[[ $(</opt/library) == old && -e /opt/old && ! -e /opt/agent/word && ! -e litter ]]"
    check = (
        f"grep -q hello greeting.txt && grep -q new /opt/agent/seen && {untouched if isolation == 'sealed' else ':'}"
    )
    sections = {"setup": {"commands": ["echo old | tee /opt/library >/opt/old"]}, "verifier": {"isolation": isolation}}

    trial = run_trial(request_of(options, None, {"tests/test.sh": f"{check} || exit 1\n"}, sections))

    assert ending(trial) == ("completed", 1), trial.result.outcome.detail
    assert (patched(trial), trial.result.held_back) == (["greeting.txt"], None)


def test_a_failed_install_is_invalid(request_of):
    trial = run_trial(request_of({"install": "echo No such package.; false\necho Went on.", "command": SOLVE}))

    assert ending(trial) == ("environment_error", None)
    assert trial.result.outcome.detail.endswith("failed with status 1\nNo such package.")


def test_what_was_installed_lasts_through_the_steps(request_of):
    task = {"instruction.md": "---\nmultistep: true\n---\nGreet.\n---\nOne.\n---\nTwo.\n"}
    task |= {"solution/solve.sh": SOLVE}
    options = {"install": "echo hello >$INSTALL_DIR/word", "command": "cp $INSTALL_DIR/word greeting.txt"}
    request = request_of(options, None, task, {"verifier": {"isolation": "shared"}})

    for run in (request.run, replace(request.run, scratch=None)):
        assert ending(run_trial(replace(request, run=run))) == ("completed", 1)


def test_on_daytona_each_trial_installs_and_reaches_the_model(request_of, daytona):
    script = shared_provider().script(reply("Hi."))
    options = {"install": "echo hello >$INSTALL_DIR/word", "command": f"{call()}; cp $INSTALL_DIR/word greeting.txt"}
    task = {"environment/Dockerfile": f"FROM {test_image('full')}\n"}

    trial = run_trial(request_of(options, script.model, task, {"environment": {"backend": "daytona"}}))

    assert ending(trial) == ("completed", 1), trial.result.outcome.detail
    assert len(script.requests) == 1


def test_the_flag_replaces_the_benchs_agent_and_an_extension_lies_over_the_built_in(pytester, monkeypatch):
    borrow_shared_gateway(monkeypatch)
    model = shared_provider().script(reply("Hi.")).model
    project = Project(pytester)
    project.bench(agent={"name": "codex", "model": model, "prices": {model: PRICES}, "options": {"config": {}}})

    project.run(BENCH, "--lemans-no-proof", f"--lemans-agent-command={call()}; {SOLVE}").assert_outcomes(passed=1)

    own = "class Own(Agent):\n def run(self, context): return AgentResponse('agent_error', 'it is mine')\n"
    hook = "def pytest_lemans_agents(): return {'command': Own}\n"
    project.write({"own.py": f"from pytest_lemans import Agent, AgentResponse\n{own}{hook}"})
    ran = project.run(BENCH, "--lemans-no-proof", "--lemans-agent=command", "--lemans-require=own.py")
    ran.stdout.fnmatch_lines(["*it is mine*"])


@pytest.mark.parametrize(
    ("options", "settings", "complaint"),
    [
        ({}, {}, "needs agent.options.command"),
        ({"command": ["my-agent"]}, {}, "command must be text"),
        ({"command": "x", "instal": "y"}, {}, "no option instal; it knows only"),
        ({"command": "x", "install": "y $VERSION", "version": 1.1}, {}, "put it in quotes"),
        ({"command": "x", "install": "y", "version": "1.1"}, {}, "has no effect"),
        ({"command": "x", "files": {"a/../../b": ""}}, {}, "relative path"),
        ({"command": "x", "env": {"A;B": ""}}, {}, "a variable's name"),
        ({"command": "x --model $MODEL"}, {}, "needs a model"),
        ({"command": "x"}, {"expose_credentials": True}, "only through the gateway"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(request_of, options, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        preflight(request_of(options, **settings))
