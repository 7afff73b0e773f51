"""The harness's side of the gateway. It imports neither litellm nor aiohttp."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from miniswen.gateway_model import post
from miniswen.provider import pricing
from miniswen.provider.settings import USUAL_URLS, base_url, host_of, provider_order, region
from pytest_lemans.bench.task import AgentSettings, Prices
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.results.files import discard_folder, locked, make_folder, write_atomically
from pytest_lemans.results.model import OutcomeName
from pytest_lemans.results.redaction import Redactor, host_secrets
from pytest_lemans.text import one_line

# A gateway's address is a private folder. These are the files in it.

_CONTROL_SOCKET = "control.sock"
"""Makes and closes grants. Only the harness may reach it."""

_MODEL_SOCKET = "model.sock"
"""Serves model calls to whoever holds a token, and nothing else."""

LOG = "gateway.log"


# What a whole run has spent of its budget. It is on disk, since the gateway and every worker add to it.

# Sums of floats miss a round cap by a hair, on either side.
_PLACES = 9


@dataclass(frozen=True)
class SharedBudget:
    path: Path
    cap: float

    def add(self, dollars: float, reserve: float = 0) -> None:
        """`reserve` changes what is set aside for calls of unknown cost."""
        with _shared_record(self.path) as record:
            record["spent"] = record.get("spent", 0) + dollars
            record["reserved"] = record.get("reserved", 0) + reserve

    def spent(self) -> float:
        """Known dollars only."""
        return float(_read(self.path).get("spent", 0))

    def reserved(self) -> float:
        return float(_read(self.path).get("reserved", 0))

    def left(self, set_aside: float = 0) -> float:
        record = _read(self.path)
        return round(self.cap - float(record.get("spent", 0) + record.get("reserved", 0)) - set_aside, _PLACES)


@contextmanager
def _shared_record(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON object that one process changes at a time. One that dies midway leaves it as it was."""
    with locked(path.with_suffix(".lock"), create=True):
        record = _read(path)
        before = json.dumps(record)
        yield record
        if (after := json.dumps(record)) != before:
            write_atomically(path, after)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}


# Which host serves a model. A resume asks before any gateway runs, so this never imports litellm.

_PASSED_ON = {"claude-code": ("anthropic", "openrouter"), "codex": ("openai", "openrouter")}
_CLOUDS_OF_CLAUDE_CODE = ("BEDROCK", "VERTEX", "FOUNDRY")


def endpoint_host(agent: AgentSettings, model: str) -> str:
    """Without its port. A provider's usual host goes by the provider's name, and its region if it has any."""
    if agent.expose_credentials and agent.name == "claude-code":
        return _host_of_claude_code(_table(agent.options.get("env")))
    if agent.expose_credentials and agent.name == "codex":
        return host_of(str(_table(agent.options.get("config")).get("openai_base_url") or "")) or "chatgpt.com"
    provider = provider_of(model.partition("#")[0])
    # A call that is passed on as it came meets no proxy of litellm's.
    passed_on = provider in _PASSED_ON.get(agent.name, ())
    if not passed_on and os.environ.get("USE_LITELLM_PROXY", "").strip().lower() == "true":
        provider = "litellm_proxy"
    host = _named(provider, base_url(provider))
    order = provider_order() if provider == "openrouter" else []
    return f"{host} via {','.join(order)}" if order else host


def _named(provider: str, url: str | None) -> str:
    host = host_of(url)
    if host and host != host_of(USUAL_URLS.get(provider)):
        return host
    return " ".join(filter(None, (provider, region(provider))))


def provider_of(name: str) -> str:
    if "/" in name:
        return name.partition("/")[0]
    listed = str(pricing.installed().get(name, {}).get("litellm_provider", ""))
    # The list names some providers by one of their APIs, as in bedrock_converse.
    cloud = next((cloud for cloud in ("bedrock", "vertex_ai") if listed.startswith(cloud)), None)
    return cloud or listed or ("anthropic" if name.startswith("claude") else "openai")


def _host_of_claude_code(variables: Mapping[str, Any]) -> str:
    for cloud in _CLOUDS_OF_CLAUDE_CODE:
        if str(variables.get(f"CLAUDE_CODE_USE_{cloud}", "")).lower() in ("1", "true", "yes", "on"):
            return host_of(str(variables.get(f"ANTHROPIC_{cloud}_BASE_URL", ""))) or cloud.lower()
    return _named("anthropic", os.environ.get("ANTHROPIC_BASE_URL"))


def _table(option: Any) -> Mapping[str, Any]:
    """The agent reports an option of the wrong shape."""
    return option if isinstance(option, Mapping) else {}


# Starts and stops the gateway's process.

SHUTDOWN_GRACE = 20
"""Seconds that a stopping gateway gives the calls in flight."""

# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_ROOT = 55
_MOST_REVIVALS = 20


class GatewayProcess:
    def __init__(self, process: subprocess.Popen[bytes], address: str, environment: Mapping[str, str]) -> None:
        self.address = address
        self._process = process
        self._environment = environment
        self._stopped = False
        self._replacing = threading.Lock()

    @property
    def pid(self) -> int:
        return self._process.pid

    @classmethod
    def start(cls, environment: Mapping[str, str] | None = None) -> Self:
        """Returns at once. The sockets already listen, so an early call simply waits for start-up."""
        root = tempfile.gettempdir()
        if len(os.fsencode(root)) > _LONGEST_TEMPORARY_ROOT:
            root = "/tmp"
        folder = make_folder("gateway", root)
        environment = dict(os.environ if environment is None else environment)
        try:
            return cls(_spawn(folder, environment), str(folder), environment)
        except OSError as error:
            discard_folder(folder)
            raise GatewayError(f"cannot start the model gateway in {root}: {error}") from error

    def keep_alive(self) -> None:
        """From now on, a gateway that crashes is replaced at its address. Only the trials that it served are lost."""
        threading.Thread(target=self._revive, daemon=True).start()

    def _revive(self) -> None:
        for _ in range(_MOST_REVIVALS):
            dead = self._process
            if dead.wait() == 0:
                return
            with self._replacing, suppress(OSError):
                if self._stopped:
                    return
                self._process = _spawn(Path(self.address), self._environment)
                assert dead.stdin is not None
                dead.stdin.close()
            time.sleep(1)

    def stop(self) -> None:
        """Returns once every call is in its ledger and the process is gone. May be called twice."""
        with self._replacing:
            self._stopped = True
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(SHUTDOWN_GRACE + 10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        discard_folder(Path(self.address))


def _spawn(folder: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with (
        socket.socket(socket.AF_UNIX) as control,
        socket.socket(socket.AF_UNIX) as model,
        (folder / LOG).open("ab") as log,
    ):
        for listener, name in ((control, _CONTROL_SOCKET), (model, _MODEL_SOCKET)):
            (folder / name).unlink(missing_ok=True)
            listener.bind(str(folder / name))
            listener.listen(socket.SOMAXCONN)
        descriptors = (control.fileno(), model.fileno())
        return subprocess.Popen(
            # -P keeps the current directory, which may be a task's, off the import path.
            [sys.executable, "-P", "-m", "pytest_lemans.gateway.server", str(folder), *map(str, descriptors)],
            env=_with_tidy_keys(environment),
            pass_fds=descriptors,
            # The gateway ends when this pipe closes, which it does however we die.
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Out of reach of the terminal's Ctrl-C, so that calls in flight are still recorded.
            start_new_session=True,
        )


def _with_tidy_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """An empty key (an unset CI secret) is a missing key, and a pasted line ending is no part of a key."""
    keys = {name: value.strip() for name, value in environment.items() if name.endswith("_API_KEY")}
    return {name: value for name, value in {**environment, **keys}.items() if value or name not in keys}


# Calls to a running gateway.

# Both only guard against a gateway that hangs. The first covers its start-up; the second, the slowest model call.
_CONTROL_TIMEOUT = 300
_CLOSE_TIMEOUT = 3600
_OUTCOMES: dict[str, OutcomeName] = {
    "cost_limit": "cost_ceiling_reached",
    "step_limit": "step_limit_reached",
    "accounting": "accounting_error",
    "context_overflow": "completed",
    "refusal": "completed",
    "malformed": "completed",
}


@dataclass(frozen=True)
class Ending:
    """Why the latest call got no reply."""

    reason: str
    """A `Reason` of the gateway's."""
    message: str
    final: bool = False
    """No further call will be served."""
    is_own: bool = False
    """The request was the program's, and no stray one from the model's shell."""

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
    notes: Mapping[str, str] = field(default_factory=dict)
    """Where a client did not get what it asked for."""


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
        step_limit: int = 0,
        traffic: Path | None = None,
        shared_budget: SharedBudget | None = None,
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
            step_limit=step_limit,
            traffic=traffic and str(traffic.absolute()),
            # Only this process knows which variables the bench has called secret.
            secrets=host_secrets() if traffic else [],
            shared_budget=shared_budget and {"path": str(shared_budget.path), "cap": shared_budget.cap},
        )
        return Grant(self.address, reply["token"])


class Grant:
    """Access to one model, within a cost limit, until it is closed."""

    def __init__(self, address: str, token: str) -> None:
        self.socket = str(Path(address, _MODEL_SOCKET))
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

    def asked_to_act(self) -> bool:
        """Whether the latest reply called for a tool or a command."""
        return bool(_control(self._address, "/ending", token=self.token)["act"])

    def close(self) -> GrantReport:
        """Revoke the token, and wait until the spend of a call in flight is in the ledger. May be called twice."""
        report = _control(self._address, "/close", timeout=_CLOSE_TIMEOUT, token=self.token)
        return GrantReport(**report | {"ending": report["ending"] and Ending(**report["ending"])})


def _control(address: str, route: str, *, timeout: float = _CONTROL_TIMEOUT, **body: Any) -> Any:
    try:
        status, reply = post(str(Path(address, _CONTROL_SOCKET)), route, body, timeout=timeout)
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
