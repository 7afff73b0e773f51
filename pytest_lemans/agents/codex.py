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
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from miniswen.provider import pricing
from miniswen.provider.pricing import Prices, Tokens
from pytest_lemans.agents.codex_thread import Thread, trajectory
from pytest_lemans.agents.command import INSTRUCTION_FILE, STATE_DIRECTORY, CommandAgent, Launch, judged, with_events
from pytest_lemans.agents.installed import (
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    SERVER_START_TIMEOUT,
    ProgramRun,
    is_out_of_quota,
    out_of_quota,
    provide_program,
    stopped_by,
)
from pytest_lemans.agents.protocol import SKILLS_DIRECTORY, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Network, Task
from pytest_lemans.errors import ConfigError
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


def _servers_config(context: AgentContext, *, required: bool) -> str:
    """For config.toml, since a flag would show a header's secret to every user of the host."""
    settings, lines = context.task.agent, [""]
    # Codex gives a server only a few variables, unless it is told their names.
    inherited = re.findall(r"(?m)^[A-Za-z_]\w*$", context.sandbox.exec("compgen -e", cwd="/").output)
    for name, server in settings.mcp_servers.items():
        table: dict[str, Any] = {"url": server.url, "http_headers": server.headers}
        if server.transport == "stdio":
            table = {"command": server.command, "args": server.args, "env": server.env, "env_vars": inherited}
        table |= {"startup_timeout_sec": SERVER_START_TIMEOUT, "tool_timeout_sec": settings.exec_timeout}
        lines.append(f"[mcp_servers.{re.sub(r'[^A-Za-z0-9_-]', '_', name)}]")
        lines += [f"{key} = {_toml(key, value)}" for key, value in (table | {"required": required}).items()]
    return "\n".join([*lines, ""])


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


# Without the gateway, only Codex's own words tell the failures of the agent from those of everything around it.

# How Codex words a reply that the output cap or a filter cut short.
_CUT_SHORT = re.compile("reason: (max_output_tokens|content_filter)")


def _error_in(event: Mapping[str, Any]) -> str:
    return str(as_dict(event.get("error")).get("message") or event.get("message") or "")


def _self_reported(run: ProgramRun, last: Mapping[str, Any], model: str, *, replied: bool) -> AgentResponse:
    if run.exit_code == 0 and last.get("type") == "turn.completed":
        return AgentResponse()
    said = one_line(_error_in(last), 1000)
    if is_out_of_quota(said):
        return out_of_quota(said)
    if run.timed_out and (said or not replied):
        said = said or "no reply came"
        return AgentResponse("agent_error", f"codex ran out of time while it waited for its provider: {said}")
    if run.timed_out:
        return AgentResponse("agent_timeout", "codex ran out of time")
    if last.get("type") == "turn.failed":
        said = f"codex stopped: {said}"
        return AgentResponse("completed", said) if _CUT_SHORT.search(said) else stopped_by(said, model, replied=replied)
    # Once the model has a shell it can kill the program or spoil its output, and that must not spare it a 0.
    detail = f"codex ended with status {run.exit_code} and no result\n{run.lost or tail(run.stderr)}".strip()
    return AgentResponse("completed" if replied else "agent_error", detail)


# OpenAI's Codex program, run inside the sandbox.

_FLAGS = ("exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox")
_LONGEST_PROMPT = 2**20
_READ_THE_FILE = f"Your task is in {INSTRUCTION_FILE}, as it is too long to send. Read it and do it."
_CONTINUE = "You were interrupted. Files are as you left them, but processes are gone. Go on with the task."

# Its sessions go straight to where they can be fetched after a kill.
_FILL_HOME = f"""
set -e
for file in ~/.codex/{{AGENTS.md,config.toml,skills}}; do
    if [[ -e $file ]]; then cp -RL "$file" "$CODEX_HOME"; fi
done
if [[ -d {SKILLS_DIRECTORY} ]]; then cp -R {SKILLS_DIRECTORY} "$CODEX_HOME" || true; fi
if [[ -f {INPUT_DIRECTORY}/mcp.toml ]]; then cat {INPUT_DIRECTORY}/mcp.toml >>"$CODEX_HOME/config.toml"; fi
# Copied, since what was uploaded is root's.
if [[ -d {INPUT_DIRECTORY}/sessions ]]; then cp -R {INPUT_DIRECTORY}/sessions {OUTPUT_DIRECTORY}; fi
mkdir -p {OUTPUT_DIRECTORY}/sessions
ln -s {OUTPUT_DIRECTORY}/sessions "$CODEX_HOME"
"""


class CodexAgent(CommandAgent):
    """OpenAI's Codex, on any provider's model. It is tested with 0.169.0.

    It uses a `codex` that `install`, the image or `setup` brings. Otherwise it uses the one of the extra `codex`, which
    needs the host's system and CPU in the image. Approvals, its own sandbox, web search, telemetry and update checks
    are off. `#effort` becomes `model_reasoning_effort`, and `exec_timeout` applies only to MCP tools. From the
    sandbox's `~/.codex` it gets `AGENTS.md`, `config.toml` and `skills`. Its events are stored as `codex.jsonl`.

    With `agent.expose_credentials`:

    - The login is the file that `LEMANS_CODEX_AUTH_FILE` names, else `auth.json` in `CODEX_HOME` or `~/.codex`, without
      its refresh token. It must last 10 more hours.
    - The agent's network must reach `chatgpt.com` and `auth.openai.com`, or the hosts of `openai_base_url` and
      `chatgpt_base_url` in `config`.
    - `cost_limit` is refused. `step_limit` and `max_output_tokens` are not applied.
    - The cost is an estimate: its own token counts, at `agent.prices` or else litellm's base prices.
    """

    recoverable = True
    known_options = {
        "config": "Settings of its `config.toml`, nested or dotted, such as `developer_instructions`. Unless "
        "set here, these are false: `allow_login_shell`, `features.fast_mode`, `features.apps`, "
        "`features.plugins` and `features.image_generation`.",
        "install": "As for `command`. It pins a version.",
    }
    takes_login = takes_mcp_servers = takes_skills = True
    transports = ("stdio", "streamable-http")

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        super().__init__(settings, model)
        self._model = str(model)
        name, _, effort = self._model.partition("#")
        self._config = _config_of(self.options) | ({"model_reasoning_effort": effort} if effort else {})
        if self.uses_gateway:
            return
        if name not in (self.model_id, f"openai/{self.model_id}"):
            raise ConfigError(f"a ChatGPT subscription cannot call {model}; name the model as openai/ID")
        if settings.cost_limit:
            raise ConfigError(
                "codex cannot keep to agent.cost_limit with agent.expose_credentials, since its calls then bypass "
                "the gateway; remove one of the two"
            )

    def check(self, task: Task) -> None:
        super().check(task)
        if not self.uses_gateway:
            _require_hosts(task.agent.network, self._config)
            Estimator(self.settings, self._model, self.model_id)
            _read_login()

    def host_programs(self) -> Mapping[str, Path]:
        """Codex looks beside itself for ripgrep, and for the program through which newer models run every command."""
        spec = importlib.util.find_spec("codex_cli_bin")
        if not spec or not spec.origin:
            return {}
        package = Path(spec.origin).resolve().parent
        paths = sorted(
            path for pattern in ("bin/codex*", "codex-*.json", "codex-*/*") for path in package.glob(pattern)
        )
        return {path.relative_to(package).as_posix(): path for path in paths if path.is_file()}

    def install(self, task: Task, sandbox: Sandbox) -> None:
        super().install(task, sandbox)
        self._program = provide_program(sandbox, "codex", self.host_programs(), extra="codex")

    def _launch(self, context: AgentContext, url: str | None) -> Launch:
        earlier, prompt = self._earlier(context), context.step.instruction
        inputs = {name: text.encode(errors="replace") for name, text in earlier.sessions.items()}
        variables = {"CODEX_HOME": STATE_DIRECTORY}
        if url and context.grant:
            provider, variables[_TOKEN_VARIABLE] = _gateway_config(url), context.grant.token
        else:
            provider, inputs["state/auth.json"] = {"model_provider": "openai"}, _read_login()
        if context.task.agent.mcp_servers:
            inputs["mcp.toml"] = _servers_config(context, required=not self._has_worked).encode()
        if len(prompt) > _LONGEST_PROMPT:
            inputs["instruction.md"], prompt = prompt.encode(errors="replace"), _READ_THE_FILE
        arguments = [*_FLAGS, f"--model={self.model_id}", *_config_arguments(self._config | provider)]
        if earlier.id:
            arguments, prompt = [*arguments, "resume", earlier.id], _CONTINUE
        inputs["stdin"] = prompt.encode(errors="replace")
        command = _FILL_HOME + with_events([self._program.path, *arguments, "-"])
        return Launch(command, variables, inputs, writes_events=True)

    def _response(self, context: AgentContext, ran: ProgramRun) -> AgentResponse:
        earlier, last = self._earlier(context), as_dict(next(reversed(ran.events()), None))
        thread, notes = earlier.after(ran), {"version": self._program.version}
        if context.grant:
            response = judged(ran, context.grant, "codex", ran.lost or _error_in(last) or ran.stderr)
        else:
            estimator, spent = Estimator(self.settings, self._model, self.model_id), thread.usage(since=earlier)
            notes["cost"] = estimator.note
            response = replace(
                _self_reported(ran, last, self._model, replied=bool(spent.steps)),
                usage=estimator.priced(spent),
                trajectory=trajectory(thread, context.step.instruction, estimator.priced(thread.usage())),
            )
        return replace(response, raw_result=thread.to_json(), artifacts={"codex.jsonl": ran.stdout}, notes=notes)

    def _earlier(self, context: AgentContext) -> Thread:
        if context.history is None:
            return Thread(self._model, self._program.version)
        return Thread.recovered(context.history, self._model, self._program.version)
