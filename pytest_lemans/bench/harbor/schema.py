"""The keys of `task.toml`, in their old and new spellings."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pytest_lemans.bench.harbor import values
from pytest_lemans.bench.harbor.values import Amount, Count, Env, OldSize, Text, Timeout, User
from pytest_lemans.bench.task import Network
from pytest_lemans.bench.values import Metadata

MAIN_SERVICE = "main"


class Table(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class Author(Table):
    name: str
    email: str | None = None


class Package(Table):
    name: values.TaskName
    version: Annotated[str, Field(min_length=1)] | None = None
    description: str = ""
    authors: tuple[Author, ...] = ()
    keywords: tuple[str, ...] = ()


class Networked(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: tuple[values.Host, ...] | None = None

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
    interval_sec: Amount = 5
    timeout_sec: Timeout = 30
    start_period_sec: Amount = 0
    start_interval_sec: Amount = 5
    retries: Count = 3


class Tpu(Table):
    type: str
    topology: str


class McpServer(Table):
    name: str
    transport: Literal["sse", "streamable-http", "http", "stdio"] = "sse"
    url: str | None = None
    command: str | None = None
    args: tuple[str, ...] = ()
    headers: dict[str, str] = {}


class EnvironmentTable(Networked):
    build_timeout_sec: Timeout = 600
    docker_image: Text | None = None
    os: Annotated[Literal["linux", "windows"], values.AnyCase] = "linux"
    cpus: Amount | None = None
    memory_mb: Count | None = None
    storage_mb: Count | None = None
    gpus: Count | None = None
    gpu_types: tuple[str, ...] | None = None
    tpu: Tpu | None = None
    env: Env = {}
    workdir: Text | None = None
    skills_dir: str | None = None
    healthcheck: HealthcheckTable | None = None
    mcp_servers: tuple[McpServer, ...] = ()
    memory: OldSize = None
    storage: OldSize = None
    allow_internet: bool | None = None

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
    user: User | None = None


class CollectTable(Table):
    command: Text
    service: str = MAIN_SERVICE
    timeout_sec: Timeout = 60
    user: User | None = None


class VerifierTable(Networked):
    timeout_sec: Timeout = 600
    env: Env = {}
    user: User | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: tuple[CollectTable, ...] = ()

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


class ArtifactTable(Table):
    source: values.Source
    destination: values.Destination | None = None
    exclude: tuple[Text, ...] = ()
    service: str = MAIN_SERVICE


def _bare_source(written: object) -> object:
    return written if isinstance(written, dict) else {"source": written}


Artifacts = tuple[Annotated[ArtifactTable, BeforeValidator(_bare_source)], ...]


class StepTable(Table):
    name: values.StepName
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    min_reward: values.MinRewards = {}
    healthcheck: HealthcheckTable | None = None
    artifacts: Artifacts = ()


class TaskToml(Table):
    schema_version: object = None
    version: object = None
    source: str | None = None
    task: Package | None = None
    metadata: Metadata = {}
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    artifacts: Artifacts = ()
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    steps: tuple[StepTable, ...] = ()

    @model_validator(mode="after")
    def _steps_differ(self) -> Self:
        keys = [values.step_key(step.name) for step in self.steps]
        for step, key in zip(self.steps, keys, strict=True):
            if keys.count(key) > 1:
                raise ValueError(f"steps: two are named `{step.name}`, case aside; give each its own name")
        return self
