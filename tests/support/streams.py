"""Scripted replies in the Anthropic Messages and OpenAI Responses formats, served by the shared provider.

    script = messages_script(message("Writing.", calls=[("Bash", {"command": "touch done"})]), message("Done."))
    script = responses_script(response(calls=[("exec_command", {"cmd": "touch done"})]), response("Done."))
    script.inject(failure(429), cut(message("Lost.")))  # `failure` and `Held` are in tests.support.provider.

A reply is streamed when the request asks for that. With the default usage it costs COST_PER_REPLY at PRICES.
"""

import itertools
import json
import threading
from dataclasses import dataclass, field, replace

from tests.support.provider import Reply, Script, shared_provider

MESSAGES_USAGE = {"input_tokens": 1000, "output_tokens": 100}
RESPONSES_USAGE = {"input_tokens": 1000, "output_tokens": 100}
COUNTED_TOKENS = 42

_serial = itertools.count(1)


@dataclass(frozen=True)
class Stream:
    body: dict
    events: list
    sent: int | None = None
    """How many of the events are sent before the connection is closed, or stalls."""
    stalls: bool = False
    arrived: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)

    def send(self, handler, request):
        streaming = request.get("stream")
        if streaming:
            parts = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in self.events]
            first, rest = "".join(parts[: self.sent]), "".join(parts[self.sent :])
        else:
            text = json.dumps(self.body)
            first, rest = (text, "") if self.sent is None else (text[:20], text[20:])
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream" if streaming else "application/json")
        handler.send_header("Connection", "close")
        handler.end_headers()
        handler.wfile.write(first.replace(_MODEL, request["model"]).encode())
        self.arrived.set()
        if self.stalls:
            self.release.wait(120)
            handler.wfile.write(rest.replace(_MODEL, request["model"]).encode())


_MODEL = "<the requested model>"


def message(text=None, *, calls=(), thinking=None, usage=MESSAGES_USAGE, cost=None, stop_reason=None):
    """An Anthropic message. `calls` are (tool, input) pairs, and `usage=None` leaves the usage out.

    As at Anthropic, `input_tokens` does not include `cache_read_input_tokens` or `cache_creation_input_tokens`.
    """
    blocks = []
    if thinking:
        deltas = [{"type": "thinking_delta", "thinking": thinking}, {"type": "signature_delta", "signature": "c2ln"}]
        blocks.append(({"type": "thinking", "thinking": thinking, "signature": "c2ln"}, {"thinking": ""}, deltas))
    if text:
        blocks.append(({"type": "text", "text": text}, {"text": ""}, [{"type": "text_delta", "text": text}]))
    for name, arguments in calls:
        block = {"type": "tool_use", "id": f"toolu_{next(_serial)}", "name": name, "input": arguments}
        blocks.append((block, {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]))

    head = {"id": f"msg_{next(_serial)}", "type": "message", "role": "assistant", "model": _MODEL}
    stop = {"stop_reason": stop_reason or ("tool_use" if calls else "end_turn"), "stop_sequence": None}
    stated = {} if cost is None else {"cost": cost}
    whole = opening = closing = {}
    if usage is not None:
        whole = {"usage": usage | stated}
        opening = {"usage": usage | {"output_tokens": 1}}
        closing = {"usage": {"output_tokens": usage["output_tokens"]} | stated}
    events = [{"type": "message_start", "message": {**head, "content": [], "stop_reason": None, **opening}}]
    for index, (block, empty, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, **closing}, {"type": "message_stop"}]
    return Stream({**head, "content": [block for block, *_ in blocks], **stop, **whole}, events)


def response(text=None, *, calls=(), items=(), reasoning=None, usage=RESPONSES_USAGE, cost=None):
    """An OpenAI response. `calls` are (function, arguments) pairs, and `items` any further output items.

    As at OpenAI, `input_tokens` includes `input_tokens_details.cached_tokens`.
    """
    output = []
    if reasoning:
        summary = [{"type": "summary_text", "text": reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{next(_serial)}", "summary": summary, "encrypted_content": "e"})
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": f"msg_{next(_serial)}", "role": "assistant", "content": content})
    for name, arguments in calls:
        ids = {"id": f"fc_{next(_serial)}", "call_id": f"call_{next(_serial)}"}
        output.append({"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)})
    output += items

    head = {"id": f"resp_{next(_serial)}", "object": "response", "model": _MODEL}
    body = {**head, "status": "completed", "output": output}
    if usage is not None:
        total = usage["input_tokens"] + usage["output_tokens"]
        body["usage"] = {"total_tokens": total, **usage, **({} if cost is None else {"cost": cost})}
    events = [{"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}]
    for index, item in enumerate(output):
        for stage in ("added", "done"):
            events.append({"type": f"response.output_item.{stage}", "output_index": index, "item": item})
    return Stream(body, [*events, {"type": "response.completed", "response": body}])


def cut(stream, after=2):
    """The first events, then a closed connection."""
    return replace(stream, sent=after)


def stalled(stream, after=2):
    """The first events, which set `arrived`; the others follow once `release` is set."""
    return replace(stream, sent=after, stalls=True, arrived=threading.Event(), release=threading.Event())


def broken(stream, kind="overloaded_error", text="Overloaded"):
    """A stream that begins, then reports an error as its API does."""
    first = stream.events[0]
    if first["type"] == "message_start":
        last = {"type": "error", "error": {"type": kind, "message": text}}
    else:
        error = {"code": kind, "message": text}
        last = {"type": "response.failed", "response": {**first["response"], "status": "failed", "error": error}}
    return replace(stream, events=[first, last])


class StreamScript(Script):
    """`requests` holds the bodies of the model calls, and `headers` their headers, with lower-case names."""

    def __init__(self, model, turns):
        super().__init__(model, turns)
        self.headers = []

    def answer_at(self, path, headers, request):
        if "count_tokens" in path:
            return Reply({"input_tokens": COUNTED_TOKENS})
        with self._lock:
            self.requests.append(request)
            self.headers.append({name.lower(): value for name, value in headers.items()})
            turn = min(_replies_in(request), len(self._turns) - 1)
            answer = self._injected.pop(0) if self._injected else self._turns[turn]
        return answer(request) if callable(answer) else answer


def messages_script(*turns, model=None):
    """Like `Provider.script`: every conversation gets `turns` from the start, and the last one again and again."""
    return _register(model or f"anthropic/streamed-{next(_serial)}", turns)


def responses_script(*turns, model=None):
    return _register(model or f"openai/streamed-{next(_serial)}", turns)


def _register(model, turns):
    script = StreamScript(model, turns)
    shared_provider().scripts[model.partition("/")[2].partition("#")[0]] = script
    return script


def _replies_in(request):
    history = request.get("messages") or request.get("input") or []
    by_model = [
        isinstance(item, dict)
        and (item.get("role") == "assistant" or item.get("type", "").endswith(("_call", "reasoning")))
        for item in history
    ]
    return sum(is_reply for is_reply, _ in itertools.groupby(by_model))
