"""What a client may ask of the gateway."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from miniswen.provider.endpoint import SMALLEST_THINKING_BUDGET, Endpoint
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.files import read_json

# How the gateway says no.

Reason = Literal[
    "config",
    "invalid_request",
    "invalid_token",
    "forbidden",
    "cost_limit",
    "accounting",
    "context_overflow",
    "refusal",
    "malformed",
    "provider",
    "internal",
]

_STATUSES: dict[Reason, int] = {
    "config": 400,
    "invalid_request": 400,
    "invalid_token": 401,
    "forbidden": 403,
    "cost_limit": 402,
    "accounting": 402,
    "context_overflow": 400,
    "refusal": 400,
    "malformed": 400,
    "provider": 502,
    "internal": 500,
}


class Refusal(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = _STATUSES[reason]


# What a chat completion request may hold.
#
# litellm takes its own settings (`api_base`, prices, callbacks) beside the request's fields, and providers offer tools
# that reach the web. So only what is listed here is passed on.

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


def read_chat_request(body: bytes, model: str) -> dict[str, Any]:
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


# What a Messages or Responses request may hold.
#
# Providers will search, fetch, run code, recall stored state and switch models or price tiers when a request asks. So
# fields, tools and content are passed only when they are listed here.

Json = dict[str, Any]

_SHARED_FIELDS = {"model", "stream", "tools", "tool_choice", "temperature", "top_p", "metadata", "service_tier"}

_MESSAGES_FIELDS = _SHARED_FIELDS | {
    *("messages", "system", "max_tokens", "stop_sequences", "top_k", "thinking", "output_config", "output_format"),
    *("context_management", "cache_control", "speed"),
}
_CLIENT_TOOLS = ("custom", "bash_", "text_editor_", "computer_", "memory_")
_PLAIN_BLOCKS = {"text", "thinking", "redacted_thinking", "tool_use", "tool_reference"}
# Compaction is not among them: it is a further model call, which the reply's totals leave out.
_CONTEXT_EDITS = ("clear_thinking_", "clear_tool_uses_")

_RESPONSES_FIELDS = _SHARED_FIELDS | {
    *("input", "instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "text", "include", "store"),
    *("truncation", "stream_options", "prompt_cache_key", "prompt_cache_retention", "client_metadata", "background"),
    *("user", "safety_identifier"),
}
_LOCAL_TOOLS = {"function", "custom", "local_shell", "apply_patch"}
_PLAIN_ITEMS = {
    *("message", "reasoning", "compaction", "function_call", "function_call_output", "custom_tool_call"),
    *("custom_tool_call_output", "local_shell_call", "local_shell_call_output", "apply_patch_call"),
    *("apply_patch_call_output", "tool_search_call", "tool_search_output", "additional_tools", "agent_message"),
}
_PLAIN_PARTS = {"input_text", "output_text", "text", "refusal", "reasoning_text", "encrypted_content"}


def _check_messages(request: Json) -> None:
    """Raises `Refusal`."""
    _check_fields(request, _MESSAGES_FIELDS)
    _require(request, "service_tier", (None, "auto", "standard_only"))
    _require(request, "speed", (None, "standard"))
    for tool in _objects(request, "tools"):
        if not str(tool.get("type") or "custom").startswith(_CLIENT_TOOLS):
            raise _refused(f"the provider-side tool {tool['type']}")
    for management in _objects(request, "context_management"):
        for edit in _objects(management, "edits"):
            if not str(edit.get("type")).startswith(_CONTEXT_EDITS):
                raise _refused(f"the context edit {edit.get('type')}")
    _check_blocks(request, "system")
    for message in _objects(request, "messages"):
        _check_blocks(message, "content")


def _check_responses(request: Json) -> None:
    """Raises `Refusal`."""
    _check_fields(request, _RESPONSES_FIELDS)
    _require(request, "service_tier", (None, "auto", "default"))
    _require(request, "background", (None, False))
    _check_tools(request)
    for choice in _objects(request, "tool_choice"):
        if str(choice.get("type")) not in _LOCAL_TOOLS | {"allowed_tools"}:
            raise _refused(f"the provider-side tool {choice.get('type')}")
        _check_tools(choice)
    for item in (*_objects(request, "instructions"), *_objects(request, "input")):
        # Without a type, an item is a message if it has a role, and otherwise a reference to a stored one.
        kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
        if kind not in _PLAIN_ITEMS:
            raise _refused(f"input of type {kind}")
        _check_tools(item)
        for part in (*_objects(item, "content"), *_objects(item, "output")):
            _check_part(part)


def _check_blocks(parent: Json, name: str) -> None:
    for block in _objects(parent, name):
        kind = str(block.get("type"))
        if kind in ("image", "document"):
            for source in _objects(block, "source"):
                if source.get("type") not in ("base64", "text", "content"):
                    raise _refused(f"{kind}s with a source of type {source.get('type')}")
                _check_blocks(source, "content")
        elif kind in ("tool_result", "search_result"):
            _check_blocks(block, "content")
        elif kind not in _PLAIN_BLOCKS:
            raise _refused(f"content of type {kind}")


def _check_tools(parent: Json) -> None:
    for tool in _objects(parent, "tools"):
        kind = str(tool.get("type"))
        if kind == "namespace":
            _check_tools(tool)
        elif kind not in _LOCAL_TOOLS and (kind, tool.get("execution")) != ("tool_search", "client"):
            raise _refused(f"the provider-side tool {kind}")


def _check_part(part: Json) -> None:
    kind = str(part.get("type"))
    if kind in ("input_image", "input_file"):
        data = part.get("image_url" if kind == "input_image" else "file_data")
        if not str(data).startswith("data:") or part.get("file_id") or part.get("file_url"):
            raise _refused(f"an {kind} that is not a data: URL")
    elif kind not in _PLAIN_PARTS:
        raise _refused(f"content of type {kind}")


def _check_fields(request: Json, known: Collection[str]) -> None:
    for name, value in request.items():
        if name not in known and value is not None:
            raise _refused(f"the field {name}")


def _require(request: Json, name: str, values: tuple[object, ...]) -> None:
    if request.get(name) not in values:
        raise _refused(f"{name}: {request[name]}")


def _objects(parent: Json, name: str) -> Iterator[Json]:
    """The objects in a field that may also be absent, or plain text."""
    value = parent.get(name)
    if value is None or isinstance(value, str):
        return
    for member in value if isinstance(value, list) else [value]:
        if not isinstance(member, dict):
            raise Refusal("invalid_request", f"{name} must hold objects")
        yield member


def _refused(what: str) -> Refusal:
    return Refusal("invalid_request", f"the gateway does not accept {what}")


# Which providers serve which API. The harness may import this: it loads neither litellm nor aiohttp.

Api = Literal["messages", "responses"]

_SERVED_BY: dict[Api, tuple[str, str]] = {
    "messages": ("Anthropic Messages", "anthropic"),
    "responses": ("OpenAI Responses", "openai"),
}


def require_api(model: str, api: Api) -> None:
    """Raise `ConfigError` unless the provider of `model` speaks `api`. The gateway does not translate."""
    title, maker = _SERVED_BY[api]
    if not model.startswith((f"{maker}/", "openrouter/")):
        raise ConfigError(
            f"model {model} cannot be used by an agent that speaks the {title} API. Name a model as {maker}/ID or "
            f"openrouter/ID. For a server of your own, use {maker}/ID and set {maker.upper()}_API_BASE."
        )


# Turns the request of an agent's program into the one that its provider gets.


def read_request(body: bytes, api: Api, endpoint: Endpoint) -> Json:
    """Raises `Refusal`."""
    try:
        require_api(endpoint.model, api)
        request = read_json(body)
    except ConfigError as error:
        raise Refusal("config", str(error)) from None
    except ValueError as error:
        raise Refusal("invalid_request", f"the request is not JSON: {error}") from None
    if not isinstance(request, dict):
        raise Refusal("invalid_request", "the request is not a JSON object")
    model_id = endpoint.name.partition("/")[2]
    if request.get("model") not in (model_id, endpoint.name):
        raise Refusal("forbidden", f"this token is good only for {endpoint.model}, not for {request.get('model')}")
    if api == "messages":
        _check_messages(request)
        return request | {"model": model_id}
    _check_responses(request)
    return request | {"model": model_id, "store": False}


def with_output_cap(request: Json, api: Api, cap: int) -> Json:
    if not cap:
        return request
    name = "max_tokens" if api == "messages" else "max_output_tokens"
    asked = request.get(name)
    capped = request | {name: min(asked, cap) if isinstance(asked, int) else cap}
    thinking = request.get("thinking")
    # Anthropic wants a thinking budget below the cap.
    if isinstance(thinking, dict) and isinstance(budget := thinking.get("budget_tokens"), int) and budget >= cap:
        fits = cap > SMALLEST_THINKING_BUDGET
        capped["thinking"] = thinking | {"budget_tokens": cap - 1} if fits else {"type": "disabled"}
    return capped
