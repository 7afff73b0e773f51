"""The things that the loop needs, and the ways in which it ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Message = dict[str, Any]
"""One entry of the history, as the result file stores it."""


@dataclass(frozen=True)
class Spend:
    """What one call cost. None means unknown, never free."""

    input_tokens: int | None = None
    """Cached tokens included."""
    output_tokens: int | None = None
    cached_tokens: int | None = None
    thinking_tokens: int | None = None
    cost_usd: float | None = None
    cost_source: dict[str, Any] | None = None
    known_cost_usd: float | None = None
    """Only where `cost_usd` is None: what the part that the provider stated came to."""


@dataclass(frozen=True)
class Reply:
    completion: dict[str, Any]
    """In the chat completions format. One that stands for an error has the provider's words in `provider_error`."""
    spend: Spend
    lost: Sequence[Spend] = ()
    """The failed attempts before it that may have been billed."""

    @classmethod
    def of_error(cls, words: str, spend: Spend | None, *, refused: bool) -> Reply:
        """A refusal or a bad tool call that the provider reported as an error. It is a turn like any other."""
        message = {"role": "assistant", "content": ""}
        choice = {"index": 0, "message": message, "finish_reason": "content_filter" if refused else "stop"}
        return cls({"choices": [choice], "provider_error": words}, spend or Spend(0, 0, 0, 0, 0.0))


class Model(Protocol):
    def complete(self, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], cache_id: str) -> Reply:
        """Messages and tools are in the chat completions format, and must stay unchanged.

        Raises an `Ending` when there is no reply.
        """


@dataclass(frozen=True)
class Output:
    exit_code: int
    text: str
    timed_out: bool = False


class Shell(Protocol):
    def run(self, command: str, timeout: float, environment: dict[str, str]) -> Output:
        """Run `command` in a new bash in the workdir. Raises `Failure` only if the shell itself is broken."""


class Tools(Protocol):
    """Further tools beside bash, such as those of MCP servers."""

    @property
    def definitions(self) -> Sequence[dict[str, Any]]:
        """In the chat completions format."""

    def call(self, name: str, arguments: dict[str, Any], timeout: float) -> Output:
        """A tool that fails gives an exit code other than 0."""


class Ending(Exception):
    """Ends a run with `status`. Its text, if any, says why."""

    status: str
    lost: Sequence[Spend] = ()
    """The attempts at a call without a reply that may have been billed."""


class Submitted(Ending):
    status = "submitted"

    def __init__(self, submission: str) -> None:
        super().__init__()
        self.submission = submission


class StepLimit(Ending):
    status = "step_limit"


class TimeLimit(Ending):
    status = "time_limit"


class CostLimit(Ending):
    status = "cost_limit"


class ContextOverflow(Ending):
    status = "context_overflow"


class TooManyFormatErrors(Ending):
    status = "format_error"


class Refused(Ending):
    status = "content_filter"


class Failure(Ending):
    """The model or the shell broke, through no fault of the agent's."""

    status = "error"
