"""A call that goes straight to its provider is the call that litellm would make, and has the same outcome."""

import asyncio
import copy
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

import pytest

from miniswen.history import read_turn
from miniswen.prompts import BASH_TOOL
from miniswen.provider import direct
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import ProviderError
from miniswen.provider.pricing import Prices
from tests.support.provider import PRICES, USAGE, Reply, bash, cut_off, failure, reply, shared_provider

CALL = {"id": "call.1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Größe? 😀"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hm."},
    {"role": "tool", "content": "", "tool_call_id": "call.1"},
    {"role": "assistant", "content": "So.", "tool_calls": [CALL], "reasoning_details": [{"type": "x", "id": None}]},
    {"role": "tool", "content": "a", "tool_call_id": "call.1"},
]
REQUEST = {"messages": MESSAGES, "tools": [BASH_TOOL], "prompt_cache_key": "conversation"}
OWN, ROUTED = "openai/own-model", "openrouter/lab/own-model"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in set(os.environ) - {"PATH", "HOME"}:
        if not name.startswith(("PYTEST", "LITELLM")):
            monkeypatch.delenv(name)
    for name, value in shared_provider().environment.items():
        monkeypatch.setenv(name, value)


@dataclass
class Recorded:
    """Stands in for a script, to see the path and the headers too."""

    answer: object
    path: str = ""
    sent: dict | None = None
    is_direct: bool = False

    def answer_at(self, path, headers, request):
        self.path, self.sent, self.is_direct = path, request, headers["User-Agent"].startswith("miniswen")
        return self.answer


@dataclass
class Raw:
    content: bytes
    status: int = 200

    def send(self, handler, request):
        if self.status:
            handler.send_response(self.status)
            handler.send_header("Content-Type", "application/json")
            handler.send_header("Content-Length", str(len(self.content)))
            handler.end_headers()
        handler.wfile.write(self.content)


async def outcome(model, request, answer, cap):
    """Whether it went straight there, and all that matters of the call."""
    recorded = shared_provider().scripts[model.partition("/")[2].partition("#")[0]] = Recorded(answer)
    given = copy.deepcopy(request)
    try:
        endpoint = Endpoint(model, Prices(**PRICES), cap)
        got = await endpoint.complete(given)
    except ProviderError as error:
        result = (error.kind, error.spend, error.retry_after)
    else:
        turn = read_turn(got)
        del turn.message["timestamp"]
        said = [(choice["finish_reason"], choice["message"].get("content")) for choice in got.completion["choices"]]
        result = (got.spend, turn, said, endpoint.output_cap, endpoint.dearest(request, 1000))
    assert given == request
    return recorded.is_direct, (recorded.path, recorded.sent, result)


def compare(monkeypatch, cases):
    """Gives, for each case, whether it went straight to the provider."""

    async def run():
        return [await outcome(*case) for case in cases]

    ours = asyncio.run(run())
    with monkeypatch.context() as patch:
        patch.setattr(direct.Route, "to", lambda name: None)
        theirs = asyncio.run(run())
    assert not any(is_direct for is_direct, _ in theirs)
    assert [(case, a, b) for case, (_, a), (_, b) in zip(cases, ours, theirs, strict=True) if a != b] == []
    return [is_direct for is_direct, _ in ours]


def test_models(monkeypatch):
    monkeypatch.setenv("LEMANS_PROVIDER_ORDER", "one,two")
    straight = [OWN, ROUTED, "openai/Qwen/Qwen3-Coder", "openai/openai/gpt-oss-120b"]
    straight += ["openai/gpt-4o", "openai/gpt-4.1-2025-04-14", "openrouter/anthropic/claude-sonnet-4.5"]
    straight += ["openrouter/openai/gpt-5", "openrouter/z-ai/glm-5:free", "openrouter/deepseek/deepseek-v4-pro#high"]
    others = ["openai/gpt-5", "openai/o3#low", "openai/gpt-5.5#high", "openai/gpt-3.5-turbo-instruct"]
    others += [
        "openai/codex-mini-latest",
        "openai/gpt-terra-latest",
        "openai/claude-opus-4-5",
        "openrouter/deepseek/deepseek-v4-pro#max",
    ]
    answer = bash("ls")
    for cap in (0, 10**6):
        went = compare(monkeypatch, [(model, REQUEST, answer, cap) for model in straight + others])
        assert went == [True] * len(straight) + [False] * len(others)


def test_requests(monkeypatch):
    def tool(**schema):
        return {"tools": [{"type": "function", "function": {"name": "t", "parameters": schema}}]}

    def after(**message):
        return {"messages": [*MESSAGES, message]}

    straight = [{}, {"max_tokens": 7}, tool(type="object", properties={}), tool(), after(role="user", content="")]
    others = [
        {"temperature": 0.5},
        tool(type="object", properties={"a": {"type": "string", "pattern": r"\p{L}"}}),
        after(role="assistant", content=None, reasoning_content="Only thought."),
        after(role="user", content=[{"type": "text", "text": "A part."}]),
        after(role="developer", content="An order."),
    ]
    answer = bash("ls")
    for model in (OWN, ROUTED, "openrouter/anthropic/claude-sonnet-4.5"):
        went = compare(monkeypatch, [(model, {"messages": MESSAGES} | each, answer, 0) for each in straight + others])
        assert went == [True] * len(straight) + [False] * len(others)


def changed(answer, choice=(), **fields):
    return Reply(answer.body | {"choices": [answer.body["choices"][0] | dict(choice)]} | fields)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_replies_and_failures(monkeypatch):
    parallel = {"tool_uses": [{"recipient_name": "functions.bash", "parameters": {"command": "ls"}}]}
    usages = [
        {"prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 100, "audio_tokens": None}},
        {"completion_tokens_details": {"reasoning_tokens": 60}, "prompt_tokens_details": None},
        {"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
        *({"cost": cost} for cost in (0, 0.25, "0.25", -1, float("inf"))),
        *({name: 300} for name in ("prompt_cache_hit_tokens", "cache_read_input_tokens", "reasoning_tokens")),
        {"total_tokens": 5000},
        {"total_tokens": None},
    ]
    endings = ("stop", "length", "content_filter", "error", "abort", "eos", "MALFORMED_FUNCTION_CALL", "new", None)
    late = {"code": 502, "message": "Upstream fell over."}
    answers = [
        *(bash("ls", usage=USAGE | usage) for usage in usages),
        *(changed(said, {"finish_reason": end}) for end in endings for said in (bash("ls"), reply("Hi."))),
        bash("ls", usage=None),
        bash("ls", "pwd", text=None, refusal=None, annotations=[], function_call=None, reasoning=None),
        bash("ls", reasoning="Hm.", reasoning_details=[{"type": "reasoning.encrypted", "data": "x", "id": None}]),
        bash("ls", reasoning="Hm.", reasoning_content=None),
        bash("ls", reasoning="Hm.", reasoning_content="Ah."),
        bash("ls", text="<think>Hm.</think>So."),
        bash("ls", text="Half \ud83d"),
        bash("ls", thinking_blocks=[{"type": "thinking", "thinking": "Hm.", "signature": "s"}]),
        reply(None, refusal="No."),
        reply("", tool_calls=[]),
        reply([{"type": "text", "text": "A part."}]),
        *(reply(calls=[("bash", arguments)]) for arguments in ("{", "", None, {"command": "ls"})),
        reply(calls=[("multi_tool_use.parallel", json.dumps(parallel))]),
        reply(tool_calls=[CALL | {"index": 0}]),
        reply(tool_calls=[CALL | {"extra_content": {"google": {"thought_signature": "s"}}}]),
        changed(bash("ls"), {"native_finish_reason": "tool_use", "logprobs": None}, provider="Up", service_tier="flex"),
        changed(reply("Hi."), {"native_finish_reason": "MALFORMED_FUNCTION_CALL"}),
        changed(reply("Hi."), {"finish_reason": "error", "error": late}),
        changed(reply("Hi."), {"error": late}),
        changed(reply("Hi."), {"message": None}),
        changed(bash("ls"), error=late),
        changed(bash("ls"), error={"message": ""}),
        changed(bash("ls"), choices=[]),
        changed(bash("ls"), choices=None),
        Reply({"error": late}),
        Reply({"error": {"code": 402, "message": "Insufficient credits."}}),
        Reply({"error": "Something."}),
        Reply({}),
        *(failure(status, retry_after=3) for status in (400, 401, 402, 403, 404, 408, 413, 422, 429, 500, 504)),
        failure(400, "This model's maximum context length is 8192 tokens."),
        failure(400, "Refused.", code="content_policy_violation"),
        failure(429, "Pay up.", code="insufficient_quota"),
        cut_off(),
        *(Raw(content) for content in (b"", b"<html>", b'{"choices": [', b"[]", b"{}", b"null")),
        Raw(b"<html>Bad gateway", 502),
        Raw(b"", 0),
        Raw(b"Not HTTP\r\n\r\n", 0),
    ]
    assert all(compare(monkeypatch, [(model, REQUEST, answer, 0) for model in (OWN, ROUTED) for answer in answers]))


def test_a_server_that_is_down_bills_nothing(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        compare(monkeypatch, [(OWN, REQUEST, None, 0)])
        assert asyncio.run(outcome(OWN, REQUEST, None, 0))[1][2] == ("passing", None, None)


def test_a_redirect_is_followed():
    moved = Reply({}, 307, {"Location": "/v2/chat/completions"})
    script = shared_provider().script(bash("ls")).inject(moved, moved)
    assert asyncio.run(Endpoint(script.model, Prices(**PRICES)).complete(REQUEST)).spend.cost_usd


@pytest.mark.parametrize("name", ["OPENAI_ORGANIZATION", "SSL_VERIFY", "USE_LITELLM_PROXY", "HTTP_PROXY", "ALL_PROXY"])
def test_a_setting_of_litellm_or_a_proxy_leaves_the_call_to_litellm(monkeypatch, name):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.delenv("no_proxy")
    assert direct.Route.to(OWN)
    monkeypatch.setenv(name, "set")
    assert not direct.Route.to(OWN)


def test_a_plain_call_needs_no_litellm():
    program = (
        "import sys, pytest_lemans.gateway.server\n"
        "from miniswen.provider.endpoint import LitellmModel, Prices\n"
        f"LitellmModel(sys.argv[1], Prices(1, 1), 100).complete({MESSAGES!r}, {[BASH_TOOL]!r}, 'conversation')\n"
        "assert 'litellm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, shared_provider().script(bash("ls")).model], check=True)
