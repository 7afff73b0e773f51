"""`task.toml`: its keys, their values, and reading it."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from pytest_lemans.bench import mcp_servers
from pytest_lemans.bench.documents import DocumentError, decode
from pytest_lemans.bench.problems import Problems, UnknownKey
from pytest_lemans.bench.task import MAIN_SERVICE, HostVariable, McpServer, Network
from pytest_lemans.bench.values import Metadata, describe, parse_host_entry

# The kinds of value that a `task.toml` holds. Each parser's ValueError gives the cause and the fix.

_NAME_HALF = r"[a-zA-Z0-9][a-zA-Z0-9._-]*"
_OLD_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+) *([GMK])(?:I?B|I)?")
_MEGABYTES = {"G": Decimal(1024), "M": Decimal(1), "K": Decimal(1) / 1024}
_TEMPLATE = re.compile(r"\$\{(?P<name>[^:}]+)(?::-(?P<default>.*))?\}")
_LONGEST_FILE_NAME = 255


def _parse_old_size(value: object) -> int | None:
    """Whole megabytes, rounded down. Only text counts, since a bare number has no unit."""
    if not isinstance(value, str):
        return None
    if match := _OLD_SIZE.fullmatch(value.strip().upper()):
        return int(Decimal(match[1]) * _MEGABYTES[match[2]])
    raise ValueError(f'{describe(value)} is not a size; write one such as "512M" or "2G"')


def parse_variable(value: str) -> str | HostVariable:
    match = _TEMPLATE.fullmatch(value)
    return HostVariable(match["name"], match["default"]) if match else value


def _step_key(name: str) -> str:
    """Equal for two names that some file system takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def _task_name(name: str) -> str:
    if not re.fullmatch(f"{_NAME_HALF}/{_NAME_HALF}", name) or ".." in name:
        raise ValueError(f'{describe(name)} is not a task name; write "org/name" in letters, digits, `.`, `_` and `-`')
    return name


def _step_name(name: str) -> str:
    unportable = re.search(r'[\x00-\x1f\x7f<>:"/\\|?*]|[. ]\Z', name)
    if not name or unportable or len(name.encode()) > _LONGEST_FILE_NAME:
        raise ValueError(f"{describe(name)} cannot name a folder under steps/; use letters, digits, `_` and `-`")
    return name


def _user(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{describe(value)} is not a user; write a name in quotes, or a number")
    return _without_nul(str(value))


def _host(entry: str) -> str:
    host = entry.strip().lower().removesuffix(".")
    if host == "*":
        raise ValueError('"*" is not a host; to allow every host, write `network_mode = "public"`')
    parse_host_entry(host)
    return host


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("the text holds a NUL character; remove it")
    return text


def _variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{describe(name)} cannot name a variable; use letters, digits and `_`")
    return name


def _source(path: str) -> str:
    if not path.strip() or ".." in path.split("/"):
        raise ValueError(f"{describe(path)} is not an artifact's path; write a path without `..`")
    return _without_nul(path)


def _destination(path: str) -> str | None:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path and (PureWindowsPath(path).root or "\\" in path or ".." in parts or parts in ([], ["manifest.json"])):
        raise ValueError(
            f"{describe(path)} cannot name a stored artifact; write a relative path without `..`, "
            "other than manifest.json"
        )
    return _without_nul("/".join(parts)) or None


def _min_rewards(value: object) -> object:
    return value if isinstance(value, dict) else {"reward": value}


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_without_nul)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0)]
OldSize = Annotated[int | None, PlainValidator(_parse_old_size)]
TaskName = Annotated[str, AfterValidator(_task_name)]
StepName = Annotated[str, AfterValidator(_step_name)]
User = Annotated[str, PlainValidator(_user)]
Host = Annotated[str, AfterValidator(_host)]
Env = dict[Annotated[str, AfterValidator(_variable_name)], Text]
Source = Annotated[str, AfterValidator(_source)]
Destination = Annotated[str, AfterValidator(_destination)]
MinRewards = Annotated[dict[str, Number], BeforeValidator(_min_rewards)]
AnyCase: Any = BeforeValidator(_lower)


# The keys of `task.toml`, in their old and new spellings.


class Table(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class Author(Table):
    name: str
    """The author's name."""
    email: str | None = None
    """The author's address."""


class Package(Table):
    name: TaskName
    """As `org/name`. Without this table, the task has its folder's name."""
    version: Annotated[str, Field(min_length=1)] | None = None
    """Not used."""
    description: str = ""
    """A summary for people."""
    authors: tuple[Author, ...] = ()
    """Not used."""
    keywords: tuple[str, ...] = ()
    """Tags to select by, besides `metadata.tags`."""


class Networked(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    """What the sandbox may reach. An agent or a verifier without one has its environment's, which is public
    by default.
    """
    allowed_hosts: tuple[Host, ...] | None = None
    """The hosts of an allowlist. An empty one is no network."""

    @model_validator(mode="after")
    def _hosts_need_an_allowlist(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('`allowed_hosts` needs `network_mode = "allowlist"` beside it; add that, or remove them')
        return self

    @property
    def network(self) -> Network | None:
        """None where this table leaves it to another."""
        if self.network_mode is None:
            return None
        if self.allowed_hosts:
            return Network("allowlist", self.allowed_hosts)
        return Network("public" if self.network_mode == "public" else "none")


class HealthcheckTable(Table):
    command: Text
    """A shell command that must succeed."""
    interval_sec: Amount = 5
    """The pause between tries."""
    timeout_sec: Timeout = 30
    """Time for one try."""
    start_period_sec: Amount = 0
    """For so long, failures do not count."""
    start_interval_sec: Amount = 5
    """The pause between tries during that period."""
    retries: Count = 3
    """The failures in a row that end the wait."""


class Tpu(Table):
    type: str
    """Not used."""
    topology: str
    """Not used."""


class McpServerTable(Table):
    name: Text
    """The name by which the agent and `bench.yml` know it."""
    transport: Literal["sse", "streamable-http", "http", "stdio"] = "sse"
    """How it is spoken to. `http` means `streamable-http`."""
    url: Text | None = None
    """Its HTTP address, as the sandbox sees it."""
    command: Text | None = None
    """For `stdio`: a program of the sandbox."""
    args: tuple[Text, ...] = ()
    """That program's arguments."""
    headers: dict[str, Text] = {}
    """For each request. `${NAME}` is a variable of the host."""

    @property
    def server(self) -> McpServer:
        transport = "streamable-http" if self.transport == "http" else self.transport
        return McpServer(transport, self.url, self.headers, self.command, self.args)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        mcp_servers.check(self.server)
        return self


class EnvironmentTable(Networked):
    build_timeout_sec: Timeout = 600
    """Time for the image's build, and for Compose services to come up."""
    docker_image: Text | None = None
    """A registry reference. Beats `environment/Dockerfile`. Without a Dockerfile, `environment/` is copied into the
    workdir.
    """
    os: Annotated[Literal["linux", "windows"], AnyCase] = "linux"
    """A task for Windows is skipped."""
    cpus: Amount | None = None
    """Processor cores. No limit if unset, but 2 on Daytona."""
    memory_mb: Count | None = None
    """Memory. No limit if unset, but 4 GiB on Daytona."""
    storage_mb: Count | None = None
    """Disk space. No limit if unset, but 10 GiB on Daytona."""
    gpus: Count | None = None
    """A task that needs one is skipped."""
    gpu_types: tuple[str, ...] | None = None
    """Not used."""
    tpu: Tpu | None = None
    """A task that needs one is skipped."""
    env: Env = {}
    """Variables for every command, which the agent can read. `${NAME}` and `${NAME:-default}` read the host only with
    `--lemans-env NAME`. Without a default, a name that is not allowed skips the task, and an unset one is an error.
    """
    workdir: Text | None = None
    """An absolute path. Default: the image's, and `/app` on `local`."""
    skills_dir: Text | None = None
    """A folder of the sandbox that holds skills. An agent that takes none skips the task."""
    healthcheck: HealthcheckTable | None = None
    """Must pass before the agent starts."""
    mcp_servers: tuple[McpServerTable, ...] = ()
    """An agent that cannot take them skips the task."""
    memory: OldSize = None
    """The older spelling of `memory_mb`, with a unit, such as `"2G"`."""
    storage: OldSize = None
    """The older spelling of `storage_mb`, with a unit."""
    allow_internet: bool | None = None
    """The older spelling of `network_mode`."""

    @model_validator(mode="after")
    def _spellings_agree(self) -> Self:
        for key, old, new in (("memory", self.memory, self.memory_mb), ("storage", self.storage, self.storage_mb)):
            if old is not None and new is not None and old != new:
                raise ValueError(f"`{key}` says {old} MB and `{key}_mb` says {new}; remove `{key}`")
        return self

    @property
    def baseline(self) -> Network:
        return self.network or Network("none" if self.allow_internet is False else "public")


class AgentTable(Networked):
    timeout_sec: Timeout | None = None
    """Time for the agent. Default: `agent.timeout` if `bench.yml` sets it, else 24 hours."""
    user: User | None = None
    """A name or a number. Default: the image's. One that the image lacks makes the trial invalid; `local` skips the
    task.
    """


class CollectTable(Table):
    command: Text
    """A shell command."""
    service: str = MAIN_SERVICE
    """The Compose service in which it runs."""
    timeout_sec: Timeout = 60
    """Time for the command."""
    user: User | None = None
    """Default: the image's."""


class VerifierTable(Networked):
    """`/tests/test.sh` writes `/logs/verifier/reward.json`, else `reward.txt`, and that is the whole verdict.

    - One number, or an object with the key `reward`, gives that number. Any other object gives the mean of its values.
    - A reward below 0 is 0. One above 1 makes the trial invalid.
    - No file, an empty one, text, NaN, nested values, over 256 KB or a timeout give no verdict.
    """

    timeout_sec: Timeout = 600
    """Time for `test.sh`. A step does not inherit the task's."""
    env: Env = {}
    """Further variables for the grader, written as in `environment.env`."""
    user: User | None = None
    """Default: the image's."""
    environment_mode: Literal["shared", "separate"] | None = None
    """A `shared` verifier is sealed here, unless `bench.yml` says otherwise. A `separate` one gets a new sandbox, and
    of the agent's work only the artifacts. Its image is its `docker_image`, else `tests/Dockerfile`, else the agent's;
    the first two must hold `/tests/test.sh`.
    """
    environment: EnvironmentTable | None = None
    """The sandbox of a separate verifier. It inherits no network, so it is public unless it says otherwise."""
    collect: tuple[CollectTable, ...] = ()
    """Commands that run in the agent's sandbox before the artifacts are taken. A failure is a warning."""

    @model_validator(mode="after")
    def _shared_has_no_environment(self) -> Self:
        if self.environment_mode == "shared" and self.environment:
            raise ValueError(
                'a shared verifier has no `environment`; remove it, or set `environment_mode = "separate"`'
            )
        return self

    @property
    def mode(self) -> str | None:
        return "separate" if self.environment else self.environment_mode


class SolutionTable(Table):
    env: Env = {}
    """Variables for `solve.sh`, written as in `environment.env`."""


class ArtifactTable(Table):
    source: Source
    """A file or folder: an absolute path, or one in the workdir. A missing one, or a link, is a warning."""
    destination: Destination | None = None
    """Its name under the trial's `artifacts/`. Default: its own path."""
    exclude: tuple[Text, ...] = ()
    """Patterns to leave out, as tar takes them."""
    service: str = MAIN_SERVICE
    """The Compose service that has it."""

    @model_validator(mode="after")
    def _only_main_has_a_workdir(self) -> Self:
        if self.service != MAIN_SERVICE and not self.source.startswith("/"):
            raise ValueError("an artifact of another service needs an absolute `source`; start it with /")
        return self


def _bare_source(written: object) -> object:
    return written if isinstance(written, dict) else {"source": written}


Artifacts = tuple[Annotated[ArtifactTable, BeforeValidator(_bare_source)], ...]


class StepTable(Table):
    """Before the agent's turn, a step's files land in the workdir, and its `setup.sh` and health check run. If those
    fail at the first step, the trial is invalid. At a later one the agent may be the cause, so that step counts as 0
    and ends the trial. The agent's processes live on from step to step.
    """

    name: StepName
    """Its folder under `steps/`."""
    agent: AgentTable = Field(default_factory=AgentTable)
    """What differs for the agent in this step."""
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    """What differs for the grader in this step."""
    min_reward: MinRewards = {}
    """A number, or one for each key of the reward file. The trial ends at a step that gets less, or lacks the key. The
    steps after it do not lower the score.
    """
    healthcheck: HealthcheckTable | None = None
    """Must pass before the agent's turn."""
    artifacts: Artifacts = ()
    """Further artifacts, stored under `artifacts/step-N/`."""


class TaskToml(Table):
    """The format of Harbor 0.26, and its older spellings. Times are seconds.

    Unlike in Harbor, these are errors: a misspelt or misplaced key, a size without a unit, a timeout of 0 or less and a
    relative `workdir`. Any other unknown key is ignored with a warning.
    """

    schema_version: object = None
    """Not checked."""
    version: object = None
    """Not checked."""
    source: str | None = None
    """Not used."""
    task: Package | None = None
    """The task's name and labels."""
    metadata: Metadata = {}
    """Any table. Copied to results. Its `tags` are tags to select by."""
    agent: AgentTable = Field(default_factory=AgentTable)
    """The agent's turn."""
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    """Grading."""
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    """The sandbox."""
    solution: SolutionTable = Field(default_factory=SolutionTable)
    """The task's own solution, which the oracle runs. It is graded whatever its exit status."""
    artifacts: Artifacts = ()
    """Files to store with the trial, besides `/logs/artifacts`: each a path, or a table. At most 1,000 files a step, 64
    MB each and 256 MB in all are stored. A separate verifier gets them whole, at the same paths, up to the task's
    storage (10 GB if unset).
    """
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    """`mean` averages the steps that were graded, and `final` takes the last of them."""
    steps: tuple[StepTable, ...] = ()
    """Several conversations in one sandbox."""

    @model_validator(mode="after")
    def _steps_differ(self) -> Self:
        keys = [_step_key(step.name) for step in self.steps]
        for step, key in zip(self.steps, keys, strict=True):
            if keys.count(key) > 1:
                raise ValueError(f"steps: two are named `{step.name}`, case aside; give each its own name")
        return self


# The bytes of a `task.toml` to its checked tables, with what is wrong said in TOML's terms.

_EXPECTED = {
    "string": "text; write it in quotes",
    "float": "a number; write one such as 600",
    "finite": "a finite number; write one such as 600",
    "int": "a whole number; write one such as 2048",
    "bool": "a switch; write `true` or `false`",
    "tuple": "a list; write its entries in [ ], or each table under a [[double]] heading",
    "model": "a table; write its keys under a [heading]",
    "dict": "a table; write its keys under a [heading]",
}
_NETWORK_KEYS = ("allow_internet", "network_mode")
_TABLES: dict[str, type[Table]] = {
    "agent": AgentTable,
    "verifier": VerifierTable,
    "environment": EnvironmentTable,
    "environment.healthcheck": HealthcheckTable,
    "steps": StepTable,
}
_PLACES = {
    **{
        f"{name}.{key}": f"did you mean `{name}.{key}`?"
        for name, table in _TABLES.items()
        for key in table.model_fields
    },
    **dict.fromkeys(TaskToml.model_fields, "move it above the first [heading]"),
    **{name: f"write it as a table of its own, under [{name}]" for name in ("agent", "verifier", "environment")},
}


def parse_task_toml(content: bytes, file: Path, problems: Problems) -> TaskToml | None:
    """None for a file with faults, which go to `problems`."""
    try:
        text = decode(content, partial(problems.warn, file, ""))
        written = tomllib.loads(text)
        toml = TaskToml.model_validate(written)
    except DocumentError as error:
        problems.error(file, "", str(error))
    except ValidationError as failure:
        for fault in failure.errors():
            problems.error(file, _label(written, fault), _message(fault))
    except ValueError as error:
        problems.error(file, "", f"not valid TOML: {error}; {_syntax_fix(text, error)}")
    except RecursionError:
        problems.error(file, "", "the TOML nests too deeply; flatten it")
    else:
        _check_keys(toml, written, "", file, problems)
        _check_free_tables(toml, file, problems)
        return toml
    return None


def _syntax_fix(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if line.startswith("```"):
        return "remove the lines of Markdown's code fence"
    if "\xa0" in line:
        return "replace the line's non-breaking spaces with plain ones"
    return "check the quotes and brackets, and that no key repeats"


def _label(written: Any, fault: Mapping[str, Any]) -> str:
    """Leaves out the keys that a short spelling, such as an artifact's bare path, does not have."""
    label = ""
    for step in fault["loc"]:
        if isinstance(written, list) and isinstance(step, int):
            label, written = f"{label}[{step}]", written[step]
        elif isinstance(written, dict):
            label, written = f"{label}.{step}", written.get(step)
    return label[1:]


def _message(fault: Mapping[str, Any]) -> str:
    kind = fault["type"]
    found = "a table" if isinstance(fault["input"], dict) else describe(fault["input"])
    if kind == "value_error" and fault["loc"] == ("metadata",):
        kind = "dict"
    match kind:
        case "value_error":
            return str(fault["ctx"]["error"])
        case "missing":
            return "the key is required; add it"
        case "literal_error":
            return f"{found} is not a choice here; write " + str(fault["ctx"]["expected"]).replace("'", '"')
        case "greater_than":
            return f"{found} leaves no time; write seconds above 0, or remove the key"
        case "greater_than_equal":
            return f"{found} is negative; write 0 or more, or remove the key"
        case "string_too_short":
            return "the text is empty; write some, or remove the key"
    expected = _EXPECTED.get(kind.partition("_")[0])
    return f"{found} is not {expected}" if expected else f"{found} does not fit here; {fault['msg'].lower()}"


def _check_keys(table: Table, written: Any, prefix: str, file: Path, problems: Problems) -> None:
    if not isinstance(written, dict):
        return
    known = list(type(table).model_fields)
    for key, value in written.items():
        if key not in known and isinstance(table, SolutionTable):
            # No model's trial depends on this table.
            UnknownKey(prefix, key, value, known, _PLACES).warn(file, problems)
        elif key not in known:
            UnknownKey(prefix, key, value, known, _PLACES).report(file, problems)
        elif isinstance(setting := getattr(table, key), Table):
            _check_keys(setting, value, f"{prefix}{key}.", file, problems)
        elif isinstance(setting, tuple):
            for index, entry in enumerate(setting):
                if isinstance(entry, Table):
                    _check_keys(entry, value[index], f"{prefix}{key}[{index}].", file, problems)
        elif key in ("memory", "storage") and setting is None:
            problems.error(file, prefix + key, f"the size has no unit; write megabytes as `{key}_mb`")


def _check_free_tables(toml: TaskToml, file: Path, problems: Problems) -> None:
    """A key that slid under the heading above it is TOML's commonest slip, and these tables take any key."""
    if not toml.environment.model_fields_set.isdisjoint(_NETWORK_KEYS):
        return
    tables = {
        "metadata": toml.metadata,
        **{f"{name}.env": getattr(toml, name).env for name in ("environment", "verifier", "solution")},
    }
    for name, table in tables.items():
        for key in (key for key in _NETWORK_KEYS if key in table):
            problems.error(file, f"{name}.{key}", "it has no effect here; move it under [environment]")
