"""What the rest of the harness knows of a bench: frozen values, whatever files they came from.

Durations are seconds and sizes are megabytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pytest_lemans.bench.textfiles import TaskFile

NetworkMode = Literal["none", "allowlist", "public"]
Isolation = Literal["sealed", "fresh", "shared"]
Scoring = Literal["gates", "mean", "final"]

BUILD_SCRIPT = "lemans-build.sh"
FROM_IMAGE = ""
"""As a workdir or a user: the one that the image names. Only a running sandbox can tell."""
MAIN_SERVICE = "main"
ALL = "*"
"""As the name of an MCP server or a skill to remove."""


@dataclass(frozen=True)
class Network:
    mode: NetworkMode = "public"
    hosts: tuple[str, ...] = ()
    """Under `public`: the private ones that may be reached besides the internet."""
    vouched: tuple[str, ...] | None = None
    """Of an allowlist that a stranger wrote: the private hosts to which the user lets it lead."""


@dataclass(frozen=True)
class Image:
    """A registry reference or a Dockerfile, never both."""

    digest: str
    reference: str | None = None
    dockerfile: Path | None = None
    context: Path | None = None
    """Of the build, where that is not the Dockerfile's folder."""
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None

    @property
    def build_script(self) -> Path | None:
        """What a backend without images runs in the Dockerfile's place."""
        script = self.dockerfile and self.dockerfile.with_name(BUILD_SCRIPT)
        return script if script and script.is_file() else None


@dataclass(frozen=True)
class Compose:
    """A Compose file. The sandbox is its service `main`, and the others run beside it."""

    file: Path
    folders: tuple[Path, ...]
    """The real paths of those whose files it may use."""
    digest: str
    """Of their contents."""
    services: tuple[str, ...] = ()
    """Those that the task's artifacts and collectors name."""


@dataclass(frozen=True)
class Resources:
    """None sets no limit, or leaves it to a backend that must have one."""

    cpus: float | None = 2
    memory: int | None = 2048
    storage: int | None = 5120


@dataclass(frozen=True)
class HostVariable:
    """A value from the host's environment, if the user allows that name. It is looked up late, and never stored."""

    name: str
    default: str | None = None


Variables = Mapping[str, str | HostVariable]


@dataclass(frozen=True)
class Healthcheck:
    """A command that must succeed before the agent starts. Its fields mean what Docker's do."""

    command: str
    interval: float = 5
    timeout: float = 30
    start_period: float = 0
    start_interval: float = 5
    retries: int = 3


@dataclass(frozen=True)
class Artifact:
    """A file or folder of the agent's sandbox that is stored with the trial."""

    source: str
    """Absolute, or a path in the workdir."""
    destination: str | None = None
    """Its name among the stored artifacts, where that is not its own path."""
    exclude: tuple[str, ...] = ()
    """Patterns as tar takes them."""
    service: str = MAIN_SERVICE


@dataclass(frozen=True)
class Collector:
    """A command that runs in the agent's sandbox before the artifacts are taken."""

    command: str
    timeout: float = 60
    user: str | None = FROM_IMAGE
    service: str = MAIN_SERVICE


@dataclass(frozen=True)
class Setup:
    """Files land in /lemans/setup; the commands then run in order."""

    files: tuple[TaskFile, ...] = ()
    commands: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prices:
    """Dollars per million tokens. Without `cached_input`, cached tokens cost the full input price."""

    input: float
    output: float
    cached_input: float | None = None


@dataclass(frozen=True)
class EnvironmentSettings:
    backend: str
    image: Image | None = None
    workdir: str = "/app"
    resources: Resources = Resources()
    build_timeout: float = 600
    sandbox_ttl: float = 3600
    network: Network = Network()
    setup: Setup = Setup()
    patch: TaskFile | None = None
    source: TaskFile | None = None
    """An archive that is unpacked in the workdir, before the patch."""
    platform: str | None = None
    """Such as linux/amd64. Without it, the backend's own."""
    variables: Variables = field(default_factory=dict)
    """For every command of the task, the agent and the grader."""
    files: tuple[TaskFile, ...] = ()
    """They land in the workdir, before the setup."""
    runs_entrypoint: bool = False
    """Whether the image's own ENTRYPOINT is started, and its HEALTHCHECK awaited."""
    healthcheck: Healthcheck | None = None
    needs_git: bool = True
    """Without it, an image may lack git. Its trials then store no patch."""
    compose: Compose | None = None
    """It may name the image, or say how that is built."""


@dataclass(frozen=True)
class McpServer:
    """It is run in the sandbox, or reached from there. `${NAME}` in `headers` and `env` is a variable of the host."""

    transport: Literal["stdio", "sse", "streamable-http"]
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentSettings:
    name: str
    timeout: float = 1800
    step_limit: int = 100
    cost_limit: float | None = None
    exec_timeout: float = 300
    max_output_tokens: int = 0
    network: Network = Network("none")
    prices: Mapping[str, Prices] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values, which only the agent understands."""
    files: tuple[TaskFile, ...] = ()
    """Each is named by where it lands: an absolute path, `~/…`, or a path in the workdir."""
    concurrency: Mapping[str, int] = field(default_factory=dict)
    expose_credentials: bool = False
    user: str | None = None
    """A name, a number or FROM_IMAGE. None is the backend's own, which is root wherever there are users."""
    written_network: NetworkMode | None = None
    """The mode that the bench's files state, whatever a flag or a default made of it."""
    mcp_servers: Mapping[str, McpServer] = field(default_factory=dict)
    skills: tuple[TaskFile, ...] = ()
    """The files of the bench's skills, each named `SKILL/PATH`."""
    skills_dir: str | None = None
    """The folder of the sandbox that holds the task's own skills."""
    removed_skills: tuple[str, ...] = ()
    """Those that are taken out of that folder: some names, or ALL."""
    remove: tuple[str, ...] = ()
    """Files and folders that are taken out of the workdir once `files` are there."""

    def removes(self, path: str) -> bool:
        """`path` starts at the workdir."""
        return any(f"{path}/".startswith(f"{removed}/") for removed in self.remove)

    @property
    def has_skills(self) -> bool:
        return bool(self.skills or (self.skills_dir and ALL not in self.removed_skills))

    def concurrency_of(self, model: str) -> int | None:
        """An entry without an effort limits each effort of its model."""
        return self.concurrency.get(model) or self.concurrency.get(model.partition("#")[0])

    def prices_of(self, model: str) -> Prices | None:
        """An entry without an effort prices every effort of its model."""
        return self.prices.get(model) or self.prices.get(model.partition("#")[0])


@dataclass(frozen=True)
class VerifierSettings:
    timeout: float = 600
    setup: Setup = Setup()
    preverify: str | None = None
    command: str | None = None
    restore: tuple[str, ...] = ()
    logs_dir: str = "/logs/verifier"
    network: Network = Network("none")
    isolation: Isolation = "sealed"
    keep_processes: bool = False
    user: str | None = None
    """As for the agent."""
    variables: Variables = field(default_factory=dict)
    by_reward_file: bool = False
    """Whether `reward.json` or `reward.txt` is the whole verdict, whatever the exit status."""
    collectors: tuple[Collector, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    environment: EnvironmentSettings | None = None
    """For `fresh` isolation: a sandbox of the grader's own, which receives the artifacts instead of the workdir."""
    tests_in_image: bool = False
    """Whether that sandbox's image holds /tests, so that it is neither emptied nor uploaded."""


@dataclass(frozen=True)
class AgentTerms:
    """The part of an agent's settings that a step may have for itself."""

    timeout: float
    network: Network
    user: str | None


@dataclass(frozen=True)
class Step:
    """One conversation with the agent. A plain task has one step."""

    instruction: str
    tests: tuple[TaskFile, ...] = ()
    """All of /tests, shared verification files included. Empty for a step that is not graded."""
    solution: tuple[TaskFile, ...] = ()
    """All of /solution."""
    solution_variables: Variables = field(default_factory=dict)
    name: str | None = None
    files: tuple[TaskFile, ...] = ()
    """They land in the workdir before the agent's turn."""
    setup: tuple[str, ...] = ()
    """Commands that then run there, as the agent's user."""
    healthcheck: Healthcheck | None = None
    agent: AgentTerms | None = None
    verifier: VerifierSettings | None = None
    min_rewards: Mapping[str, float] = field(default_factory=dict)
    """Unless the scoring is `gates`: the trial ends here if one of these keys gets less. `reward` is the step's own."""
    grader: str | None = None
    """The task's own grader, where it calls a shared one that would otherwise come first."""


@dataclass(frozen=True)
class Task:
    """One task, with every setting decided. Durations are seconds and sizes are megabytes."""

    name: str
    """As in ids, filters and results."""
    directory: Path
    """Its folder."""
    instruction_file: Path
    """The file that its pytest items belong to."""
    steps: tuple[Step, ...]
    """Its conversations, each with an `instruction`, `tests` and a `solution`. A plain task has one."""
    environment: EnvironmentSettings
    """The sandbox: `backend`, `image`, `workdir`, `resources`, `network` and so on."""
    agent: AgentSettings
    """The agent: `name`, `options`, `timeout`, `step_limit`, `cost_limit`, `mcp_servers` and so on."""
    verifier: VerifierSettings
    """Grading: `command`, `timeout`, `isolation` and so on."""
    task_digest: str
    """Of every file in its folder."""
    files_digest: str
    """What `task_digest` would be without the task's own bench file, which counts through the settings."""
    profile_digest: str
    """Of the bench's files."""
    description: str = ""
    """A summary for people."""
    difficulty: str = "easy"
    """Any word."""
    tags: tuple[str, ...] = ()
    """Labels to select by."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Plain JSON values."""
    variants: Mapping[str, AgentSettings] = field(default_factory=dict)
    """The agent's settings in each variant."""
    variant: str | None = None
    """The one of `variants` that `agent` is."""
    scoring: Scoring = "gates"
    """With `gates`, a step that scores 0 ends the trial with 0. Otherwise the steps that were graded count."""
    unsupported: str | None = None
    """Why no trial of it can run."""
    broken: bool = False
    """Whether that is a fault in its own files."""
    commit: str | None = None
    """Of the repository that it was fetched from."""

    def during(self, step: Step) -> "Task":
        """With the settings that hold in `step`."""
        agent = replace(self.agent, **vars(step.agent)) if step.agent else self.agent
        return replace(self, agent=agent, verifier=step.verifier or self.verifier)

    def as_variant(self, name: str | None) -> "Task":
        return self if name is None else replace(self, agent=self.variants[name], variant=name)

    @property
    def is_sealed(self) -> bool:
        return any((step.verifier or self.verifier).isolation == "sealed" for step in self.steps)

    @property
    def multistep(self) -> bool:
        """Whether it has several steps."""
        return len(self.steps) > 1


@dataclass(frozen=True)
class Overrides:
    """Command-line settings, which apply on top of every bench file."""

    agent: str | None = None
    models: tuple[str, ...] = ()
    backend: str | None = None
    isolation: Isolation | None = None
    network: Literal["none", "public"] | None = None
    """The agent's."""
    private_hosts: tuple[str, ...] = ()
    """Added to every `public` policy."""
    max_output_tokens: int | None = None
    agent_command: str | None = None
    """The option `command` of the agent."""


@dataclass(frozen=True)
class Bench:
    """A bench's tasks and models."""

    directory: Path
    """Its folder."""
    tasks: tuple[Task, ...]
    """Its tasks."""
    models: tuple[str, ...]
    """Empty when neither the bench nor a flag names one, which only an agent without a model allows."""
    source_directories: tuple[Path, ...] = ()
    """Every folder that holds this bench's files, parents included. No sandbox may see them."""
    warnings: tuple[str, ...] = ()
    """What looked wrong while it was read, and did not stop it."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The models of each variant. Every task has settings for each."""
    notices: tuple[tuple[Path, str, str], ...] = ()
    """The file, key and message of every warning, where `warnings` names only the first few files of each."""
