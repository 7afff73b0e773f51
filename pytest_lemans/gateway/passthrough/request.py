"""Turns the request of an agent's program into the one that its provider gets."""

import json

from miniswen.provider.endpoint import SMALLEST_THINKING_BUDGET, Endpoint
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.passthrough.allowed import Json, check_messages, check_responses
from pytest_lemans.gateway.passthrough.pairing import Api, require_api
from pytest_lemans.gateway.refusal import Refusal


def read_request(body: bytes, api: Api, endpoint: Endpoint) -> Json:
    """Raises `Refusal`."""
    try:
        require_api(endpoint.model, api)
        request = json.loads(body)
    except ConfigError as error:
        raise Refusal("config", str(error)) from None
    except (ValueError, RecursionError) as error:
        raise Refusal("invalid_request", f"the request is not JSON: {error}") from None
    if not isinstance(request, dict):
        raise Refusal("invalid_request", "the request is not a JSON object")
    model_id = endpoint.name.partition("/")[2]
    if request.get("model") not in (model_id, endpoint.name):
        raise Refusal("forbidden", f"this token is good only for {endpoint.model}, not for {request.get('model')}")
    if api == "messages":
        check_messages(request)
        return request | {"model": model_id}
    check_responses(request)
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
