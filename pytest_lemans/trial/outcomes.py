"""The one place where a failure becomes an outcome."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_lemans.errors import AccountingError, LemansError
from pytest_lemans.results.model import Outcome, OutcomeName

DETAIL_LIMIT = 4000


class TrialFailure(Exception):
    """Ends a trial as invalid."""

    def __init__(self, name: OutcomeName, detail: str | None) -> None:
        super().__init__(detail)
        self.outcome = outcome(name, detail)


def outcome(name: OutcomeName, detail: str | None = None) -> Outcome:
    return Outcome(name=name, detail=detail[:DETAIL_LIMIT] if detail else None)


@contextmanager
def blame(name: OutcomeName) -> Iterator[None]:
    """Gives an expected failure in the block this outcome. The innermost block wins."""
    try:
        yield
    except LemansError as error:
        raise TrialFailure("accounting_error" if isinstance(error, AccountingError) else name, str(error)) from error


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, TrialFailure):
        return error.outcome
    if isinstance(error, KeyboardInterrupt):
        return outcome("cancelled", "the run was interrupted")
    frames = reversed(traceback.extract_tb(error.__traceback__)[-5:])
    stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
    return outcome("harness_crash", "\n".join([f"{type(error).__name__}: {str(error)[:2000]}", *stack]))
