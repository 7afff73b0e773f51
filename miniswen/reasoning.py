"""A model's reasoning, from a reply into the history and back. Providers refuse it if a signature is lost."""

from __future__ import annotations

from typing import Any

from miniswen.protocols import Message

_OPAQUE = ("thinking_blocks", "reasoning_details", "reasoning_items")
# litellm appends Gemini's signature to the id of a call, where it would reach the trajectory.
_SIGNATURE_IN_ID = "__thought__"


def to_store(said: dict[str, Any]) -> dict[str, Any]:
    """`thinking_blocks` are kept only where `thinking` and `thinking_signature` cannot stand for them."""
    blocks = said.get("thinking_blocks") or []
    fields = {
        "thinking": said.get("reasoning_content"),
        "thinking_signature": next((block["signature"] for block in blocks if block.get("signature")), None),
        **{key: said.get(key) for key in _OPAQUE},
    }
    if blocks == _signed_blocks(fields):
        del fields["thinking_blocks"]
    return {key: value for key, value in fields.items() if value}


def to_send(message: Message) -> dict[str, Any]:
    fields = {
        "reasoning_content": message.get("thinking"),
        "thinking_blocks": _signed_blocks(message),
        **{key: message[key] for key in _OPAQUE if key in message},
    }
    return {key: value for key, value in fields.items() if value}


def call_identity(call: dict[str, Any]) -> dict[str, Any]:
    """The `id` of a call in a reply, and its `thought_signature` if it has one."""
    call_id, _, appended = str(call.get("id")).partition(_SIGNATURE_IN_ID)
    signature = (call.get("provider_specific_fields") or {}).get("thought_signature") or appended
    return {"id": call_id, "thought_signature": signature} if signature else {"id": call_id}


def call_signature_to_send(call: dict[str, Any]) -> dict[str, Any]:
    signature = call.get("thought_signature")
    return {"provider_specific_fields": {"thought_signature": signature}} if signature else {}


def _signed_blocks(message: Message) -> list[dict[str, Any]]:
    signature = message.get("thinking_signature")
    if not signature or message.get("reasoning_details"):
        return []
    if not message.get("thinking"):
        return [{"type": "redacted_thinking", "data": signature}]
    return [{"type": "thinking", "thinking": message["thinking"], "signature": signature}]
