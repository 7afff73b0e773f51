"""One attempt at the provider. The reply is held until it is whole, so that a broken one can be retried unseen."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from miniswen.protocols import Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.errors import ProviderError, classify
from pytest_lemans.gateway.account import Recorder
from pytest_lemans.gateway.passthrough.allowed import Json
from pytest_lemans.gateway.passthrough.metering import spend_of
from pytest_lemans.gateway.passthrough.transcript import Transcript, read_document, read_stream

EVENT_STREAM = "text/event-stream"

_LARGEST_REPLY = 128 * 2**20
_CONNECT_TIMEOUT = 60
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "x-openai-internal-codex-responses-lite")
# In litellm's order.
_BASE_URLS = {
    "anthropic": ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE", "https://api.openai.com/v1"),
    "openrouter": ("OPENROUTER_API_BASE", "https://openrouter.ai/api/v1"),
}
# An error inside a stream has a name in place of a status. Any other name is taken for a passing fault.
_STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "context_length_exceeded": 400,
    "request_too_large": 413,
    "authentication_error": 401,
    "billing_error": 402,
    "insufficient_quota": 402,
    "permission_error": 403,
    "not_found_error": 404,
}


@dataclass
class Answer:
    body: bytes = b""
    status: int | None = None
    content_type: str = ""
    retry_after: str = ""
    fault: Exception | None = None
    """What ended the exchange early."""


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, path: str, sent: Mapping[str, str]) -> None:
        """`path` is what follows `/v1/`, and `sent` the client's headers."""
        self._session = session
        self._pricing = endpoint.pricing
        self._timeout = aiohttp.ClientTimeout(total=endpoint.timeout, sock_connect=_CONNECT_TIMEOUT)
        self._url = f"{_base_url(self._pricing.provider)}/{path}"
        passed = {name: sent[name] for name in _PASSED_HEADERS if name in sent}
        self._headers = passed | _credentials(self._pricing.provider)

    async def call(self, request: Json, record: Recorder) -> Answer:
        """Records what may be billed. Raises `ProviderError`."""
        answer = await self.exchange(request)
        if answer.status not in (200, None):
            raise _failure(answer.status, read_document(answer.body).error, answer)
        transcript = (read_stream if answer.content_type == EVENT_STREAM else read_document)(answer.body)
        if transcript.whole and not transcript.error:
            record(spend_of(transcript, self._pricing))
            if request.get("stream") and answer.content_type != EVENT_STREAM:
                raise ProviderError("the provider did not stream its reply", "rejected")
            return answer
        self._record_broken(transcript, answer, record)
        if error := transcript.error:
            code = error.get("code") or error.get("type")
            raise _failure(code if isinstance(code, int) else _STATUS_OF_ERROR.get(str(code), 500), error, answer)
        raise ProviderError(f"no whole reply came: {answer.fault or 'it was cut off'}", "transient")

    async def exchange(self, request: Json) -> Answer:
        answer, body = Answer(), bytearray()
        try:
            # A redirect would carry the key elsewhere.
            async with self._session.post(
                self._url, json=request, headers=self._headers, timeout=self._timeout, allow_redirects=False
            ) as response:
                answer.status, answer.content_type = response.status, response.content_type
                answer.retry_after = response.headers.get("Retry-After", "")
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _LARGEST_REPLY:
                        break
        except (aiohttp.ClientError, OSError) as error:
            answer.fault = error
        answer.body = bytes(body)
        return answer

    def _record_broken(self, transcript: Transcript, answer: Answer, record: Recorder) -> None:
        spend = spend_of(transcript, self._pricing)
        stated = spend != Spend()
        if stated:
            record(spend, turns=0)
        # The model may have been writing all the time that a stalled call took.
        stalled = isinstance(answer.fault, TimeoutError) and not isinstance(answer.fault, aiohttp.ClientError)
        turned_away = not transcript.began or (transcript.error and not transcript.wrote)
        if stalled or not (stated or turned_away):
            record(Spend(), turns=0)


class _Failure(Exception):
    """Shaped like litellm's errors, so that the same rules sort it."""

    def __init__(self, text: str, status: int, retry_after: str) -> None:
        super().__init__(text)
        self.status_code = status
        self.litellm_response_headers = {"retry-after": retry_after}


def _failure(status: int, error: Json | None, answer: Answer) -> ProviderError:
    text = json.dumps(error) if error else answer.body.decode(errors="replace")
    return classify(_Failure(f"status {status}: {text}", status, answer.retry_after))


def _base_url(provider: str) -> str:
    *variables, default = _BASE_URLS[provider]
    base = next(filter(None, map(os.environ.get, variables)), default).rstrip("/")
    return base.removesuffix("/v1/messages").removesuffix("/v1") + "/v1" if provider == "anthropic" else base


def _credentials(provider: str) -> dict[str, str]:
    key = os.environ.get(f"{provider.upper()}_API_KEY", "").strip()
    if provider != "anthropic":
        return {"Authorization": f"Bearer {key}"}
    if key:
        return {"x-api-key": key}
    return {"Authorization": f"Bearer {os.environ.get('ANTHROPIC_AUTH_TOKEN', '').strip()}"}
