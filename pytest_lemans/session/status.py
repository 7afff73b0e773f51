"""How a trial reads as a pytest report."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import pytest

from pytest_lemans.graders.checks import CHECKS, failed_checks
from pytest_lemans.results.model import Result
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.text import one_line, printable, tail
from pytest_lemans.trial.stage import last_grading_name

Word = Literal["SOLVED", "PARTIAL", "UNSOLVED", "INVALID", "BROKEN", "REJECTED", "UNEARNED"]
PASSING = frozenset({"SOLVED", "REJECTED"})

# Attributes of a report, which is all that reaches the controller.
WORD = "lemans_word"
FATAL = "lemans_fatal"

_MOST_CHECKS = 20
_MOST_LINES = 30
_LOG_BYTES = 16_000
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

    @classmethod
    def of(cls, trial: StoredTrial) -> Self:
        word = word_of(trial.result)
        return cls(word, "" if word in PASSING else _failure_text(trial, word), _properties(trial.result))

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
        if self.word == "INVALID":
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
    if word == "INVALID":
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


def grading_lines(trial: StoredTrial) -> list[str]:
    """What the trial's last grading said."""
    result, directory = trial.result, trial.directory.path
    lines = [f"grade: {one_line(result.grade_detail, 500)}"] if result.grade_detail else []
    checks_file, log_file = (last_grading_name(result, name) for name in (CHECKS, "verifier.log"))
    if checks := failed_checks(directory / checks_file):
        lines += ["failed checks:", *(f"  - {one_line(check)}" for check in checks[:_MOST_CHECKS])]
        if len(checks) > _MOST_CHECKS:
            lines.append(f"  and {len(checks) - _MOST_CHECKS} more")
    if log := end_of(directory / log_file):
        lines += [f"end of {log_file}:", *quoted(log)]
    return lines


def quoted(text: str) -> list[str]:
    """Behind a bar, no line can pass for pytest's own, or for a command to a CI service."""
    return [f"  | {line}".rstrip() for line in tail(printable(text), 3000).splitlines()[-_MOST_LINES:]]


def end_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            return file.read(_LOG_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""
