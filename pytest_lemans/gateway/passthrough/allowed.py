"""What a Messages or Responses request may hold.

Providers will search, fetch, run code, recall stored state and switch models or price tiers when a request asks. So
fields, tools and content are passed only when they are listed here.
"""

from collections.abc import Collection, Iterator
from typing import Any

from pytest_lemans.gateway.refusal import Refusal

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


def check_messages(request: Json) -> None:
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


def check_responses(request: Json) -> None:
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
