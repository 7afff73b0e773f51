"""Whole trials of the real Codex program: the local sandbox, the gateway and a scripted provider."""

import base64
import json
import os
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_lemans.agents.codex import CodexAgent
from pytest_lemans.errors import ConfigError
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.support.atif import assert_valid
from tests.support.benches import GREETING, stored_results, write_bench
from tests.support.provider import COST_PER_REPLY, KEY, PRICES, Reply, failure, shared_gateway
from tests.support.streams import RESPONSES_USAGE, broken, cut, message, messages_script, response, responses_script
from tests.support.trials import request_for

codex_cli_bin = pytest.importorskip("codex_cli_bin", reason="the codex extra is not installed")
VERSION = json.loads((codex_cli_bin.bundled_package_dir() / "codex-package.json").read_text())["version"]
SOLVE = "echo hello > greeting.txt"
CACHED = {**RESPONSES_USAGE, "input_tokens_details": {"cached_tokens": 900}}
CACHED_COST = (100 * 2.0 + 900 * 0.5 + 100 * 10.0) / 1e6


def shell(command, text=None, **options):
    return response(text, calls=[("exec_command", {"cmd": command, "yield_time_ms": 30_000})], **options)


@pytest.fixture
def request_of(tmp_path):
    def request_of(model, instruction=GREETING["instruction.md"], by="codex", **settings):
        agent = {"name": "codex", "model": model, "prices": {model: PRICES}, **settings}
        bench = write_bench(tmp_path / "bench", {"greeting": {**GREETING, "instruction.md": instruction}}, agent=agent)
        return request_for(bench, tmp_path / "runs", by)

    return request_of


@pytest.fixture
def attempt(request_of):
    def attempt(script, *arguments, **settings):
        request = request_of(script.model, *arguments, **settings)
        return run_trial(replace(request, run=replace(request.run, gateway=shared_gateway())))

    return attempt


def stored(trial, name):
    return json.loads((trial.directory.path / name).read_text())


def everything_stored(trial):
    return "".join(path.read_text(errors="replace") for path in trial.directory.path.rglob("*") if path.is_file())


def ending(trial):
    return trial.result.outcome.name, trial.result.reward


def outputs(trial):
    steps = stored(trial, "trajectory.json")["steps"]
    return [step["observation"]["results"][0]["content"] for step in steps if "observation" in step]


def test_it_solves_a_task_offline_with_only_its_token_and_every_call_is_priced(attempt, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    instruction = "--help 'quoted' $(touch ran) `é`\n" + "Write hello. " * 20_000
    script = responses_script(
        shell(f"{SOLVE}; env; ls", "Writing.", reasoning="A file is needed.", usage=CACHED),
        shell("true", cost=0.25),
        response("Done.", cost=0),
        model="openai/codex-solver#high",
    )

    trial = attempt(script, instruction, options={"config": {"developer_instructions": 'Be "brief".\n😀'}})

    usage, first = trial.result.usage, script.requests[0]
    assert ending(trial) == ("completed", 1)
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.steps) == (3000, 900, 300, 3)
    assert usage.cost_usd == pytest.approx(CACHED_COST + 0.25)
    assert trial.result.agent_notes["version"] == VERSION
    assert first["input"][-1]["content"][0]["text"].strip() == instruction.strip()
    assert json.dumps('Be "brief".\n😀') in json.dumps(first["input"])
    assert first["reasoning"]["effort"] == "high"
    assert "LEMANS_GATEWAY_TOKEN=" in outputs(trial)[0]
    assert "ran" not in outputs(trial)[0].split()
    assert "OPENAI_API_KEY" not in outputs(trial)[0]
    assert KEY not in everything_stored(trial)
    assert '"turn.completed"' in (trial.directory.path / "codex.jsonl").read_text()
    trajectory = stored(trial, "trajectory.json")
    assert_valid(trajectory)
    spoken = [
        (step["message"], step.get("reasoning_content")) for step in trajectory["steps"] if step["source"] == "agent"
    ]
    assert spoken == [("Writing.", "A file is needed."), ("", None), ("Done.", None)]
    assert trajectory["agent"].items() >= {"name": "codex", "version": VERSION, "model_name": script.model}.items()
    assert trajectory["final_metrics"]["total_prompt_tokens"] == 3000


def test_a_model_that_codex_knows_runs_commands_from_code_and_reads_a_huge_instruction(attempt):
    code = 'text(await tools.exec_command({cmd: "tail -1 /var/lib/lemans/agent/input/instruction.md | sh"}))'
    call = {"type": "custom_tool_call", "call_id": "call_code", "name": "exec", "input": code}
    script = responses_script(response(items=[call]), response("Done."), model="openai/gpt-6-sol")

    trial = attempt(script, "words " * 200_000 + f"\n{SOLVE}\n")

    assert ending(trial) == ("completed", 1)
    assert "/input/instruction.md" in script.requests[0]["input"][-1]["content"][0]["text"]


def test_its_token_opens_neither_another_model_nor_a_web_search(attempt):
    other = responses_script(response("The answer."))
    script = responses_script(model="openai/codex-curious")
    bodies = [
        {"model": other.model.partition("/")[2], "input": "Hi"},
        {"model": "codex-curious", "input": "Hi", "tools": [{"type": "web_search"}]},
    ]
    command = "url=$(grep -aom1 'http://127[0-9.:]*/v1' /proc/$PPID/cmdline)"
    for body in bodies:
        command += f"""; curl -s "$url/responses" -d '{json.dumps(body)}'"""
        command += ' -H "Authorization: Bearer $LEMANS_GATEWAY_TOKEN" -H "Content-Type: application/json"'
    script.inject(shell(command), response("From its own model."), response("Done."))

    trial = attempt(script)

    assert "From its own model." in outputs(trial)[0]
    assert "does not accept the provider-side tool web_search" in outputs(trial)[0]
    assert (len(other.requests), len(script.requests)) == (0, 3)
    assert ending(trial) == ("completed", 0)


def test_it_outlasts_rate_limits_longer_than_its_time_a_server_error_and_a_cut_off_reply(attempt):
    script = responses_script(shell(SOLVE), response("Done.")).inject(
        failure(429, retry_after=11), failure(500), cut(shell(SOLVE))
    )

    trial = attempt(script, timeout=10)

    assert ending(trial) == ("completed", 1)
    assert (trial.result.usage.known_cost, trial.result.usage.unknown_calls) == (pytest.approx(2 * COST_PER_REPLY), 1)


@pytest.mark.parametrize(
    ("last", "settings", "expected"),
    [
        (shell("true"), {"cost_limit": 2 * COST_PER_REPLY}, ("cost_ceiling_reached", 1)),
        (failure(400, "Your input exceeds the context window.", code="context_length_exceeded"), {}, ("completed", 1)),
        (shell("true"), {"step_limit": 2}, ("step_limit_reached", 1)),
        (shell("kill -9 $PPID"), {}, ("completed", 1)),
        (failure(500), {}, ("agent_error", None)),
        (response("Done.", usage=None), {}, ("accounting_error", None)),
        (failure(400, "Failed to call a function.", code="tool_use_failed"), {}, ("completed", 1)),
    ],
    ids=["cost limit", "context overflow", "step limit", "kills itself", "outage", "no usage", "bad tool call"],
)
def test_its_own_failures_are_scored_and_others_are_not(attempt, last, settings, expected):
    trial = attempt(responses_script(shell(SOLVE), last), **settings)

    assert ending(trial) == expected
    assert trial.result.outcome.detail
    assert trial.result.usage.input_tokens >= 1000
    assert_valid(stored(trial, "trajectory.json"))


def test_it_runs_on_an_anthropic_model(attempt):
    script = messages_script(message("Running it.", calls=[("exec_command", {"cmd": SOLVE})]), message("Done."))

    trial = attempt(script)

    assert ending(trial) == ("completed", 1)
    assert trial.result.usage.cost_usd == pytest.approx(2 * COST_PER_REPLY)
    assert "tool_result" in json.dumps(script.requests[1]["messages"])


def test_a_first_request_that_is_too_long_is_no_zero(attempt):
    trial = attempt(responses_script(failure(400, "Too long.", code="context_length_exceeded")))

    assert ending(trial) == ("agent_error", None)
    assert "larger context" in trial.result.outcome.detail


def test_a_setting_that_codex_rejects_is_no_zero(attempt):
    trial = attempt(responses_script(response("Done.")), options={"config": {"model_verbosity": "chatty"}})

    assert ending(trial) == ("agent_error", None)
    assert "chatty" in trial.result.outcome.detail


def recovering(saved):
    class Recovering(CodexAgent):
        def run(self, context):
            return super().run(replace(context, history=json.dumps(saved)))

    return Recovering


def test_a_timeout_keeps_the_conversation_and_only_the_same_program_continues_it(attempt):
    script = responses_script(shell("echo first"), shell("sleep 600"))
    timed_out = attempt(script, timeout=8)
    saved = stored(timed_out, "agent.result.json")

    script.inject(shell(SOLVE), response("Done."))
    recovered = attempt(script, by=recovering(saved))
    refused = attempt(script, by=recovering(saved | {"version": "0.1.0"}))

    assert ending(timed_out) == ("agent_timeout", 0)
    assert [output.split()[-1] for output in outputs(timed_out)] == ["first"]
    assert_valid(stored(timed_out, "trajectory.json"))
    assert ending(recovered) == ("completed", 1)
    assert "echo first" in json.dumps(script.requests[-1]["input"])
    assert (outputs(recovered)[0].split()[-1], len(outputs(recovered))) == ("first", 3)
    assert stored(recovered, "trajectory.json")["final_metrics"]["total_prompt_tokens"] == 2000
    assert recovered.result.usage.steps == 2
    assert ending(refused) == ("agent_error", None)
    assert "on Codex 0.1.0" in refused.result.outcome.detail


def made_up_jwt(**claims):
    parts = ({"alg": "none"}, claims, "made up")
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    path = tmp_path / "auth.json"
    monkeypatch.setenv("LEMANS_CODEX_AUTH_FILE", str(path))
    before = set(os.environ)

    def log_in(hours):
        tokens = {
            "access_token": made_up_jwt(exp=int(time.time() + hours * 3600)),
            "id_token": made_up_jwt(email="user@example.com"),
            "refresh_token": "made-up-refresh-token",
            "account_id": "made-up-account",
        }
        path.write_text(json.dumps({"OPENAI_API_KEY": "made-up-api-key", "tokens": tokens}))
        return tokens

    yield log_in
    for name in set(os.environ) - before:
        del os.environ[name]


class StandIn(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/codex/responses":
            return self.send_error(404)
        request = json.loads(body)
        answer = self.server.script.answer_at(self.path, self.headers, request)
        if not isinstance(answer, Reply):
            return answer.send(self, request)
        content = json.dumps(answer.body).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(content)

    def do_GET(self):
        self.send_error(426 if self.headers["Upgrade"] else 404)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def stand_in():
    with ThreadingHTTPServer(("127.0.0.2", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.2:{server.server_port}"
        config = {"openai_base_url": f"{url}/codex", "chatgpt_base_url": url}
        server.settings = {
            "expose_credentials": True,
            "options": {"config": {**config, "features": {"enable_request_compression": False}}},
            "environment": {"network": {"mode": "allowlist", "hosts": ["127.0.0.2"]}},
        }
        yield server
        server.shutdown()


def test_a_subscription_is_estimated_and_its_tokens_are_stored_nowhere(request_of, log_in, stand_in):
    tokens = log_in(hours=11)
    copy = shell(f"{SOLVE}; tee copied.json < $CODEX_HOME/auth.json", usage=CACHED)
    stand_in.script = script = responses_script(copy, response("Done."))
    request = request_of(script.model, **stand_in.settings)

    preflight(request)
    trial = run_trial(request)

    usage = trial.result.usage
    assert ending(trial) == ("completed", 1)
    assert script.headers[0]["authorization"] == f"Bearer {tokens['access_token']}"
    assert (usage.steps, usage.cost_source.name) == (2, "codex_estimate")
    assert usage.cost_usd == pytest.approx(CACHED_COST + COST_PER_REPLY)
    assert "own token counts" in trial.result.agent_notes["cost"]
    assert '"access_token": "<filtered>"' in (trial.directory.path / "agent.patch").read_text()
    for secret in (tokens["access_token"], tokens["id_token"], "made-up-refresh-token", "made-up-api-key"):
        assert secret not in everything_stored(trial)
    assert_valid(stored(trial, "trajectory.json"))


def test_a_subscription_that_is_refused_stops_the_run(request_of, log_in, stand_in):
    log_in(hours=11)
    stand_in.script = script = responses_script(broken(response(), "insufficient_quota", "You exceeded your quota."))

    with pytest.raises(ConfigError, match="cannot be used"):
        run_trial(request_of(script.model, **stand_in.settings))


@pytest.mark.parametrize("turns", [0, 1], ids=["before", "during"])
def test_a_subscription_that_runs_out_stops_the_run(request_of, log_in, stand_in, tmp_path, turns):
    log_in(hours=11)
    reset = int(time.time()) + 7200
    error = {"type": "usage_limit_reached", "message": "The usage limit has been reached", "plan_type": "plus"}
    headers = {"x-codex-primary-used-percent": "100", "x-codex-primary-reset-at": str(reset)}
    refusal = Reply({"error": error | {"resets_at": reset}}, 429, headers)
    stand_in.script = script = responses_script(*[shell(SOLVE)] * turns, refusal)

    with pytest.raises(ConfigError, match=time.strftime("used up.*again at.*%-I:%M %p.*resume", time.gmtime(reset))):
        run_trial(request_of(script.model, **stand_in.settings))

    assert [result.get("reward") for result in stored_results(tmp_path / "runs")] == [None]


EXPOSED = {"expose_credentials": True, "environment": {"network": {"mode": "public"}}}


@pytest.mark.parametrize(
    ("model", "settings", "hours", "message"),
    [
        ("openai/m", {"options": {"confg": {}}}, None, "no option confg"),
        ("openai/m", {"options": {"config": {"web_search": "live"}}}, None, "sets web_search itself"),
        ("openai/m", {"options": {"config": {"model_providers": {"x": {"name": "x"}}}}}, None, "sets model_providers"),
        ("openai/m", {"options": {"config": {"personality": None}}}, None, "personality has an empty value"),
        ("openai/m", {**EXPOSED, "cost_limit": 1}, 11, "cannot keep to agent.cost_limit"),
        ("openai/m", {"expose_credentials": True}, 11, "must reach auth.openai.com, chatgpt.com"),
        ("openai/m", {**EXPOSED, "prices": {}}, 11, "no known price"),
        ("openai/gpt-5.5", {**EXPOSED, "prices": {}}, 9, "lasts 9.0 more hours, and must last 10"),
        ("openai/m", EXPOSED, None, "cannot read Codex's login"),
    ],
)
def test_what_cannot_work_is_refused_before_any_trial(request_of, log_in, model, settings, hours, message):
    if hours:
        log_in(hours)

    with pytest.raises(ConfigError, match=message):
        preflight(request_of(model, **settings))
