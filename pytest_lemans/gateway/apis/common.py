"""What the APIs share: how the gateway says no, and what it must know of a call."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from miniswen.provider.endpoint import Endpoint

Json = dict[str, Any]

Reason = Literal[
    "config",
    "invalid_request",
    "invalid_token",
    "cost_limit",
    "step_limit",
    "accounting",
    "context_overflow",
    "refusal",
    "malformed",
    "provider",
    "internal",
]

_STATUSES: dict[Reason, int] = {
    "invalid_token": 401,
    "cost_limit": 402,
    "step_limit": 402,
    "accounting": 402,
    "provider": 502,
    "internal": 500,
}


class Refusal(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = _STATUSES.get(reason, 400)


@dataclass
class Memory:
    """What a provider would have kept of one trial's replies, or a client may fail to send back."""

    reasoning: dict[str, list[Json]] = field(default_factory=dict)
    """The replies' messages, by the id of their first tool call. Some providers use an id again."""
    responses: dict[str, tuple[str | None, list[Json]]] = field(default_factory=dict)
    """By a response's id: that of the one before it, and the items that it added."""
    items: dict[str, Json] = field(default_factory=dict)


class Call:
    """One request of a client. Building it raises `Refusal` for what the gateway must not pass on.

    Providers will search, fetch, run code, recall stored state and switch models or price tiers when a request asks.
    So a field is passed on only if it is known to be harmless. One that is known to do harm is refused, and the rest
    are left out.
    """

    ping: ClassVar[bytes] = b": ping\n\n"
    """Keeps a streaming client waiting."""
    overflow: ClassVar[str] = "this model's maximum context length is exceeded"
    """The words by which this API's clients know that they should shorten their conversation."""

    def __init__(self, request: Json, path: str, memory: Memory) -> None:
        self.request = request
        self.memory = memory
        self.model = request.get("model")
        self.streaming = bool(request.get("stream"))
        self.ignored: list[str] = []

    def as_chat(self) -> Json:
        """The request as a chat completion's. It has yet to be checked as one."""
        raise NotImplementedError

    def reply(self, completion: Json) -> Json:
        """A chat completion in this API's shape. Raises `ValueError` if that cannot hold what the model wrote."""
        raise NotImplementedError

    def events(self, reply: Json) -> Iterator[bytes]:
        """A whole reply as a stream."""
        raise NotImplementedError

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        code = "context_length_exceeded" if refusal.reason == "context_overflow" else refusal.reason
        return {"error": {"type": "invalid_request_error", "message": cls.words(refusal), "code": code, "param": None}}

    @classmethod
    def error_event(cls, refusal: Refusal) -> bytes:
        return event(cls.error(refusal))

    @classmethod
    def words(cls, refusal: Refusal) -> str:
        return f"{cls.overflow}: {refusal}" if refusal.reason == "context_overflow" else str(refusal)

    def keep(self, harmless: Collection[str], harmful: Collection[str]) -> None:
        given = {name: value for name, value in self.request.items() if value is not None}
        for name in given.keys() & {*harmful, *_HARMFUL}:
            if given[name] is not False and given[name] != []:
                raise refused(f"the field {name}")
        self.ignored += [name for name in given if name not in harmless and name not in _BOOKKEEPING]
        self.request = {name: value for name, value in given.items() if name in harmless}


class NativeCall(Call):
    """A call that goes as it came to a provider that speaks its API, so that nothing is lost in translation."""

    route: ClassVar[str]
    """What follows the provider's `/v1/`."""

    def native(self, endpoint: Endpoint) -> Json | None:
        """The request for the provider. None if it must be translated."""
        raise NotImplementedError

    def whole(self, events: list[Json]) -> Json:
        """The reply that a provider's stream adds up to."""
        raise NotImplementedError

    def said(self, reply: Json) -> Json:
        """A provider's reply as a chat completion's message."""
        raise NotImplementedError

    def remember(self, reply: Json) -> None:
        return


# OpenRouter takes these in every API.
_HARMFUL = ("models", "route", "plugins", "preset", "fallbacks")
# They change nothing that the model writes, so leaving them out is not worth a note.
_BOOKKEEPING = (
    *("model", "stream", "stream_options", "store", "metadata", "user", "safety_identifier", "service_tier"),
    *("background", "usage", "prompt_cache_retention", "previous_response_id"),
)


def event(data: Json, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data)}\n\n".encode()


def require(request: Json, name: str, values: tuple[object, ...]) -> None:
    if request.get(name) not in (None, *values):
        raise refused(f"{name}: {request[name]}")


def objects(parent: Json, name: str) -> Iterator[Json]:
    """The objects in a field that may also be absent, or plain text."""
    value = parent.get(name)
    if value is None or isinstance(value, str):
        return
    for member in value if isinstance(value, list) else [value]:
        if not isinstance(member, dict):
            raise Refusal("invalid_request", f"{name} must hold objects")
        yield member


def refused(what: str) -> Refusal:
    return Refusal("invalid_request", f"the gateway does not accept {what}")
