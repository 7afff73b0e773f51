"""What a chat completion request may hold.

litellm takes its own settings (`api_base`, prices, callbacks) beside the request's fields, and providers offer tools
that reach the web. So only what is listed here is passed on.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from pytest_lemans.gateway.refusal import Refusal


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _TextPart(_Closed):
    """The only kind of part: an image or a file can be a URL, which would be fetched for the agent."""

    type: Literal["text"]
    text: str


class _Called(_Closed):
    name: str
    arguments: str


class _Signed(_Closed):
    thought_signature: str


class _ToolCall(_Closed):
    id: str
    type: Literal["function"]
    function: _Called
    provider_specific_fields: _Signed | None = None


class _Reasoning(BaseModel):
    """Goes back as it came. It is placed among the message's parts, so it must not be another kind of part."""

    model_config = ConfigDict(extra="allow")

    type: Literal["thinking", "redacted_thinking", "reasoning"]


class _Message(_Closed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    thinking_blocks: list[_Reasoning] | None = None
    reasoning_items: list[_Reasoning] | None = None


class _Function(_Closed):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Closed):
    type: Literal["function"]
    function: _Function


class _Request(_Closed):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    prompt_cache_key: str | None = Field(default=None, max_length=256)
    stream: Literal[False] = False


def read_request(body: bytes, model: str) -> dict[str, Any]:
    """The fields to pass on for a token that is good for `model`. Raises `Refusal`."""
    try:
        request = _Request.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the request"
        raise Refusal("invalid_request", f"the gateway does not accept {where}: {fault['msg']}") from None
    if request.model not in (None, model, model.partition("#")[0]):
        raise Refusal("forbidden", f"this token is good only for {model}")
    return request.model_dump(exclude_unset=True, exclude={"model", "stream"})
