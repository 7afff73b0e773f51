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

    mode: NetworkMode = Field(
        default="public",
        description="What the sandbox may reach: only its own loopback, the listed `hosts`, or the internet. It takes "
        "no `~`.",
    )
    hosts: AllowedHosts = Field(
        default=(),
        description="Names (not their subdomains), `*.suffix` (every name below it), IP addresses or CIDR ranges, on "
        "any TCP port. Required with `allowlist`. With `public`, the private ones that may be reached "
        "too.",
    )


class AgentNetworkSection(NetworkSection):
    mode: NetworkMode = Field(default="none", description="What the sandbox may reach. It takes no `~`.")


class PhaseSection(Section):
    guarded = True

    network: AgentNetworkSection = Field(
        default=AgentNetworkSection(),
        description="The network while the agent works. It does not follow `environment.network`.",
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
    storage: Size = Field(
        default=5120,
        description="Disk space that the agent or a grading may add, such as 5GB. A bare number is megabytes.",
    )


class EnvironmentSection(Section):
    backend: Name | None = Field(
        default=None,
        description="Where sandboxes run. Default: `local` for a task without an image; else `docker`, or `daytona` "
        "if DAYTONA_API_KEY or DAYTONA_TOKEN is set.",
    )
    image: Name | None = Field(
        default=None, description="A registry reference. It is pulled only if the engine lacks it."
    )
    dockerfile: HostPath | None = Field(
        default=None,
        description="A Dockerfile, whose folder is the build context and counts in the digests. Beats `image`. "
        "Default: environment/Dockerfile, if it exists and `image` is unset.",
    )
    profiles: Annotated[dict[Name, ProfileSection], BeforeValidator(_without_nulls)] = Field(
        default={},
        description="Named images that a task picks in its frontmatter. Each has exactly one of "
        "`image` and `dockerfile`.",
    )
    platform: Platform | None = Field(
        default=None,
        description="The system and CPU of the image, such as linux/arm64. Default: the engine's own. Daytona has "
        "only linux/amd64.",
    )
    source: HostPath | None = Field(
        default=None,
        description="A .tar.gz that is unpacked in the workdir, before environment.patch is applied. Tasks can share "
        "one.",
    )
    workdir: AbsolutePath = Field(
        default="/app",
        description="The folder that the agent works in. On `local` it cannot be or hold a folder of the system or of "
        "the harness.",
    )
    resources: ResourcesSection = Field(default=ResourcesSection(), description="The size of one sandbox.")
    build_timeout: Duration = Field(
        default=600, description="Time for the image build, and for each setup command on its own."
    )
    sandbox_ttl: Duration | None = Field(
        default=None,
        description="How long a sandbox may live, even if the harness dies. `local` does not enforce it. Default: the "
        "sum of the timeouts plus ten minutes, and at least an hour.",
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
    command: Name | None = Field(
        default=None, description="A program of the sandbox. It runs as the agent's user, anew for each step."
    )
    args: Texts = Field(default=(), description="Its arguments.")
    env: dict[Name, Text] = Field(
        default={},
        description="Its further variables. ${NAME} is one of the host's, allowed with --lemans-env. The agent can "
        "read it.",
    )
    url: Name | None = Field(
        default=None, description="An address, which is reached from the sandbox under the agent's network."
    )
    headers: dict[Name, Text] = Field(
        default={},
        description="For each request. One that is named like a credential must take its value from a variable of the "
        "host, as ${NAME}.",
    )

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

    name: Name | None = Field(
        default=None, description="The agent to run. Required in an `agent` section; the default holds without one."
    )
    model: Names = Field(
        default=(),
        description="A model, or a list that runs every task once per model. A name may end in #effort. The default "
        "holds only without an `agent` section. `oracle` and `nop` need none.",
    )
    timeout: Duration = Field(
        default=1800,
        description="Time for the agent, per step, without time lost to the provider's retries. 0 turns the limit off.",
    )
    step_limit: Count = Field(
        default=100,
        description="Model replies per step, malformed ones and those to subagents included. 0 turns the limit off.",
    )
    cost_limit: Dollars | None = Field(
        default=None,
        description="US dollars that one trial may spend, over all its steps. It is checked before each call, so the "
        "last call can pass it. 0 turns the limit off.",
    )
    exec_timeout: Duration = Field(
        default=300, description="Time for one command of the agent, which then gets exit code 124 and goes on."
    )
    max_output_tokens: Count = Field(
        default=0,
        description="Output tokens per model call, and at most the model's own maximum. 0 leaves it to the provider.",
    )
    prices: Annotated[dict[Name, PricesSection], BeforeValidator(_without_nulls)] = Field(
        default={},
        description="Prices by model name. An entry without #effort covers every effort. Tokens written to the cache "
        "cost 1.25 times the input price, or twice for an hour's cache.",
    )
    environment: PhaseSection = Field(default=PhaseSection(), description="The sandbox while the agent works.")
    options: Annotated[Metadata, BeforeValidator(_without_nulls)] = Field(
        default={},
        description="Settings for the agent itself, such as miniswen's prompts. A variant or a child file replaces "
        "them one top-level key at a time.",
    )
    files: Annotated[
        tuple[Annotated[SetupFile, PlainValidator(_parse_agent_file)], ...],
        BeforeValidator(values.as_list, json_schema_input_type=InnerPathText | list[InnerPathText | tuple[str, str]]),
    ] = Field(
        default=(),
        description="Files or folders for the agent: each a relative path, or a pair [local, remote]. A remote path "
        "is absolute, starts with ~/, or lies in the workdir. They arrive after `setup`, and are not part "
        "of agent.patch.",
    )
    remove: RestoredPaths = Field(
        default=(),
        description="Files or folders below the workdir that are taken away before the agent starts. The grader lacks "
        "them too, unless `restore` names them. `git show` can still read them from a history that the "
        "task brings.",
    )
    mcp_servers: Annotated[
        dict[Name, McpServerSection | None], BeforeValidator(_null_removes_all), AfterValidator(_check_roster)
    ] = Field(
        default={},
        description="MCP servers by name. They need the extra `mcp`. "
        "An entry replaces one of the same name whole. `~` removes one, or all, a "
        'task\'s own included; `"*": ~` keeps only the entries beside it. A server has 120 s to list its '
        "tools, or the trial is invalid.",
    )
    skills: Annotated[
        dict[Name, HostPath | None], BeforeValidator(_null_removes_all), AfterValidator(_check_roster)
    ] = Field(
        default={},
        description="Folders that hold a SKILL.md, by name. They are copied to /var/lib/lemans/skills. `~` removes "
        "one, or all, a task's own included; the solution and the grader then lack it too.",
    )
    expose_credentials: bool = Field(
        default=False,
        description="Put a subscription login into the sandbox, in place of the gateway. The agent can read it and "
        "call any model with it, and such calls are not counted.",
    )


class AgentSection(VariantSection):
    concurrency: Annotated[
        dict[Name, Annotated[Count, BeforeValidator(_parse_concurrency)]], BeforeValidator(_without_nulls)
    ] = Field(default={}, description="The most trials of each model to run at once. A variant cannot set it.")
    variants: Annotated[dict[Name, VariantSection], BeforeValidator(_nulls_as_empty)] = Field(
        default={},
        description="Named changes to these settings, which take the keys of `agent`. Every task runs once for each. "
        "A task's bench.yml can change one but not add one; in a bench that inherits, `~` removes one.",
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
        default=(),
        description="Paths below the workdir that are put back as setup left them, before grading. No patterns.",
    )
    logs_dir: AbsolutePath = Field(
        default="/logs/verifier", description="The folder that graders know as $LOGS. It must not hold the workdir."
    )
    verification: HostPath | None = Field(
        default=None,
        description="A folder of grading files that all tasks share. A task's own file of the same name wins. "
        "Default: verification.",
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
    """Every key is optional, and `~` means the default. A relative path starts at the folder of the file that declares
    it. Flags apply on top of every file.

    A duration is `250ms`, `45s`, `10m`, `1.5h`, `2d`, `1h30m` or a number of seconds. A size is `512MB`, `2G`, `2GiB`,
    `1TB` or a number of megabytes; a GB is 1024 MB.

    An unknown key is an error when it resembles a known one, is a known one in the wrong place, or concerns a network,
    a price or a limit. Any other is ignored with a warning. A top-level key that starts with `x-` is ignored.

    Files are YAML 1.1, of at most 4 MB, 64 levels and 100,000 keys and values. `cost_limit`, `network` and `isolation`
    may not be left blank. To leave an inherited allowlist, also write `hosts: ~`; to swap a Dockerfile for an image,
    also write `dockerfile: ~`.
    """

    version: Any = Field(default=None, description="Not checked.")
    inherit_from: HostPath | None = Field(
        default=None,
        description="A bench file, or its folder, whose settings this file starts from. Mappings merge by key; lists "
        "and single values replace. A child's own environment/Dockerfile and verification/ beat inherited "
        "ones.",
    )
    tasks: HostPath | None = Field(default=None, description="The folder of tasks. Not inherited. Default: tasks.")
    setup: SetupBlock = Field(
        default=SetupSection(),
        description="Runs before the agent: a command, a list of them, or a mapping. Files are uploaded, "
        "environment.patch is applied, then the bench's commands run, then the task's. A bare list "
        "replaces a parent's files too.",
    )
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
    metadata: Metadata = Field(default={}, description="Any mapping. Copied to results as JSON, with dates as text.")


class Frontmatter(TaskLabels):
    """YAML between two `---` lines at the top of `instruction.md`. A `task.yml` beside it may hold the first five keys,
    and the frontmatter wins.

    `overrides` and other keys under `verifier` are errors: put such settings in the task's own `bench.yml`.
    """

    environment: Name | None = Field(
        default=None,
        description="The name of an entry in the bench's `environment.profiles`. An error beside the task's own "
        "Dockerfile.",
    )
    multistep: bool = Field(
        default=False,
        description="Split the text into steps at `---` lines, even inside a code block. The text above the first "
        "goes before each step's own.",
    )
    setup: SetupBlock = Field(default=SetupSection(), description="Runs before the agent, after the bench's.")
    restore: RestoredPaths | None = Field(
        default=None, description="Replaces the bench's `verifier.restore`. An empty list turns restoring off."
    )
    verifier: TaskVerifierSection = Field(
        default=TaskVerifierSection(), description="Additions to the bench's grading."
    )
