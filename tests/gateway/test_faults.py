"""Whose fault a failed call is, and what it cost: the same provider's reply, on every route."""

import asyncio
import errno
import json
from dataclasses import replace
from email.utils import formatdate

import pytest

from miniswen.gateway_model import GatewayModel
from miniswen.loop import Limits, Loop
from miniswen.protocols import Spend
from miniswen.provider import faults, pricing
from miniswen.provider.endpoint import Endpoint, LitellmModel
from pytest_lemans.bench.task import Prices
from pytest_lemans.gateway import account
from pytest_lemans.gateway.apis.common import Refusal
from pytest_lemans.gateway.client import SharedBudget
from pytest_lemans.results.files import write_atomically
from pytest_lemans.results.ledger import read_spend, usage_of
from tests.gateway.test_passthrough import REPLY, Caller
from tests.gateway.test_wire import Echo, claude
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
    reply,
    shared_gateway,
    shared_provider,
    submit,
)
from tests.support.streams import broken, message, response

script = shared_provider().script
BLOCKED = "Your resource has been temporarily blocked because we detected behavior that may violate our content policy."
QUOTA = "You exceeded your current quota, please check your plan and billing details."

ERRORS = [
    ("account", 403, BLOCKED, None),
    ("account", 403, "Access was denied under our usage policy.", "content_policy_violation"),
    ("account", 400, "Your organization has been suspended for violating our usage policies.", None),
    ("account", 429, QUOTA, "insufficient_quota"),
    ("account", 429, "Your project reached its limit.", "project_spend_limit_exceeded"),
    ("account", 400, "You have reached your specified API usage limits.", None),
    ("account", 403, "Key limit exceeded (total limit).", None),
    ("account", 403, "Project p does not have access to this model.", None),
    ("account", 429, "Insufficient balance or no resource package. Please recharge.", "1113"),
    ("account", 429, "Request too large for m in organization o on tokens per min (TPM): Limit 30000.", None),
    ("account", 402, "This request requires more credits, or fewer max_tokens.", None),
    ("passing", 402, "Wait for your requests to settle.", "in_flight_budget_exhausted"),
    ("passing", 429, f"{QUOTA} Please retry in 20s.", None),
    ("passing", 429, "Allocated quota exceeded, please increase your quota limit.", "insufficient_quota"),
    ("passing", 429, "Too many tokens, please wait before trying again.", None),
    ("passing", 503, "The content filter is temporarily unavailable.", "content_filter"),
    ("passing", 500, "context deadline exceeded", None),
    ("unknown", 400, "The content filter is temporarily unavailable.", None),
    ("unknown", 400, "Content filtering service timed out.", "content_filter"),
    ("unknown", 400, "Unknown parameter: content_policy.", None),
    ("unknown", 418, "Nobody has seen this before.", None),
    ("setting", 400, "max_tokens is too large: 99999. This model supports at most 16384 completion tokens.", None),
    ("setting", 400, "Range of max_tokens should be [1, 8192]", None),
    ("setting", 400, "`max_tokens` must be less than or equal to the `context_window` of this model", None),
    ("overflow", 400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens.", None),
    ("overflow", 400, "Invalid request: Your request exceeded model token limit: 262144", None),
    ("overflow", 400, "Prompt exceeds max length", "1261"),
    ("overflow", 400, "Range of input length should be [1, 129024]", None),
    ("overflow", 400, "the request exceeds the available context size, try increasing it", None),
    ("overflow", 400, "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000", None),
    ("overflow", 400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).", None),
    ("malformed", 400, "Failed to call a function. Please adjust your prompt.", "tool_use_failed"),
    ("malformed", 500, "Failed to parse tool call arguments as JSON: last read: 'grep insufficient_quota'", None),
    ("malformed", 500, "error parsing tool call: raw='{'", None),
    ("malformed", 424, "Model produced invalid sequence as part of ToolUse.", None),
    ("refusal", 400, "The response was filtered.", "content_filter"),
    ("refusal", 400, "Content Exists Risk", None),
    ("refusal", 403, 'It requires moderation. Your input was flagged for "violence".', None),
]
# What comes of it after one good reply: miniswen's status, the gateway's reason, and how often the provider is asked.
ENDINGS = {
    "account": ("error", "provider", 1),
    "passing": ("error", "provider", 10),
    "unknown": ("error", "provider", 1),
    "setting": ("error", "provider", 1),
    "overflow": ("context_overflow", "context_overflow", 1),
    "malformed": ("format_error", "malformed", 3),
    "refusal": ("content_filter", "refusal", None),
}
every_error = pytest.mark.parametrize(
    ("kind", "status", "words", "code"), ERRORS, ids=[f"{kind}-{words[:30]}" for kind, _, words, _ in ERRORS]
)


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "spend.jsonl"


@pytest.fixture
def converse(ledger):
    """Gives miniswen's result and the gateway's report."""

    def converse(scripted, prices=PRICES, **terms):
        terms = {"cost_limit": None, "max_output_tokens": 0, "ledger": ledger, "step": 1, **terms}
        grant = shared_gateway().grant(model=scripted.model, prices=prices and Prices(**prices), **terms)
        return run(GatewayModel(grant.socket, grant.token)), grant.close()

    return converse


@pytest.fixture
def alone(monkeypatch):
    """miniswen as its own command runs it, in this process and without pauses."""
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(faults.random, "uniform", lambda low, high: 0)
    return lambda scripted, **limits: run(LitellmModel(scripted.model, pricing.Prices(**PRICES)), **limits)


def run(model, **limits):
    return Loop(model, Echo(), Limits(steps=12, **limits), elapsed=lambda: 0, journal=lambda _: None).run("Do it.")


def assert_quoted(words, text):
    assert json.dumps(words)[1:-1] in text
    assert KEY not in text


@every_error
def test_an_error_for_miniswen(converse, alone, kind, status, words, code):
    expected, _, calls = ENDINGS[kind]
    for provider in ("openai", "openrouter", "groq"):
        scripted = script(bash("ls"), failure(status, f"{words} {KEY}", code=code), model=f"{provider}/failing")

        result, report = converse(scripted)

        assert (result.status, bool(report.fatal)) == (expected, kind == "account"), provider
        assert len(scripted.requests) == 1 + (calls or 3)
        assert_quoted(words, result.detail)
    result = alone(scripted)
    assert result.status == expected
    assert_quoted(words, result.detail)


@every_error
def test_an_error_for_a_program(ledger, kind, status, words, code):
    _, reason, calls = ENDINGS[kind]
    for api in REPLY:
        program = Caller(ledger, api, failure(status, f"{words} {KEY}", code=code)).after_a_reply()

        program.call()

        report = program.grant.close()
        assert (report.ending.reason, bool(report.fatal)) == (reason, kind == "account"), api
        assert len(program.script.requests) == 1 + (calls or 1)
        assert_quoted(words, report.ending.message)


@pytest.mark.parametrize("status", [200, 403])
def test_a_blocked_account_behind_a_router_stops_the_run(converse, ledger, status):
    metadata = {"raw": json.dumps({"error": {"message": BLOCKED}}), "provider_name": "Azure"}
    answer = Reply({"error": {"message": "Provider returned error", "code": 403, "metadata": metadata}}, status)
    program = Caller(ledger, "responses", broken(response(), 403, BLOCKED))
    program.call()

    assert BLOCKED in converse(script(answer, model="openrouter/lab/blocked"))[1].fatal
    assert BLOCKED in program.grant.close().fatal
    assert read_spend(ledger) == []


def test_words_that_an_error_quotes_from_the_conversation_decide_nothing():
    error = {"message": "Your input was flagged.", "metadata": {"flagged_input": "my account has been blocked"}}
    assert faults.failure(403, error, {}, Spend()).kind == "refusal"
    assert faults.failure(400, {"detail": [{"msg": "Bad.", "input": "context window"}]}, {}, Spend()).kind == "unknown"


@pytest.mark.parametrize("words", ["the request exceeds the available context size", "max_tokens is too large: 9999"])
def test_a_first_call_that_cannot_fit_names_the_setting(converse, alone, ledger, words):
    scripted = script(failure(400, words))
    program = Caller(ledger, "messages", failure(400, words))
    program.call()

    result, own, ending = converse(scripted)[0], alone(scripted), program.grant.ending()

    assert (result.status, own.status, ending.outcome) == ("error", "error", "agent_error")
    assert "agent.max_output_tokens" in result.detail
    assert "agent.max_output_tokens" in ending.message
    assert "--max-output-tokens" in own.detail


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("deepseek/short", "insufficient_system_resource"),
        ("openai/glm", "network_error"),
        ("openai/vllm", "abort"),
        ("openrouter/lab/broken", "error"),
    ],
)
def test_a_reply_that_the_provider_broke_off_is_retried_then_invalid_and_each_is_paid_for(alone, model, reason):
    scripted = script(bash("rm -r hal", finish_reason=reason), model=model)

    result = alone(scripted)

    assert (result.status, result.history.steps, len(scripted.requests)) == ("error", 0, 6)
    assert reason in result.detail
    assert result.history.cost_usd == pytest.approx(6 * COST_PER_REPLY)


def test_a_program_never_sees_a_reply_that_the_provider_broke_off(ledger):
    program = Caller(ledger, "messages", message("Whole"))
    program.script.inject(message("Half", stop_reason="network_error"))

    assert "Half" not in program.call().text
    assert program.costs == [COST_PER_REPLY] * 2


@pytest.mark.parametrize("api", REPLY)
def test_an_empty_reply_to_a_program_is_invalid_and_paid_for(ledger, api):
    program = Caller(ledger, api, REPLY[api](usage={"input_tokens": 1000, "output_tokens": 0}))

    program.call(stream=False)

    assert (program.grant.ending().outcome, program.costs) == ("agent_error", [0.002])


def test_a_program_gets_a_refusal_without_output(ledger):
    program = Caller(ledger, "messages", message(stop_reason="refusal", usage={"input_tokens": 9, "output_tokens": 0}))

    assert "refusal" in program.call().text
    assert (program.grant.ending(), program.grant.turns(), None in program.costs) == (None, 1, False)


def test_an_unknown_ending_is_invalid_unless_its_calls_are_whole(converse):
    assert converse(script(reply("So", finish_reason="gremlins")))[0].status == "error"
    assert converse(script(submit(finish_reason="gremlins")))[0].status == "submitted"


def test_claudes_refusal_without_output_is_the_models_and_is_priced(converse, ledger):
    scripted = script(claude(stop_reason="refusal", output_tokens=0), model="anthropic/claude-haiku-4-5")

    assert converse(scripted, None)[0].status == "content_filter"
    assert usage_of(read_spend(ledger)).cost_usd == pytest.approx(3 * 1000 * 1 / 1e6)


def gemini(reason, command=None):
    call = {"content": {"role": "model", "parts": [{"functionCall": {"name": "bash", "args": {"command": command}}}]}}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 60, "thoughtsTokenCount": 40, "totalTokenCount": 1100}
    return Reply({"candidates": [{"finishReason": reason, **(call if command else {})}], "usageMetadata": usage})


def test_every_malformed_reply_of_gemini_is_a_turn_and_is_paid_for(converse, ledger):
    bad = gemini("MALFORMED_FUNCTION_CALL")
    scripted = script(bad, model="gemini/gemini-2.5-pro").inject(bad, bad, gemini("STOP", "ls"))

    result, _ = converse(scripted, None)

    assert (result.status, result.history.steps) == ("format_error", 6)
    assert "MALFORMED_FUNCTION_CALL" in result.detail
    assert [spend.cost_usd for spend in read_spend(ledger)] == pytest.approx([(1000 * 1.25 + 100 * 10) / 1e6] * 6)


def test_a_malformed_reply_of_gemini_behind_a_router_is_the_models(converse, ledger):
    body = reply(None, finish_reason="error", usage={**USAGE, "cost": 0.25}).body
    body["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"

    result, _ = converse(script(Reply(body), model="openrouter/google/gemini"), None)

    assert (result.status, usage_of(read_spend(ledger)).cost_usd) == ("format_error", 0.75)


@pytest.mark.parametrize("status", [402, 429])
def test_a_provider_that_says_when_to_come_back_is_waited_for_beyond_nine_tries(converse, status):
    scripted = script(submit()).inject(*[failure(status, "Not now.", retry_after=0.1)] * 12)

    assert converse(scripted)[0].status == "submitted"


def test_a_pause_may_be_given_as_a_date():
    headers = {"retry-after": formatdate(faults.time.time() + 3600, usegmt=True)}
    assert 3000 < faults.failure(429, "Later.", headers, Spend()).retry_after <= 3600


@pytest.mark.parametrize(
    ("usage", "dollars_per_million"),
    [
        ({"total_tokens": 6100, "completion_tokens_details": {"reasoning_tokens": 5000}}, 2000 + 51_000),
        ({"total_tokens": 6100}, 2000 + 51_000),
        ({"total_tokens": 1150, "completion_tokens_details": {"reasoning_tokens": 50}}, 2000 + 1500),
        ({"completion_tokens_details": {"reasoning_tokens": 50}}, 2000 + 1000),
        ({"total_tokens": 5100, "prompt_tokens_details": {"cached_tokens": 4000}}, 2000 + 2000 + 1000),
    ],
)
@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_the_parts_of_a_usage_add_up_to_its_total(converse, ledger, provider, usage, dollars_per_million):
    converse(script(submit(usage=USAGE | usage), model=f"{provider}/reasoner"))

    assert usage_of(read_spend(ledger)).cost_usd == pytest.approx(dollars_per_million / 1e6)


def test_a_reply_that_states_only_its_input_costs_at_least_that(converse, ledger):
    assert converse(script(submit(usage=USAGE | {"completion_tokens": 0})))[1].uncounted

    usage = usage_of(read_spend(ledger))
    assert (usage.known_cost, usage.calls_of_unknown_cost) == (0.002, 1)


@pytest.mark.parametrize("prices", [PRICES, None])
@pytest.mark.parametrize("fresh", [100, 300_000])
def test_one_usage_has_one_price_on_every_route(converse, ledger, prices, fresh):
    lifetimes = {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100}
    usage = {"input_tokens": fresh, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}
    usage |= {"cache_creation": lifetimes, "output_tokens": 100}
    model = "anthropic/claude-haiku-4-5"

    converse(script(claude(command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", **usage), model=model), prices)
    Caller(ledger, "messages", message("Hi", usage=usage), model=model, prices=prices).call()

    rates = (2, 0.5, 2.5, 4, 10) if prices else (1, 0.1, 1.25, 2, 5)
    dollars = sum(count * rate for count, rate in zip((fresh, 600, 200, 100, 100), rates, strict=True)) / 1e6
    assert [spend.cost_usd for spend in read_spend(ledger)] == pytest.approx([dollars] * 2)


@pytest.mark.parametrize(
    ("answer", "unknown_calls"),
    [
        (failure(504), 1),
        (failure(503), 0),
        (replace(submit(), body={"surprise": True}), 1),
        (failure(400, "Output blocked by content filtering policy"), 1),
    ],
)
def test_only_a_failure_that_may_follow_work_is_of_unknown_cost(converse, ledger, answer, unknown_calls):
    converse(script(submit()).inject(answer))

    assert usage_of(read_spend(ledger)).calls_of_unknown_cost == unknown_calls


def test_a_free_model_has_no_call_of_unknown_cost(converse, ledger):
    result, _ = converse(script(submit(usage=None)).inject(failure(504)), {"input": 0, "output": 0})

    assert (result.status, usage_of(read_spend(ledger)).cost_usd) == ("submitted", 0)


def test_a_call_is_in_the_ledger_while_it_is_in_flight_and_has_one_line_after(ledger):
    held = Held(message("Hi"))
    program = Caller(ledger, "messages", held)
    connection = program.send(stream=False)
    assert held.arrived.wait(120)
    assert usage_of(read_spend(ledger)).calls_of_unknown_cost == 1

    held.release.set()
    connection.getresponse().read()
    connection.close()

    assert [json.loads(line)["cost_usd"] for line in ledger.read_text().splitlines()] == [COST_PER_REPLY]


def test_the_budget_reserves_for_calls_of_unknown_cost(converse, tmp_path):
    shared_budget = SharedBudget(tmp_path / "shared_budget.json", 3 * COST_PER_REPLY)
    scripted = script(failure(504)).inject(bash("ls"))

    _, report = converse(scripted, shared_budget=shared_budget)

    assert (report.over_budget, len(scripted.requests)) == (True, 3)
    assert (shared_budget.spent(), shared_budget.reserved(), shared_budget.left()) == (
        COST_PER_REPLY,
        2 * COST_PER_REPLY,
        0,
    )


def test_a_cost_limit_that_the_providers_failures_use_up_is_not_the_models(converse, alone):
    scripted = script(bash("ls")).inject(bash("ls"), failure(504), failure(504))

    result, _ = converse(scripted, cost_limit=3 * COST_PER_REPLY)
    scripted.inject(cut_off(), cut_off())
    own = alone(scripted, cost_usd=2.5 * COST_PER_REPLY)

    assert (result.status, own.status, len(scripted.requests)) == ("error", "error", 6)
    assert "may have used up the cost limit" in result.detail
    assert (own.history.known_cost_usd, own.history.unknown_calls) == (COST_PER_REPLY, 2)


@pytest.fixture
def call_in_process(alone, ledger):
    """Makes one call on an account of this process, and gives the account and any refusal."""

    async def call():
        endpoint = Endpoint(script(submit()).model, pricing.Prices(**PRICES))
        books, refusal = account.Account(endpoint, cost_limit=None, ledger_file=ledger, step=1), None
        request = {"messages": [{"role": "user", "content": "Hello"}]}
        try:
            await books.metered(endpoint.complete, request, size=0, wanted=lambda: True, lost=[])
        except Refusal as error:
            refusal = error
        await books.settle()
        return books, refusal

    return lambda: asyncio.run(call())


def test_time_in_which_the_provider_stalled_is_not_the_agents(call_in_process, monkeypatch):
    assert not call_in_process()[0].stalled
    monkeypatch.setattr(account, "_STALL_SECONDS", -USAGE["completion_tokens"])

    books, _ = call_in_process()

    assert books.stalled
    assert books.waited > 0


def test_a_full_disk_fails_the_call_and_its_cost_is_stored_when_there_is_room(call_in_process, ledger, monkeypatch):
    def full(path, content):
        monkeypatch.setattr("pytest_lemans.results.ledger.write_atomically", write_atomically)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pytest_lemans.results.ledger.write_atomically", full)

    _, refusal = call_in_process()

    assert "No space left" in str(refusal)
    assert [spend.cost_usd for spend in read_spend(ledger)] == [COST_PER_REPLY]
