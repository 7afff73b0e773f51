"""Whole trials of the real Claude Code program: the local sandbox, the gateway and a scripted provider."""

import json
import re
import time
from dataclasses import replace

import pytest

from pytest_lemans.agents.claude_code import ClaudeCodeAgent, reported_usage, trajectory
from pytest_lemans.errors import ConfigError
from pytest_lemans.trial.environment import preflight
from pytest_lemans.trial.procedure import run_trial
from tests.support.atif import assert_valid
from tests.support.benches import GREETING, stored_results, write_bench
from tests.support.provider import COST_PER_REPLY, KEY, PRICES, Reply, failure, reply, shared_gateway, shared_provider
from tests.support.streams import cut, message, messages_script
from tests.support.trials import request_for

SOLVE = "echo hello > greeting.txt"
DONE = message("Done.")
LOOPBACK = {"network": {"mode": "allowlist", "hosts": ["127.0.0.1"]}}


def shell(*commands, **options):
    return message("Running it.", calls=[("Bash", {"command": command}) for command in commands], **options)


@pytest.fixture(autouse=True)
def no_real_login(monkeypatch):
    monkeypatch.delenv("CLAUDE_CODE_OAUTH_TOKEN", raising=False)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", shared_provider().environment["OPENAI_BASE_URL"].removesuffix("/v1"))


@pytest.fixture
def request_of(tmp_path):
    def request_of(model, instruction=GREETING["instruction.md"], **settings):
        agent = {"name": "claude-code", "model": model, "prices": {model: PRICES}, **settings}
        bench = write_bench(tmp_path / "bench", {"task": {**GREETING, "instruction.md": instruction}}, agent=agent)
        return request_for(bench, tmp_path / "runs")

    return request_of


@pytest.fixture
def attempt(request_of):
    def attempt(model, **settings):
        request = request_of(model, **settings)
        if not settings.get("expose_credentials"):
            request = replace(request, run=replace(request.run, gateway=shared_gateway()))
        return run_trial(request)

    return attempt


def stored_trajectory(trial):
    stored = json.loads((trial.directory.path / "trajectory.json").read_text())
    assert_valid(stored)
    return stored


def replies(conversation):
    return [step for step in conversation["steps"] if step["source"] == "agent"]


def observations(step):
    return [result["content"] for result in step["observation"]["results"]]


def ending(trial):
    return trial.result.outcome.name, trial.result.reward


def assert_no_file_holds_the_key(trial):
    files = [path for path in trial.directory.path.rglob("*") if path.is_file()]
    assert "claude.jsonl" in [path.name for path in files]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def posting(body):
    return (
        f'curl -s -H "x-api-key: $ANTHROPIC_API_KEY" -H "content-type: application/json" -d \'{json.dumps(body)}\' '
        '-w " status %{http_code}" $ANTHROPIC_BASE_URL/v1/messages'
    )


def test_it_solves_a_task_offline_with_only_its_own_model_and_the_gateway_counts_the_cost(attempt):
    other = messages_script(DONE)
    scripted = messages_script(model="anthropic/claude-opus-4-6#low")
    call = {"model": "claude-opus-4-6", "max_tokens": 10, "messages": [{"role": "user", "content": "Hello"}]}
    scripted.inject(
        shell(
            f"{SOLVE}; env; cat /proc/*/environ 2>/dev/null | tr '\\0' '\\n' | grep KEY",
            posting(call | {"model": other.model.partition("/")[2]}),
            posting(call | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
            thinking="First a look around.",
            usage={"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 100},
        ),
        message("Hello."),
        message("Done.", cost=0),
    )
    instruction = '/clear it\'s "$(touch pwned)" `id` é\n' + "A long line of the task.\n" * 8000 + "The end."
    options = {"append_system_prompt": "Be brief.", "env": {"FLAVOUR": "mint"}, "args": ["--tools", "Bash,WebSearch"]}

    trial = attempt(scripted.model, instruction=instruction, options=options, max_output_tokens=5000)

    assert ending(trial) == ("completed", 1)
    usage = trial.result.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.steps) == (3000, 900, 300, 3)
    assert usage.cost_usd == pytest.approx((100 * 2.0 + 900 * 0.5 + 100 * 10.0) / 1e6 + COST_PER_REPLY)
    first = scripted.requests[0]
    assert json.dumps(instruction)[1:-1] in json.dumps(first["messages"])
    assert "Be brief." in json.dumps(first["system"])
    assert (first["max_tokens"], first["output_config"]["effort"]) == (5000, "low")
    assert [tool["name"] for tool in first["tools"]] == ["Bash"]
    assert (len(scripted.requests), other.requests) == (3, [])
    assert KEY not in json.dumps(scripted.requests)
    assert_no_file_holds_the_key(trial)
    assert re.findall(r"^diff --git a/(\S+)", (trial.directory.path / "agent.patch").read_text(), re.M) == [
        "greeting.txt"
    ]
    assert not (trial.directory.path / "refused_hosts.txt").exists()

    atif = stored_trajectory(trial)
    assert re.fullmatch(r"\d+\.\d+\.\d+", atif["agent"]["version"])
    assert trial.result.agent_notes["version"] == atif["agent"]["version"]
    assert trial.result.agent_notes["asked_for_model"] == other.model.partition("/")[2]
    working, last = replies(atif)
    assert (working["reasoning_content"], last["message"]) == ("First a look around.", "Done.")
    assert working["metrics"].items() >= {"prompt_tokens": 1000, "cached_tokens": 900, "completion_tokens": 100}.items()
    variables, other_model, search = observations(working)
    assert "FLAVOUR=mint" in variables
    assert other_model.endswith("status 200")
    assert re.search(r"web_search.*status 400$", search, re.M)


def test_a_subagent_uses_the_granted_model_and_a_stated_cost_is_taken(attempt):
    delegation = {"description": "Greet", "prompt": "Greet.", "model": "haiku", "run_in_background": False}
    scripted = messages_script(DONE).inject(
        message(calls=[("Agent", delegation)], cost=0.25), shell(SOLVE, cost=0.5), message("Greeted.", cost=0.125)
    )

    trial = attempt(scripted.model)

    assert ending(trial) == ("completed", 1)
    assert trial.result.usage.cost_usd == pytest.approx(0.875 + COST_PER_REPLY)
    assert not {"WebSearch", "WebFetch"} & set(re.findall(r'"name": "(\w+)"', json.dumps(scripted.requests)))
    atif = stored_trajectory(trial)
    (subagent,) = atif["subagent_trajectories"]
    (result,) = replies(atif)[0]["observation"]["results"]
    assert result["subagent_trajectory_ref"] == [{"trajectory_id": subagent["trajectory_id"]}]
    assert replies(subagent)[0]["tool_calls"][0]["arguments"] == {"command": SOLVE}


def test_it_outlasts_rate_limits_longer_than_its_time_a_server_error_and_a_cut_off_reply(attempt):
    scripted = messages_script(shell(SOLVE), DONE)
    scripted.inject(failure(429, retry_after=16), failure(500), cut(shell("touch lost")))

    trial = attempt(scripted.model, timeout=15)

    assert ending(trial) == ("completed", 1)
    assert trial.result.usage.input_tokens == 3000
    assert trial.result.usage.known_cost > 2 * COST_PER_REPLY
    assert trial.result.usage.unknown_calls == 1


def test_a_provider_that_keeps_failing_makes_the_trial_invalid(attempt):
    trial = attempt(messages_script(shell(SOLVE), failure(500, "The provider is down.")).model)

    assert ending(trial) == ("agent_error", None)
    assert "The provider is down." in trial.result.outcome.detail
    assert trial.result.usage.cost_usd == pytest.approx(COST_PER_REPLY)
    assert replies(stored_trajectory(trial))[0]["tool_calls"]


@pytest.mark.parametrize(
    ("second", "settings", "outcome", "calls"),
    [
        (shell("true"), {"step_limit": 2}, "step_limit_reached", 2),
        (shell("true"), {"cost_limit": 2 * COST_PER_REPLY}, "cost_ceiling_reached", 2),
        (shell("kill -9 $PPID"), {}, "completed", 2),
        (failure(400, "prompt is too long: 250000 tokens > 200000 maximum"), {}, "completed", 1),
        (message("No.", stop_reason="refusal"), {}, "completed", None),
    ],
    ids=["steps", "cost", "kills itself", "context overflow", "refusal"],
)
def test_the_agents_own_endings_are_scored(attempt, second, settings, outcome, calls):
    scripted = messages_script(second).inject(shell(SOLVE))

    trial = attempt(scripted.model, **settings)

    assert ending(trial) == (outcome, 1)
    assert trial.result.usage.cost_usd == pytest.approx((calls or len(scripted.requests)) * COST_PER_REPLY)
    stored_trajectory(trial)


def test_a_timeout_is_scored_and_keeps_the_trajectory(attempt):
    def slow(request):
        time.sleep(0.5)
        return shell("tail -f /dev/null")

    scripted = messages_script(shell(SOLVE), slow)

    trial = attempt(scripted.model, timeout=12, exec_timeout=1)

    assert ending(trial) == ("agent_timeout", 1)
    assert trial.result.usage.cost_usd == pytest.approx(len(scripted.requests) * COST_PER_REPLY)
    assert re.search("time", observations(replies(stored_trajectory(trial))[1])[0])


@pytest.mark.parametrize("exposed", [False, True])
def test_a_first_request_that_is_too_long_is_invalid_and_an_empty_account_stops_the_run(attempt, exposed):
    login = {"expose_credentials": True, "environment": LOOPBACK, "options": {"env": {"no_proxy": "", "NO_PROXY": ""}}}
    settings = login if exposed else {}

    trial = attempt(messages_script(failure(400, "prompt is too long: 9000 tokens > 4096 maximum")).model, **settings)

    assert ending(trial) == ("agent_error", None)
    assert "larger context" in trial.result.outcome.detail
    with pytest.raises(ConfigError, match=r"(?i)credit balance is too low"):
        attempt(messages_script(shell(SOLVE), failure(400, "Your credit balance is too low.")).model, **settings)


@pytest.mark.parametrize(("turns", "waits"), [(0, False), (1, False), (1, True)], ids=["before", "during", "waiting"])
def test_a_subscription_that_runs_out_stops_the_run(attempt, monkeypatch, tmp_path, turns, waits):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", KEY)
    reset = int(time.time()) + 7200
    limit = {"status": "rejected", "reset": str(reset), "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()} | {"retry-after": "7200"}
    words = "This request would exceed your account's rate limit. Please try again later."
    refusal = Reply({"type": "error", "error": {"type": "rate_limit_error", "message": words}}, 429, headers)
    options = {"env": {"no_proxy": "", "NO_PROXY": "", "CLAUDE_CODE_RETRY_WATCHDOG": int(waits)}}
    model = messages_script(*[shell(SOLVE)] * turns, refusal).model

    with pytest.raises(ConfigError, match=time.strftime("used up.* at %F %H:%M UTC.*resume", time.gmtime(reset))):
        attempt(model, expose_credentials=True, environment=LOOPBACK, options=options, timeout=8 if waits else 60)

    assert [result.get("reward") for result in stored_results(tmp_path / "runs")] == [None]


def test_it_runs_on_a_model_that_speaks_only_chat_completions(attempt):
    calls = [("Bash", json.dumps({"command": SOLVE}))]
    scripted = shared_provider().script(reply("Running it.", calls=calls), reply("Done."))

    trial = attempt(scripted.model)

    assert ending(trial) == ("completed", 1)
    assert trial.result.usage.cost_usd == pytest.approx(2 * COST_PER_REPLY)
    assert "tool" in [each["role"] for each in scripted.requests[1]["messages"]]


def test_a_program_that_cannot_start_makes_the_trial_invalid(attempt):
    trial = attempt(messages_script(DONE).model, options={"args": ["--no-such-flag"]})

    assert ending(trial) == ("agent_error", None)
    assert "--no-such-flag" in trial.result.outcome.detail


@pytest.mark.parametrize("login", ["CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY"])
def test_with_exposed_credentials_the_cost_is_the_programs_own(attempt, monkeypatch, login):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv(login, KEY)
    scripted = messages_script(shell(f"{SOLVE}; env"), model="anthropic/claude-sonnet-4-5")
    # The stand-in is on the host's loopback, which the sandbox reaches only through its proxy.
    options = {"env": {"no_proxy": "", "NO_PROXY": ""}}

    trial = attempt(scripted.model, expose_credentials=True, environment=LOOPBACK, options=options, cost_limit=0.008)

    assert ending(trial) == ("cost_ceiling_reached", 1)
    usage = trial.result.usage
    assert (usage.cost_source.name, usage.input_tokens, usage.output_tokens) == ("claude_code", 2000, 200)
    assert usage.cost_usd == pytest.approx(2 * (1000 * 3 + 100 * 15) / 1e6)
    assert stored_trajectory(trial)["final_metrics"]["total_cost_usd"] == usage.cost_usd
    assert_no_file_holds_the_key(trial)


def test_with_exposed_credentials_a_timeout_leaves_the_cost_unknown(attempt):
    scripted = messages_script(shell("tail -f /dev/null"))
    options = {"env": {"no_proxy": "", "NO_PROXY": ""}}

    trial = attempt(scripted.model, expose_credentials=True, environment=LOOPBACK, options=options, timeout=1)

    assert ending(trial) == ("accounting_error", None)
    assert trial.result.usage.cost_usd is None
    assert "ran out of time" in trial.result.outcome.detail


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        ("anthropic/m", {"options": {"prompt": "x"}}, "agent.options.prompt: .* knows only"),
        ("anthropic/m", {"options": {"args": "--bare"}}, "must be a list"),
        ("anthropic/m", {"options": {"args": ["--model=opus"]}}, "--model is the harness's"),
        ("anthropic/m", {"options": {"env": {"A B": "1"}}}, "a variable's name"),
        ("anthropic/m", {"options": {"env": {"ANTHROPIC_MODEL": "opus"}}}, "set by the harness"),
        ("anthropic/m#hihg", {}, "knows only the efforts"),
        ("anthropic/m", {"expose_credentials": True}, "calls 127.0.0.1 itself, and cannot"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(request_of, model, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        preflight(request_of(model, **settings))


def test_exposing_credentials_needs_one(request_of, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    task = request_of("anthropic/m", expose_credentials=True, environment=LOOPBACK).task

    with pytest.raises(ConfigError, match="CLAUDE_CODE_OAUTH_TOKEN"):
        ClaudeCodeAgent(task.agent, "anthropic/m").check(task)


def test_events_of_any_shape_give_a_valid_trajectory():
    oddities = [None, 7, -1, True, "text", [], [None, "x"], {}, {"type": []}]
    events = []
    for odd in oddities:
        block = dict.fromkeys(["text", "thinking", "id", "name", "input", "tool_use_id", "content"], odd)
        usage = {"input_tokens": odd}
        for kind in ("assistant", "user", odd):
            for body in (odd, {"id": odd, "model": odd, "usage": usage, "content": [block | {"type": "tool_use"}]}):
                events.append({"type": kind, "message": body, "parent_tool_use_id": odd})
        assert reported_usage({"modelUsage": {"m": odd}, "total_cost_usd": odd}).cost_usd == (7 if odd == 7 else None)

    assert_valid(trajectory(events, instruction="Do it.", session_id="s", version="1", model="m", usage=None))
