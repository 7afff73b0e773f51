"""How a trial reads as a pytest report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line, printable
from pytest_lemans.trial.evidence import grading_lines, quoted

if TYPE_CHECKING:
    import pytest

Word = Literal["SOLVED", "PARTIAL", "UNSOLVED", "INVALID", "BROKEN", "REJECTED", "UNEARNED"]
PASSING = frozenset({"SOLVED", "REJECTED"})

# Attributes of a report, which is all that reaches the controller.
WORD = "lemans_word"
FATAL = "lemans_fatal"

_EXPLANATIONS = {
    "BROKEN": "the task is broken: its own solution scores 0",
    "UNEARNED": "the task is broken: it gives a reward for doing nothing",
}


def word_of(result: Result) -> Word:
    if not result.scored:
        return "INVALID"
    if result.agent == "nop":
        return "UNEARNED" if result.reward else "REJECTED"
    if result.solved:
        return "SOLVED"
    if result.reward:
        return "PARTIAL"
    return "BROKEN" if result.agent == "oracle" else "UNSOLVED"


@dataclass(frozen=True)
class Status:
    word: Word
    text: str = ""
    properties: tuple[tuple[str, object], ...] = ()
    fatal: str | None = None
    """The message of a config error, which stops the run."""
    untried: bool = False
    seconds: float | None = None

    @property
    def is_error(self) -> bool:
        """It says nothing of the agent."""
        return self.word == "INVALID" or self.untried

    @classmethod
    def broken(cls, reason: str, evidence: str) -> Self:
        advice = "No model was called. Mend the task or this machine; --lemans-no-proof tries it all the same."
        return cls("BROKEN", "\n".join(filter(None, [f"the task is broken: {reason}", evidence, advice])), untried=True)

    @classmethod
    def of(cls, trial: StoredTrial) -> Self:
        word = word_of(trial.result)
        text = "" if word in PASSING else _failure_text(trial, word)
        return cls(word, text, _properties(trial.result), seconds=trial.result.duration)

    @classmethod
    def stopped(cls, trial: StoredTrial | None, message: str) -> Self:
        """The message is shown once, at the end, however many trials met it."""
        text = "a config error stopped the run"
        if trial is None:
            return cls("INVALID", text, fatal=message)
        return cls(
            "INVALID", f"{text}\ntrial: {printable(str(trial.directory.path))}", _properties(trial.result), message
        )

    @classmethod
    def lost(cls, error: BaseException) -> Self:
        return cls(
            "INVALID", f"harness_crash: no result is stored: {one_line(f'{type(error).__name__}: {error}', 500)}"
        )

    def stamp(self, report: pytest.TestReport) -> None:
        """Make the report of an item's call say this."""
        report.outcome = "passed" if self.word in PASSING else "failed"
        report.longrepr = self.text or None
        if self.is_error:
            # JUnit and the terminal know an error from a failure only by its phase.
            report.when = "setup"
        setattr(report, WORD, self.word)
        if self.fatal:
            setattr(report, FATAL, printable(self.fatal))


def terminal_status(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """pytest's own categories are kept: with others it leaves out the failures and the short summary."""
    word = getattr(report, WORD, None)
    if word is None:
        return None
    if report.when == "setup":
        return "error", "E", word
    return ("passed", ".", word) if word in PASSING else ("failed", "F", word)


def _properties(result: Result) -> tuple[tuple[str, object], ...]:
    usage = result.usage
    counted = [count for count in (usage.input_tokens, usage.output_tokens) if count is not None] if usage else []
    values = {
        "trial": result.trial,
        "task": result.task,
        "agent": result.agent,
        "model": result.model,
        "variant": result.variant,
        "reward": result.reward,
        "credit": result.credit,
        "outcome": result.outcome.name,
        "cost_usd": usage and usage.cost_usd,
        "known_cost_usd": usage and usage.known_cost_usd,
        "unknown_calls": usage and usage.unknown_calls,
        "steps": usage and usage.steps,
        "tokens": sum(counted) if counted else None,
        "profile_digest": result.profile_digest,
        "task_digest": result.task_digest,
        "settings_digest": result.settings_digest,
    }
    return tuple(
        (name, one_line(value, 500) if isinstance(value, str) else value)
        for name, value in values.items()
        if value is not None
    )


def _failure_text(trial: StoredTrial, word: Word) -> str:
    result = trial.result
    detail = (result.outcome.detail or "").strip()
    if word == "INVALID":
        lines = [": ".join(filter(None, [result.outcome.name, one_line(detail)]))]
        if detail != one_line(detail):
            lines += quoted(detail)
    else:
        lines = [_EXPLANATIONS.get(word) or f"reward {result.reward:g}"]
        if result.outcome.name != "completed" or detail:
            lines.append(": ".join(filter(None, [result.outcome.name, one_line(detail, 500)])))
    return "\n".join([*lines, *grading_lines(trial), f"trial: {printable(str(trial.directory.path))}"])
