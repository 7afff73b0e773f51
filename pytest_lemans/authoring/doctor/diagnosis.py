"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

from pytest_lemans.errors import LemansError

State = Literal["ok", "note", "not set up", "warning", "FAILED"]


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    state: State
    detail: str
    """For a failure, the cause and the fix."""


def explained(error: Exception) -> str:
    """An extension may raise anything, and the rest must still be examined."""
    return str(error) if isinstance(error, LemansError) else f"{type(error).__name__}: {error}"
