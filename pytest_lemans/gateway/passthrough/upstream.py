"""One attempt at the provider. The reply is held until it is whole, so that a broken one can be retried unseen."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp

from miniswen.protocols import Spend
from miniswen.provider.endpoint import Endpoint
from miniswen.provider.faults import ProviderError, failure, kind_of_ending
from miniswen.provider.settings import USUAL_URLS, base_url
from pytest_lemans.gateway.passthrough.allowed import Json
from pytest_lemans.gateway.passthrough.transcript import Transcript, read_document, read_stream

EVENT_STREAM = "text/event-stream"

_LARGEST_REPLY = 128 * 2**20
_CONNECT_TIMEOUT = 60
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "x-openai-internal-codex-responses-lite")


@dataclass
class Answer:
    body: bytes = b""
    status: int | None = None
    content_type: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    spend: Spend = field(default_factory=Spend)
    fault: Exception | None = None
    """What ended the exchange early."""


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, path: str, sent: Mapping[str, str]) -> None:
        """`path` is what follows `/v1/`, and `sent` the client's headers."""
        self._session = session
        self._endpoint = endpoint
        self._pricing = endpoint.pricing
        self._timeout = aiohttp.ClientTimeout(total=endpoint.timeout, sock_connect=_CONNECT_TIMEOUT)
        self._url = f"{_base_url(self._pricing.provider)}/{path}"
        passed = {name: sent[name] for name in _PASSED_HEADERS if name in sent}
        self._headers = passed | _credentials(self._pricing.provider)

    async def call(self, request: Json) -> Answer:
        """Raises `ProviderError`."""
        answer = await self.exchange(request)
        if answer.status not in (200, None):
            said = read_document(answer.body).error or answer.body.decode(errors="replace")
            raise failure(answer.status, said, answer.headers, self._pricing.unknown())
        transcript = (read_stream if answer.content_type == EVENT_STREAM else read_document)(answer.body)
        # An error before the model's first word adds nothing to what was stated.
        counted = transcript.counted or bool(transcript.error and not transcript.wrote)
        answer.spend = self._pricing.spend(
            transcript.usage, transcript.service_tier, wrote=transcript.wrote, whole=counted
        )
        if transcript.error or not transcript.whole:
            raise self._broken(transcript, answer)
        # The programs deal with a reply that has filled the context.
        if (kind := kind_of_ending(transcript.stop_reason)) and kind != "overflow":
            raise ProviderError(f"the reply ended with {transcript.stop_reason}", kind, answer.spend)
        if not (transcript.wrote or answer.spend.output_tokens) and transcript.stop_reason in (None, "end_turn"):
            raise ProviderError("the provider sent an empty completion", "unknown", answer.spend)
        if request.get("stream") and answer.content_type != EVENT_STREAM:
            raise ProviderError("the provider did not stream its reply", "unknown", answer.spend)
        return answer

    async def exchange(self, request: Json) -> Answer:
        answer, body = Answer(), bytearray()
        try:
            # A redirect would carry the key elsewhere.
            async with self._session.post(
                self._url, json=request, headers=self._headers, timeout=self._timeout, allow_redirects=False
            ) as response:
                answer.status, answer.content_type = response.status, response.content_type
                answer.headers = response.headers
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _LARGEST_REPLY:
                        break
        except (aiohttp.ClientError, OSError) as error:
            answer.fault = error
        answer.body = bytes(body)
        return answer

    def _broken(self, transcript: Transcript, answer: Answer) -> ProviderError:
        if transcript.error:
            error = failure(0, transcript.error, answer.headers, self._pricing.unknown())
            if transcript.usage or transcript.wrote:
                error.spend = answer.spend
            return error
        if isinstance(answer.fault, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return ProviderError(str(answer.fault), "passing")
        if isinstance(answer.fault, TimeoutError):
            error = self._endpoint.unanswered()
        else:
            error = ProviderError(f"no whole reply came: {answer.fault or 'it was cut off'}", "passing")
        error.spend = answer.spend
        return error


def _base_url(provider: str) -> str:
    base = (base_url(provider) or USUAL_URLS[provider]).rstrip("/")
    return base.removesuffix("/v1/messages").removesuffix("/v1") + "/v1" if provider == "anthropic" else base


def _credentials(provider: str) -> dict[str, str]:
    key = os.environ.get(f"{provider.upper()}_API_KEY", "").strip()
    if provider != "anthropic":
        return {"Authorization": f"Bearer {key}"}
    if key:
        return {"x-api-key": key}
    return {"Authorization": f"Bearer {os.environ.get('ANTHROPIC_AUTH_TOKEN', '').strip()}"}
