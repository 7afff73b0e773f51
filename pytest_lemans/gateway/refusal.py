"""How the gateway says no."""

from typing import Literal

Reason = Literal[
    "config",
    "invalid_request",
    "invalid_token",
    "forbidden",
    "cost_limit",
    "accounting",
    "context_overflow",
    "refusal",
    "malformed",
    "provider",
    "internal",
]

_STATUSES: dict[Reason, int] = {
    "config": 400,
    "invalid_request": 400,
    "invalid_token": 401,
    "forbidden": 403,
    "cost_limit": 402,
    "accounting": 402,
    "context_overflow": 400,
    "refusal": 400,
    "malformed": 400,
    "provider": 502,
    "internal": 500,
}


class Refusal(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = _STATUSES[reason]
