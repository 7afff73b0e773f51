"""How a bench's settings become Claude Code's arguments, variables and input."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pytest_lemans.agents.installed import INPUT_DIRECTORY
from pytest_lemans.bench.task import AgentSettings
from pytest_lemans.errors import ConfigError

CREDENTIALS = ("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY")
BASE_URL = "ANTHROPIC_BASE_URL"

_OPTIONS = ("append_system_prompt", "args", "env")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_SYSTEM_PROMPT = "system-prompt.txt"
_FLAGS = (
    *("--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--dangerously-skip-permissions", "--disallowedTools=WebSearch,WebFetch"),
)
_OWN_FLAGS = ("--model", "--fallback-model", "--effort", "--max-turns", "--input-format", "--output-format")
_MODEL_VARIABLES = (
    *("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"),
    *(f"ANTHROPIC_DEFAULT_{alias}_MODEL" for alias in ("HAIKU", "SONNET", "OPUS", "FABLE")),
)
_SWITCHES = {
    # Without it, the program refuses to skip its permission prompts as root.
    "IS_SANDBOX": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
    "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
}
_A_DAY_IN_MILLISECONDS = str(24 * 3600 * 1000)
# The gateway sits out rate limits and notices stalls. A call that the program gave up on would be paid for twice.
_PATIENCE = {
    "API_TIMEOUT_MS": _A_DAY_IN_MILLISECONDS,
    "API_FORCE_IDLE_TIMEOUT": "0",
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": _A_DAY_IN_MILLISECONDS,
    "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",
    "CLAUDE_ENABLE_BYTE_WATCHDOG": "0",
}


class Launch:
    def __init__(self, settings: AgentSettings, model: str) -> None:
        name, _, self._effort = model.partition("#")
        self._model_id = name.split("/", 1)[-1]
        self._settings = settings
        if self._effort and self._effort not in _EFFORTS:
            raise ConfigError(f"model {model}: agent claude-code knows only the efforts {', '.join(_EFFORTS)}")
        if unknown := sorted(map(str, settings.options.keys() - _OPTIONS)):
            raise ConfigError(f"agent.options.{unknown[0]}: agent claude-code knows only {', '.join(_OPTIONS)}")
        self._system_prompt = settings.options.get("append_system_prompt", "")
        if not isinstance(self._system_prompt, str):
            raise ConfigError("agent.options.append_system_prompt must be text")
        self._extra_arguments = _arguments(settings.options.get("args", []))
        self._extra_variables = _variables(settings.options.get("env", {}))
        reserved = {*self._own_variables(), *CREDENTIALS, BASE_URL, "ANTHROPIC_AUTH_TOKEN"}
        if taken := sorted(self._extra_variables.keys() & reserved):
            raise ConfigError(f"agent.options.env.{taken[0]} is set by the harness; remove it")

    @property
    def inputs(self) -> dict[str, bytes]:
        return {_SYSTEM_PROMPT: self._system_prompt.encode(errors="replace")}

    def arguments(self, cost_limit: float | None) -> list[str]:
        optional = {
            "--effort": self._effort,
            "--max-turns": self._settings.step_limit,
            "--max-budget-usd": cost_limit and f"{max(cost_limit, 1e-6):f}",
            "--append-system-prompt-file": self._system_prompt and f"{INPUT_DIRECTORY}/{_SYSTEM_PROMPT}",
        }
        given = [f"{flag}={value}" for flag, value in optional.items() if value]
        return [*_FLAGS, f"--model={self._model_id}", *given, *self._extra_arguments]

    def variables(self, access: Mapping[str, str]) -> dict[str, str]:
        """`access` holds the address and the credential. Any other that the image sets is blanked."""
        blanks = dict.fromkeys((*CREDENTIALS, "ANTHROPIC_AUTH_TOKEN"), "")
        return {**self._extra_variables, **self._own_variables(), **blanks, **access}

    def _own_variables(self) -> dict[str, str]:
        settings = self._settings
        variables = _SWITCHES | dict.fromkeys(_MODEL_VARIABLES, self._model_id)
        if not settings.expose_credentials:
            variables |= _PATIENCE
        if settings.exec_timeout:
            milliseconds = str(max(round(settings.exec_timeout * 1000), 1))
            variables |= {"BASH_DEFAULT_TIMEOUT_MS": milliseconds, "BASH_MAX_TIMEOUT_MS": milliseconds}
        if settings.max_output_tokens:
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(settings.max_output_tokens)
        return variables


def first_message(instruction: str) -> str:
    message: dict[str, Any] = {"type": "user", "message": {"role": "user", "content": instruction}}
    # It would be taken for a slash command. Not always, since this mark also keeps skills out of the first turn.
    if instruction.lstrip().startswith("/"):
        message["client_composed"] = True
    return json.dumps(message) + "\n"


def _arguments(option: Any) -> list[str]:
    if not isinstance(option, list | tuple) or not all(map(_is_word, option)):
        raise ConfigError('agent.options.args must be a list of words, such as ["--tools", "Bash,Edit"]')
    words = list(map(str, option))
    for word in words:
        if (flag := word.partition("=")[0]) in _OWN_FLAGS:
            raise ConfigError(f"agent.options.args: {flag} is the harness's to set, from agent.model and the limits")
    return words


def _variables(option: Any) -> dict[str, str]:
    if not isinstance(option, Mapping):
        raise ConfigError('agent.options.env must map names to values, such as {MAX_THINKING_TOKENS: "4000"}')
    for name, value in option.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)) or not _is_word(value):
            raise ConfigError(f"agent.options.env.{name} must be a variable's name, with text or a number as its value")
    return {name: str(value) for name, value in option.items()}


def _is_word(value: Any) -> bool:
    return type(value) in (str, int, float) and "\0" not in str(value)
