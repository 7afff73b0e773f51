"""One task's effective settings: its `task.toml`, the bench file's agent and backend, then the flags."""

from dataclasses import dataclass, field, replace

from pytest_lemans.bench.config import Config
from pytest_lemans.bench.digests import DOCKERFILE, Hasher
from pytest_lemans.bench.effective import agent_settings
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.harbor.folder import TaskFolder
from pytest_lemans.bench.harbor.schema import EnvironmentTable, HealthcheckTable, StepTable, TaskToml, VerifierTable
from pytest_lemans.bench.harbor.unsupported import COMPOSE
from pytest_lemans.bench.harbor.values import parse_variable
from pytest_lemans.bench.locate import TASK_TOML
from pytest_lemans.bench.task import (
    FROM_IMAGE,
    AgentSettings,
    AgentTerms,
    Artifact,
    Collector,
    EnvironmentSettings,
    Healthcheck,
    Image,
    Overrides,
    Resources,
    Variables,
    VerifierSettings,
)
from pytest_lemans.bench.values import parse_absolute_path

TEST_SCRIPT = "test.sh"

# The format's own default is no limit, but a sandbox must end some day.
_LONGEST_AGENT_TIME = 24 * 3600
_ALWAYS_COLLECTED = "/logs/artifacts"


@dataclass(frozen=True)
class EffectiveSettings:
    toml: TaskToml
    folder: TaskFolder
    config: Config
    overrides: Overrides
    hasher: Hasher
    unmet: list[str] = field(default_factory=list)
    """Needs that show only once the settings are put together."""

    def environment(self) -> EnvironmentSettings:
        return self._environment("environment", self.toml.environment, *self._agents_image())

    def agent(self, variant: str | None = None) -> AgentSettings:
        section, own = self.config.agent(variant), self.toml.agent
        fallback = section.timeout if "timeout" in section.model_fields_set else _LONGEST_AGENT_TIME
        return replace(
            agent_settings(section, self.overrides, self.hasher, self.folder.problems),
            timeout=own.timeout_sec or fallback,
            network=own.network or self.toml.environment.baseline,
            user=own.user or FROM_IMAGE,
        )

    def agent_terms(self, step: StepTable) -> AgentTerms | None:
        own, task = step.agent, self.agent()
        if not own.model_fields_set:
            return None
        if not own.timeout_sec and any(self.agent(name).timeout != task.timeout for name in self.config.variants):
            self.unmet.append(f"a variant's timeout in step `{step.name}`, which has agent settings but no timeout_sec")
        return AgentTerms(own.timeout_sec or task.timeout, own.network or task.network, own.user or task.user)

    def verifier(self, step: StepTable | None = None) -> VerifierSettings:
        """A step falls back on the task for all but its timeout."""
        task = self.toml.verifier
        own = step.verifier if step else task
        environment, tests_in_image = None, False
        if (own.mode or task.mode) == "separate":
            environment, tests_in_image = self._graders_environment(step)
        network = (
            own.network or task.network or (environment.network if environment else self.toml.environment.baseline)
        )
        isolation = self.overrides.isolation or ("fresh" if environment else "shared")
        if isolation == "shared" and tests_in_image:
            self.unmet.append("its verifier's own image, which --lemans-isolation shared rules out")
        tables = (task, own) if step else (task,)
        return VerifierSettings(
            timeout=own.timeout_sec,
            command=f"/tests/{TEST_SCRIPT}",
            by_reward_file=True,
            network=network,
            isolation=isolation,
            keep_processes=isolation == "shared",
            user=own.user or task.user or FROM_IMAGE,
            variables=variables(task.env | own.env),
            collectors=tuple(
                Collector(each.command, each.timeout_sec, each.user or FROM_IMAGE)
                for table in tables
                for each in table.collect
            ),
            artifacts=self._artifacts(step),
            environment=environment if isolation == "fresh" else None,
            tests_in_image=tests_in_image,
        )

    def _artifacts(self, step: StepTable | None) -> tuple[Artifact, ...]:
        tables = (*self.toml.artifacts, *(step.artifacts if step else ()))
        declared = [Artifact(each.source, each.destination, each.exclude) for each in tables]
        if all(each.source.rstrip("/") != _ALWAYS_COLLECTED for each in declared):
            declared.insert(0, Artifact(_ALWAYS_COLLECTED))
        return tuple(dict.fromkeys(declared))

    def _graders_environment(self, step: StepTable | None) -> tuple[EnvironmentSettings, bool]:
        """And whether its image is its own, and so holds the tests."""
        places: list[tuple[VerifierTable, str]] = [(step.verifier, f"steps/{step.name}/tests")] if step else []
        places.append((self.toml.verifier, "tests"))
        table = next((each.environment for each, _ in places if each.environment), self.toml.environment)
        key = "environment" if table is self.toml.environment else "verifier.environment"
        for verifier, tests in places:
            if verifier.environment and verifier.environment.docker_image:
                return self._environment(key, table, self.hasher.image(verifier.environment.docker_image, None)), True
            if self.folder.has(f"{tests}/{COMPOSE}"):
                self.unmet.append(f"Docker Compose ({tests}/{COMPOSE})")
                return self._environment(key, table, None), True
            if self.folder.has(f"{tests}/{DOCKERFILE}"):
                return self._environment(key, table, self._built(tests)), True
        return self._environment(key, table, *self._agents_image()), False

    def _agents_image(self) -> tuple[Image | None, tuple[TaskFile, ...]]:
        """And the files for its workdir."""
        buildable = self.folder.has(f"environment/{DOCKERFILE}")
        if buildable and not self.toml.environment.docker_image:
            return self._built("environment"), ()
        files = {} if buildable or self.folder.has(f"environment/{COMPOSE}") else self.folder.data("environment")
        return self.hasher.image(self.toml.environment.docker_image, None), tuple(files.values())

    def _built(self, context: str) -> Image | None:
        real = self.folder.real_name(context)
        if real is None or self.folder.real_name(f"{context}/{DOCKERFILE}") is None:
            return Image("")
        return self.hasher.image(None, self.folder.directory / real / DOCKERFILE)

    def _environment(
        self, key: str, table: EnvironmentTable, image: Image | None, files: tuple[TaskFile, ...] = ()
    ) -> EnvironmentSettings:
        bench = self.config.settings.environment
        return EnvironmentSettings(
            backend=self.overrides.backend or bench.backend or "docker",
            image=image,
            platform=bench.platform,
            workdir=self._workdir(key, table),
            resources=Resources(
                table.cpus or None, table.memory_mb or table.memory or None, table.storage_mb or table.storage or None
            ),
            build_timeout=table.build_timeout_sec,
            network=table.baseline,
            variables=variables(table.env),
            files=files,
            runs_entrypoint=True,
            healthcheck=healthcheck(table.healthcheck),
            needs_git=False,
        )

    def _workdir(self, key: str, table: EnvironmentTable) -> str:
        try:
            return parse_absolute_path(table.workdir) if table.workdir and table.os == "linux" else FROM_IMAGE
        except ValueError as error:
            self.folder.problems.error(self.folder.directory / TASK_TOML, f"{key}.workdir", str(error))
            return FROM_IMAGE


def variables(env: dict[str, str]) -> Variables:
    return {name: parse_variable(value) for name, value in env.items()}


def healthcheck(table: HealthcheckTable | None) -> Healthcheck | None:
    if table is None:
        return None
    return Healthcheck(
        command=table.command,
        interval=table.interval_sec,
        timeout=table.timeout_sec,
        start_period=table.start_period_sec,
        start_interval=table.start_interval_sec,
        retries=table.retries,
    )
