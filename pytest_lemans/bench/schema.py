"""The keys of `bench.yml`, of `task.yml` and of an instruction's frontmatter.

A model describes one file, which may hold only part of a section. Rules that span keys are checked after the files
are merged, in `config.py`.
"""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from pytest_lemans.bench import values
from pytest_lemans.bench.task import ALL, Isolation, McpServer, NetworkMode
from pytest_lemans.bench.values import (
    AbsolutePath,
    AllowedHosts,
    Command,
    Count,
    Dollars,
    Duration,
    HostPath,
    InnerPathText,
    Metadata,
    Name,
    Names,
    Platform,
    RestoredPaths,
    Size,
    Text,
    Texts,
)

ROSTERS = ("mcp_servers", "skills")
"""Mappings that lie over a task's own entries. They keep each `~`, so that it can remove one of those."""


def _without_nulls(written: object) -> object:
    return {key: value for key, value in written.items() if value is not None} if isinstance(written, dict) else written


class Section(BaseModel):
    """A mapping in which `~` means the default."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    never_null: ClassVar[tuple[str, ...]] = ()
    guarded: ClassVar[bool] = False
    """Whether it is a network, a price or a limit, under which no key may be ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, written: object) -> object:
        if not isinstance(written, dict):
            return written
        kept = (*cls.never_null, *ROSTERS)
        return {key: value for key, value in written.items() if value is not None or key in kept}


class SetupFile(NamedTuple):
    source: Path
    name: str


def _parse_setup_file(written: object, info: ValidationInfo) -> SetupFile:
    if isinstance(written, list) and len(written) == 2:
        return SetupFile(values.parse_host_path(written[0], info), values.parse_inner_path(written[1]))
    if not isinstance(written, str):
        raise ValueError(f"{values.describe(written)} is not a setup file; write a path, or a pair [local, remote]")
    source = values.parse_host_path(written, info)
    try:
        return SetupFile(source, values.parse_inner_path(written))
    except ValueError:
        raise ValueError(
            f"{values.describe(written)} would land outside /lemans/setup; write a pair [local, remote] to name it"
        ) from None


_WrittenSetupFile = InnerPathText | Annotated[list[Name], Field(min_length=2, max_length=2)]


class SetupSection(Section):
    files: Annotated[
        tuple[Annotated[SetupFile, PlainValidator(_parse_setup_file)], ...],
        BeforeValidator(values.as_list, json_schema_input_type=InnerPathText | list[_WrittenSetupFile]),
    ] = Field(default=(), description="Files to put in /lemans/setup: each a relative path, or a pair [local, remote].")
    commands: Texts = Field(default=(), description="Shell commands, run in order once the files are in place.")


def _bare_commands(written: object) -> object:
    return written if isinstance(written, dict) else {"commands": written}


SetupBlock = Annotated[
    SetupSection, BeforeValidator(_bare_commands, json_schema_input_type=SetupSection | list[Text] | Text)
]


class NetworkSection(Section):
    guarded = True
    never_null = ("mode",)

    mode: NetworkMode = Field(default="public", description="What the sandbox may reach.")
    hosts: AllowedHosts = Field(
        default=(),
        description="Domains, `*.suffix`, IP addresses or CIDR ranges. Required with `allowlist`. With "
        "`public`, the private ones that may be reached too.",
    )


class AgentNetworkSection(NetworkSection):
    mode: NetworkMode = Field(default="none", description="What the sandbox may reach.")


class PhaseSection(Section):
    guarded = True

    network: AgentNetworkSection = Field(
        default=AgentNetworkSection(), description="The network while the agent works."
    )


class GradingPhaseSection(Section):
    guarded = True

    network: NetworkSection = Field(default=NetworkSection(mode="none"), description="The network during grading.")


class ProfileSection(Section):
    image: Name | None = Field(default=None, description="A registry reference.")
    dockerfile: HostPath | None = Field(default=None, description="A Dockerfile, whose folder is the build context.")


class ResourcesSection(Section):
    guarded = True

    cpus: Count = Field(default=2, description="Processor cores.")
    memory: Size = Field(default=2048, description="Memory, such as 2GB. A bare number is megabytes.")
    storage: Size = Field(default=5120, description="Disk space, such as 5GB. A bare number is megabytes.")


class EnvironmentSection(Section):
    backend: Name | None = Field(
        default=None, description="Where sandboxes run. The default depends on whether the task has an image."
    )
    image: Name | None = Field(default=None, description="A registry reference.")
    dockerfile: HostPath | None = Field(
        default=None,
        description="A Dockerfile, whose folder is the build context. Beats `image`. Default: environment/Dockerfile.",
    )
    profiles: Annotated[dict[Name, ProfileSection], BeforeValidator(_without_nulls)] = Field(
        default={},
        description="Named images that a task picks in its frontmatter. Each has exactly one of "
        "`image` and `dockerfile`.",
    )
    platform: Platform | None = Field(
        default=None, description="The system and CPU of the image, such as linux/amd64. Default: the engine's own."
    )
    source: HostPath | None = Field(
        default=None, description="A .tar.gz that is unpacked in the workdir, before environment.patch is applied."
    )
    workdir: AbsolutePath = Field(default="/app", description="The folder that the agent works in.")
    resources: ResourcesSection = Field(default=ResourcesSection(), description="The size of one sandbox.")
    build_timeout: Duration = Field(
        default=600, description="Time for the image build, and for each setup command on its own."
    )
    sandbox_ttl: Duration | None = Field(
        default=None,
        description="How long a sandbox may live. Default: the sum of the timeouts plus ten "
        "minutes, and at least an hour.",
    )
    network: NetworkSection = Field(default=NetworkSection(), description="The network during setup.")
    setup: Texts = Field(
        default=(), description="An older place for setup commands. They run before those of the top-level `setup`."
    )


class PricesSection(Section):
    guarded = True

    input: Dollars | None = Field(default=None, description="Dollars per million input tokens. Required.")
    output: Dollars | None = Field(default=None, description="Dollars per million output tokens. Required.")
    cached_input: Dollars | None = Field(
        default=None, description="Dollars per million cached input tokens. Default: the input price."
    )


def _parse_agent_file(written: object, info: ValidationInfo) -> SetupFile:
    if not isinstance(written, list) or len(written) != 2 or not isinstance(written[1], str):
        if not isinstance(written, str):
            raise ValueError(f"{values.describe(written)} is not a file; write a path, or a pair [local, remote]")
        return SetupFile(values.parse_host_path(written, info), values.parse_inner_path(written))
    local, remote = written
    root = next((root for root in ("/", "~/") if remote.startswith(root)), "")
    return SetupFile(values.parse_host_path(local, info), root + values.parse_inner_path(remote.removeprefix(root)))


def _parse_concurrency(written: object) -> object:
    if written in (0, "0"):
        raise ValueError("no trial could start; write 1 or more, or remove the entry")
    return written


def _nulls_as_empty(written: object) -> object:
    return (
        {key: {} if value is None else value for key, value in written.items()}
        if isinstance(written, dict)
        else written
    )


class McpServerSection(Section):
    guarded = True

    transport: Literal["stdio", "sse", "streamable-http"] | None = Field(
        default=None, description="Default: stdio with a `command`, and else streamable-http."
    )
    command: Name | None = Field(default=None, description="A program of the sandbox.")
    args: Texts = Field(default=(), description="Its arguments.")
    env: dict[Name, Text] = Field(default={}, description="Its further variables. ${NAME} is one of the host's.")
    url: Name | None = Field(default=None, description="An address, as the sandbox sees it.")
    headers: dict[Name, Text] = Field(default={}, description="For each request. ${NAME} is a variable of the host.")

    @property
    def server(self) -> McpServer:
        transport = self.transport or ("stdio" if self.command else "streamable-http")
        return McpServer(transport, self.url, self.headers, self.command, self.args, self.env)


def _null_removes_all(written: object) -> object:
    return {ALL: None} if written is None else written


def _check_roster(roster: dict[str, Any]) -> dict[str, Any]:
    for name, entry in roster.items():
        if not re.fullmatch(r"\w[\w. -]*", name) and (name != ALL or entry is not None):
            raise ValueError(f"{values.describe(name)} is not a name here; use letters, digits, `_` and `-`")
    return roster


class VariantSection(Section):
    """The keys under `agent` that a variant may change."""

    name: Name | None = Field(default=None, description="The agent to run. Required.")
    model: Names = Field(
        default=(), description="A model, or a list that runs every task once per model. A name may end in #effort."
    )
    timeout: Duration = Field(default=1800, description="Time for the agent, per step.")
    step_limit: Count = Field(default=100, description="Model turns per step. 0 turns the limit off.")
    cost_limit: Dollars | None = Field(
        default=None, description="US dollars that one trial may spend. 0 turns the limit off."
    )
    exec_timeout: Duration = Field(default=300, description="Time for one command of the agent.")
    max_output_tokens: Count = Field(
        default=0, description="Output tokens per model call. 0 leaves it to the provider."
    )
    prices: Annotated[dict[Name, PricesSection], BeforeValidator(_without_nulls)] = Field(
        default={}, description="Prices by model name. An entry without #effort covers every effort."
    )
    environment: PhaseSection = Field(default=PhaseSection(), description="The sandbox while the agent works.")
    options: Annotated[Metadata, BeforeValidator(_without_nulls)] = Field(
        default={}, description="Settings for the agent itself, such as miniswen's prompts."
    )
    files: Annotated[
        tuple[Annotated[SetupFile, PlainValidator(_parse_agent_file)], ...],
        BeforeValidator(values.as_list, json_schema_input_type=InnerPathText | list[InnerPathText | tuple[str, str]]),
    ] = Field(
        default=(),
        description="Files or folders for the agent: each a relative path, or a pair [local, remote]. "
        "A remote path is absolute, starts with ~/, or lies in the workdir.",
    )
    remove: RestoredPaths = Field(
        default=(), description="Files or folders below the workdir that are taken away before the agent starts."
    )
    mcp_servers: Annotated[
        dict[Name, McpServerSection | None], BeforeValidator(_null_removes_all), AfterValidator(_check_roster)
    ] = Field(default={}, description="MCP servers by name. `~` removes one, or all, a task's own included.")
    skills: Annotated[
        dict[Name, HostPath | None], BeforeValidator(_null_removes_all), AfterValidator(_check_roster)
    ] = Field(
        default={},
        description="Folders that hold a SKILL.md, by name. `~` removes one, or all, a task's own included.",
    )
    expose_credentials: bool = Field(
        default=False, description="Put a subscription login into the sandbox, where the agent can read it."
    )


class AgentSection(VariantSection):
    concurrency: Annotated[
        dict[Name, Annotated[Count, BeforeValidator(_parse_concurrency)]], BeforeValidator(_without_nulls)
    ] = Field(default={}, description="The most trials of each model to run at once.")
    variants: Annotated[dict[Name, VariantSection], BeforeValidator(_nulls_as_empty)] = Field(
        default={}, description="Named changes to these settings. Every task runs once for each."
    )


class VerifierSection(Section):
    timeout: Duration = Field(
        default=600, description="Time for the test command, and for each verifier setup command on its own."
    )
    setup: SetupBlock = Field(default=SetupSection(), description="Runs before each grading.")
    preverify: Command = Field(default=None, description="A shell command that must succeed before `command` runs.")
    command: Command = Field(
        default=None,
        description="The shell command that grades. Default: the first of verify, "
        "verification_test.py or .rb, and test.sh.",
    )
    restore: RestoredPaths = Field(
        default=(), description="Paths below the workdir that are put back as setup left them, before grading."
    )
    logs_dir: AbsolutePath = Field(default="/logs/verifier", description="The folder that graders know as $LOGS.")
    verification: HostPath | None = Field(
        default=None, description="A folder of grading files that all tasks share. Default: verification."
    )
    isolation: Isolation = Field(
        default="sealed",
        description="Grade in a new sandbox that gets the agent's changes (`sealed`) or only its workdir (`fresh`), "
        "or in the agent's own (`shared`).",
    )
    keep_processes: bool = Field(
        default=False, description="Always leave the agent's processes running during grading. Not with `fresh`."
    )
    environment: GradingPhaseSection = Field(default=GradingPhaseSection(), description="The sandbox during grading.")


class BenchFile(Section):
    version: Any = Field(default=None, description="Not checked.")
    inherit_from: HostPath | None = Field(
        default=None, description="A bench file, or its folder, whose settings this file starts from."
    )
    tasks: HostPath | None = Field(default=None, description="The folder of tasks. Not inherited. Default: tasks.")
    setup: SetupBlock = Field(default=SetupSection(), description="Runs before the agent.")
    environment: EnvironmentSection = Field(default=EnvironmentSection(), description="The sandbox.")
    agent: AgentSection = Field(
        default=AgentSection(name="miniswen", model=["openrouter/z-ai/glm-5.2"]),
        description="The agent, its models and its limits.",
    )
    verifier: VerifierSection = Field(default=VerifierSection(), description="Grading.")


class TaskVerifierSection(Section):
    setup: SetupBlock = Field(default=SetupSection(), description="Runs before each grading, after the bench's.")


class TaskLabels(Section):
    """All that a `task.yml` may hold."""

    name: Name | None = Field(
        default=None, description="The task's name in ids, filters and results. Default: its folder's name."
    )
    description: Text = Field(default="", description="A summary for people. The agent does not see it.")
    difficulty: Text = Field(default="easy", description="Any word.")
    tags: Texts = Field(default=(), description="Labels to select by. Copied to results.")
    metadata: Metadata = Field(default={}, description="Anything else. Copied to results.")


class Frontmatter(TaskLabels):
    environment: Name | None = Field(
        default=None, description="The name of an entry in the bench's `environment.profiles`."
    )
    multistep: bool = Field(default=False, description="Split the text into steps at `---` lines.")
    setup: SetupBlock = Field(default=SetupSection(), description="Runs before the agent, after the bench's.")
    restore: RestoredPaths | None = Field(
        default=None, description="Replaces the bench's `verifier.restore`. An empty list turns restoring off."
    )
    verifier: TaskVerifierSection = Field(
        default=TaskVerifierSection(), description="Additions to the bench's grading."
    )
