"""Messages and Responses calls through the real gateway."""

import http.client
import json
import socket
from contextlib import closing
from typing import NamedTuple

import pytest

from pytest_lemans.bench.task import Prices
from pytest_lemans.results.ledger import read_spend, usage_of
from tests.support.provider import COST_PER_REPLY, KEY, PRICES, failure, reply, shared_gateway, wait_until
from tests.support.streams import (
    COUNTED_TOKENS,
    broken,
    cut,
    message,
    messages_script,
    response,
    responses_script,
    stalled,
)

HELLO = {
    "messages": {"max_tokens": 32000, "messages": [{"role": "user", "content": "Hello"}]},
    "responses": {"input": [{"role": "user", "content": "Hello"}]},
}
REPLY = {"messages": message, "responses": response}
FINAL_EVENT = {"messages": "message_stop", "responses": "response.completed"}
URL = "http://127.0.0.1/never-fetched"
ANTHROPIC_CACHED = {
    "input_tokens": 100,
    "cache_read_input_tokens": 600,
    "cache_creation_input_tokens": 300,
    "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100},
    "output_tokens": 100,
}
OPENAI_CACHED = {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 600}, "output_tokens": 100}
either_api = pytest.mark.parametrize("api", ["messages", "responses"])


class Answer(NamedTuple):
    status: int
    text: str


class Caller:
    """A program that holds a token for a scripted model."""

    def __init__(self, ledger, api, *turns, model=None, prices=PRICES, cost_limit=None, max_output_tokens=0):
        self.api = api
        self.ledger = ledger
        self.script = (messages_script if api == "messages" else responses_script)(*turns, model=model)
        self.grant = shared_gateway().grant(
            model=self.script.model,
            prices=prices and Prices(**prices),
            cost_limit=cost_limit,
            max_output_tokens=max_output_tokens,
            ledger=ledger,
            step=1,
        )

    @property
    def costs(self):
        return [spend.cost_usd for spend in read_spend(self.ledger)]

    def after_a_reply(self):
        self.script.inject(REPLY[self.api]("Hi"))
        assert self.call().status == 200
        return self

    def send(self, route="", headers=None, **fields):
        body = {"model": self.script.model.partition("/")[2], "stream": True, **HELLO[self.api], **fields}
        token = self.grant.token
        key = {"x-api-key": token} if self.api == "messages" else {"Authorization": f"Bearer {token}"}
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(self.grant.socket)
        connection.request("POST", f"/v1/{self.api}{route}", json.dumps(body), key | (headers or {}))
        return connection

    def call(self, route="", headers=None, **fields):
        with closing(self.send(route, headers, **fields)) as connection:
            reply = connection.getresponse()
            return Answer(reply.status, reply.read().decode())


@pytest.fixture
def caller(tmp_path):
    return lambda *arguments, **options: Caller(tmp_path / "spend.jsonl", *arguments, **options)


@either_api
def test_a_reply_is_forwarded_and_metered_streamed_or_not(caller, api):
    program = caller(api, REPLY[api]("Hi there", calls=[("run", {"command": "ls"})]))

    streamed, whole = program.call(), program.call(stream=False)

    assert "Hi there" in streamed.text
    assert f"event: {FINAL_EVENT[api]}" in streamed.text
    assert json.loads(whole.text)["usage"]["output_tokens"] == 100
    assert program.costs == pytest.approx([COST_PER_REPLY] * 2)
    report = program.grant.close()
    assert (report.turns, report.ending) == (2, None)


def test_the_provider_gets_the_real_key_and_only_safe_headers(caller):
    program = caller("messages", message("Hi"))

    program.call("?beta=true", {"anthropic-version": "2023-06-01", "anthropic-beta": "b", "OpenAI-Project": "other"})

    (headers,) = program.script.headers
    assert (headers["x-api-key"], headers["anthropic-version"], headers["anthropic-beta"]) == (KEY, "2023-06-01", "b")
    assert "openai-project" not in headers
    assert program.grant.token not in str(headers)


@pytest.mark.parametrize(
    ("api", "usage", "model", "prices", "source", "dollars_per_million"),
    [
        ("messages", ANTHROPIC_CACHED, None, PRICES, "agent_prices", 200 + 300 + 200 * 2.5 + 100 * 4 + 1000),
        ("responses", OPENAI_CACHED, None, PRICES, "agent_prices", 800 + 300 + 1000),
        ("messages", ANTHROPIC_CACHED, "anthropic/claude-opus-4-6", None, "model_registry", 500 + 300 + 2250 + 2500),
        ("responses", OPENAI_CACHED, "openai/gpt-5.4", None, "model_registry", 1000 + 150 + 1500),
        ("messages", ANTHROPIC_CACHED | {"cost": 0.5}, "openrouter/a/stated", PRICES, "provider_reported", 500_000),
        ("responses", OPENAI_CACHED | {"cost": 0}, "openrouter/a/free", None, "provider_reported", 0),
    ],
)
def test_cache_reads_and_writes_are_priced(caller, api, usage, model, prices, source, dollars_per_million):
    program = caller(api, REPLY[api]("Hi", usage=usage), model=model, prices=prices)

    program.call()

    (spend,) = read_spend(program.ledger)
    assert (spend.input_tokens, spend.cached_tokens, spend.output_tokens) == (1000, 600, 100)
    assert (spend.cost_usd, spend.cost_source.name) == (pytest.approx(dollars_per_million / 1e6), source)


@either_api
def test_a_reply_without_usage_is_not_free(caller, api):
    program = caller(api, REPLY[api]("Hi", usage=None))

    program.call()
    program.call()

    assert program.costs == [None]
    assert program.grant.ending().reason == "accounting"


def said(*content):
    return [{"role": "user", "content": list(content)}]


LINKED_IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
REFUSED = {
    "messages": [
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]},
        {"mcp_servers": [{"type": "url", "url": URL}]},
        {"container": "stored"},
        {"plugins": [{"id": "web"}]},
        {"fallbacks": [{"model": "another"}]},
        {"speed": "fast"},
        {"inference_geo": "us"},
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        {"messages": said(LINKED_IMAGE)},
        {"messages": said({"type": "tool_result", "content": [LINKED_IMAGE]})},
        {"messages": said({"type": "document", "source": {"type": "content", "content": [LINKED_IMAGE]}})},
        {"messages": said({"type": "document", "source": {"type": "file", "file_id": "f"}})},
        {"messages": [7]},
    ],
    "responses": [
        {"models": ["another"]},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "mcp", "server_url": URL}]},
        {"tools": [{"type": "namespace", "tools": [{"type": "code_interpreter"}]}]},
        {"tool_choice": {"type": "web_search_preview"}},
        {"background": True},
        {"service_tier": "priority"},
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"prompt": {"id": "stored"}},
        {"input": [{"id": "msg_1"}]},
        {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]},
        {"input": said({"type": "input_image", "image_url": URL})},
        {"input": [{"type": "function_call_output", "output": [{"type": "input_file", "file_url": URL}]}]},
    ],
}
INLINE_IMAGE = {
    "messages": {"messages": said({"type": "image", "source": {"type": "base64", "data": "AA=="}})},
    "responses": {"input": said({"type": "input_image", "image_url": "data:image/png;base64,AA=="})},
}


@either_api
def test_nothing_makes_the_provider_fetch_run_or_recall(caller, api):
    program = caller(api, REPLY[api]("Hi"))
    name = program.script.model.partition("/")[2]

    for fields in REFUSED[api]:
        assert program.call(**fields).status == 400, fields
        assert program.grant.ending().reason == "invalid_request", fields
    assert program.script.requests == []

    assert program.call(**INLINE_IMAGE[api], model=f"{name}:online", not_yet_known=True).status == 200
    assert program.grant.ending() is None
    assert [(request["model"], "not_yet_known" in request) for request in program.script.requests] == [(name, False)]
    assert program.grant.close().notes["asked_for_model"] == f"{name}:online"


def test_the_output_cap_holds_and_leaves_a_valid_thinking_budget(caller):
    anthropic = caller("messages", message("Hi"), max_output_tokens=2000)
    openai = caller("responses", response("Hi"), max_output_tokens=2000)

    anthropic.call(thinking={"type": "enabled", "budget_tokens": 31999})
    openai.call(store=True)

    first, second = anthropic.script.requests + openai.script.requests
    assert (first["max_tokens"], first["thinking"]["budget_tokens"]) == (2000, 1999)
    assert (second["max_output_tokens"], second["store"]) == (2000, False)


@either_api
def test_a_spent_limit_and_a_revoked_token_stop_the_program(caller, api):
    program = caller(api, REPLY[api]("Hi"), cost_limit=COST_PER_REPLY / 2)

    assert program.call().status == 200
    spent = program.call()
    report = program.grant.close()
    revoked = program.call()

    assert (spent.status, revoked.status) == (400, 400)
    assert "cost limit" in json.loads(spent.text)["error"]["message"]
    assert "revoked" in revoked.text
    assert (report.ending.reason, report.turns, len(program.script.requests)) == ("cost_limit", 1, 1)


def test_counting_tokens_is_free_and_ends_with_the_grant(caller):
    program = caller("messages", message("Hi"))

    assert json.loads(program.call("/count_tokens").text)["input_tokens"] == COUNTED_TOKENS
    assert program.grant.close().turns == 0
    assert program.call("/count_tokens").status == 400
    assert program.costs == []


@either_api
def test_rate_limits_and_server_errors_are_retried_unseen(caller, api):
    program = caller(api, REPLY[api]("Hi"))
    program.script.inject(failure(429, retry_after=0.2), failure(529), failure(500))

    assert FINAL_EVENT[api] in program.call().text
    assert program.costs == pytest.approx([COST_PER_REPLY])
    assert program.grant.waited() >= 0.2


@either_api
def test_a_provider_that_stays_down_is_not_asked_again(caller, api):
    program = caller(api, failure(503, f"No luck for {KEY}"))

    answers = [program.call(), program.call()]

    ending = program.grant.close().ending
    assert (ending.reason, len(program.script.requests)) == ("provider", 10)
    assert "No luck" in ending.message
    assert KEY not in f"{answers}{ending}"


@pytest.mark.parametrize(
    ("api", "turn"),
    [
        ("messages", failure(400, "prompt is too long: 300000 tokens > 200000 maximum")),
        ("responses", broken(response("Hi"), "context_length_exceeded", "Too much.")),
    ],
)
def test_context_overflow_is_told_apart(caller, api, turn):
    program = caller(api, turn).after_a_reply()

    program.call()

    assert (program.grant.ending().reason, program.costs) == ("context_overflow", [COST_PER_REPLY])


@either_api
def test_a_reply_of_another_api_is_the_providers_fault(caller, api):
    program = caller(api, reply("Hi"))

    assert program.call(stream=False).status == 400
    assert (program.grant.ending().outcome, program.costs) == ("agent_error", [COST_PER_REPLY])


def test_a_rejected_key_is_fatal(caller):
    program = caller("messages", failure(401, "invalid x-api-key"))

    program.call()

    assert "invalid x-api-key" in program.grant.close().fatal


@pytest.mark.parametrize(("damage", "unknown_calls"), [(lambda stream: cut(stream, 3), 1), (broken, 0)])
def test_a_broken_stream_is_billed_for_what_it_stated_and_retried(caller, damage, unknown_calls):
    program = caller("messages", message("Whole"))
    program.script.inject(damage(message("Lost")))

    text = program.call().text

    assert ("Whole" in text, "Lost" in text, text.count("event: message_start")) == (True, False, 1)
    usage = usage_of(read_spend(program.ledger))
    assert usage.known_cost == pytest.approx((1000 * 2 + 1 * 10) / 1e6 + COST_PER_REPLY)
    assert usage.calls_of_unknown_cost == unknown_calls
    assert [spend.turns for spend in read_spend(program.ledger)] == [0, 1]


@pytest.mark.parametrize(("api", "stream"), [("responses", True), ("responses", False), ("messages", False)])
def test_a_cut_off_reply_that_stated_nothing_has_an_unknown_cost(caller, api, stream):
    program = caller(api, REPLY[api]("Whole"))
    program.script.inject(cut(REPLY[api]("Lost")))

    assert "Whole" in program.call(stream=stream).text
    assert (program.costs, program.grant.ending()) == ([None, COST_PER_REPLY], None)


def test_waiting_clients_are_pinged_and_billed_even_if_they_hang_up(tmp_path):
    held = stalled(message("Hi"))
    failing = stalled(broken(response("Hi"), "context_length_exceeded"), after=1)
    patient, impatient = (Caller(tmp_path / name, "messages", held) for name in "ab")
    unlucky = Caller(tmp_path / "c", "responses", failing).after_a_reply()
    connections = [program.send() for program in (patient, impatient, unlucky)]
    replies = [connection.getresponse() for connection in connections]

    assert [reply.readline() for reply in replies] == [b"event: ping\n", b"event: ping\n", b": ping\n"]
    replies[1].close()
    connections[1].close()
    held.release.set()
    failing.release.set()

    assert b"message_stop" in replies[0].read()
    assert patient.costs == pytest.approx([COST_PER_REPLY])
    last_event = json.loads(replies[2].read().rpartition(b"data: ")[2])
    assert last_event["response"]["error"]["code"] == "context_length_exceeded"
    wait_until(lambda: any(impatient.costs))
    assert impatient.costs == pytest.approx([COST_PER_REPLY])
    for connection in connections:
        connection.close()
