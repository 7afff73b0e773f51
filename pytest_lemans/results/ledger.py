"""A trial's spend, one line a model call. It is written as the calls happen, so it outlives a crash."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field, ValidationError

from pytest_lemans.results.encoding import json_text
from pytest_lemans.results.files import append_line
from pytest_lemans.results.model import CostSource, Record, Usage

LEDGER = "spend.jsonl"


class Spend(Record):
    stores_nulls = True

    step: int
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    turns: int = 1
    """More than one only where an agent reports its own spend, all at once."""
    input_tokens: int = 0
    """Cached tokens included."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = None
    """None means unknown, never free."""
    cost_source: CostSource | None = None

    @classmethod
    def of(cls, usage: Usage, step: int) -> "Spend":
        """One line for spend that did not pass the gateway call by call."""
        return cls(step=step, turns=usage.steps or 0, **usage.model_dump(exclude_none=True, exclude={"steps"}))


def append_spend(path: Path, spend: Spend) -> None:
    append_line(path, json_text(spend.stored(), indent=None))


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
            cost_source=spend.cost_source,
        )
        for spend in spends
    )
    return Usage.total(calls) or Usage.zero()
