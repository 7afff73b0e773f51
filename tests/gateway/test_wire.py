"""What miniswen puts on the wire in each provider's format, through the real gateway and the real litellm."""

import json
import uuid

import pytest

from miniswen.gateway_model import GatewayModel, post
from miniswen.history import read_result
from miniswen.loop import Limits, Loop, trajectory
from miniswen.protocols import Output
from pytest_lemans.bench.task import Prices
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.client import GatewayClient, GatewayProcess
from pytest_lemans.results.ledger import read_spend
from pytest_lemans.trial.procedure import run_trial
from tests.support.benches import write_bench
from tests.support.provider import (
    COST_PER_REPLY,
    KEY,
    PRICES,
    USAGE,
    Held,
    Reply,
    bash,
    cut_off,
    failure,
    shared_gateway,
    shared_provider,
    submit,
    wait_until,
)
from tests.support.streams import message, messages_script, response, responses_script
from tests.support.trials import request_for

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SONNET = "anthropic/claude-sonnet-4-5"
SIGNED = {"type": "thinking", "thinking": "Look first.", "signature": "signed-by-the-provider"}
script = shared_provider().script


class Echo:
    def run(self, command, timeout, environment):
        return Output(0, command.removeprefix("echo "))


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "spend.jsonl"


@pytest.fixture
def converse(ledger):
    def converse(model, prices=PRICES, gateway=None, saved=None):
        grant = (gateway or shared_gateway()).grant(
            model=model, prices=prices and Prices(**prices), cost_limit=None, max_output_tokens=0, ledger=ledger, step=1
        )
        model = GatewayModel(grant.socket, grant.token)
        loop = Loop(model, Echo(), Limits(steps=6), elapsed=lambda: 0, journal=lambda message: None)
        return loop.resume(read_result(saved)) if saved else loop.run("Do it.")

    return converse


def claude(*blocks, command=None, stop_reason="tool_use", **usage):
    call = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": "bash", "input": {"command": command}}
    content = [*blocks, call] if command else list(blocks)
    usage = {"input_tokens": 1000, "output_tokens": 100, **usage}
    body = {"id": "msg_1", "type": "message", "role": "assistant", "content": content}
    return Reply({**body, "stop_reason": stop_reason, "usage": usage})


def claude_failure(status, message):
    return Reply({"type": "error", "error": {"type": "api_error", "message": message}}, status, {"Retry-After": "0"})


def breakpoints(request):
    return [index for index, message in enumerate(request["messages"]) if "cache_control" in json.dumps(message)]


def atif_text(result):
    return json.dumps(trajectory(result, session_id="s", model="m", limits=Limits(), max_output_tokens=0))


@pytest.mark.parametrize(("prices", "rates"), [(None, (3, 0.3, 3.75, 15)), (PRICES, (2, 0.5, 2.5, 10))])
def test_anthropic_caches_and_a_cache_write_has_its_own_price(converse, ledger, prices, rates):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90}
    scripted = script(claude(command="ls", **usage), claude(command="pwd"), claude(command=SUBMIT), model=SONNET)

    assert converse(SONNET, prices).status == "submitted"

    assert [breakpoints(request) for request in scripted.requests] == [[0], [0, 2], [2, 4]]
    assert not {"temperature", "prompt_cache_key"} & set(scripted.requests[0])
    spend = read_spend(ledger)[0]
    assert (spend.input_tokens, spend.cached_tokens) == (1000, 900)
    tokens = (10, 900, 90, 100)
    assert spend.cost_usd == pytest.approx(sum(count * rate for count, rate in zip(tokens, rates, strict=True)) / 1e6)


@pytest.mark.parametrize(
    "blocks",
    [
        [SIGNED],
        [{**SIGNED, "signature": "signed-too"}, {"type": "redacted_thinking", "data": "signed-secret"}, SIGNED],
    ],
)
def test_anthropic_gets_its_thinking_back_also_after_a_recovery(converse, blocks):
    scripted = script(claude(*blocks, command="ls"), claude(command=SUBMIT), model=f"{SONNET}#high")
    scripted.inject(claude(*blocks, command="ls"), claude_failure(400, "Broken."))

    failed = converse(scripted.model)
    result = converse(scripted.model, saved=failed.to_json())

    assert (failed.status, result.status) == ("error", "submitted")
    assert scripted.requests[0]["thinking"]["type"] == "enabled"
    assert scripted.requests[1]["messages"][1]["content"][:-1] == blocks
    assert scripted.requests[2] == scripted.requests[1]
    assert result.history.turns[0]["thinking_signature"] == blocks[0]["signature"]
    assert "Look first." in atif_text(result)
    assert "signed-" not in atif_text(result)


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (claude(stop_reason="refusal"), "content_filter"),
        (claude_failure(400, "Output blocked by content filtering policy"), "content_filter"),
        (claude({"type": "text", "text": "So"}, stop_reason="max_tokens"), "format_error"),
        (claude_failure(400, "prompt is too long: 250000 tokens > 200000 maximum"), "context_overflow"),
        (claude_failure(529, "Overloaded"), "error"),
    ],
)
def test_how_anthropic_ends_a_run(converse, answer, status):
    assert converse(script(claude(command="ls"), answer, model=SONNET).model).status == status


@pytest.mark.parametrize(
    ("model", "marked", "keyed"),
    [
        ("openrouter/anthropic/claude-sonnet-4.5", [1, 3], True),
        ("openrouter/lab/caches-unasked", [], True),
        ("openai/claude-behind-a-proxy", [], False),
    ],
)
def test_chat_completions_are_cached_as_each_provider_wants(converse, model, marked, keyed):
    scripted = script(bash("ls"), submit(), model=model)

    first, second = (json.loads(converse(model).to_json())["cache_id"] for _ in range(2))

    assert first != second
    keys = [request.get("prompt_cache_key") for request in scripted.requests]
    assert keys == ([first, first, second, second] if keyed else [None] * 4)
    assert breakpoints(scripted.requests[1]) == marked
    assert "provider" not in scripted.requests[0]


def test_openrouter_names_the_upstream_provider_and_bills_for_it(converse):
    own_key = {**USAGE, "cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}
    answer = Reply({**submit(usage=own_key).body, "provider": "Upstream"})

    result = converse(script(answer, model="openrouter/lab/routed").model, None)

    assert result.history.cost_usd == pytest.approx(0.21)
    assert json.loads(atif_text(result))["steps"][2]["extra"]["provider"] == "Upstream"


def test_a_reply_that_openrouter_breaks_off_and_bills_is_in_the_ledger(converse, ledger):
    broken = bash("ls", finish_reason="error", usage={**USAGE, "cost": 0.25})

    scripted = script(submit(usage={**USAGE, "cost": 0.5}), model="openrouter/lab/broken").inject(broken)

    result = converse(scripted.model, None)

    assert (result.status, result.history.cost_usd) == ("submitted", 0.75)
    assert [(spend.turns, spend.cost_usd) for spend in read_spend(ledger)] == [(0, 0.25), (1, 0.5)]


def test_an_openai_model_that_is_served_as_responses_gets_its_reasoning_back(converse, ledger):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "signed-secret"}
    text = {"type": "output_text", "text": "Looking.", "annotations": []}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}

    def response(command):
        call = {"type": "function_call", "id": "fc_1", "call_id": f"call_{len(command)}", "name": "bash"}
        output = [thought, said, {**call, "arguments": json.dumps({"command": command})}]
        usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
        body = {"id": "resp_1", "object": "response", "created_at": 1, "status": "completed"}
        return Reply({**body, "output": output, "usage": usage})

    scripted = script(response(SUBMIT), model="openai/gpt-5.4#high").inject(response("ls"))

    result = converse(scripted.model)

    assert (result.status, result.history.cost_usd) == ("submitted", 2 * COST_PER_REPLY)
    assert result.history.turns[0]["content"] == "Looking."
    assert scripted.requests[0]["reasoning"]["effort"] == "high"
    assert thought in scripted.requests[1]["input"]
    assert "signed-" not in atif_text(result)


@pytest.mark.parametrize(
    ("provider", "answer"),
    [
        ("openai", failure(400, f"Invalid prompt: your prompt was flagged. {KEY}", code="invalid_prompt")),
        ("openai", failure(400, "Rejected by our safety system.", code="content_policy_violation")),
        ("openrouter", failure(403, 'It requires moderation. Your input was flagged for "violence".')),
    ],
)
def test_a_content_policy_error_is_a_refusal_that_costs_nothing(converse, provider, answer):
    scripted = script(answer, model=f"{provider}/prudish")

    result = converse(scripted.model)

    assert (result.status, result.history.cost_usd, len(scripted.requests)) == ("content_filter", 0, 3)
    assert KEY not in result.to_json()
    assert answer.body["error"]["message"][:20] in result.detail


@pytest.mark.parametrize("model", ["openai/gpt-4o#high", f"{SONNET}#furious"])
def test_an_effort_that_the_model_rejects_is_refused_before_the_run(model):
    with pytest.raises(ConfigError, match="does not take the reasoning effort"):
        shared_gateway().check(model, None)


@pytest.mark.parametrize("model", ["openai/cut", "openrouter/lab/cut", SONNET])
def test_only_a_reply_that_was_cut_off_counts_as_lost(converse, model):
    scripted = script(claude(command=SUBMIT) if model == SONNET else submit(), model=model)
    scripted.inject(cut_off(), failure(429), failure(500))

    result = converse(model)

    assert (result.status, result.history.turns[0]["lost_replies"]) == ("submitted", 1)


@pytest.fixture(scope="module")
def tuned_gateway():
    variables = {
        "LEMANS_CALL_TIMEOUT": "1",
        "LEMANS_PROVIDER_ORDER": "first, second,",
        "OPENROUTER_PROVIDER_ORDER": "x",
    }
    process = GatewayProcess.start(shared_provider().gateway_environment() | variables)
    yield GatewayClient(process.address)
    process.stop()


def test_the_provider_order_reaches_openrouter(converse, tuned_gateway):
    scripted = script(submit(), model="openrouter/lab/ordered")

    # On a busy machine, this gateway's short timeout can end a call before it is sent.
    wait_until(lambda: converse(scripted.model, gateway=tuned_gateway) and scripted.requests)

    assert scripted.requests[0]["provider"] == {"order": ["first", "second"], "allow_fallbacks": False}


@pytest.mark.parametrize(
    ("route", "scripted", "answer", "body"),
    [
        ("messages", messages_script, message, {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}),
        ("responses", responses_script, response, {"input": "Hi"}),
    ],
)
def test_the_provider_order_binds_calls_that_are_passed_on(tuned_gateway, tmp_path, route, scripted, answer, body):
    provider = scripted(answer("Hello"), model=f"openrouter/lab/ordered-{route}")

    def call():
        limits = {"cost_limit": None, "max_output_tokens": 0, "ledger": tmp_path / "spend.jsonl", "step": 1}
        grant = tuned_gateway.grant(model=provider.model, prices=Prices(**PRICES), **limits)
        post(grant.socket, f"/v1/{route}", {"model": "any", "stream": False, **body}, timeout=60, token=grant.token)
        return provider.requests

    wait_until(call)

    assert body.keys() <= provider.requests[0].keys()
    assert provider.requests[0]["provider"] == {"order": ["first", "second"], "allow_fallbacks": False}


def test_a_stalled_call_is_an_invalid_trial_with_spend_of_an_unknown_size(tmp_path, tuned_gateway):
    stall = Held(submit())
    model = script(stall).model
    bench = write_bench(tmp_path / "bench", agent={"name": "miniswen", "model": model, "prices": {model: PRICES}})

    trial = run_trial(request_for(bench, tmp_path / "runs", gateway=tuned_gateway))
    stall.release.set()

    assert (trial.result.outcome.name, trial.result.reward) == ("accounting_error", None)
    assert trial.result.outcome.detail == "the cost of a call is unknown: it got no reply in 1 s"
    assert [spend.cost_usd for spend in read_spend(trial.directory.path / "spend.jsonl")] == [None]
