"""Anthropic's Messages."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from miniswen.provider.endpoint import SMALLEST_THINKING_BUDGET, Endpoint
from miniswen.provider.settings import litellm
from pytest_lemans.gateway.apis.common import Json, Memory, NativeCall, Refusal, event, objects, refused, require
from pytest_lemans.results.files import as_dict, json_object

_TRANSLATED = (
    *("messages", "system", "tools", "tool_choice", "max_tokens", "stop_sequences", "temperature", "top_p"),
    *("output_config", "output_format"),
)
_HARMLESS = (
    *_TRANSLATED,
    *("stream", "metadata", "service_tier", "top_k", "thinking", "context_management", "cache_control", "speed"),
)
_HARMFUL = ("mcp_servers", "container", "inference_geo")
_CLIENT_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_")
_PLAIN_BLOCKS = {"text", "thinking", "redacted_thinking", "tool_use", "tool_reference"}
# Compaction is not among them: it is a further model call, which the reply's totals leave out.
_CONTEXT_EDITS = ("clear_thinking_", "clear_tool_uses_")
_DELTAS = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}


class MessagesCall(NativeCall):
    route = "messages"
    # An event, since programs do not count a comment as a sign of life.
    ping = event({"type": "ping"}, "ping")
    overflow = "prompt is too long"

    def __init__(self, request: Json, path: str, memory: Memory) -> None:
        super().__init__(request, path, memory)
        require(request, "service_tier", ("auto", "standard_only"))
        require(request, "speed", ("standard",))
        self.keep(_HARMLESS, _HARMFUL)
        for tool in objects(request, "tools"):
            if not str(tool.get("type") or "custom").startswith(_CLIENT_TOOLS):
                raise refused(f"the provider-side tool {tool['type']}")
        for management in objects(request, "context_management"):
            for edit in objects(management, "edits"):
                if not str(edit.get("type")).startswith(_CONTEXT_EDITS):
                    raise refused(f"the context edit {edit.get('type')}")
        _check_blocks(request, "system")
        for message in objects(request, "messages"):
            _check_blocks(message, "content")
        self._thinking, self._output = as_dict(request.get("thinking")), as_dict(request.get("output_config"))
        self._tool_names: dict[str, str] = {}

    def native(self, endpoint: Endpoint) -> Json | None:
        if not endpoint.name.startswith(("anthropic/", "openrouter/")):
            return None
        request = self.request | {"model": endpoint.name.partition("/")[2]}
        if endpoint.effort and ("effort" in self._output or self._thinking.get("type") == "adaptive"):
            request["output_config"] = self._output | {"effort": endpoint.effort}
        elif endpoint.effort and not self._thinking:
            # Only litellm knows how this model is told to think.
            return None
        if "max_tokens" not in request or not (cap := endpoint.cap(request["max_tokens"])):
            return request
        request["max_tokens"] = cap
        # Anthropic wants a thinking budget below the cap.
        if isinstance(budget := self._thinking.get("budget_tokens"), int) and budget >= cap:
            fits = cap > SMALLEST_THINKING_BUDGET
            request["thinking"] = self._thinking | {"budget_tokens": cap - 1} if fits else {"type": "disabled"}
        return request

    def as_chat(self) -> Json:
        request = {name: self.request[name] for name in _TRANSLATED if name in self.request}
        chat, self._tool_names = _adapter().translate_anthropic_to_openai(request | {"model": "any"})
        effort = self._output.get("effort")
        if self._thinking.get("type") == "enabled" and not effort:
            # The budgets that litellm gives these efforts. Every reasoning model knows all three.
            budget = self._thinking.get("budget_tokens") or 0
            effort = "high" if budget >= 4096 else "medium" if budget >= 2048 else "low"
        return {**chat, "reasoning_effort": effort}

    def reply(self, completion: Json) -> Json:
        response = litellm().ModelResponse(**completion)
        reply = dict(_adapter().translate_openai_response_to_anthropic(response, self._tool_names))
        return reply | {"content": [block for block in reply["content"] if block.get("text") != ""]}

    def events(self, reply: Json) -> Iterator[bytes]:
        def named(kind: str, **fields: Any) -> bytes:
            return event({"type": kind, **fields}, kind)

        yield named("message_start", message=reply | {"content": [], "stop_reason": None})
        for index, block in enumerate(reply["content"]):
            deltas = [{"type": kind, name: block[name]} for name, kind in _DELTAS.items() if name in block]
            empty: Json = dict.fromkeys(block.keys() & _DELTAS, "")
            if "input" in block:
                deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
                empty["input"] = {}
            yield named("content_block_start", index=index, content_block=block | empty)
            yield from (named("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield named("content_block_stop", index=index)
        stop = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield named("message_delta", delta=stop, usage=reply["usage"])
        yield named("message_stop")

    def whole(self, events: list[Json]) -> Json:
        blocks: dict[str, Json] = {}
        pieces: dict[tuple[str, str], list[str]] = defaultdict(list)
        for each in events:
            index = str(each.get("index"))
            if each.get("type") == "content_block_start":
                blocks[index] = dict(as_dict(each.get("content_block")))
            elif each.get("type") == "content_block_delta" and index in blocks:
                for name in ("text", "thinking", "partial_json"):
                    if piece := as_dict(each.get("delta")).get(name):
                        pieces[index, name].append(str(piece))
        for (index, name), texts in pieces.items():
            text = "".join(texts)
            blocks[index] |= {"input": json_object(text)} if name == "partial_json" else {name: text}
        return {"content": list(blocks.values())}

    def said(self, reply: Json) -> Json:
        blocks = list(objects(reply, "content"))
        calls = [
            {
                "id": block.get("id"),
                "function": {"name": block.get("name"), "arguments": json.dumps(block.get("input"))},
            }
            for block in blocks
            if block.get("type") == "tool_use"
        ]
        text, thinking = ("".join(str(block.get(name) or "") for block in blocks) for name in ("text", "thinking"))
        return {"role": "assistant", "content": text, "reasoning_content": thinking, "tool_calls": calls}

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": cls.words(refusal)}}

    @classmethod
    def error_event(cls, refusal: Refusal) -> bytes:
        return event(cls.error(refusal), "error")


def _check_blocks(parent: Json, name: str) -> None:
    for block in objects(parent, name):
        kind = str(block.get("type"))
        if kind in ("image", "document"):
            for source in objects(block, "source"):
                if source.get("type") not in ("base64", "text", "content"):
                    raise refused(f"{kind}s with a source of type {source.get('type')}")
                _check_blocks(source, "content")
        elif kind in ("tool_result", "search_result"):
            _check_blocks(block, "content")
        elif kind not in _PLAIN_BLOCKS:
            raise refused(f"content of type {kind}")


def _adapter() -> Any:
    return litellm("llms.anthropic.messages.adapters.transformation").LiteLLMAnthropicMessagesAdapter()
