"""The makers' own clients, with default arguments, against providers of each other's API."""

import base64
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from pytest_lemans.agents.installed import GatewayPort
from pytest_lemans.bench.task import Prices
from pytest_lemans.results.ledger import read_spend
from tests.support.provider import (
    COST_PER_REPLY,
    PRICES,
    Held,
    Reply,
    bash,
    failure,
    reply,
    shared_gateway,
    shared_provider,
    wait_until,
)
from tests.support.streams import message, messages_script, response, responses_script

# Bytes whose two base64 alphabets differ.
PICTURE = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe"
ENCODED = base64.b64encode(PICTURE).decode()
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
HELLO = [{"role": "user", "content": "Hello"}]


class Verdict(BaseModel):
    approved: bool


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Points the clients' variables at a grant for the model."""
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:

        def listen(serve):
            def accept():
                with suppress(OSError):
                    while True:
                        serve(listener.accept()[0])

            threading.Thread(target=accept, daemon=True).start()
            return listener.getsockname()[1]

        def connect(model, cost_limit=None, **limits):
            ledger = tmp_path / "spend.jsonl"
            grant = shared_gateway().grant(
                model=model,
                prices=Prices(**PRICES),
                cost_limit=cost_limit,
                max_output_tokens=0,
                ledger=ledger,
                step=1,
                **limits,
            )
            url = f"http://127.0.0.1:{GatewayPort(SimpleNamespace(listen=listen), grant.socket).number}"
            variables = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "GOOGLE_GEMINI_BASE_URL": url}
            variables |= {f"{name}_API_KEY": grant.token for name in ("OPENAI", "ANTHROPIC", "GOOGLE")}
            for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
                monkeypatch.setenv(name, value)
            grant.costs = lambda: [spend.cost_usd for spend in read_spend(ledger)]
            return grant

        yield connect
        listener.shutdown(socket.SHUT_RDWR)


# Imported late, since each takes a second.


def openai():
    import openai

    return openai.OpenAI()


def anthropic():
    import anthropic

    return anthropic.Anthropic()


def google():
    from google import genai

    return genai.Client()


# Each client shows a picture, runs the tool that the model calls, and returns that call and the last reply's text.


def by_chat(streamed):
    def ask(messages):
        request = {"model": "gpt-other", "messages": messages, "max_completion_tokens": 4000, "temperature": 0}
        request["tools"] = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
        if not streamed:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0].message

    client = openai()
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Look."}, picture]}]
    (call,) = (first := ask(messages)).tool_calls
    messages += [first.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "three files"}]
    return json.loads(call.function.arguments), ask(messages).content


def by_responses(streamed):
    def ask(**request):
        request |= {"model": "gpt-other", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
        if not streamed:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            return stream.get_final_response()

    client = openai()
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{ENCODED}"}
    first = ask(input=[{"role": "user", "content": [{"type": "input_text", "text": "Look."}, picture]}])
    (call,) = [item for item in first.output if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "three files"}
    return json.loads(call.arguments), ask(input=[result], previous_response_id=first.id).output_text


def by_messages(streamed):
    def ask(messages):
        request = {"model": "claude-other", "max_tokens": 4000, "messages": messages}
        request["tools"] = [{"name": "bash", "input_schema": SCHEMA}]
        if not streamed:
            return client.messages.create(**request).content
        with client.messages.stream(**request) as stream:
            return stream.get_final_message().content

    client = anthropic()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Look."}, picture]}]
    call = (first := ask(messages))[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "three files"}
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": [result]}]
    return call.input, ask(messages)[-1].text


def by_gemini(streamed):
    from google.genai.types import Part

    def bash(command: str) -> str:
        """Runs a command."""
        calls.append({"command": command})
        return "three files"

    calls, client = [], google()
    chat = client.chats.create(model="gemini-other", config={"tools": [bash]})
    said = ["Look.", Part.from_bytes(data=PICTURE, mime_type="image/png")]
    last = list(chat.send_message_stream(said))[-1] if streamed else chat.send_message(said)
    return calls[0], last.text


def gemini(*parts):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100}
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": "STOP"}
    return Reply({"candidates": [candidate], "usageMetadata": usage})


def chat_provider():
    script = shared_provider().script(bash("ls", reasoning_content="c2ln"), reply("Three."))
    script.answer_at = lambda path, _, request: script.answer(request) if "chat" in path else failure(404)
    return script


def anthropic_provider():
    return messages_script(message(thinking="Hm.", calls=[("bash", {"command": "ls"})]), message("Three."))


def gemini_provider():
    call = gemini({"functionCall": {"name": "bash", "args": {"command": "ls"}}, "thoughtSignature": "c2ln"})
    turn = lambda request: call if len(request["contents"]) == 1 else gemini({"text": "Three."})  # noqa: E731
    return shared_provider().script(turn, model="gemini/gemini-2.5-pro")


@pytest.mark.parametrize("provider", [chat_provider, anthropic_provider, gemini_provider])
@pytest.mark.parametrize("converse", [by_chat, by_responses, by_messages, by_gemini])
def test_every_client_drives_every_provider_streamed_and_not(connect, converse, provider):
    script = provider()
    grant = connect(script.model)

    assert converse(streamed=False) == converse(streamed=True) == ({"command": "ls"}, "Three.")

    assert grant.costs() == pytest.approx([COST_PER_REPLY] * 4)
    for request in map(json.dumps, script.requests[1::2]):
        # The picture, the tool's result and the provider's own signature.
        assert [text in request for text in (ENCODED, "three files", "c2ln", "-other")] == [True, True, True, False]
    assert grant.close().notes["asked_for_model"].endswith("-other")


def test_an_earlier_response_is_recalled_by_the_gateway_and_never_by_the_provider(connect):
    script = responses_script(response(calls=[("bash", {"command": "ls"})]), response("Three."))
    connect(script.model)

    assert by_responses(streamed=False) == ({"command": "ls"}, "Three.")

    last = script.requests[-1]
    assert [item.get("type") for item in last["input"]] == [None, "function_call", "function_call_output"]
    assert (last["store"], "previous_response_id" in last) == (False, False)


def test_structured_output(connect):
    script = chat_provider().inject(*[reply('{"approved": true}')] * 4)
    connect(script.model)
    gemini_client = google()
    config = {"response_mime_type": "application/json", "response_schema": Verdict}

    verdicts = [
        openai().chat.completions.parse(model="m", messages=HELLO, response_format=Verdict).choices[0].message.parsed,
        openai().responses.parse(model="m", input="Hello", text_format=Verdict).output_parsed,
        anthropic().messages.parse(model="m", max_tokens=99, messages=HELLO, output_format=Verdict).parsed_output,
        gemini_client.models.generate_content(model="m", contents="Hello", config=config).parsed,
    ]

    assert verdicts == [Verdict(approved=True)] * 4
    for request in script.requests:
        assert request["response_format"]["json_schema"]["schema"]["properties"]["approved"]["type"] == "boolean"


def test_listing_models_and_counting_tokens_are_free(connect):
    script = chat_provider()
    grant, name, gemini_client = connect(script.model), script.model.partition("/")[2], google()

    assert [model.id for client in (openai(), anthropic()) for model in client.models.list()] == [name, name]
    assert [model.name for model in gemini_client.models.list()] == [f"models/{name}"]
    assert openai().models.retrieve("any").id == name
    assert anthropic().messages.count_tokens(model="m", messages=HELLO).input_tokens > 0
    assert gemini_client.models.count_tokens(model="m", contents="Hello").total_tokens > 0
    assert (script.requests, grant.costs(), grant.ending()) == ([], [], None)


def test_settings_that_the_trials_model_rejects_are_left_out_and_noted(connect):
    script = messages_script(message("Hi"), model="anthropic/claude-sonnet-4-5#high")
    grant = connect(script.model)
    settings = {"temperature": 0, "seed": 1, "reasoning_effort": "low", "max_tokens": 10**6}

    openai().chat.completions.create(model="claude-sonnet-4-5", messages=HELLO, extra_body={"min_p": 1}, **settings)
    anthropic().messages.create(model="claude-sonnet-4-5", messages=HELLO, max_tokens=8000)

    first, second = script.requests
    assert first["thinking"] == second["thinking"] == {"type": "enabled", "budget_tokens": 4096}
    assert (first["max_tokens"], "temperature" in first) == (64000, False)
    assert grant.close().notes == {"ignored_fields": "min_p, reasoning_effort, temperature, seed"}


@pytest.mark.parametrize(
    "config",
    [
        {"tools": [{"google_search": {}}]},
        {"tools": [{"url_context": {}}]},
        {"cached_content": "cachedContents/stored"},
        {"response_modalities": ["IMAGE"]},
    ],
)
def test_gemini_gets_nothing_that_would_reach_the_web_or_spend_unmetered(connect, config):
    script = gemini_provider()
    grant, client = connect(script.model), google()
    linked = {"parts": [{"file_data": {"file_uri": "http://127.0.0.1/never-fetched", "mime_type": "image/png"}}]}

    for request in ({"contents": "Hello", "config": config}, {"contents": linked}):
        with pytest.raises(Exception, match="the gateway does not accept"):
            client.models.generate_content(model="m", **request)

    assert (script.requests, grant.ending().reason, grant.ending().final) == ([], "invalid_request", False)


def test_a_tool_call_that_an_api_cannot_hold_is_the_models_fault_and_is_billed(connect):
    script = shared_provider().script(reply(calls=[("bash", "[not JSON")]))
    grant = connect(script.model)

    with pytest.raises(Exception, match="could not read the model's reply"):
        by_messages(streamed=False)

    assert (grant.ending().outcome, grant.costs()) == ("completed", [COST_PER_REPLY] * 3)


def test_an_overflow_comes_in_the_words_that_each_client_looks_for(connect):
    connect(shared_provider().script(failure(400, "The input token count is too high.")).model)
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]

    with pytest.raises(Exception, match="prompt is too long"):
        anthropic().messages.create(model="m", max_tokens=9, messages=messages)
    with pytest.raises(Exception, match="maximum context length") as caught:
        openai().chat.completions.create(model="m", messages=messages)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("limits", "at_once", "answered", "ending"),
    [
        ({"cost_limit": 1}, 5, 5, None),
        ({"step_limit": 3}, 3, 3, "step_limit_reached"),
        ({"cost_limit": 1.5 * COST_PER_REPLY}, 2, 2, "cost_ceiling_reached"),
    ],
)
def test_calls_overlap_as_far_as_the_limits_allow(connect, limits, at_once, answered, ending):
    held = Held(reply("Hi"))
    script = shared_provider().script(held)
    grant, client = connect(script.model, **limits), openai()
    request = {"model": "m", "messages": [{"role": "user", "content": "word " * 400}], "max_tokens": 100}

    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(client.chat.completions.create, **request) for _ in range(5)]
        wait_until(lambda: len(script.requests) == at_once, 30)
        held.release.set()

    assert [call.exception() for call in calls].count(None) == len(script.requests) == answered
    assert grant.costs() == pytest.approx([COST_PER_REPLY] * answered)
    assert (grant.ending() and (grant.ending().outcome, grant.ending().final)) == (ending and (ending, True))


def test_a_budget_for_thinking_reaches_another_provider_as_an_effort(connect):
    scripted = shared_provider().script(reply("Hi."), model="openai/o4-mini")
    connect(scripted.model)

    for budget in (1024, 2048, 4096):
        thinking = {"type": "enabled", "budget_tokens": budget}
        anthropic().messages.create(model="claude-other", max_tokens=5000, messages=HELLO, thinking=thinking)

    assert [request["reasoning_effort"] for request in scripted.requests] == ["low", "medium", "high"]
