"""How the harness talks to the gateway. It imports neither litellm nor aiohttp."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from miniswen.unix_http import post
from pytest_lemans.bench.task import Prices
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.gateway.address import CONTROL_SOCKET, LOG, MODEL_SOCKET
from pytest_lemans.gateway.purse import Purse
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.results.redaction import Redactor
from pytest_lemans.text import one_line

# Both only guard against a gateway that hangs. The first covers its start-up; the second, the slowest model call.
_CONTROL_TIMEOUT = 300
_CLOSE_TIMEOUT = 3600
_OUTCOMES: dict[str, OutcomeName] = {
    "cost_limit": "cost_ceiling_reached",
    "accounting": "accounting_error",
    "context_overflow": "completed",
    "refusal": "completed",
    "malformed": "completed",
}


@dataclass(frozen=True)
class Ending:
    """Why the latest call got no reply."""

    reason: str
    """A `refusal.Reason`."""
    message: str

    @property
    def outcome(self) -> OutcomeName:
        return _OUTCOMES.get(self.reason, "agent_error")


@dataclass(frozen=True)
class GrantReport:
    waited: float
    fatal: str | None
    """A fault that every other trial of this model would meet too, such as a bad key."""
    uncounted: str | None = None
    """Why no more calls were allowed after one whose cost could not be counted."""
    over_budget: bool = False
    """A call was refused because the whole run's budget is spent."""
    ending: Ending | None = None
    turns: int = 0
    """The calls that the model answered."""
    first_turn_after: float | None = None
    """Seconds from the grant to the first of them, without those `waited`."""
    stalled: bool = False
    """The last of them took far longer than its length explains."""


class GatewayClient:
    def __init__(self, address: str) -> None:
        self.address = address

    def check(self, model: str, prices: Prices | None) -> None:
        """Wait for start-up. Raise `ConfigError` for an unknown provider, a missing key or an unpriced model."""
        _control(self.address, "/check", model=model, prices=prices and asdict(prices))

    def throttled(self, models: Iterable[str]) -> set[str]:
        """Those whose provider has asked for a pause that is not yet over."""
        return set(_control(self.address, "/throttled", models=list(models)))

    def grant(
        self,
        *,
        model: str,
        prices: Prices | None,
        cost_limit: float | None,
        max_output_tokens: int,
        ledger: Path,
        step: int,
        purse: Purse | None = None,
    ) -> "Grant":
        """Each call is in `ledger` from its start, and its cost before its reply is sent. Raises as `check`."""
        reply = _control(
            self.address,
            "/grant",
            model=model,
            prices=prices and asdict(prices),
            cost_limit=cost_limit,
            max_output_tokens=max_output_tokens,
            ledger=str(ledger.absolute()),
            step=step,
            purse=purse and {"path": str(purse.path), "cap": purse.cap},
        )
        return Grant(self.address, reply["token"])


class Grant:
    """Access to one model, within a cost limit, until it is closed."""

    def __init__(self, address: str, token: str) -> None:
        self.socket = str(Path(address, MODEL_SOCKET))
        self.token = token
        self._address = address

    def waited(self) -> float:
        """Seconds lost to failed calls and the pauses after them, a pause in progress included."""
        return float(_control(self._address, "/waited", token=self.token)["waited"])

    def ending(self) -> Ending | None:
        """None if the latest call got its reply."""
        ending = _control(self._address, "/ending", token=self.token)["ending"]
        return Ending(**ending) if ending else None

    def turns(self) -> int:
        return int(_control(self._address, "/ending", token=self.token)["turns"])

    def close(self) -> GrantReport:
        """Revoke the token, and wait until the spend of a call in flight is in the ledger. May be called twice."""
        report = _control(self._address, "/close", timeout=_CLOSE_TIMEOUT, token=self.token)
        return GrantReport(**report | {"ending": report["ending"] and Ending(**report["ending"])})


def _control(address: str, route: str, *, timeout: float = _CONTROL_TIMEOUT, **body: Any) -> Any:
    try:
        status, reply = post(str(Path(address, CONTROL_SOCKET)), route, body, timeout=timeout)
    except OSError as error:
        raise GatewayError(f"the model gateway does not answer ({error}){_last_words(address)}") from error
    if status == 200:
        return reply
    if reply["error"]["type"] == "invalid_token":
        raise GatewayError(f"the model gateway died during this trial{_last_words(address)}")
    raise (ConfigError if reply["error"]["type"] == "config" else GatewayError)(reply["error"]["message"])


def _last_words(address: str) -> str:
    try:
        lines = Path(address, LOG).read_text(errors="replace").strip().splitlines()
    except OSError:
        return ""
    return f"; its last output: {one_line(Redactor.from_environment().text(lines[-1]))}" if lines else ""
