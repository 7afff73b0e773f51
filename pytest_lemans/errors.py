"""The failures that the harness expects. Anything else is a crash."""

from typing import Any


class LemansError(Exception):
    """A failure whose message is written for the user, and is shown without a traceback."""


class ConfigError(LemansError):
    """The bench, a flag or the machine must be fixed before any trial can run. It stops the run."""


class SandboxError(LemansError):
    """The sandbox itself failed. A command that fails inside it is a result, not this."""


class TransferError(SandboxError):
    """The sandbox works, but what was to be copied is missing, unreadable or over its limit."""


class GatewayError(LemansError):
    """The gateway or the model provider failed."""


class AccountingError(LemansError):
    """Money was spent that cannot be priced."""


class GradingError(LemansError):
    """The grader gave no verdict."""


class UnsupportedError(ConfigError):
    """One task asks for what cannot be given here. Its trials are skipped, and the others run."""


class IncompleteRun(LemansError):
    """`run` has ended, but some trial has no result or `fail_under` is not met. `results` has the rest."""

    def __init__(self, reason: str, results: list[Any]) -> None:
        super().__init__(reason)
        self.results = results
