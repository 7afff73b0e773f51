"""A task in Harbor's format."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from pathspec import GitIgnoreSpec

from pytest_lemans.bench.config import Config
from pytest_lemans.bench.digests import DOCKERFILE, Hasher, Tree, short_digest
from pytest_lemans.bench.documents import DocumentError, decode, read_document
from pytest_lemans.bench.harbor.schema import (
    EnvironmentTable,
    HealthcheckTable,
    StepTable,
    TaskToml,
    VerifierTable,
    parse_task_toml,
    parse_variable,
)
from pytest_lemans.bench.layout import Graders, in_order
from pytest_lemans.bench.locate import INSTRUCTION, TASK_TOML
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.reader import IMAGE_BACKENDS, agent_settings, sandbox_life
from pytest_lemans.bench.task import (
    ALL,
    FROM_IMAGE,
    MAIN_SERVICE,
    AgentSettings,
    AgentTerms,
    Artifact,
    Collector,
    Compose,
    EnvironmentSettings,
    Healthcheck,
    Image,
    Overrides,
    Resources,
    Step,
    Task,
    Variables,
    VerifierSettings,
)
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.bench.values import parse_absolute_path

# The files of a task's folder, as they go into a sandbox.

_PARTS = (TASK_TOML, INSTRUCTION, "environment", "tests", "solution", "steps")
_IGNORE_FILE = ".harborignore"
_IGNORE_SCOPE = re.compile(r"(?:steps/[^/]+/)?(?:tests|solution)/")
_CANARY = re.compile(r"#.*canary.*|<!--.*canary.*-->", re.IGNORECASE)


def _without_canary(instruction: str) -> str:
    """Canary comments mark a text for training-data filters, and are not meant for the agent."""
    lines = instruction.split("\n")
    while lines and _CANARY.fullmatch(lines[0].strip()):
        del lines[0]
    while lines and not lines[0].strip():
        del lines[0]
    return "\n".join(lines)


@dataclass(frozen=True)
class TaskFolder:
    """Names are POSIX paths below `directory`."""

    directory: Path
    tree: Tree
    problems: Problems

    @property
    def digest(self) -> str:
        """Of the format's own parts and what links lead to. Runs stored in a lone task's folder must not change it."""
        root = os.path.realpath(self.directory)
        links = {link: os.path.relpath(os.path.realpath(self.directory / link), root) for link in self.tree.links}
        parts = {*_PARTS}
        while reached := {target for link, target in links.items() if _is_within(link, parts)} - parts:
            parts |= reached
        entries = {name: file.sha256 for name, file in self.tree.files.items()} | links
        return short_digest([json.dumps([entry for entry in entries.items() if _is_within(entry[0], parts)])])

    def has(self, name: str) -> bool:
        return os.path.isfile(self.directory / name)

    def instruction(self, name: str) -> str:
        file = self.directory / name
        if not self.has(name):
            self.problems.error(file, "", "the file is missing; write the agent's instruction there")
            return ""
        text = _without_canary(self._text(name))
        if not text.strip() and not self.problems.has_error(file):
            self.problems.error(file, "", "the agent gets no text; write the task there")
        return text

    def data(self, folder: str) -> dict[str, TaskFile]:
        """Byte for byte, since a script with CRLF may be the very thing that the agent is to mend."""
        return {name: replace(file, verbatim=True) for name, file in self._files(folder, ignoring=False)}

    def scripts(self, folder: str, entry: str) -> dict[str, TaskFile]:
        """Without what an ignore file excludes, and with `entry` executable."""
        files = dict(self._files(folder, ignoring=True))
        if entry in files:
            files[entry] = replace(files[entry], executable=True)
        return files

    def real_name(self, name: str) -> str | None:
        """A stranger's task must not bring the host's files into its sandbox, so a link out of it is an error."""
        root, target = Path(os.path.realpath(self.directory)), Path(os.path.realpath(self.directory / name))
        if target.is_relative_to(root):
            return target.relative_to(root).as_posix()
        self.problems.error(self.directory / name, "", "the link leads out of the task; put a copy in its place")
        return None

    def _text(self, name: str) -> str:
        file = self.directory / name
        try:
            if self.real_name(name):
                content = self.tree.contents[name] if name in self.tree.contents else read_document(file)
                return decode(content, partial(self.problems.warn, file, ""))
        except OSError as error:
            self.problems.unreadable(file, error)
        except DocumentError as error:
            self.problems.error(file, "", str(error))
        return ""

    def _files(self, folder: str, *, ignoring: bool) -> Iterator[tuple[str, TaskFile]]:
        for name, file in self._walk(folder, {} if ignoring else None, ()):
            inner = name.removeprefix(folder + "/")
            yield inner, replace(file, name=inner)

    def _walk(
        self, folder: str, rules: dict[str, GitIgnoreSpec] | None, above: tuple[str, ...]
    ) -> Iterator[tuple[str, TaskFile]]:
        real = self.real_name(folder)
        if real is None or not os.path.isdir(self.directory / real):
            return
        if real == "." or real in above:
            self.problems.error(self.directory / folder, "", "the link leads to a folder that holds it; remove it")
            return
        if rules is not None and self.has(f"{folder}/{_IGNORE_FILE}"):
            rules = {**rules, folder: self._rules(f"{folder}/{_IGNORE_FILE}")}
        try:
            entries = sorted(os.scandir(self.directory / real), key=lambda entry: entry.name)
        except OSError:
            return  # Reported when the task was hashed.
        for entry in entries:
            name, is_folder = f"{folder}/{entry.name}", os.path.isdir(entry)
            if rules is not None and (entry.name == _IGNORE_FILE or _excluded(name, is_folder, rules)):
                continue
            if entry.is_symlink():
                target = self.real_name(name)
                if target is None or (rules is not None and self._is_ignored(target)):
                    continue
            if is_folder:
                yield from self._walk(name, rules, (*above, real))
            elif file := self.tree.files.get(f"{real}/{entry.name}"):
                yield name, file
            elif not os.path.exists(entry):
                self.problems.warn(self.directory / name, "", "a link to nothing is not uploaded; remove it")

    def _is_ignored(self, name: str) -> bool:
        """By the rules where it really lies, so that a link does not bring an ignored file back."""
        rules: dict[str, GitIgnoreSpec] = {}
        for path in (*reversed(PurePosixPath(name).parents), PurePosixPath(name)):
            if _excluded(str(path), os.path.isdir(self.directory / path), rules):
                return True
            if _IGNORE_SCOPE.match(f"{path}/") and self.has(f"{path}/{_IGNORE_FILE}"):
                rules[str(path)] = self._rules(f"{path}/{_IGNORE_FILE}")
        return False

    def _rules(self, name: str) -> GitIgnoreSpec:
        try:
            return GitIgnoreSpec.from_lines(self._text(name).split("\n"))
        except (ValueError, re.error) as error:
            self.problems.error(self.directory / name, "", f"{error}; write patterns as in a .gitignore")
            return GitIgnoreSpec.from_lines([])


def _is_within(name: str, parts: set[str]) -> bool:
    return any(name == part or name.startswith(part + "/") for part in parts)


def _excluded(name: str, is_folder: bool, rules: dict[str, GitIgnoreSpec]) -> bool:
    """As in git, the nearest file that has an opinion decides."""
    for folder, spec in reversed(rules.items()):
        inner = PurePosixPath(name).relative_to(folder).as_posix()
        verdict = spec.check_file(inner + "/" if is_folder else inner).include
        if verdict is not None:
            return verdict
    return False


# What a task may ask for that no trial here can give it.

_COMPOSE = "docker-compose.yaml"
_TRAJECTORY = "trajectory.json"


def _unmet_needs(toml: TaskToml, folder: TaskFolder) -> Iterator[str]:
    """Each with the key or file that asks for it."""
    yield from _of_environment("environment", toml.environment)
    alone = not folder.has(f"environment/{_COMPOSE}")
    parts = [("", "", toml.verifier, toml.artifacts)]
    parts += [(f"steps[{n}].", f"steps/{s.name}/", s.verifier, s.artifacts) for n, s in enumerate(toml.steps)]
    for prefix, path, verifier, artifacts in parts:
        if verifier.environment:
            yield from _of_environment(f"{prefix}verifier.environment", verifier.environment)
        if alone and any(artifact.service != MAIN_SERVICE for artifact in artifacts):
            yield f"files of another service ({prefix}artifacts), and has no environment/{_COMPOSE}"
        if alone and any(collector.service != MAIN_SERVICE for collector in verifier.collect):
            yield f"a command in another service ({prefix}verifier.collect), and has no environment/{_COMPOSE}"
        if folder.has(path + _TRAJECTORY):
            yield f"a conversation loaded into the agent ({path}{_TRAJECTORY})"


def _of_environment(key: str, table: EnvironmentTable) -> Iterator[str]:
    needs = (
        (table.os == "windows", "Windows", "os"),
        (table.gpus, "a GPU", "gpus"),
        (table.tpu, "a TPU", "tpu"),
    )
    return (f"{need} ({key}.{name})" for asked, need, name in needs if asked)


# One task's effective settings: its `task.toml`, the bench file's agent and backend, then the flags.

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
        settings = self._environment("environment", self.toml.environment, *self._agents_image())
        parts: list[TaskToml | StepTable] = [self.toml, *self.toml.steps]
        named = {each.service for part in parts for each in part.artifacts}
        named |= {each.service for part in parts for each in part.verifier.collect}
        return replace(settings, compose=self._compose("environment", tuple(sorted(named))))

    def agent(self, variant: str | None = None) -> AgentSettings:
        section, own = self.config.agent(variant), self.toml.agent
        fallback = section.timeout if "timeout" in section.model_fields_set else _LONGEST_AGENT_TIME
        settings = agent_settings(section, self.overrides, self.hasher, self.folder.problems)
        table = self.toml.environment
        kept = (each for each in table.mcp_servers if section.mcp_servers.keys().isdisjoint((each.name, ALL)))
        removed = (ALL,) if ALL in section.skills else tuple(sorted(section.skills))
        return replace(
            settings,
            mcp_servers={**{each.name: each.server for each in kept}, **settings.mcp_servers},
            skills_dir=table.skills_dir or None,
            removed_skills=removed if table.skills_dir else (),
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
        isolation = self.overrides.isolation or self.config.settings.verifier.isolation
        if environment and self.overrides.isolation != "shared":
            isolation = "fresh"
        if isolation == "shared" and tests_in_image:
            self.unmet.append("its verifier's own image, which --lemans-isolation shared rules out")
        tables = (task, own) if step else (task,)
        return VerifierSettings(
            timeout=own.timeout_sec,
            command=f"/tests/{TEST_SCRIPT}",
            by_reward_file=True,
            network=network,
            isolation=isolation,
            keep_processes=isolation != "fresh",
            user=own.user or task.user or FROM_IMAGE,
            variables=variables(task.env | own.env),
            collectors=tuple(
                Collector(each.command, each.timeout_sec, each.user or FROM_IMAGE, each.service)
                for table in tables
                for each in table.collect
            ),
            artifacts=self._artifacts(step),
            environment=environment if isolation == "fresh" else None,
            tests_in_image=tests_in_image,
        )

    def _artifacts(self, step: StepTable | None) -> tuple[Artifact, ...]:
        tables = (*self.toml.artifacts, *(step.artifacts if step else ()))
        declared = [Artifact(each.source, each.destination, each.exclude, each.service) for each in tables]
        if all((each.service, each.source.rstrip("/")) != (MAIN_SERVICE, _ALWAYS_COLLECTED) for each in declared):
            declared.insert(0, Artifact(_ALWAYS_COLLECTED))
        return tuple(dict.fromkeys(declared))

    def _graders_environment(self, step: StepTable | None) -> tuple[EnvironmentSettings, bool]:
        """And whether its image is its own, and so holds the tests."""
        places: list[tuple[VerifierTable, str]] = [(step.verifier, f"steps/{step.name}/tests")] if step else []
        places.append((self.toml.verifier, "tests"))
        table = next((each.environment for each, _ in places if each.environment), self.toml.environment)
        key = "environment" if table is self.toml.environment else "verifier.environment"
        for verifier, tests in places:
            image, compose = None, self._compose(tests)
            if verifier.environment and verifier.environment.docker_image:
                image = self.hasher.image(verifier.environment.docker_image, None)
            elif self.folder.has(f"{tests}/{DOCKERFILE}"):
                image = self._built(tests)
            if image or compose:
                return replace(self._environment(key, table, image), compose=compose), True
        return replace(
            self._environment(key, table, *self._agents_image()), compose=self._compose("environment")
        ), False

    def _compose(self, place: str, services: tuple[str, ...] = ()) -> Compose | None:
        """The agent's may use only `environment`, which must then be apart from the tests and the solution."""
        folder = self.folder
        if not folder.has(f"{place}/{_COMPOSE}") or folder.real_name(f"{place}/{_COMPOSE}") is None:
            return None
        root = Path(os.path.realpath(folder.directory))
        own = [root / real for name in dict.fromkeys((place, "environment")) if (real := folder.real_name(name))]
        hidden = ["tests", "solution"]
        hidden += [f"steps/{step.name}/{name}" for step in self.toml.steps for name in hidden]
        for name in hidden if place == "environment" else ():
            if own and Path(os.path.realpath(root / name)).is_relative_to(own[0]):
                folder.problems.error(folder.directory / name, "", "it lies within environment/; move it out of there")
        digest = short_digest(self.hasher.tree(each).digest for each in own)
        return Compose(own[0] / _COMPOSE, tuple(own), digest, services) if own else None

    def _agents_image(self) -> tuple[Image | None, tuple[TaskFile, ...]]:
        """And the files for its workdir."""
        buildable = self.folder.has(f"environment/{DOCKERFILE}")
        if buildable and not self.toml.environment.docker_image:
            return self._built("environment"), ()
        files = {} if buildable or self.folder.has(f"environment/{_COMPOSE}") else self.folder.data("environment")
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


# Reads a task's folder in Harbor's format.

_SOLVE_SCRIPT = "solve.sh"
_SETUP_SCRIPT = "setup.sh"
_SOLUTION_ENV = {"DEBIAN_FRONTEND": "noninteractive"}
_BENCH_KEYS_THAT_APPLY = ("backend", "platform", "sandbox_ttl")


def read_task(
    directory: Path, name: str, config: Config, overrides: Overrides, hasher: Hasher, problems: Problems
) -> Task | None:
    """`name` is for a task that states none. None if it is too broken to describe. Faults go to `problems`."""
    tree = hasher.tree(directory)
    if TASK_TOML not in tree.contents:
        return None
    toml = parse_task_toml(tree.contents[TASK_TOML], directory / TASK_TOML, problems)
    if toml is None:
        return None
    _warn_of_idle_keys(config, problems)
    folder = TaskFolder(directory, tree, problems)
    settings = EffectiveSettings(toml, folder, config, overrides, hasher)
    steps = tuple(_named_step(settings, step) for step in toml.steps) or (_only_step(settings),)
    task = Task(
        name=toml.task.name if toml.task else name,
        directory=directory,
        instruction_file=directory / (TASK_TOML if toml.steps else INSTRUCTION),
        steps=steps,
        environment=settings.environment(),
        agent=settings.agent(),
        verifier=settings.verifier(),
        task_digest=folder.digest,
        files_digest=folder.digest,
        profile_digest=config.digest,
        description=toml.task.description if toml.task else "",
        difficulty=str(toml.metadata.get("difficulty", "unknown")),
        tags=tuple(dict.fromkeys([*_words(toml.metadata.get("tags")), *(toml.task.keywords if toml.task else ())])),
        metadata=toml.metadata,
        variants={variant: settings.agent(variant) for variant in config.variants},
        scoring=toml.multi_step_reward_strategy if toml.steps else "gates",
    )
    if needs := dict.fromkeys([*_unmet_needs(toml, folder), *settings.unmet]):
        return replace(task, unsupported=f"the task needs {'; '.join(needs)}")
    _require_files(task, hasher, problems)
    return _with_sandbox_life(task, config.settings.environment.sandbox_ttl)


def _only_step(settings: EffectiveSettings) -> Step:
    folder = settings.folder
    return Step(
        instruction=folder.instruction(INSTRUCTION),
        tests=in_order(folder.scripts("tests", TEST_SCRIPT)),
        solution=in_order(folder.scripts("solution", _SOLVE_SCRIPT)),
        solution_variables=variables(_SOLUTION_ENV | settings.toml.solution.env),
    )


def _named_step(settings: EffectiveSettings, step: StepTable) -> Step:
    folder, own = settings.folder, f"steps/{step.name}"
    files = folder.data(f"{own}/workdir")
    if _SETUP_SCRIPT in files:
        files[_SETUP_SCRIPT] = replace(files[_SETUP_SCRIPT], verbatim=False)
    return Step(
        name=step.name,
        instruction=folder.instruction(f"{own}/{INSTRUCTION}"),
        tests=in_order(folder.scripts("tests", TEST_SCRIPT) | folder.scripts(f"{own}/tests", TEST_SCRIPT)),
        solution=in_order(
            folder.scripts(f"{own}/solution", _SOLVE_SCRIPT) or folder.scripts("solution", _SOLVE_SCRIPT)
        ),
        solution_variables=variables(_SOLUTION_ENV | settings.toml.solution.env),
        files=in_order(files),
        setup=(f"bash ./{_SETUP_SCRIPT}",) if _SETUP_SCRIPT in files else (),
        healthcheck=healthcheck(step.healthcheck),
        agent=settings.agent_terms(step),
        verifier=settings.verifier(step),
        min_rewards=step.min_reward,
    )


def _words(tags: Any) -> list[str]:
    return [str(tag) for tag in (tags if isinstance(tags, list) else [tags]) if isinstance(tag, str | int | float)]


def _require_files(task: Task, hasher: Hasher, problems: Problems) -> None:
    if not (task.environment.image or task.environment.compose) and task.environment.backend in IMAGE_BACKENDS:
        message = f"the {task.environment.backend} backend needs an image; name one, or add environment/{DOCKERFILE}"
        problems.error(task.directory / TASK_TOML, "environment.docker_image", message)
    for step in task.steps:
        if task.during(step).verifier.tests_in_image:
            continue
        Graders(hasher, problems).check_test_script(step.tests, TEST_SCRIPT)
        if all(file.name != TEST_SCRIPT for file in step.tests):
            folder = task.directory / "steps" / step.name if step.name else task.directory
            problems.error(
                folder / "tests" / TEST_SCRIPT, "", "the file is missing or ignored, so nothing grades; add it"
            )


def _with_sandbox_life(task: Task, named: float | None) -> Task:
    """One life for all of the task's sandboxes, long enough for the slowest variant."""
    busy = _start_time(task.environment)
    for step in task.steps:
        verifier = task.during(step).verifier
        busy += max(task.as_variant(name).during(step).agent.timeout for name in (None, *task.variants))
        busy += len(step.setup) * task.environment.build_timeout + _longest_wait(step.healthcheck)
        busy += verifier.timeout + sum(collector.timeout for collector in verifier.collectors)
        busy += _start_time(verifier.environment) if verifier.environment else 0
    life = named or sandbox_life(busy)

    def lasting(settings: Any) -> Any:
        if settings is None or settings.environment is None:
            return settings
        return replace(settings, environment=replace(settings.environment, sandbox_ttl=life))

    steps = tuple(replace(step, verifier=lasting(step.verifier)) for step in task.steps)
    environment = replace(task.environment, sandbox_ttl=life)
    return replace(task, environment=environment, steps=steps, verifier=lasting(task.verifier))


def _start_time(environment: EnvironmentSettings) -> float:
    return environment.build_timeout + _longest_wait(environment.healthcheck)


def _longest_wait(check: Healthcheck | None) -> float:
    return check.start_period + check.retries * (check.interval + check.timeout) if check else 0


def _warn_of_idle_keys(config: Config, problems: Problems) -> None:
    bench = config.settings
    keys = [f"environment.{key}" for key in bench.environment.model_fields_set if key not in _BENCH_KEYS_THAT_APPLY]
    # That key is also filled in for a Dockerfile beside the file, which may be the task's own.
    if not config.own.environment.dockerfile:
        keys = [key for key in keys if key != "environment.dockerfile"]
    keys += [f"verifier.{key}" for key in bench.verifier.model_fields_set - {"isolation"}]
    keys += bench.model_fields_set & {"setup"}
    if any("environment" in config.agent(name).model_fields_set for name in (None, *config.variants)):
        keys.append("agent.environment")
    for key in sorted(keys):
        problems.warn(config.file, key, f"does not apply to tasks with a {TASK_TOML}; set it in that file")
