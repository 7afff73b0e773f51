"""Model calls through the real gateway and the real litellm."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from miniswen.gateway_model import ROUTE, post
from pytest_lemans.bench.task import Prices
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.ledger import read_spend
from tests.support.provider import (
    COST_PER_REPLY,
    KEY,
    PRICES,
    USAGE,
    Held,
    cut_off,
    failure,
    reply,
    shared_gateway,
    shared_provider,
    wait_until,
)

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
CACHED = {**USAGE, "prompt_tokens_details": {"cached_tokens": 900}}
script = shared_provider().script


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "spend.jsonl"


@pytest.fixture
def grant_for(ledger):
    def grant_for(model, prices=PRICES, cost_limit=None, max_output_tokens=0):
        return shared_gateway().grant(
            model=model,
            prices=prices and Prices(**prices),
            cost_limit=cost_limit,
            max_output_tokens=max_output_tokens,
            ledger=ledger,
            step=2,
        )

    return grant_for


def call(grant, **fields):
    return post(grant.socket, ROUTE, {**HELLO, **fields}, timeout=120, token=grant.token)


def refusal(grant, **fields):
    status, body = call(grant, **fields)
    assert status != 200
    return body["error"]


def test_a_call_is_in_the_ledger_when_its_reply_arrives(grant_for, ledger):
    model = script(reply("Hi")).model

    status, body = call(grant_for(model))

    assert (status, body["choices"][0]["message"]["content"]) == (200, "Hi")
    [spend] = read_spend(ledger)
    assert (spend.step, spend.input_tokens, spend.output_tokens, spend.cached_tokens) == (2, 1000, 100, 0)
    assert spend.cost_usd == body["spend"]["cost_usd"] == COST_PER_REPLY
    assert (spend.cost_source.model, spend.cost_source.priced_as) == (model, model)


@pytest.mark.parametrize(
    ("model", "prices", "usage", "cost", "source"),
    [
        ("openai/a/b:c", PRICES, CACHED, (100 * 2 + 900 * 0.5 + 100 * 10) / 1e6, "agent_prices"),
        ("openai/one-rate", {"input": 2, "output": 10}, CACHED, 0.003, "agent_prices"),
        ("openai/free-cache", {**PRICES, "cached_input": 0}, CACHED, 0.0012, "agent_prices"),
        ("openai/free", {"input": 0, "output": 0}, USAGE, 0, "agent_prices"),
        ("openai/gpt-4o", None, CACHED, (100 * 2.5 + 900 * 1.25 + 100 * 10) / 1e6, "model_registry"),
        ("openai/gpt-4o", PRICES, USAGE, 0.003, "agent_prices"),
        ("openai/gpt-4o", PRICES, {**USAGE, "cost": 0.25}, 0.25, "provider_reported"),
        ("openai/nonsense-bill", PRICES, {**USAGE, "cost": -1}, 0.003, "agent_prices"),
        ("openrouter/lab/unlisted", None, {**USAGE, "cost": 0.25}, 0.25, "provider_reported"),
        ("openrouter/lab/unlisted", None, {**USAGE, "cost": 0}, 0, "provider_reported"),
        ("lm_studio/on-this-machine", None, USAGE, 0, "local_provider"),
    ],
)
def test_prices(grant_for, ledger, model, prices, usage, cost, source):
    script(reply("Hi", usage=usage), model=model)

    assert call(grant_for(model, prices))[0] == 200

    [spend] = read_spend(ledger)
    assert (spend.cost_usd, spend.cost_source.name) == (pytest.approx(cost), source)


@pytest.mark.parametrize(
    ("model", "prices", "usage"),
    [("openai/silent", PRICES, None), ("openai/gpt-4o", None, None), ("openrouter/lab/unlisted", None, USAGE)],
)
def test_an_unknown_cost_is_never_zero_and_ends_the_spending(grant_for, ledger, model, prices, usage):
    scripted = script(reply("Hi", usage=usage), model=model)
    grant = grant_for(model, prices)

    assert call(grant)[1]["spend"]["cost_usd"] is None
    assert refusal(grant)["type"] == "accounting"
    assert [spend.cost_usd for spend in read_spend(ledger)] == [None]
    assert len(scripted.requests) == 1


def test_a_call_that_cannot_be_recorded_ends_the_spending(grant_for, ledger):
    scripted = script(reply("Hi"))
    grant = grant_for(scripted.model)
    ledger.mkdir()

    assert "cannot record a call, so it was not made" in refusal(grant)["message"]
    assert refusal(grant)["type"] == "accounting"
    assert scripted.requests == []


def test_a_cost_that_cannot_be_recorded_ends_the_spending(grant_for, ledger):
    scripted = script(lambda request: ledger.unlink() or reply("Hi"))
    grant = grant_for(scripted.model)

    assert "cannot record a call that cost $0.003" in refusal(grant)["message"]
    assert refusal(grant)["type"] == "accounting"
    assert len(scripted.requests) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("openai/gpt-9", "no known price"),
        ("openai/never-heard-of-it#high", "no known price"),
        ("mistral/mistral-large-latest", "needs MISTRAL_API_KEY"),
        ("nobody/model", "no known provider"),
        ("no-provider", "no known provider"),
    ],
)
def test_check_refuses_what_cannot_work(grant_for, model, message):
    with pytest.raises(ConfigError, match=message):
        shared_gateway().check(model, None)
    with pytest.raises(ConfigError, match=message):
        grant_for(model, None)


def test_check_accepts_a_priced_model_without_calling_it():
    scripted = script(reply("Hi"))

    shared_gateway().check(scripted.model, Prices(0, 0))
    shared_gateway().check("gpt-4o", None)

    assert scripted.requests == []


def test_parallel_calls_pass_the_cost_limit_by_one_call_at_most(grant_for, ledger):
    grant = grant_for(script(reply("Hi")).model, cost_limit=1.5 * COST_PER_REPLY)

    with ThreadPoolExecutor(6) as pool:
        statuses = sorted(status for status, _ in pool.map(lambda _: call(grant), range(6)))

    assert statuses == [200, 200, 402, 402, 402, 402]
    assert len(read_spend(ledger)) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"web_search_options": {}},
        {"plugins": [{"id": "web"}]},
        {"models": ["another"]},
        {"service_tier": "priority"},
        {"modalities": ["text", "audio"]},
        {"tools": [{"type": "web_search_preview"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1/"}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "stored"}}]}]},
        {"messages": [{"role": "assistant", "thinking_blocks": [{"type": "document"}]}]},
        {"messages": []},
    ],
)
def test_what_would_reach_the_web_or_spend_unmetered_is_refused(grant_for, fields):
    scripted = script(reply("Hi"))

    assert refusal(grant_for(scripted.model), **fields)["type"] == "invalid_request"
    assert scripted.requests == []


def test_only_listed_fields_reach_litellm_and_the_provider(grant_for):
    scripted = script(reply("Hi"))
    tool = {"type": "function", "function": {"name": "f"}}
    fields = {"model": "openai/another", "input_cost_per_token": 0, "mock_response": "free", "api_key": "mine"}
    fields |= {"extra_body": {"plugins": [{"id": "web"}]}, "tools": [tool | {"googleSearch": {}}]}

    _, body = call(grant_for(scripted.model), **fields)

    assert (body["choices"][0]["message"]["content"], body["spend"]["cost_usd"]) == ("Hi", COST_PER_REPLY)
    assert scripted.requests == [{**HELLO, "model": scripted.model.partition("/")[2], "tools": [tool]}]


def test_a_token_is_needed_and_gives_no_control(grant_for):
    grant = grant_for(script(reply("Hi")).model)

    assert post(grant.socket, ROUTE, HELLO, timeout=120)[0] == 401
    assert post(grant.socket, ROUTE, HELLO, timeout=120, token="guess")[0] == 401
    for route in ("/check", "/grant", "/waited", "/close"):
        assert post(grant.socket, route, {"token": grant.token}, timeout=120, token=grant.token)[0] == 404
    assert call(grant)[0] == 200
    assert Path(shared_gateway().address).stat().st_mode & 0o777 == 0o700


def test_a_closed_grant_serves_nothing(grant_for):
    grant = grant_for(script(reply("Hi")).model)

    assert grant.close() == grant.close()
    assert refusal(grant)["type"] == "invalid_token"


def test_effort_and_output_cap_are_sent(grant_for):
    thinker = script(reply("Hi"), model="openrouter/lab/thinker#high")
    listed = script(reply("Hi"), model="openai/gpt-4o")

    call(grant_for(thinker.model, max_output_tokens=500), max_tokens=9000)
    call(grant_for(listed.model, max_output_tokens=10**6))

    assert (thinker.requests[0]["reasoning_effort"], thinker.requests[0]["max_tokens"]) == ("high", 500)
    assert listed.requests[0]["max_tokens"] == 16384


def test_a_call_whose_client_left_is_still_metered(grant_for, ledger):
    held = Held(reply("Hi"))
    grant = grant_for(script(held).model)
    body = json.dumps(HELLO)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(grant.socket)
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {grant.token}\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        assert held.arrived.wait(120)

    with ThreadPoolExecutor() as pool:
        spend_when_closed = pool.submit(lambda: (grant.close(), read_spend(ledger))[1])
        grant.waited()
        held.release.set()

    assert [spend.cost_usd for spend in spend_when_closed.result()] == [COST_PER_REPLY]


@pytest.mark.parametrize("provider", ["openai", "openrouter"])
def test_passing_trouble_is_retried_and_only_a_cut_off_reply_may_be_billed(grant_for, ledger, provider):
    scripted = script(reply("Hi"), model=f"{provider}/flaky")
    scripted.inject(cut_off(), *map(failure, (408, 409, 500, 502, 503, 529)), failure(429, retry_after=0.2))
    grant = grant_for(scripted.model)

    assert call(grant)[0] == 200

    assert len(scripted.requests) == 9
    assert [spend.cost_usd for spend in read_spend(ledger)] == [None, COST_PER_REPLY]
    assert grant.close().waited >= 1.2


@pytest.mark.parametrize(("retry_after", "attempts"), [(0, 10), (86400, 1)])
def test_retries_end(grant_for, ledger, retry_after, attempts):
    scripted = script(failure(429, "Slow down.", retry_after=retry_after))
    grant = grant_for(scripted.model)

    assert "Slow down." in refusal(grant)["message"]
    assert len(scripted.requests) == attempts
    assert (read_spend(ledger), grant.close().fatal) == ([], None)


def test_a_wait_counts_while_it_lasts_and_closing_ends_it(grant_for):
    scripted = script(failure(429, retry_after=500))
    grant = grant_for(scripted.model)

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(refusal, grant)
        wait_until(lambda: grant.waited() > 0.2)
        report = grant.close()

    assert answer.result()["type"] == "provider"
    assert 0.2 < report.waited < 500
    assert len(scripted.requests) == 1


@pytest.mark.parametrize("provider", ["openai", "openrouter"])
@pytest.mark.parametrize(
    ("status", "message", "reason", "fatal"),
    [
        (401, f"Incorrect API key provided: {KEY}", "provider", True),
        (402, "Insufficient credits.", "provider", True),
        (404, "The model does not exist.", "provider", True),
        (400, "lab/typo is not a valid model ID", "provider", True),
        (400, f"Something else about {KEY}", "provider", False),
        (400, "This endpoint's maximum context length is 8192 tokens.", "context_overflow", False),
    ],
)
def test_lasting_failures_are_not_retried_and_leak_no_key(grant_for, provider, status, message, reason, fatal):
    scripted = script(failure(status, message), model=f"{provider}/failing")
    grant = grant_for(scripted.model)

    error = refusal(grant, messages=[*HELLO["messages"], {"role": "assistant", "content": "Hi"}, *HELLO["messages"]])

    assert error["type"] == reason
    assert message.replace(KEY, "<filtered>") in error["message"]
    assert KEY not in error["message"]
    assert grant.close().fatal == (error["message"] if fatal else None)
    assert len(scripted.requests) == 1
