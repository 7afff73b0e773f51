"""A trial's spend, one line a model call. It is written as the calls happen, so it outlives a crash."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from pytest_lemans.results.files import append_line, json_text, write_atomically
from pytest_lemans.results.model import CostSource, Record, Usage

LEDGER = "spend.jsonl"
_RARE_KEYS = ("known_cost_usd", "unknown_calls", "guessed_cost_usd", "in_flight")


class Spend(Record):
    """One line a model call. It is written when the call begins, and replaced before the agent gets the reply."""

    stores_nulls = True

    step: int
    """The task's step, from 1."""
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the line was written."""
    turns: int = 1
    """0 for a call that failed. More than one only where an agent reports its own spend, all at once."""
    input_tokens: int = 0
    """Tokens sent, cached ones included."""
    output_tokens: int = 0
    """Tokens received."""
    cached_tokens: int = 0
    """Those of the input that were read from the provider's cache."""
    cost_usd: float | None = None
    """Null means unknown, never free. Limits count such a call as the trial's dearest."""
    cost_source: CostSource | None = None
    """Where the price came from, as in `result.json`."""
    known_cost_usd: float | None = None
    """Only without `cost_usd`: what the part that is known came to."""
    unknown_calls: int | None = None
    """Only on a line that stands for several calls."""
    guessed_cost_usd: float | None = None
    """Only without `cost_usd`: what the size of the request suggests. It is for limits, never for a total."""
    in_flight: bool | None = None
    """The call has begun. Its end replaces this line, so in a trial that is over, it was never heard from."""

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in super().stored().items() if value is not None or name not in _RARE_KEYS}

    @classmethod
    def of(cls, usage: Usage, step: int) -> "Spend":
        """One line for spend that did not pass the gateway call by call."""
        return cls(step=step, turns=usage.steps or 0, **usage.model_dump(exclude_none=True, exclude={"steps"}))


def append_spend(path: Path, spend: Spend) -> None:
    append_line(path, _line(spend))


def replace_spend(path: Path, begun: Spend, ended: Spend | None) -> None:
    """Put what a call cost in place of its `in_flight` line, at one stroke. None is for a call that was not billed."""
    before, _, after = path.read_bytes().rpartition(_line(begun).encode())
    write_atomically(path, before + after + (_line(ended).encode() if ended else b""))


def _line(spend: Spend) -> str:
    return json_text(spend.stored(), indent=None)


def read_spend(path: Path) -> list[Spend]:
    """A last line that is still being written is left out. Any other damaged line is a call of unknown cost."""
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except FileNotFoundError:
        return []
    spends: list[Spend] = []
    for line in filter(bytes.strip, lines):
        try:
            spends.append(Spend.model_validate_json(line))
        except ValidationError:
            if line.endswith(b"\n"):
                spends.append(Spend(step=spends[-1].step if spends else 1))
    return spends


def usage_of(spends: Iterable[Spend]) -> Usage:
    """No calls cost 0."""
    calls = (
        Usage(
            input_tokens=spend.input_tokens,
            output_tokens=spend.output_tokens,
            cached_tokens=spend.cached_tokens,
            steps=spend.turns,
            cost_usd=spend.cost_usd,
            known_cost_usd=spend.known_cost_usd,
            unknown_calls=spend.unknown_calls,
            cost_source=spend.cost_source,
        )
        for spend in spends
    )
    return Usage.total(calls) or Usage.zero()


def reserve_for(spends: Sequence[Spend]) -> float:
    """What a limit sets aside for the calls of unknown cost: for each, as much as the dearest of the others."""
    unknown = [spend for spend in spends if spend.cost_usd is None]
    if not unknown:
        return 0.0
    dearest = max(((spend.cost_usd or spend.known_cost_usd or 0) / max(spend.turns, 1) for spend in spends), default=0)
    return math.fsum((spend.unknown_calls or 1) * (dearest or spend.guessed_cost_usd or 0) for spend in unknown)


def presumed_cost(spends: Sequence[Spend]) -> float:
    """What counts against a limit."""
    return math.fsum(spend.cost_usd or spend.known_cost_usd or 0 for spend in spends) + reserve_for(spends)
