"""OpenAI's Codex program, run inside the sandbox."""

import importlib.util
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_lemans.agents.codex_atif import trajectory
from pytest_lemans.agents.codex_config import TOKEN_VARIABLE, config_arguments, config_of, gateway_config
from pytest_lemans.agents.codex_login import Estimator, read_login, require_hosts
from pytest_lemans.agents.codex_outcome import ending_of
from pytest_lemans.agents.codex_thread import Thread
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
    upload_programs,
)
from pytest_lemans.agents.protocol import Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.gateway.passthrough.pairing import require_api
from pytest_lemans.sandboxes.protocol import Sandbox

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
        self._config = config_of(settings.options) | ({"model_reasoning_effort": effort} if effort else {})
        if not settings.expose_credentials:
            require_api(model, "responses")
        elif name not in (self._model_id, f"openai/{self._model_id}"):
            raise ConfigError(f"a ChatGPT subscription cannot call {model}; name the model as openai/ID")
        elif settings.cost_limit:
            raise ConfigError(
                "codex cannot keep to agent.cost_limit with agent.expose_credentials, since its calls then bypass "
                "the gateway; remove one of the two"
            )

    @property
    def uses_gateway(self) -> bool:
        return not self._settings.expose_credentials

    def check(self, task: Task) -> None:
        if not self.uses_gateway:
            require_hosts(task.agent.network, self._config)
            Estimator(self._settings, self._model, self._model_id)
            read_login()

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
                run = self._start(context, earlier, gateway_config(url), env={TOKEN_VARIABLE: context.grant.token})
        else:
            run = self._start(context, earlier, {"model_provider": "openai"}, login=read_login())

        thread = earlier.after(run)
        usage, spent = thread.usage(), thread.usage(since=earlier)
        response = replace(
            ending_of(run, context.grant, self._model, replies=spent.steps),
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
        arguments = [*_FLAGS, f"--model={self._model_id}", *config_arguments(self._config | provider)]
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
