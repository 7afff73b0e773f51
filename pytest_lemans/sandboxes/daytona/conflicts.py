"""Daytona answers 409 while a sandbox is between two states."""

from collections.abc import Callable
from typing import TypeVar

from pytest_lemans.errors import TransferError
from pytest_lemans.sandboxes.daytona.retries import CallError, retrying

T = TypeVar("T")


def despite_conflicts(call: Callable[[], T]) -> T:
    """Repeats a call of a `Machine`, which itself repeats only after other passing failures."""

    def attempt() -> T:
        try:
            return call()
        except TransferError as error:
            if isinstance(error.__cause__, CallError) and error.__cause__.status == 409:
                raise error.__cause__ from None
            raise

    return retrying("reach the sandbox", attempt, lambda error: error.status == 409)
