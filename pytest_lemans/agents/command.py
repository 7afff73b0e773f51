"""Any command-line program as an agent."""

import json
import math
import re
import shlex
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from pytest_lemans.agents.installed import (
    AGENT_DIRECTORY,
    INPUT_DIRECTORY,
    OUTPUT_DIRECTORY,
    ProgramRun,
    gateway_url,
    open_agent_directory,
    renew_directories,
)
from pytest_lemans.agents.protocol import SKILLS_DIRECTORY, Agent, AgentContext, AgentResponse
from pytest_lemans.bench.task import AgentSettings, McpServer, Task
from pytest_lemans.errors import ConfigError, GatewayError, LemansError, TransferError, UnsupportedError
from pytest_lemans.gateway.client import Grant
from pytest_lemans.sandboxes.archive import MEGABYTE, Parcel, fetch_files
from pytest_lemans.sandboxes.common import bash_script
from pytest_lemans.sandboxes.protocol import INSTALL_DIRECTORY, Sandbox
from pytest_lemans.text import one_line, tail

STATE_DIRECTORY = f"{AGENT_DIRECTORY}/state"
"""`$AGENT_DIR`: the program's own, and new for each step."""
INSTRUCTION_FILE = f"{INPUT_DIRECTORY}/instruction.md"
MCP_CONFIG = f"{INPUT_DIRECTORY}/mcp.json"

# Linux allows a variable or an argument 131,072 bytes, its name included.
_LONGEST_VARIABLE = 130_000
_OUTPUT_LIMIT = 64 * MEGABYTE
_GRACE_SECONDS = 4.0
# By SIGHUP, SIGINT, SIGQUIT, SIGKILL or SIGTERM, which no crash raises.
_KILLED = (129, 130, 131, 137, 143)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


@dataclass(frozen=True)
class Launch:
    """How the program is started for one step."""

    command: str
    """For bash, in the workdir."""
    variables: Mapping[str, str] = field(default_factory=dict)
    inputs: Mapping[str, bytes] = field(default_factory=dict)
    """They go to INPUT_DIRECTORY. Those below `state/` are copied to STATE_DIRECTORY."""
    writes_events: bool = False
    """Whether it writes OUTPUT_DIRECTORY/stdout. That folder is then fetched."""


def with_events(arguments: Sequence[str]) -> str:
    """The command of a `Launch` that `writes_events`, and has `stdin` among its inputs."""
    return f"exec {shlex.join(arguments)} <{INPUT_DIRECTORY}/stdin >{OUTPUT_DIRECTORY}/stdout"


class CommandAgent(Agent):
    """Runs `options.command` in the sandbox, with its model behind the gateway.

    A named agent is a subclass that gives `defaults` for the options. A bench's options lie over them, and `env` and
    `files` key by key:

        class MyAgent(CommandAgent):
            defaults = {
                "version": "1.2.3",
                "install": 'pip install "my-agent==$VERSION"',
                "command": 'my-agent --config "$AGENT_DIR/config.toml" --task="$INSTRUCTION"',
                "env": {"MY_AGENT_KEY": "$OPENAI_API_KEY"},
                "files": {"config.toml": 'url = "$OPENAI_BASE_URL"\\nmodel = "$MODEL_ID"'},
            }

    In `env` and `files`, the name of one of `variables` stands for its value, and any other `$` is text. `files` land
    in `$AGENT_DIR`. For a value that must be computed, such as one of `self.settings`, extend `variables`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The options that a bench need not give."""
    known_options: ClassVar[Collection[str]] = {
        "command": "Bash that runs the agent: in the workdir, with no terminal and no input. Its output is "
        "stored as `command.log`.",
        "install": "Bash that installs the program, as root, under the setup's network and `build_timeout`. pip, "
        "uv, pipx, npm, cargo and go are pointed at `$INSTALL_DIR`; put any other program in "
        "`$INSTALL_DIR/bin`. On `local` and `docker` it runs once for a run and an image, unless it "
        "writes elsewhere, as `apt-get` does. A failure is an `environment_error`.",
        "version": "The `$VERSION` of `install`.",
        "env": "Further variables, by name. In their text, `$MODEL` and the command's other variables are filled in.",
        "files": "Files for `$AGENT_DIR`, by name. Their text is filled in likewise.",
    }
    """The keys that `agent.options` may have. The built-in agents say what each means."""
    takes_login: ClassVar[bool] = False
    """Whether it can work with `agent.expose_credentials`, and so without the gateway."""
    transports: ClassVar[tuple[str, ...]] = ("stdio", "sse", "streamable-http")
    """Over which it speaks MCP, if it does at all."""
    _has_worked = False

    def __init_subclass__(cls) -> None:
        """Only the bare `command` may be a script that has no model."""
        cls.uses_model = vars(cls).get("uses_model", True)

    def __init__(self, settings: AgentSettings, model: str | None) -> None:
        self.settings, self.model = settings, model
        self.options = _options_of(settings, self.defaults, self.known_options)
        if model is None and (self.uses_model or self._mentions("MODEL(_ID)?")):
            raise ConfigError(
                f"agent {settings.name} needs a model: set agent.model in bench.yml, or pass --lemans-model"
            )
        if settings.expose_credentials and not self.takes_login:
            raise ConfigError(
                f"agent {settings.name} reaches its model only through the gateway; remove agent.expose_credentials"
            )

    @property
    def uses_gateway(self) -> bool:
        return self.model is not None and not self.settings.expose_credentials

    @property
    def takes_mcp_servers(self) -> bool:
        return self._mentions("MCP_CONFIG")

    @property
    def takes_skills(self) -> bool:
        return self._mentions("SKILLS_DIR")

    @property
    def model_id(self) -> str:
        """Without its provider and its effort."""
        return (self.model or "").partition("#")[0].split("/", 1)[-1]

    @property
    def install_script(self) -> str | None:
        """Bash that fills INSTALL_DIRECTORY. The trial runs it, once for a run where it can."""
        if not (text := self.options.get("install")):
            return None
        text = f"VERSION={shlex.quote(self.options.get('version', ''))}; {text}"
        return f"INSTALL_DIR={INSTALL_DIRECTORY}\n{bash_script(__file__, 'install')}install_agent {shlex.quote(text)}"

    def host_programs(self) -> Mapping[str, Path]:
        """Large files of this machine that it may need in the sandbox, by their names below HOST_PROGRAMS."""
        return {}

    def check(self, task: Task) -> None:
        for name, server in task.agent.mcp_servers.items():
            if server.transport not in self.transports:
                raise UnsupportedError(
                    f"the MCP server `{name}` speaks {server.transport}, and the agent {self.settings.name} does not"
                )

    def install(self, task: Task, sandbox: Sandbox) -> None:
        open_agent_directory(task, sandbox)
        if self._mentions("SKILLS_DIR"):
            sandbox.exec(f"mkdir -pm 755 {SKILLS_DIRECTORY}", cwd="/")

    def variables(self, context: AgentContext, url: str | None) -> dict[str, str]:
        """What the command is told. `url` is the gateway's, if there is a model.

        - `INSTRUCTION`: the task, unless it is over 130,000 bytes. The command must then name the file, or is invalid.
        - `INSTRUCTION_FILE`: a file that holds the task.
        - `MODEL`: a name for the model that litellm and plain clients accept.
        - `MODEL_ID`: the model's name without its provider.
        - `AGENT_DIR`: a folder of its own, outside the work and new for each step.
        - `INSTALL_DIR`: where `install` put the program. The command finds those programs first, and the model's
          commands find them last.
        - `MCP_CONFIG`: a JSON file with the standard `mcpServers`. A task that has servers is skipped unless `command`,
          `env` or `files` names this variable.
        - `SKILLS_DIR`: a folder of skills. Likewise for a task that has skills.
        """
        variables = {"INSTRUCTION_FILE": INSTRUCTION_FILE, "AGENT_DIR": STATE_DIRECTORY}
        variables["INSTALL_DIR"] = INSTALL_DIRECTORY
        variables |= {"MCP_CONFIG": MCP_CONFIG} if self.takes_mcp_servers else {}
        variables |= {"SKILLS_DIR": SKILLS_DIRECTORY} if self.takes_skills else {}
        # No variable can hold a NUL.
        instruction = context.step.instruction.replace("\0", "\N{SYMBOL FOR NULL}")
        if len(instruction.encode(errors="replace")) <= _LONGEST_VARIABLE:
            variables["INSTRUCTION"] = instruction
        if url and context.grant and self.model:
            variables |= {"MODEL": _name_inside(self.model), "MODEL_ID": self.model_id}
            variables |= _client_variables(url, context.grant.token)
        return variables

    def run(self, context: AgentContext) -> AgentResponse:
        servers = context.task.agent.mcp_servers
        if servers and not self._has_worked:
            from pytest_lemans.agents.mcp_client import Toolbox

            # Programs go on without a server that does not come up, and would then score 0.
            with Toolbox(context, required=True):
                pass
        with gateway_url(context) if context.grant else nullcontext() as url:
            launch = self._launch(context, url)
            if self.takes_mcp_servers:
                launch = replace(launch, inputs={**launch.inputs, "mcp.json": _mcp_config(servers)})
            self._has_worked = True
            with _ended_once_refused(context):
                ran = _run(context, launch)
        return self._response(context, ran)

    def _launch(self, context: AgentContext, url: str | None) -> Launch:
        variables = self.variables(context, url)
        if "INSTRUCTION" not in variables and not self._mentions("INSTRUCTION_FILE"):
            raise LemansError(
                f"the instruction is over {_LONGEST_VARIABLE:,} bytes, which $INSTRUCTION cannot hold; "
                'have agent.options.command read "$INSTRUCTION_FILE"'
            )

        def filled(text: str) -> str:
            return _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)

        files = {f"state/{name}": filled(text) for name, text in self.options["files"].items()}
        files["instruction.md"] = context.step.instruction
        return Launch(
            self.options["command"],
            variables | {name: filled(value) for name, value in self.options["env"].items()},
            {name: text.encode(errors="replace") for name, text in files.items()},
        )

    def _response(self, context: AgentContext, ran: ProgramRun) -> AgentResponse:
        response = judged(ran, context.grant, "the command", ran.stderr)
        is_pinned = "version" in self.options and "VERSION" in self.options.get("install", "")
        notes = {"version": self.options["version"]} if is_pinned else {}
        return replace(response, artifacts={"command.log": ran.stderr.encode(errors="replace")}, notes=notes)

    def _mentions(self, name: str) -> bool:
        texts = [self.options.get("command", ""), *self.options["env"].values(), *self.options["files"].values()]
        return any(re.search(rf"\b{name}\b", text) for text in texts)


def _mcp_config(servers: Mapping[str, McpServer]) -> bytes:
    def entry(server: McpServer) -> dict[str, Any]:
        if server.transport == "stdio":
            return {"type": "stdio", "command": server.command, "args": server.args, "env": server.env}
        return {"type": server.transport.removeprefix("streamable-"), "url": server.url, "headers": server.headers}

    return json.dumps({"mcpServers": {name: entry(server) for name, server in servers.items()}}, indent=2).encode()


# The options.


def _options_of(settings: AgentSettings, defaults: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    given = settings.options
    if unknown := sorted(map(str, given.keys() - known)):
        raise ConfigError(
            f"agent.options.{unknown[0]}: agent {settings.name} has no option {unknown[0]}; "
            f"it knows only {', '.join(known)}"
        )
    options = {**defaults, **given}
    if "command" in known and not str(options.get("command", "")).strip():
        raise ConfigError(
            f"agent {settings.name} needs agent.options.command in bench.yml, or --lemans-agent-command, "
            'such as: my-agent --task="$INSTRUCTION"'
        )
    for name in ("command", "install", "version"):
        if not isinstance(text := options.get(name, ""), str) or "\0" in text:
            raise ConfigError(f"agent.options.{name} must be text; put it in quotes")
    if "version" in given and "VERSION" not in options.get("install", ""):
        raise ConfigError("agent.options.version has no effect, since agent.options.install does not use $VERSION")
    for name, (pattern, what, example) in _TABLES.items():
        if not isinstance(table := given.get(name, {}), Mapping):
            raise ConfigError(f"agent.options.{name} must map names to values, such as {example}")
        table = {**defaults.get(name, {}), **table}
        for key, value in table.items():
            if not re.fullmatch(pattern, str(key)) or not is_word(value):
                raise ConfigError(f"agent.options.{name}.{key} must be {what}, with text or a number as its value")
        options[name] = {key: str(value) for key, value in table.items()}
    return options


_PART = r"(?!\.\.?(/|$))[^/\0]+"
_TABLES = {
    "env": (r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", '{LOG_LEVEL: "debug"}'),
    "files": (rf"{_PART}(/{_PART})*", "a relative path below $AGENT_DIR", '{config.toml: "color = false"}'),
}


def is_word(value: Any) -> bool:
    return type(value) in (str, int, float) and "\0" not in str(value)


# What points a program's client at the gateway.

_REDIRECTED = ("openai", "anthropic", "gemini", "openrouter")


def _name_inside(model: str) -> str:
    """litellm would look for any other provider's own host and credentials. The gateway takes every name."""
    name = model.partition("#")[0]
    provider, _, rest = name.partition("/")
    return name if rest and provider in _REDIRECTED else f"openai/{name}"


def _client_variables(url: str, token: str) -> dict[str, str]:
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENROUTER_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "GOOGLE_GEMINI_BASE_URL"), url),
        "GEMINI_API_BASE": f"{url}/v1beta",
        **{f"{name.upper()}_API_KEY": token for name in (*_REDIRECTED, "google")},
        # An image may set these, and they would lead a client elsewhere.
        **dict.fromkeys(("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE", "USE_LITELLM_PROXY"), "false"),
        "ANTHROPIC_AUTH_TOKEN": "",
        # Otherwise litellm tries to download its lists of prices and of Anthropic's headers.
        **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True"),
    }


# Running the program.

_PID_FILE = f"{OUTPUT_DIRECTORY}/pid"
# Programs keep their state there, and a user such as nobody has none.
_ENSURE_HOME = f"""[[ -d $HOME && -w $HOME ]] || {{ export HOME={AGENT_DIRECTORY}/home-$EUID; mkdir -p "$HOME"; }}"""
_SPARE_LOOPBACK = (
    "export no_proxy=${no_proxy:-$NO_PROXY}; no_proxy=${no_proxy:+$no_proxy,}127.0.0.1; export NO_PROXY=$no_proxy"
)
# Only this shell knows its `hash`. So the command finds what was installed first, and the model's commands last.
_FIND_INSTALLED = f"""
if [[ -d {INSTALL_DIRECTORY}/bin ]]; then
    PATH+=:{INSTALL_DIRECTORY}/bin
    for lemans_program in {INSTALL_DIRECTORY}/{{venv/launchers/*,bin/*}}; do
        [[ ! -x $lemans_program ]] || hash -p "$lemans_program" "${{lemans_program##*/}}"
    done
fi"""


def _run(context: AgentContext, launch: Launch) -> ProgramRun:
    """In the workdir, until the program ends or the agent's time does."""
    sandbox = context.sandbox
    sandbox.exec(renew_directories(INPUT_DIRECTORY, OUTPUT_DIRECTORY, STATE_DIRECTORY), cwd="/")
    with Parcel(generated=launch.inputs) as parcel:
        parcel.deliver(sandbox, INPUT_DIRECTORY)
    # The variables are set here, and so after the image's BASH_ENV, which may export a key.
    lines = [
        "" if context.task.during(context.step).agent.user is None else _ENSURE_HOME,
        # Copied, since what was uploaded is root's.
        f"[[ ! -d {INPUT_DIRECTORY}/state ]] || cp -R {INPUT_DIRECTORY}/state/. {STATE_DIRECTORY} || exit",
        *(f"export {name}={shlex.quote(value)}" for name, value in launch.variables.items()),
        _SPARE_LOOPBACK if context.grant else "",
        _FIND_INSTALLED,
        f"(echo $BASHPID >{_PID_FILE}; eval -- {shlex.quote(launch.command)})",
    ]
    ran = sandbox.exec("\n".join(lines), timeout=math.inf, cwd=context.task.environment.workdir)
    run = ProgramRun(ran.exit_code, ran.timed_out, b"", ran.output, {})
    if not launch.writes_events:
        return run
    # Unlike a command, a download still works when the time is up.
    try:
        files = fetch_files(sandbox, OUTPUT_DIRECTORY, limit=_OUTPUT_LIMIT)
    except TransferError as error:
        return replace(run, lost=one_line(str(error)))
    lost = None if "stdout" in files else "its output file was removed"
    return replace(run, stdout=files.pop("stdout", b""), files=files, lost=lost)


@contextmanager
def _ended_once_refused(context: AgentContext) -> Iterator[None]:
    """Some programs retry for minutes a call that will never be served."""
    over = threading.Event()

    def watch(grant: Grant) -> None:
        # A gateway that has died serves nothing either.
        with suppress(GatewayError):
            while not ((ending := grant.ending()) and ending.final):
                if over.wait(1):
                    return
        with suppress(LemansError):
            while not over.wait(_GRACE_SECONDS):
                context.sandbox.exec(f"{bash_script(__file__, 'stop')}stop_program {_PID_FILE}", cwd="/")

    watcher = threading.Thread(target=watch, args=(context.grant,), daemon=True)
    if context.grant:
        watcher.start()
    try:
        yield
    finally:
        over.set()
    if context.grant:
        watcher.join()


# Whose fault it is. The gateway's word decides, since the model can alter all that the program tells.


def judged(ran: ProgramRun, grant: Grant | None, name: str, last_words: str) -> AgentResponse:
    """Whose fault the ending is.

    The trial is invalid if the command ends before the model has answered once, ends on a call of its own that could
    not be served, or fails on a first reply that asks it to act. Any other ending is graded. A command that keeps
    retrying after a limit is killed.

    A script in a run with no model is graded if it exits 0 or runs out of time, and is otherwise invalid.
    """
    how = f"{name} ran out of time" if ran.timed_out else f"{name} ended with status {ran.exit_code}"

    def shown(*reasons: str) -> str:
        return f"{'; '.join(reasons)}\n{tail(last_words)}".strip()

    if grant is None:
        # Without a model, nothing tells a script that is broken from one that gave up.
        if ran.exit_code and not ran.timed_out:
            return AgentResponse("agent_error", shown(how, "it was given no model"))
        return AgentResponse("agent_timeout", how) if ran.timed_out else AgentResponse()
    try:
        turns = grant.turns()
        fell_at_once = turns == 1 and ran.exit_code not in (0, *_KILLED) and not ran.timed_out and grant.asked_to_act()
        # The program may have stopped waiting for a call that is still being tried. Closing shows how that ends.
        ending = grant.close().ending
    except GatewayError as error:
        return AgentResponse("agent_error", str(error))
    if ending and (ending.final or (turns and ending.outcome == "completed")):
        is_fault = ending.outcome == "agent_error"
        return AgentResponse(ending.outcome, shown(ending.message) if is_fault else ending.message)
    unserved = [ending.message] if ending else []
    if not turns:
        return AgentResponse("agent_error", shown(*unserved, f"{how} before the model had answered once"))
    if fell_at_once:
        return AgentResponse(
            "agent_error", shown(*unserved, f"{how} on the model's first reply, which asked it to act")
        )
    # The model's shell can send a bad request too, and then kill the program. That must not spare it a 0.
    if ending and ending.is_own and ran.exit_code not in _KILLED:
        return AgentResponse("agent_error", shown(ending.message, how))
    if ran.timed_out:
        return AgentResponse("agent_timeout", how)
    return AgentResponse("completed", shown(how, *unserved) if ran.exit_code or ending else None)
