"""Plain chat completions, sent straight to a provider that speaks OpenAI's API.

litellm takes seconds to import, and most of the time of a call. Whatever is done here is done as litellm does it, and
a model, a setting, a request or a reply that it would treat specially is left to it.
"""

from __future__ import annotations

import asyncio
import functools
import json
import os
import re
import ssl
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from miniswen import __version__
from miniswen.protocols import Spend
from miniswen.provider.faults import ProviderError
from miniswen.provider.settings import USUAL_URLS, base_url

Json = dict[str, Any]

# Which models, and in which environments.

# OpenAI's reasoning models have settings of their own, and often need the Responses API. A `latest` is an alias.
_PLAIN_NAME = re.compile(
    r"(?!.*(responses/|\s))(openai/(?!.*(gpt-[5-9]|latest|ft:|\bo\d)).+|openrouter/(?!openrouter/)[^/]+/.+)",
    re.IGNORECASE,
)
_LIBRARY_SETTING = re.compile(r"(USE_|EXPERIMENTAL_|DISABLE_)?(LITELLM|OPENAI|OR|SSL|AIOHTTP)_")
_KNOWN_SETTING = re.compile(
    r"OPENAI_(API_KEY|API_BASE|BASE_URL)|SSL_CERT_(FILE|DIR)|LITELLM_(LOCAL_\w+|MODE|OFFLINE_MODE|MODEL_COST_MAP_URL)"
)
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?(?<!/chat/completions)", re.ASCII)
_LARGEST_REPLY = 128 * 2**20
_CONNECT_TIMEOUT = 60


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes


class Route:
    def __init__(self, provider: str, model_id: str, base: str, key: str) -> None:
        self.provider = provider
        self.model_id = model_id
        self._url = f"{base}/chat/completions"
        self._tls = _tls(os.environ.get("SSL_CERT_FILE", "")) if base.startswith("https") else True
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"miniswen/{__version__}",
        }

    @classmethod
    def to(cls, name: str) -> Route | None:
        """None if only litellm can call this model."""
        if not _PLAIN_NAME.fullmatch(name):
            return None
        if any(_LIBRARY_SETTING.match(each) and not _KNOWN_SETTING.fullmatch(each) for each in os.environ):
            return None
        provider, _, model_id = name.partition("/")
        base = (base_url(provider) or USUAL_URLS[provider]).removesuffix("/")
        key = os.environ.get(f"{provider.upper()}_API_KEY", "")
        if not re.fullmatch(r"[!-~]+", key) or not _PLAIN_URL.fullmatch(base) or _has_proxy(base):
            return None
        return cls(provider, model_id, base, key)

    def body(self, arguments: Json) -> bytes | None:
        """From the arguments for litellm. None if it would do more than pass them on."""
        if not arguments.keys() <= _ARGUMENTS or not _are_plain_tools(arguments.get("tools", [])):
            return None
        messages = [_as_sent(message) for message in arguments["messages"]]
        if None in messages:
            return None
        body = {"model": self.model_id, **arguments, "messages": messages}
        if self.provider == "openrouter":
            body |= {"usage": {"include": True}, **body.pop("extra_body")}
        return json.dumps(body, separators=(",", ":"), check_circular=False).encode()

    async def post(self, body: bytes, timeout: float, unknown_spend: Spend) -> Answer:
        """Raises `ProviderError`, or `asyncio.TimeoutError` after `timeout` seconds."""
        import aiohttp  # An image that has only the standard library imports this module too.

        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_TIMEOUT)
        # A kept connection that the provider has since closed would look like a failed call that may be billed.
        connector = aiohttp.TCPConnector(force_close=True, ssl=self._tls)
        content = bytearray()
        try:
            async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
                asked = session.post(self._url, data=body, headers=self._headers, timeout=limits, allow_redirects=False)
                async with asked as response:
                    async for chunk in response.content.iter_any():
                        content += chunk
                        if len(content) > _LARGEST_REPLY:
                            raise aiohttp.ClientPayloadError(f"it is larger than {_LARGEST_REPLY // 2**20} MiB")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ProviderError(str(error), "passing") from error
        except asyncio.TimeoutError:
            raise
        except aiohttp.ClientResponseError as error:
            raise ProviderError(f"the reply is not HTTP: {error.message}", "unknown", unknown_spend) from error
        except (aiohttp.ClientError, OSError) as error:
            raise ProviderError(f"no whole reply came: {error}", "passing", unknown_spend) from error
        return Answer(response.status, response.headers, bytes(content))


def _has_proxy(url: str) -> bool:
    proxies = urllib.request.getproxies()
    try:
        parts = urlsplit(url)
        return bool(proxies.keys() & {parts.scheme, "all"}) and not urllib.request.proxy_bypass(parts.hostname or "")
    except ValueError:
        return True


@functools.cache
def _tls(authorities: str) -> ssl.SSLContext:
    import certifi

    return ssl.create_default_context(cafile=authorities if os.path.exists(authorities) else certifi.where())


# Which requests.

_ARGUMENTS = {"messages", "tools", "max_tokens", "reasoning_effort", "extra_body"}
_ROLES = ("system", "user", "assistant", "tool")
_MESSAGE = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "reasoning_details", "cache_control"}
_CALL = {"id", "type", "function"}
# litellm rewrites a schema that has one of these, where OpenAI would reject it.
_REWRITTEN = re.compile(r'"(pattern\w*|anyOf|oneOf|allOf|not|enum|const|\$\w+|cache_control|custom)":|null')


def _are_plain_tools(tools: list[Json]) -> bool:
    return not _REWRITTEN.search(json.dumps(tools))


def _as_sent(message: Json) -> Json | None:
    if None in message.values():
        message = {name: value for name, value in message.items() if value is not None}
    if not message.keys() <= _MESSAGE or message["role"] not in _ROLES:
        return None
    calls = message.get("tool_calls", ())
    for call in calls:
        if call.keys() != _CALL or "__thought__" in call["id"]:
            return None
    if not isinstance(message.get("content", "" if calls else None), str):
        return None
    if "cache_control" in message:
        message = dict(message)
        part = {"type": "text", "text": message["content"], "cache_control": message.pop("cache_control")}
        message["content"] = [part]
    return message


# Which replies.

_ENDINGS = ("stop", "length", "tool_calls", "content_filter")
_TOTALS = ("prompt_tokens", "completion_tokens", "total_tokens")
_DETAILS = ("prompt_tokens_details", "completion_tokens_details")
_BILL = ("cost", "is_byok", "cost_details")
_DETAIL = re.compile(r"(cached|cache_write|reasoning|text|audio|image|video|(accepted|rejected)_prediction)_tokens")
_SAID = ("role", "content", "tool_calls", "reasoning_content", "refusal")
_SAID_BESIDE = ("reasoning", "reasoning_details")
_THINKING_TAGS = ("<think", "<budget:")


def as_completion(body: Json) -> Json | None:
    """A reply as litellm gives it. None if it would mend or rename anything."""
    choices, usage = body.get("choices"), _usage(body.get("usage"))
    if usage is None or not isinstance(choices, list) or len(choices) != 1 or not isinstance(choices[0], dict):
        return None
    choice = _present(choices[0])
    message, reason = _message(choice.pop("message", None)), choice.pop("finish_reason", None)
    if message is None or reason not in _ENDINGS or "logprobs" in choice:
        return None
    if not (body.get("id") and isinstance(body["id"], str) and isinstance(body.get("created"), int)):
        return None
    read = {
        "index": 0,
        "finish_reason": "tool_calls" if reason == "stop" and "tool_calls" in message else reason,
        "message": message,
        "provider_specific_fields": {name: value for name, value in choice.items() if name != "index"},
    }
    return _present(body) | {"object": "chat.completion", "choices": [read], "usage": usage}


def _message(sent: Any) -> Json | None:
    if not isinstance(sent, dict):
        return None
    said = {name: value for name, value in sent.items() if value not in (None, [])}
    if not said.keys() <= {*_SAID, *_SAID_BESIDE} or said.get("role") != "assistant":
        return None
    if not all(
        isinstance(said.get(name, ""), str) for name in ("content", "reasoning_content", "reasoning", "refusal")
    ):
        return None
    if said.get("content", "").startswith(_THINKING_TAGS):
        return None
    message = {name: said[name] for name in _SAID if name in said}
    if "reasoning" in said and "reasoning_content" not in sent:
        message["reasoning_content"] = said["reasoning"]
    if beside := {name: said[name] for name in _SAID_BESIDE if name in said}:
        message["provider_specific_fields"] = beside
    calls = said.get("tool_calls", [])
    return message if isinstance(calls, list) and all(map(_is_plain_call, calls)) else None


def _is_plain_call(call: Any) -> bool:
    if not isinstance(call, dict) or call.keys() - {"index"} != _CALL or call["type"] != "function":
        return False
    function = call["function"]
    if not isinstance(function, dict) or function.keys() != {"name", "arguments"}:
        return False
    texts = (call["id"], function["name"], function["arguments"])
    return all(text and isinstance(text, str) for text in texts) and function["name"] != "multi_tool_use.parallel"


def _usage(sent: Any) -> Json | None:
    if not isinstance(sent, dict):
        return None
    usage = _present(sent)
    if not usage.keys() <= {*_TOTALS, *_DETAILS, *_BILL} or any(type(usage.get(name)) is not int for name in _TOTALS):
        return None
    for name in usage.keys() & _DETAILS:
        if not isinstance(usage[name], dict):
            return None
        usage[name] = _present(usage[name])
        if not all(_DETAIL.fullmatch(detail) and type(count) is int for detail, count in usage[name].items()):
            return None
    return usage


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
