"""OpenAI's Responses."""

import itertools
import json
import uuid
from collections.abc import Iterator
from typing import Any

from miniswen.provider.endpoint import Endpoint
from miniswen.provider.settings import litellm
from pytest_lemans.gateway.apis.common import Json, Memory, NativeCall, Refusal, event, objects, refused, require
from pytest_lemans.results.files import as_dict

_HARMLESS = (
    *("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning", "text"),
    *("temperature", "top_p", "top_logprobs", "include", "truncation", "stream", "stream_options", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "metadata", "client_metadata", "user", "safety_identifier"),
)
# A context is compacted by a further model call, which the reply's totals may leave out.
_HARMFUL = ("background", "conversation", "prompt", "context_management")
_LOCAL_TOOLS = {"function", "custom", "local_shell", "apply_patch"}
_PLAIN_ITEMS = {
    *("message", "reasoning", "compaction", "function_call", "function_call_output", "custom_tool_call"),
    *("custom_tool_call_output", "local_shell_call", "local_shell_call_output", "apply_patch_call"),
    *("apply_patch_call_output", "tool_search_call", "tool_search_output", "additional_tools", "agent_message"),
}
_PLAIN_PARTS = {"input_text", "output_text", "text", "refusal", "reasoning_text", "encrypted_content"}
# The field of an item that is streamed, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponsesCall(NativeCall):
    """The provider stores nothing, since an id could name another's conversation. The gateway does that for it."""

    route = "responses"

    def __init__(self, request: Json, path: str, memory: Memory) -> None:
        super().__init__(request, path, memory)
        require(request, "service_tier", ("auto", "default"))
        self.keep(_HARMLESS, _HARMFUL)
        self._stores = request.get("store") is not False
        self._previous = request.get("previous_response_id")
        given = request.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(request, "input")
        self._new = [self._recalled(item) if _kind(item) == "item_reference" else item for item in items]
        history = [*self._earlier(), *self._new]
        if self._stores and any(_is_stored_reasoning(item) for item in history):
            # The provider would look for that reasoning, and for the reasoning before each item that has an id.
            history = [_without_id(item) for item in history if not _is_stored_reasoning(item)]
        self.request["input"] = history

        _check_tools(request)
        for choice in objects(request, "tool_choice"):
            if str(choice.get("type")) not in _LOCAL_TOOLS | {"allowed_tools"}:
                raise refused(f"the provider-side tool {choice.get('type')}")
            _check_tools(choice)
        for item in (*objects(request, "instructions"), *self._new):
            _check_item(item)

    def _recalled(self, reference: Json) -> Json:
        if (item := self.memory.items.get(str(reference.get("id")))) is None:
            raise refused(f"the item {reference.get('id')}, which is from no reply of this trial")
        return item

    def _earlier(self) -> list[Json]:
        previous, added = self._previous, []
        while previous is not None:
            if str(previous) not in self.memory.responses:
                raise refused(f"the response {previous}, which is no stored reply of this trial")
            previous, items = self.memory.responses[str(previous)]
            added.append(items)
        return [item for items in reversed(added) for item in items]

    def remember(self, reply: Json) -> None:
        if self._stores:
            output = list(objects(reply, "output"))
            self.memory.responses.setdefault(str(reply.get("id")), (self._previous, [*self._new, *output]))
            self.memory.items |= {str(item.get("id")): item for item in output}

    def native(self, endpoint: Endpoint) -> Json | None:
        if not endpoint.name.startswith(("openai/", "openrouter/")):
            return None
        request = self.request | {"model": endpoint.name.partition("/")[2], "store": False}
        if endpoint.effort:
            request["reasoning"] = as_dict(request.get("reasoning")) | {"effort": endpoint.effort}
        if cap := endpoint.cap(request.get("max_output_tokens")):
            request["max_output_tokens"] = cap
        return request

    def as_chat(self) -> Json:
        request = self._with_all_tools()
        chat = _adapter().transform_responses_api_request_to_chat_completion_request("any", request["input"], request)
        messages = [each if isinstance(each, dict) else each.model_dump(exclude_none=True) for each in chat["messages"]]
        return {
            **chat,
            "messages": messages,
            "reasoning_effort": as_dict(request.get("reasoning")).get("effort"),
            "prompt_cache_key": request.get("prompt_cache_key"),
        }

    def _with_all_tools(self) -> Json:
        """Newer clients send some of their tools as items of the input."""
        items = self.request["input"]
        more = [tool for item in items if _kind(item) == "additional_tools" for tool in objects(item, "tools")]
        rest = [item for item in items if _kind(item) != "additional_tools"]
        return self.request | {"input": rest, "tools": [*objects(self.request, "tools"), *more]}

    def reply(self, completion: Json) -> Json:
        request = self._with_all_tools()
        response = _adapter().transform_chat_completion_response_to_responses_api_response(
            request["input"], request, completion | {"id": f"resp_{uuid.uuid4().hex}"}
        )
        reply: Json = response.model_dump(mode="json", exclude_none=True, warnings=False)
        output = [item for item in reply["output"] if item["type"] != "message" or _text_of(item, "content")]
        return reply | {"output": [_as_reasoning(item) if item["type"] == "reasoning" else item for item in output]}

    def events(self, reply: Json) -> Iterator[bytes]:
        numbers = itertools.count()

        def named(kind: str, **fields: Any) -> bytes:
            return event({"type": f"response.{kind}", "sequence_number": next(numbers), **fields}, f"response.{kind}")

        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
        yield named("created", response=begun)
        yield named("in_progress", response=begun)
        for index, item in enumerate(reply["output"]):
            place = {"item_id": item.get("id"), "output_index": index}
            if item["type"] == "message":
                yield named("output_item.added", output_index=index, item=item | {"content": []})
                for number, part in enumerate(item["content"]):
                    text, within = part.get("text", ""), {**place, "content_index": number}
                    yield named("content_part.added", part=part | {"text": ""}, **within)
                    yield named("output_text.delta", delta=text, logprobs=[], **within)
                    yield named("output_text.done", text=text, logprobs=[], **within)
                    yield named("content_part.done", part=part, **within)
            elif item["type"] in _STREAMED:
                name, kind = _STREAMED[item["type"]]
                yield named("output_item.added", output_index=index, item=item | {name: ""})
                yield named(f"{kind}.delta", delta=item[name], **place)
                yield named(f"{kind}.done", name=item["name"], **{name: item[name]}, **place)
            else:
                yield named("output_item.added", output_index=index, item=item)
            yield named("output_item.done", output_index=index, item=item)
        yield named("incomplete" if reply.get("status") == "incomplete" else "completed", response=reply)

    def whole(self, events: list[Json]) -> Json:
        last = next((as_dict(each["response"]) for each in reversed(events) if "response" in each), {})
        items = [each.get("item") for each in events if each.get("type") == "response.output_item.done"]
        return last | {"output": last.get("output") or items}

    def said(self, reply: Json) -> Json:
        output = list(objects(reply, "output"))
        text = "\n".join(_text_of(item, "content") for item in output if item.get("type") == "message")
        thoughts = [item for item in output if item.get("type") == "reasoning"]
        thinking = "\n".join(_text_of(item, "content") or _text_of(item, "summary") for item in thoughts)
        calls = [_call_of(item) for item in output if str(item.get("type")).endswith("_call")]
        return {"role": "assistant", "content": text, "reasoning_content": thinking.strip(), "tool_calls": calls}

    @classmethod
    def error_event(cls, refusal: Refusal) -> bytes:
        # These are codes at which a program stops.
        code = "context_length_exceeded" if refusal.reason == "context_overflow" else "invalid_prompt"
        response = {"status": "failed", "error": cls.error(refusal)["error"] | {"code": code}}
        return event({"type": "response.failed", "response": response}, "response.failed")


def _as_reasoning(item: Json) -> Json:
    """litellm gives it the shape of a message, which strict clients cannot read."""
    kept = {name: item[name] for name in ("type", "id", "encrypted_content") if name in item}
    text = _text_of(item, "content") or _text_of(item, "summary")
    return kept | {"summary": [{"type": "summary_text", "text": text}] if text else []}


def _call_of(item: Json) -> Json:
    given = item.get("arguments") or {name: item[name] for name in ("input", "action", "operation") if name in item}
    function = {
        "name": item.get("name") or str(item["type"]).removesuffix("_call"),
        "arguments": given if isinstance(given, str) else json.dumps(given),
    }
    return {"id": item.get("call_id") or item.get("id"), "function": function}


def _text_of(item: Json, name: str) -> str:
    return "".join(str(part.get("text") or part.get("refusal") or "") for part in objects(item, name))


def _kind(item: Json) -> str:
    """Without a type, an item is a message if it has a role, and otherwise a reference to a stored one."""
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def _is_stored_reasoning(item: Json) -> bool:
    return item.get("type") == "reasoning" and not item.get("encrypted_content")


def _without_id(item: Json) -> Json:
    return item if item.get("type") == "reasoning" else {name: value for name, value in item.items() if name != "id"}


def _check_item(item: Json) -> None:
    if _kind(item) not in _PLAIN_ITEMS:
        raise refused(f"input of type {_kind(item)}")
    _check_tools(item)
    for part in (*objects(item, "content"), *objects(item, "output")):
        kind = str(part.get("type"))
        if kind in ("input_image", "input_file"):
            data = part.get("image_url" if kind == "input_image" else "file_data")
            if not str(data).startswith("data:") or part.get("file_id") or part.get("file_url"):
                raise refused(f"an {kind} that is not a data: URL")
        elif kind not in _PLAIN_PARTS:
            raise refused(f"content of type {kind}")


def _check_tools(parent: Json) -> None:
    for tool in objects(parent, "tools"):
        kind = str(tool.get("type"))
        if kind == "namespace":
            _check_tools(tool)
        elif kind not in _LOCAL_TOOLS and (kind, tool.get("execution")) != ("tool_search", "client"):
            raise refused(f"the provider-side tool {kind}")


def _adapter() -> Any:
    return litellm("responses.litellm_completion_transformation.transformation").LiteLLMCompletionResponsesConfig
