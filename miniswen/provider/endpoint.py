"""Calling a model at its provider."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from miniswen.protocols import ContextOverflow, Ending, Failure, Reply, Spend
from miniswen.provider import direct, pricing
from miniswen.provider.faults import (
    Kind,
    ProviderError,
    Retrier,
    UnusableModel,
    explained,
    failure,
    is_first_call,
    kind_of_ending,
)
from miniswen.provider.pricing import Prices, Pricing
from miniswen.provider.settings import has_litellm, in_dialect, litellm, login_arguments, require_login

# One model at its provider, called directly or through litellm.

# Long enough for a long chain of thought, since the cost of a call that we give up on is never reported.
_CALL_TIMEOUT = 1200
# With the retries before it, a call must end within the hour that a gateway's clients wait.
_LONGEST_CALL_TIMEOUT = 2700
SMALLEST_THINKING_BUDGET = 1024
_LONGEST_KNOWN_OUTPUT = 128_000
# What a request can do without. Its tools and the format of its answer are not among them.
_HINTS = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("seed", "stop", "verbosity", "parallel_tool_calls", "n"),
)

# By name, since litellm's HTTP libraries are not ours to import.
_NEVER_SENT = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "PoolTimeout", "ProxyError"}
_BROKEN_REPLY = {"TransportError", "ClientPayloadError", "ServerDisconnectedError", "JSONDecodeError"}
_LIBRARY_PREFIX = re.compile(r"^(litellm\.\w+: |\w+Error: )+")
_REDIRECTS = (301, 302, 303, 307, 308)

SLOW_WORK = ThreadPoolExecutor(1)
"""For whatever may import litellm. It is one thread, since two could deadlock in that import."""

Excused = Callable[[], contextlib.AbstractContextManager[None]]
"""Marks time that is not the agent's."""


class Endpoint:
    def __init__(
        self, model: str, prices: Prices | None = None, max_output_tokens: int = 0, *, look_up: bool = False
    ) -> None:
        """`model` is `provider/id#effort`. Raises `UnusableModel` for what can be known without a call.

        With `look_up`, a missing price is looked for in today's price list. It may take seconds, to import litellm.
        """
        self.model = model
        self.name, _, self.effort = model.partition("#")
        self._route = direct.Route.to(self.name)
        if self._route:
            self._model_id, provider = self._route.model_id, self._route.provider
        else:
            self._model_id, provider = _locate(self.name)
            require_login(self.name, provider)
        self.pricing, searched = self._pricing(provider, prices), ""
        if look_up and not self.pricing.possible:
            searched = f" ({pricing.look_up(self.name)})"
            self.pricing = self._pricing(provider, prices)
        if not self.pricing.possible:
            raise UnusableModel(
                f"model {self.name} has no known price, so its spend could not be counted. Check its name, or price "
                f'it in bench.yml, in dollars per million tokens (0 is allowed): agent: {{prices: {{"{self.name}": '
                f"{{input: 1.25, output: 10}}}}}}{searched}"
            )
        if self.effort and _as_sent(self._model_id, provider, self.effort) is None:
            raise UnusableModel(
                f"model {self.name} does not take the reasoning effort {self.effort!r}. Remove #{self.effort} from its "
                "name, or, if it is a reasoning model, use an effort that it knows, such as low, medium or high."
            )
        self.timeout = _call_timeout()
        entry = self._entry()
        self._longest_output = (entry or {}).get("max_output_tokens") or 0
        self.output_cap = min(max_output_tokens, self._longest_output or max_output_tokens)
        if _thinking_budget(self._model_id, provider, self.effort) and 0 < self.output_cap <= SMALLEST_THINKING_BUDGET:
            raise UnusableModel(
                f"model {model} cannot think within {self.output_cap} tokens. Set agent.max_output_tokens above "
                f"{SMALLEST_THINKING_BUDGET}, or remove #{self.effort}."
            )
        # litellm takes some of OpenAI's models to another API.
        if provider == "openai" and entry is not None and entry.get("mode") != "chat":
            self._route = None

    def _entry(self) -> dict[str, Any] | None:
        """None for a model that the price list surely lacks."""
        if self._route and not pricing.may_be_listed(self._route.provider, self._model_id):
            return None
        return _registry_entry(self.name)

    def _pricing(self, provider: str, prices: Prices | None) -> Pricing:
        entry = self._entry() or {}
        listed = entry.get("input_cost_per_token") or entry.get("output_cost_per_token")
        source = pricing.source_of(self.name) if listed else None
        return Pricing(self.model, provider, f"{provider}/{self._model_id}", prices, source)

    def unanswered(self) -> ProviderError:
        """The model may have been writing all that time, so this is spend of an unknown size."""
        return ProviderError(f"it got no reply in {self.timeout:g} s", "unanswered", self.pricing.unknown())

    def cap(self, asked: object) -> int:
        """The tokens that a reply may have, if a request asks for so many. 0 is for no cap."""
        own = min(asked, self._longest_output or asked) if isinstance(asked, int) else 0
        return min((cap for cap in (self.output_cap, own) if cap > 0), default=0)

    def dearest(self, request: dict[str, Any], size: int) -> float:
        """The most that a request of any API, and of so many bytes, can cost."""
        cap = self.cap(request.get("max_tokens") or request.get("max_output_tokens"))
        return self.pricing.dearest(size, request.get("n", 1) * (cap or self._longest_output or _LONGEST_KNOWN_OUTPUT))

    def unfit(self, request: dict[str, Any]) -> list[str]:
        """The settings of a chat completion that this model is known to reject, or that its own effort replaces."""
        sent = functools.partial(_as_sent, self._model_id, self.pricing.provider)
        asked = request.get("reasoning_effort")
        effort = self.effort or (asked if asked and sent(asked) is not None else None)
        unfit = ["reasoning_effort"] if asked and asked != effort else []
        # Claude takes no sampling settings while it thinks.
        fixed = ("temperature", "top_p") if "thinking" in (sent(effort) or {}) else ()
        hints = [name for name in _HINTS if name in request]
        return unfit + [
            name for name in hints if name in fixed or sent(effort, name, json.dumps(request[name])) is None
        ]

    async def complete(self, request: dict[str, Any], excused: Excused = contextlib.nullcontext) -> Reply:
        """One attempt at a chat completion, which stays unchanged. Raises `ProviderError`."""
        if "reasoning_effort" in request:
            await load_litellm(excused)
        arguments = self._arguments(request)
        if self._route and self._passes_on(arguments.get("reasoning_effort")) and (body := self._route.body(arguments)):
            try:
                answer = await self._route.post(body, self.timeout, self.pricing.unknown())
            except asyncio.TimeoutError:
                raise self.unanswered() from None
            if answer.status not in _REDIRECTS:
                return await self._read(answer, excused)
            self._route = None
        await load_litellm(excused)
        return await self._through_litellm(arguments)

    def _passes_on(self, effort: str | None) -> bool:
        """Whether litellm would send the effort as it is."""
        if not effort:
            return True
        sent = _as_sent(self._model_id, self.pricing.provider, effort) or {}
        return {name: value for name, value in sent.items() if value} == {"reasoning_effort": effort}

    async def _read(self, answer: direct.Answer, excused: Excused) -> Reply:
        text, unknown = answer.body.decode(errors="replace"), self.pricing.unknown()
        body = _last_object([text.removeprefix("\ufeff")])
        if answer.status >= 300:
            raise failure(answer.status, body.get("error") or body or text, answer.headers, unknown)
        if not body:
            kind: Kind = "unknown" if _is_json(text) else "passing"
            raise ProviderError(f"no whole reply came: {text[:_LONGEST_MESSAGE]}", kind, unknown)
        choice = _first_choice(body)
        if self.pricing.provider == "openrouter" and (choice.get("error") or choice.get("finish_reason") == "error"):
            raise self._fault("the provider failed during generation", body, answer.headers)
        completion = None if body.get("error") else direct.as_completion(body)
        if completion is None:
            await load_litellm(excused)
            try:
                completion = _dumped(_mended(json.loads(json.dumps(body))))
            except Exception as error:  # litellm raises whatever a reply of the wrong shape leads it to.
                raise self._fault(_words(error), body, answer.headers) from error
        return self._checked(completion, body)

    async def _through_litellm(self, arguments: dict[str, Any]) -> Reply:
        # A copy, because litellm edits messages in place.
        arguments = json.loads(json.dumps(arguments))
        arguments.update(
            model=self.name, max_retries=0, timeout=2 * self.timeout, **login_arguments(self.pricing.provider)
        )
        # litellm drops a reply that it takes for a failure, usage and all, and rewrites the reason why one ended.
        bodies: list[Any] = []
        arguments["logger_fn"] = lambda call: bodies.append(call.get("original_response"))
        try:
            # litellm's own timeout is for each read, so a reply that trickles would outlast it.
            response = await asyncio.wait_for(litellm().acompletion(**arguments), self.timeout)
        except asyncio.TimeoutError:
            raise self.unanswered() from None
        except Exception as error:
            raise self._failure(error, _last_object(bodies)) from error
        completion = _dumped(response)
        if upstream := response._hidden_params.get("upstream_provider"):
            completion["provider"] = upstream
        return self._checked(completion, _last_object(bodies))

    def _arguments(self, request: dict[str, Any]) -> dict[str, Any]:
        arguments = in_dialect(request, self.pricing.provider, self._model_id)
        if effort := self.effort or request.get("reasoning_effort"):
            arguments["reasoning_effort"] = effort
        budget = _thinking_budget(self._model_id, self.pricing.provider, effort)
        # Left to itself, litellm allows a model that thinks on a budget only 4,096 tokens beyond it.
        if cap := self.cap(request.get("max_tokens")) or (self._longest_output if budget else 0):
            arguments["max_tokens"] = cap
        if 0 < cap <= budget:
            # Anthropic wants a budget below the cap, and the answer needs room too.
            del arguments["reasoning_effort"]
            if cap > SMALLEST_THINKING_BUDGET:
                arguments["thinking"] = {"type": "enabled", "budget_tokens": max(cap // 2, SMALLEST_THINKING_BUDGET)}
        return arguments

    def _checked(self, completion: dict[str, Any], body: dict[str, Any]) -> Reply:
        choice = _first_choice(completion)
        said = choice.get("message") or {}
        calls = said.get("tool_calls") or []
        wrote = bool(calls or said.get("content"))
        # litellm keeps a stated cost for only some providers.
        stated = body.get("usage")
        cost = {"cost": stated["cost"]} if isinstance(stated, dict) and "cost" in stated else {}
        spend = self.pricing.spend(cost | (completion.get("usage") or {}), completion.get("service_tier"), wrote=wrote)
        kind, reason = _ending(choice, _first_choice(body))
        # Whole calls can be run, whatever else the server has to say of the reply.
        if kind == "passing" or (kind and not (calls and all(map(_is_whole, calls)))):
            raise ProviderError(f"the reply ended with {reason}", kind, spend)
        return Reply(completion, spend)

    def _failure(self, error: Exception, body: dict[str, Any]) -> ProviderError:
        """litellm guesses a class and a status from an error's words, so the provider's own are dug out."""
        causes = _causes(error)
        classes = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        text = _words(error)
        headers = getattr(error, "litellm_response_headers", None) or {}
        unknown = self.pricing.unknown()
        for cause in reversed(causes):
            if type(cause).__name__.endswith("HTTPStatusError"):
                response = cause.response  # type: ignore[attr-defined]
                said = _last_object([response.text])
                return failure(response.status_code, said.get("error") or said or response.text, headers, unknown)
        if isinstance(error, litellm().UnsupportedParamsError):
            return ProviderError(text, "account")
        if classes & _NEVER_SENT:
            return ProviderError(text, "passing")
        if classes & _BROKEN_REPLY:
            return ProviderError(f"no whole reply came: {text}", "passing", unknown)
        return self._fault(text, body, headers)

    def _fault(self, text: str, body: dict[str, Any], headers: Mapping[str, str]) -> ProviderError:
        """Of a reply that came with a good status, and cannot be used."""
        choice, unknown = _first_choice(body), self.pricing.unknown()
        fault = failure(0, choice.get("error") or body.get("error") or text, headers, unknown)
        kind, reason = _ending({}, choice)
        if kind and (kind == "malformed" or fault.kind == "unknown"):
            fault = ProviderError(f"the reply ended with {reason}: {fault}", kind, retry_after=fault.retry_after)
        if usage := body.get("usage") or body.get("usageMetadata"):
            fault.spend = self.pricing.spend(usage)
        elif choice or not (body.get("error") or fault.kind == "account"):
            fault.spend = unknown
        return fault


async def load_litellm(excused: Excused) -> None:
    """In a thread, so that other calls go on."""
    if not has_litellm():
        with excused():
            await asyncio.get_running_loop().run_in_executor(SLOW_WORK, litellm)


def _mended(body: dict[str, Any]) -> Any:
    convert = litellm("litellm_core_utils.llm_response_utils.convert_dict_to_response").convert_to_model_response_object
    return convert(body, litellm().ModelResponse())


def _dumped(response: Any) -> dict[str, Any]:
    return dict(response.model_dump(mode="json", exclude_none=True, warnings=False))


def _words(error: Exception) -> str:
    return _LIBRARY_PREFIX.sub("", str(error)) or type(error).__name__


def _ending(read: dict[str, Any], sent: dict[str, Any]) -> tuple[Kind | None, str]:
    """What the end of a reply shows, from its choice as litellm read it and as the provider sent it."""
    native = (read.get("provider_specific_fields") or {}).get("native_finish_reason")
    reason = sent.get("finish_reason") or native or read.get("finish_reason")
    # A router states its upstream's reason beside its own. That one is free text, so only a known fault counts.
    upstream = sent.get("native_finish_reason")
    if kind_of_ending(upstream) not in (None, "unknown"):
        reason = upstream
    return kind_of_ending(reason), str(reason)


def _is_whole(call: dict[str, Any]) -> bool:
    return bool(_last_object([(call.get("function") or {}).get("arguments")]))


def _first_choice(completion: dict[str, Any]) -> dict[str, Any]:
    choices = completion.get("choices")
    return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}


def _last_object(texts: list[Any]) -> dict[str, Any]:
    for text in reversed(texts):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict):
                return value
    return {}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _call_timeout() -> float:
    text = os.environ.get("LEMANS_CALL_TIMEOUT") or str(_CALL_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_CALL_TIMEOUT:
            return float(text)
    raise UnusableModel(
        f"LEMANS_CALL_TIMEOUT is {text!r}. Set it to seconds, above 0 and up to {_LONGEST_CALL_TIMEOUT}."
    )


@functools.lru_cache(maxsize=256)
def _as_sent(
    model_id: str, provider: str, effort: str | None, name: str = "seed", value: str = "null"
) -> dict[str, Any] | None:
    """What litellm makes of an effort and one more setting, whose value is JSON. None if it knows them to fail."""
    library = litellm()
    try:
        given = {"reasoning_effort": effort, name: json.loads(value)}
        return dict(library.get_optional_params(model=model_id, custom_llm_provider=provider, **given))
    except Exception:  # The class varies by provider.
        return None


def _thinking_budget(model_id: str, provider: str, effort: str | None) -> int:
    """The tokens that litellm turns `effort` into, as it does for older Claude models. Otherwise 0."""
    sent = (_as_sent(model_id, provider, effort) if effort else None) or {}
    return int((sent.get("thinking") or {}).get("budget_tokens") or 0)


def _locate(name: str) -> tuple[str, str]:
    library = litellm()
    try:
        model_id, provider, *_ = library.get_llm_provider(name)
    except Exception as error:
        raise UnusableModel(
            f"model {name} names no known provider. Write it as PROVIDER/ID, with a provider such as openai, "
            "anthropic or openrouter. For a server of your own, use openai/ID and set OPENAI_API_BASE."
        ) from error
    return model_id, provider


def _registry_entry(name: str) -> dict[str, Any]:
    library = litellm()
    try:
        return dict(library.get_model_info(name))
    except Exception:  # The class that litellm raises for an unlisted model varies by provider.
        return {}


# The `Model` that calls its provider from this process, with retries and prices.

_T = TypeVar("_T")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_SHORTEST_SECRET = 8
_LONGEST_MESSAGE = 1000


class LitellmModel:
    def __init__(self, model: str, prices: Prices | None = None, max_output_tokens: int = 0) -> None:
        """`model` is `provider/id#effort`. Raises `UnusableModel` for what can be known without a call."""
        self._endpoint = Endpoint(model, prices, max_output_tokens)
        self._retrier = self._wait_for(_new_retrier())

    @property
    def waited(self) -> float:
        """Seconds lost to failed attempts and the pauses after them."""
        return self._retrier.waited

    def complete(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> Reply:
        request = {"messages": list(messages), "tools": list(tools), "prompt_cache_key": cache_id}
        if not tools:
            del request["tools"]
        billed: list[Spend] = []
        try:
            return replace(self._reply(request, billed), lost=billed)
        except Ending as ending:
            ending.lost = billed
            raise

    def _reply(self, request: dict[str, Any], billed: list[Spend]) -> Reply:
        """Leaves in `billed` what was spent on anything but the reply. A signal may end it during a call."""

        async def attempt() -> Reply:
            billed.append(self._endpoint.pricing.unknown())
            try:
                reply = await self._endpoint.complete(request, self._retrier.excused)
            except ProviderError as error:
                if error.kind not in ("refusal", "malformed"):
                    billed[-1:] = [error.spend] if error.spend else []
                    raise
                reply = Reply.of_error(_without_secrets(str(error)), error.spend, refused=error.kind == "refusal")
            billed.pop()
            return reply

        try:
            return self._wait_for(self._retrier.call(attempt, lambda: True))
        except ProviderError as error:
            kind, said = explained(error, self._endpoint.model, first_call=is_first_call(request))
            said = _without_secrets(said).replace("agent.max_output_tokens", "--max-output-tokens")
            raise (ContextOverflow if kind == "overflow" else Failure)(said) from None

    def _wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, _event_loop())
        try:
            return future.result()
        finally:
            future.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because litellm ties its connections and background tasks to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _new_retrier() -> Retrier:
    return Retrier()


def _without_secrets(text: str) -> str:
    """Providers quote keys in their errors. Filtering comes first, as a cut could leave half a key."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<filtered>")
    return " ".join(text.split())[:_LONGEST_MESSAGE]
