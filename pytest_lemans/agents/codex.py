"""Codex as an agent."""

import base64
import hashlib
import importlib.util
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from miniswen.provider import pricing
from miniswen.provider.pricing import Prices, Tokens
from pytest_lemans.agents.codex_thread import Thread, trajectory
from pytest_lemans.agents.installed import (
    AGENT_DIRECTORY,
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    ProgramRun,
    gateway_url,
    open_agent_directory,
    provide_program,
    renew_directories,
    run_program,
    stopped_by,
    upload_programs,
)
from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Network, Task
from pytest_lemans.errors import ConfigError, GatewayError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.results.files import as_dict
from pytest_lemans.results.model import CostSource, Usage
from pytest_lemans.sandboxes.egress.rules import Rules, parse_host
from pytest_lemans.sandboxes.protocol import Sandbox
from pytest_lemans.text import one_line, tail

# The settings that Codex is started with.

_TOKEN_VARIABLE = "LEMANS_GATEWAY_TOKEN"

_DEFAULTS = {
    # A login shell reads /etc/profile, which on Debian replaces the image's PATH.
    "allow_login_shell": False,
    # Some models would otherwise be called at a dearer tier than the one that they are priced at.
    "features.fast_mode": False,
    "features.apps": False,
    "features.plugins": False,
    "features.image_generation": False,
}
_FIXED = {
    "web_search": "disabled",
    "check_for_update_on_startup": False,
    "analytics.enabled": False,
    "feedback.enabled": False,
    "otel.exporter": "none",
    "otel.metrics_exporter": "none",
    "otel.trace_exporter": "none",
    "cli_auth_credentials_store": "file",
    # An outage must end as an error, not as the agent's timeout.
    "features.unbounded_connection_retries": False,
}
_RESERVED = (
    *_FIXED,
    *("model", "model_provider", "model_providers", "model_reasoning_effort", "approval_policy", "sandbox_mode"),
)
_DAY_IN_MS = 24 * 3600 * 1000


def _config_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by dotted key, with those of `agent.options`. Raises `ConfigError`."""
    if unknown := sorted(options.keys() - {"config"}):
        raise ConfigError(f"agent.options: codex has no option {', '.join(unknown)}; its only option is config")
    config = options.get("config") or {}
    if not isinstance(config, Mapping):
        raise ConfigError("agent.options.config must map keys of Codex's config.toml to values")
    overrides = dict(_flattened(config))
    for key, value in overrides.items():
        if any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in _RESERVED):
            raise ConfigError(
                f"agent.options.config: the harness sets {key} itself; remove it. "
                "The model and its effort come from agent.model, as in openai/gpt-5.5#high."
            )
        _toml(key, value)
    return _DEFAULTS | overrides | _FIXED


def _gateway_config(url: str) -> dict[str, Any]:
    provider = {
        "name": "lemans",
        "base_url": f"{url}/v1",
        "env_key": _TOKEN_VARIABLE,
        "wire_api": "responses",
        # The gateway retries, and stays silent while it does.
        "request_max_retries": 0,
        "stream_idle_timeout_ms": _DAY_IN_MS,
    }
    return {"model_provider": "lemans", "model_providers.lemans": provider}


def _config_arguments(config: Mapping[str, Any]) -> list[str]:
    """As flags, which beat every config.toml, a task's own included."""
    return [word for key, value in config.items() for word in ("-c", f"{key}={_toml(key, value)}")]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        # A flag cannot quote a dot, so a table with one in a key is passed whole.
        if isinstance(value, Mapping) and not any("." in name for name in value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _toml(key: str, value: Any) -> str:
    if value is None:
        raise ConfigError(f"agent.options.config: {key} has an empty value, which TOML cannot hold; set or remove it")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key, name)} = {_toml(key, item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(key, item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


# A ChatGPT subscription, used by Codex from inside the sandbox.

_HOURS_NEEDED = 10
_HOSTS = {"openai_base_url": ("chatgpt.com",), "chatgpt_base_url": ("chatgpt.com", "auth.openai.com")}


def _read_login() -> bytes:
    """An auth.json for the sandbox. A refresh there would end the host's own login, so it gets no refresh token."""
    home = os.environ.get("CODEX_HOME") or "~/.codex"
    path = Path(os.environ.get("LEMANS_CODEX_AUTH_FILE") or f"{home}/auth.json").expanduser()
    fix = "Run `codex login`, or name another file in LEMANS_CODEX_AUTH_FILE."
    try:
        tokens = json.loads(path.read_bytes())["tokens"]
        secrets = [tokens["access_token"], tokens["id_token"]]
        hours_left = (_expiry(tokens["access_token"]) - time.time()) / 3600
    except OSError as error:
        raise ConfigError(f"cannot read Codex's login {path}: {error.strerror}. {fix}") from error
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} holds no ChatGPT login. {fix} For an API key, set OPENAI_API_KEY and remove "
            "agent.expose_credentials."
        ) from None
    if hours_left < _HOURS_NEEDED:
        raise ConfigError(
            f"the login in {path} lasts {max(hours_left, 0):.1f} more hours, and must last {_HOURS_NEEDED}, "
            f"since the sandbox cannot refresh it. {fix}"
        )
    for secret in secrets:
        _filter_from_stored_files(str(secret))
    kept = {name: tokens.get(name) for name in ("access_token", "id_token", "account_id")}
    # Codex requires the field, and tries to refresh a login whose last refresh is old.
    login = {"tokens": {**kept, "refresh_token": ""}, "last_refresh": datetime.now(UTC).isoformat()}
    return json.dumps({"auth_mode": "chatgpt", **login}).encode()


def _require_hosts(network: Network, config: Mapping[str, Any]) -> None:
    rules = Rules(network)
    hosts: set[str] = set()
    for key, usual in _HOSTS.items():
        hosts.update([_host_of(key, config[key])] if key in config else usual)
    if refused := sorted(host for host in hosts if rules.refusal(parse_host(host))):
        raise ConfigError(
            f"with agent.expose_credentials, codex must reach {', '.join(refused)}, which the agent's network does "
            f"not allow. Set agent.environment.network to {{mode: allowlist, hosts: [{', '.join(sorted(hosts))}]}}."
        )


class Estimator:
    """What Codex's own token counts would cost at API prices."""

    def __init__(self, settings: AgentSettings, model: str, model_id: str) -> None:
        stated = settings.prices_of(model)
        prices = Prices(stated.input, stated.output, stated.cached_input) if stated else _registry_prices(model_id)
        if prices is None:
            raise ConfigError(
                f"model {model} has no known price, so its cost could not be estimated. Check its name, or price it "
                f'in dollars per million tokens: agent: {{prices: {{"{model}": {{input: 1.25, output: 10}}}}}}'
            )
        self._prices = prices
        listed = None if stated else pricing.installed_name()
        self._source = CostSource(name="codex_estimate", model=model, priced_as=f"openai/{model_id}", registry=listed)
        self.note = f"estimated from Codex's own token counts, at the prices of {listed or 'agent.prices'}"

    def priced(self, usage: Usage) -> Usage:
        if usage.input_tokens is None:
            return usage
        cost = self._prices.cost(Tokens(usage.input_tokens, usage.output_tokens or 0, usage.cached_tokens or 0))
        return usage.model_copy(update={"cost_usd": cost, "cost_source": self._source})


def _expiry(jwt: str) -> float:
    return float(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["exp"])


def _filter_from_stored_files(secret: str) -> None:
    """The store filters the value of every `*_TOKEN` variable, from patches and graders' logs too."""
    os.environ[f"LEMANS_CODEX_{hashlib.sha256(secret.encode()).hexdigest()[:12].upper()}_TOKEN"] = secret


def _host_of(key: str, url: Any) -> str:
    try:
        return str(parse_host(urlsplit(str(url)).hostname or ""))
    except ValueError:
        raise ConfigError(f"agent.options.config: {key} must be a URL, such as https://chatgpt.com/") from None


def _registry_prices(model_id: str) -> Prices | None:
    entry = pricing.installed().get(model_id) or {}
    if not entry.get("input_cost_per_token") or not entry.get("output_cost_per_token"):
        return None
    cached = entry.get("cache_read_input_token_cost") or entry["input_cost_per_token"]
    return Prices(entry["input_cost_per_token"] * 1e6, entry["output_cost_per_token"] * 1e6, cached * 1e6)


# Tells the failures of the agent, which are scored, from those of everything around it.

# The model's commands can provoke these too, so they count only if Codex itself stopped at one.
_BAD_REQUESTS = ("forbidden", "invalid_request")
# How Codex words a reply that the output cap or a filter cut short.
_CUT_SHORT = re.compile("reason: (max_output_tokens|content_filter)")


def _ending_of(run: ProgramRun, grant: Grant | None, model: str, *, replies: int | None) -> AgentResponse:
    """`replies` is Codex's own count of the model's replies. Where there is a gateway, its word counts instead."""
    last = as_dict(next(reversed(run.events()), None))
    if run.exit_code == 0 and last.get("type") == "turn.completed":
        return AgentResponse()
    failed = last.get("type") == "turn.failed"
    if grant:
        try:
            ending, replies = grant.ending(), grant.turns()
        except GatewayError as error:
            return AgentResponse("agent_error", str(error))
        if ending and (failed or ending.reason not in _BAD_REQUESTS):
            return AgentResponse(ending.outcome, ending.message)
    elif run.timed_out and (last.get("type") == "error" or not replies):
        said = one_line(str(last.get("message", "no reply came")))
        return AgentResponse("agent_error", f"codex ran out of time while it waited for its provider: {said}")
    if run.timed_out:
        return AgentResponse("agent_timeout", "codex ran out of time")
    if failed:
        said = "codex stopped: " + one_line(str(as_dict(last.get("error")).get("message")), 1000)
        if _CUT_SHORT.search(said):
            return AgentResponse("completed", said)
        response = stopped_by(said, model, replied=bool(replies))
        return replace(response, stops_run=False) if grant else response
    # Once the model has a shell it can kill the program or spoil its output, and that must not spare it a 0.
    detail = f"codex ended with status {run.exit_code} and no result\n{run.lost or tail(run.stderr)}".strip()
    return AgentResponse("completed" if replies else "agent_error", detail)


# OpenAI's Codex program, run inside the sandbox.

_FLAGS = ("exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox")
_HOME = f"{AGENT_DIRECTORY}/codex"
_LONGEST_PROMPT = 2**20
_READ_THE_FILE = f"Your task is in {INPUT_DIRECTORY}/instruction.md, as it is too long to send. Read it and do it."
_CONTINUE = "You were interrupted. Files are as you left them, but processes are gone. Go on with the task."

# Codex gets a home of its own for each step. Its sessions go straight to where they can be fetched after a kill.
_LAUNCH = f"""
{renew_directories(_HOME)}
set -e
export CODEX_HOME={_HOME}
for file in ~/.codex/{{AGENTS.md,config.toml,skills}} {INPUT_DIRECTORY}/auth.json; do
    if [[ -e $file ]]; then cp -RL "$file" "$CODEX_HOME"; fi
done
# Copied, since what was uploaded is root's.
if [[ -d {INPUT_DIRECTORY}/sessions ]]; then cp -R {INPUT_DIRECTORY}/sessions {OUTPUT_DIRECTORY}; fi
mkdir -p {OUTPUT_DIRECTORY}/sessions
ln -s {OUTPUT_DIRECTORY}/sessions "$CODEX_HOME"
exec "$@"
"""


class CodexAgent(Agent):
    uses_model = True
    recoverable = True

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        if model is None:
            raise ConfigError("agent codex needs a model: set agent.model in bench.yml, or pass --lemans-model")
        self._settings = settings
        self._model = model
        name, _, effort = model.partition("#")
        self._model_id = name.split("/", 1)[-1]
        self._config = _config_of(settings.options) | ({"model_reasoning_effort": effort} if effort else {})
        if not settings.expose_credentials:
            return
        if name not in (self._model_id, f"openai/{self._model_id}"):
            raise ConfigError(f"a ChatGPT subscription cannot call {model}; name the model as openai/ID")
        if settings.cost_limit:
            raise ConfigError(
                "codex cannot keep to agent.cost_limit with agent.expose_credentials, since its calls then bypass "
                "the gateway; remove one of the two"
            )

    @property
    def uses_gateway(self) -> bool:
        return not self._settings.expose_credentials

    def check(self, task: Task) -> None:
        if not self.uses_gateway:
            _require_hosts(task.agent.network, self._config)
            Estimator(self._settings, self._model, self._model_id)
            _read_login()

    def install(self, task: Task, sandbox: Sandbox) -> None:
        open_agent_directory(task, sandbox)
        package = _host_package()
        self._program = provide_program(sandbox, "codex", package and package / "bin/codex", extra="codex")
        path = PurePosixPath(self._program.path)
        if package and path.is_relative_to(AGENT_DIRECTORY):
            _upload_companions(sandbox, package, str(path.parents[1]))

    def run(self, context: AgentContext) -> AgentResponse:
        version = self._program.version
        earlier = Thread(self._model, version)
        if context.history is not None:
            earlier = Thread.recovered(context.history, self._model, version)
        if context.grant:
            with gateway_url(context) as url:
                run = self._start(context, earlier, _gateway_config(url), env={_TOKEN_VARIABLE: context.grant.token})
        else:
            run = self._start(context, earlier, {"model_provider": "openai"}, login=_read_login())

        thread = earlier.after(run)
        usage, spent = thread.usage(), thread.usage(since=earlier)
        response = replace(
            _ending_of(run, context.grant, self._model, replies=spent.steps),
            raw_result=thread.to_json(),
            artifacts={"codex.jsonl": run.stdout},
            notes={"version": version},
        )
        if not context.grant:
            estimator = Estimator(self._settings, self._model, self._model_id)
            usage = estimator.priced(usage)
            response = replace(
                response, usage=estimator.priced(spent), notes={**response.notes, "cost": estimator.note}
            )
        return replace(response, trajectory=trajectory(thread, context.step.instruction, usage))

    def _start(
        self,
        context: AgentContext,
        earlier: Thread,
        provider: dict[str, Any],
        *,
        env: dict[str, str] | None = None,
        login: bytes | None = None,
    ) -> ProgramRun:
        inputs = {name: text.encode(errors="replace") for name, text in earlier.sessions.items()}
        inputs["launch.sh"] = _LAUNCH.encode()
        if login:
            inputs["auth.json"] = login
        prompt = context.step.instruction
        if len(prompt) > _LONGEST_PROMPT:
            inputs["instruction.md"], prompt = prompt.encode(errors="replace"), _READ_THE_FILE
        arguments = [*_FLAGS, f"--model={self._model_id}", *_config_arguments(self._config | provider)]
        if earlier.id:
            arguments, prompt = [*arguments, "resume", earlier.id], _CONTINUE
        command = ["bash", f"{INPUT_DIRECTORY}/launch.sh", self._program.path, *arguments, "-"]
        return run_program(context, command, env=env or {}, stdin=prompt, inputs=inputs)


def _host_package() -> Path | None:
    spec = importlib.util.find_spec("codex_cli_bin")
    package = Path(spec.origin).resolve().parent if spec and spec.origin else None
    return package if package and (package / "bin/codex").is_file() else None


def _upload_companions(sandbox: Sandbox, package: Path, directory: str) -> None:
    """Codex looks beside itself for ripgrep, and for the program through which newer models run every command."""
    paths = (*package.glob("bin/codex-*"), *package.glob("codex-*.json"), *package.glob("codex-*/*"))
    companions = {path.relative_to(package).as_posix(): path for path in paths if path.is_file()}
    upload_programs(sandbox, companions, directory)
