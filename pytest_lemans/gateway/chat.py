"""What a chat completion request may hold.

litellm takes its own settings (`api_base`, prices, callbacks) beside the request's fields, and providers offer tools
that reach the web. So only what is listed here is passed on.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from pytest_lemans.gateway.refusal import Refusal

# Dictionaries, not models: every call holds the whole conversation, and models would have to be built and dumped again.
_closed = with_config(ConfigDict(extra="forbid"))


@_closed
class _TextPart(TypedDict):
    """The only kind of part: an image or a file can be a URL, which would be fetched for the agent."""

    type: Literal["text"]
    text: str


@_closed
class _Called(TypedDict):
    name: str
    arguments: str


@_closed
class _Signed(TypedDict):
    thought_signature: str


@_closed
class _ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: _Called
    provider_specific_fields: NotRequired[_Signed | None]


@with_config(ConfigDict(extra="allow"))
class _Reasoning(TypedDict):
    """Goes back as it came. It is placed among the message's parts, so it must not be another kind of part."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]


@_closed
class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[_TextPart] | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[list[_ToolCall] | None]
    tool_call_id: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    reasoning_details: NotRequired[list[dict[str, Any]] | None]
    thinking_blocks: NotRequired[list[_Reasoning] | None]
    reasoning_items: NotRequired[list[_Reasoning] | None]


@_closed
class _Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


@_closed
class _Tool(TypedDict):
    type: Literal["function"]
    function: _Function


@_closed
class _Request(TypedDict):
    model: NotRequired[str | None]
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: NotRequired[list[_Tool] | None]
    tool_choice: NotRequired[Literal["auto", "none", "required"] | None]
    parallel_tool_calls: NotRequired[bool | None]
    max_tokens: NotRequired[PositiveInt | None]
    temperature: NotRequired[float | None]
    top_p: NotRequired[float | None]
    seed: NotRequired[int | None]
    stop: NotRequired[str | list[str] | None]
    prompt_cache_key: NotRequired[Annotated[str, Field(max_length=256)] | None]
    stream: NotRequired[Literal[False]]


_REQUEST = TypeAdapter(_Request)


def read_request(body: bytes, model: str) -> dict[str, Any]:
    """The fields to pass on for a token that is good for `model`. Raises `Refusal`."""
    try:
        request = _REQUEST.validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the request"
        raise Refusal("invalid_request", f"the gateway does not accept {where}: {fault['msg']}") from None
    if request.get("model") not in (None, model, model.partition("#")[0]):
        raise Refusal("forbidden", f"this token is good only for {model}")
    return {name: value for name, value in request.items() if name not in ("model", "stream")}
