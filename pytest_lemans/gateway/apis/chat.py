"""OpenAI's chat completions. Every other API is translated to this one for litellm."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from pytest_lemans.gateway.apis.common import Call, Json, Memory, Refusal, event, require

# What reaches litellm, which takes its own settings (`api_base`, prices, callbacks) beside a request's fields.
#
# Dictionaries, not models: every call holds the whole conversation, and models would have to be built and dumped again.
# Keys that are not listed are dropped.

_Inline = Annotated[str, Field(pattern="^data:")]
"""Any other URL would be fetched for the agent."""


class _Text(TypedDict):
    type: Literal["text"]
    text: str


class _Declined(TypedDict):
    type: Literal["refusal"]
    refusal: str


class _Picture(TypedDict):
    url: _Inline
    detail: NotRequired[str | None]


class _Image(TypedDict):
    type: Literal["image_url"]
    image_url: _Picture | _Inline


class _Document(TypedDict):
    file_data: _Inline
    filename: NotRequired[str | None]


class _File(TypedDict):
    type: Literal["file"]
    file: _Document


class _Called(TypedDict):
    name: str
    arguments: str


class _Given(TypedDict):
    name: str
    input: str


class _Signed(TypedDict):
    thought_signature: NotRequired[str]


class _ToolCall(TypedDict):
    id: str
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[_Called]
    custom: NotRequired[_Given]
    provider_specific_fields: NotRequired[_Signed | None]


@with_config(ConfigDict(extra="allow"))
class _Reasoning(TypedDict):
    """Goes back as it came. It is placed among the message's parts, so it must not be another kind of part."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]


class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | list[Annotated[_Text | _Image | _File | _Declined, Field(discriminator="type")]] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[list[_ToolCall] | None]
    tool_call_id: NotRequired[str | None]
    function_call: NotRequired[_Called | None]
    reasoning_content: NotRequired[str | None]
    reasoning_details: NotRequired[list[dict[str, Any]] | None]
    thinking_blocks: NotRequired[list[_Reasoning] | None]
    reasoning_items: NotRequired[list[_Reasoning] | None]


class _Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]
    format: NotRequired[dict[str, Any] | None]


class _FunctionTool(TypedDict):
    type: Literal["function"]
    function: _Function


class _CustomTool(TypedDict):
    type: Literal["custom"]
    custom: _Function


_Tool = Annotated[_FunctionTool | _CustomTool, Field(discriminator="type")]


class _Format(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[dict[str, Any]]


class _Request(TypedDict, total=False):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool]
    tool_choice: Literal["auto", "none", "required", "any"] | _Tool
    functions: list[_Function]
    function_call: Literal["auto", "none"] | _Function
    parallel_tool_calls: bool
    response_format: _Format
    max_tokens: PositiveInt
    max_completion_tokens: PositiveInt
    reasoning_effort: Annotated[str, Field(max_length=20)]
    verbosity: Annotated[str, Field(max_length=20)]
    n: Annotated[int, Field(ge=1, le=128)]
    temperature: float
    top_p: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[str, float]
    logprobs: bool
    top_logprobs: int
    seed: int
    stop: str | list[str]
    prompt_cache_key: Annotated[str, Field(max_length=256)]


_REQUEST = TypeAdapter(_Request)
_HARMFUL = ("web_search_options", "search_parameters", "enable_search", "data_sources", "audio")


def checked(request: Json) -> Json:
    """The arguments for `Endpoint.complete`. Raises `Refusal`."""
    given = {name: value for name, value in request.items() if value is not None and value != []}
    try:
        fields = dict(_REQUEST.validate_python({"messages": [], **given}))
    except ValidationError as error:
        # Of a union's faults, the deepest is that of the member that was meant.
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
        raise Refusal("invalid_request", f"the gateway does not accept {where}: {fault['msg']}") from None
    if cap := fields.pop("max_completion_tokens", None):
        fields["max_tokens"] = cap
    if fields.get("tool_choice") == "any":
        fields["tool_choice"] = "required"
    # Providers reject these where there is no tool.
    return {
        name: value
        for name, value in fields.items()
        if "tools" in fields or name not in ("tool_choice", "parallel_tool_calls")
    }


class ChatCall(Call):
    def __init__(self, request: Json, path: str, memory: Memory) -> None:
        super().__init__(request, path, memory)
        require(request, "service_tier", ("auto", "default"))
        require(request, "modalities", (["text"],))
        options = request.get("stream_options")
        self._wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self.keep(_Request.__annotations__, _HARMFUL)

    def as_chat(self) -> Json:
        return self.request

    def reply(self, completion: Json) -> Json:
        # Clients that read plain JSON count on this key, also beside tool calls.
        choices = [choice | {"message": {"content": None, **choice["message"]}} for choice in completion["choices"]]
        return completion | {"choices": choices}

    def events(self, reply: Json) -> Iterator[bytes]:
        head = {name: reply.get(name) for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        for number, choice in enumerate(reply["choices"]):
            delta = dict(choice["message"])
            if calls := delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
            first = {"index": number, "delta": delta, "finish_reason": None, "logprobs": choice.get("logprobs")}
            yield event(head | {"choices": [first]})
            last = {"index": number, "delta": {}, "finish_reason": choice.get("finish_reason")}
            # Several providers state the usage unasked, and their clients count on that.
            yield event(head | {"choices": [last], "usage": None if self._wants_usage else reply.get("usage")})
        if self._wants_usage:
            yield event(head | {"choices": [], "usage": reply.get("usage")})
        yield b"data: [DONE]\n\n"


# A provider wants its reasoning and signatures back with each tool call. A client of another API cannot know that.

_REASONING = ("reasoning_content", "reasoning_details", "thinking_blocks", "reasoning_items")


def remember_reasoning(message: Json, memory: Memory) -> None:
    if key := _key_of(message):
        memory.reasoning.setdefault(key, []).append(message)


def with_reasoning(messages: list[Json], memory: Memory) -> list[Json]:
    newest_first = {key: reversed(said) for key, said in memory.reasoning.items()}
    pairs = ((each, next(newest_first.get(_key_of(each), iter(())), None)) for each in reversed(messages))
    return [_restored(each, said) if said else each for each, said in pairs][::-1]


def _restored(message: Json, said: Json) -> Json:
    extras = said.get("provider_specific_fields") or {}
    restored = {name: value for name, value in message.items() if name not in _REASONING}
    restored |= {name: value for name in _REASONING if (value := said.get(name) or extras.get(name))}
    signed = [{name: call[name] for name in call.keys() & {"provider_specific_fields"}} for call in said["tool_calls"]]
    if len(signed) == len(message["tool_calls"]):
        restored["tool_calls"] = [call | own for call, own in zip(message["tool_calls"], signed, strict=True)]
    return restored


def _key_of(message: Json) -> str:
    """As much of the id as survives every API: litellm appends a signature, and Anthropic allows few characters."""
    calls = message.get("tool_calls")
    return re.sub(r"[^A-Za-z0-9]", "", str(calls[0].get("id")).partition("__thought__")[0]) if calls else ""
