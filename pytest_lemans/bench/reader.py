"""A task in the format of `bench.yml`."""

import os
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_lemans.bench.config import Config, ConfigReader, Validated, setup_faults, validate
from pytest_lemans.bench.digests import DIGEST_LENGTH, DOCKERFILE, Hasher, Tree
from pytest_lemans.bench.documents import DocumentError, decode, parse_mapping, split_frontmatter
from pytest_lemans.bench.layout import Graders, Layout, StepEntry
from pytest_lemans.bench.locate import BENCH_FILES, INSTRUCTION, LABELS, TASK_TOML, leaves_fetched
from pytest_lemans.bench.problems import Problems, shown, suggest
from pytest_lemans.bench.schema import AgentSection, Frontmatter, NetworkSection, SetupFile, SetupSection, TaskLabels
from pytest_lemans.bench.task import (
    AgentSettings,
    EnvironmentSettings,
    Image,
    Network,
    Overrides,
    Prices,
    Resources,
    Setup,
    Step,
    Task,
    VerifierSettings,
)
from pytest_lemans.bench.textfiles import TaskFile

# One task's effective settings: its bench files, then its frontmatter, then the flags.

_PATCH = "environment.patch"
_TASK_DOCKERFILE = f"environment/{DOCKERFILE}"
LEADS_OUT = "the link leads out of the fetched repository; put a copy in its place"
IMAGE_BACKENDS = ("docker", "daytona")
_DAYTONA_KEYS = ("DAYTONA_API_KEY", "DAYTONA_TOKEN")
_SHORTEST_LIFE = 3600
_LIFE_MARGIN = 600


def _default_backend(image: Image | None) -> str:
    if image is None:
        return "local"
    return "daytona" if any(map(os.environ.get, _DAYTONA_KEYS)) else "docker"


def sandbox_life(busy: float) -> float:
    """For a sandbox whose timeouts add up to `busy`."""
    return max(_SHORTEST_LIFE, busy + _LIFE_MARGIN)


@dataclass(frozen=True)
class EffectiveSettings:
    config: Config
    frontmatter: Frontmatter
    overrides: Overrides
    instruction_file: Path
    tree: Tree
    hasher: Hasher
    problems: Problems

    def environment(self, steps: int) -> EnvironmentSettings:
        bench = self.config.settings
        section, image, patch = bench.environment, self._image(), self.tree.files.get(_PATCH)
        backend = self.overrides.backend or section.backend or _default_backend(image)
        imageless = image is None and not self.frontmatter.environment and not self.config.doubts("environment")
        if imageless and backend in IMAGE_BACKENDS:
            self.problems.error(
                self.config.file,
                "environment.image",
                f"the {backend} backend needs an image; name one, add {_TASK_DOCKERFILE}, or use the local backend",
            )
        setup = self._setup("setup", bench.setup, self.frontmatter.setup, section.setup)
        if patch and any(file.name == _PATCH and file.source != patch.source for file in setup.files):
            self.problems.error(patch.source, "", "a setup file has this name too; rename that with [local, remote]")
        agent_time = max(self.config.agent(variant).timeout for variant in (None, *self.config.variants))
        busy = section.build_timeout + steps * (agent_time + bench.verifier.timeout)
        return EnvironmentSettings(
            backend=backend,
            image=image,
            platform=section.platform,
            workdir=section.workdir,
            resources=Resources(section.resources.cpus, section.resources.memory, section.resources.storage),
            build_timeout=section.build_timeout,
            sandbox_ttl=section.sandbox_ttl or sandbox_life(busy),
            network=_network(section.network),
            setup=setup,
            patch=patch,
            source=self._source(section.source),
        )

    def _source(self, archive: Path | None) -> TaskFile | None:
        if archive is None:
            return None
        try:
            return replace(self.hasher.file(archive, "environment.tar.gz"), verbatim=True)
        except OSError as error:
            message = f"{shown(archive)} cannot be read ({error.strerror}); give its path from this file's folder"
            self.problems.error(self.config.file, "environment.source", message)
            return None

    def agent(self, variant: str | None = None) -> AgentSettings:
        return agent_settings(self.config.agent(variant), self.overrides, self.hasher, self.problems)

    def verifier(self) -> VerifierSettings:
        section = self.config.settings.verifier
        isolation = self.overrides.isolation or section.isolation
        if section.keep_processes and isolation == "fresh":
            self.problems.error(
                self.config.file,
                "verifier.keep_processes",
                "no process of the agent reaches a `fresh` sandbox; remove this key, or `verifier.isolation`",
            )
        return VerifierSettings(
            timeout=section.timeout,
            setup=self._setup("verifier.setup", section.setup, self.frontmatter.verifier.setup),
            preverify=section.preverify,
            command=section.command,
            restore=section.restore if self.frontmatter.restore is None else self.frontmatter.restore,
            logs_dir=section.logs_dir,
            network=_network(section.environment.network),
            isolation=isolation,
            keep_processes=section.keep_processes,
        )

    def _image(self) -> Image | None:
        section, own = self.config.settings.environment, self.tree.files.get(_TASK_DOCKERFILE)
        name = self.frontmatter.environment
        if name is None:
            return self._built(section.image, own.source if own else section.dockerfile)
        if own:
            message = f"the task has both a profile and its own {_TASK_DOCKERFILE}; remove one"
            self.problems.error(self.instruction_file, "environment", message)
        if profile := section.profiles.get(name):
            return self._built(profile.image, profile.dockerfile)
        if not self.config.doubts("environment.profiles"):
            fix = suggest(name, list(section.profiles)) if section.profiles else "add it under `environment.profiles`"
            message = f"{shown(self.config.file)} has no profile `{name}`; {fix}"
            self.problems.error(self.instruction_file, "environment", message)
        return None

    def _built(self, reference: str | None, dockerfile: Path | None) -> Image | None:
        if dockerfile and not os.path.isfile(dockerfile):
            # Already reported, and its folder could be of any size.
            return Image("", dockerfile=dockerfile)
        return self.hasher.image(reference, dockerfile)

    def _setup(self, key: str, bench: SetupSection, own: SetupSection, first: tuple[str, ...] = ()) -> Setup:
        for fault in setup_faults(key, own):
            self.problems.error(self.instruction_file, *fault)
        for name in sorted({file.name for file in bench.files} & {file.name for file in own.files}):
            message = f"the bench already puts a file at /lemans/setup/{name}; rename this one with [local, remote]"
            self.problems.error(self.instruction_file, f"{key}.files", message)
        files: dict[str, TaskFile] = {}
        for source, name in (*bench.files, *own.files):
            try:
                if os.path.isfile(source):
                    files[name] = self.hasher.file(source, name)
            except OSError as error:
                self.problems.unreadable(source, error)
        return Setup(tuple(files.values()), (*first, *bench.commands, *own.commands))


def agent_settings(section: AgentSection, overrides: Overrides, hasher: Hasher, problems: Problems) -> AgentSettings:
    output_cap, network = overrides.max_output_tokens, section.environment.network
    name, options = overrides.agent or section.name or "", section.options
    if overrides.agent_command:
        # Another agent's options would mean nothing to this one.
        options = {**(options if section.name in (name, None, "") else {}), "command": overrides.agent_command}
    skills = tuple(SetupFile(folder, skill) for skill, folder in sorted(section.skills.items()) if folder)
    return AgentSettings(
        name=name,
        timeout=section.timeout,
        step_limit=section.step_limit,
        cost_limit=section.cost_limit or None,
        exec_timeout=section.exec_timeout,
        max_output_tokens=section.max_output_tokens if output_cap is None else output_cap,
        network=_network(network),
        written_network=network.mode if "mode" in network.model_fields_set else None,
        prices={
            model: Prices(prices.input, prices.output, prices.cached_input)
            for model, prices in section.prices.items()
            if prices.input is not None and prices.output is not None
        },
        options=options,
        files=_agent_files(section.files, hasher, problems),
        remove=tuple(sorted(set(section.remove))),
        mcp_servers={name: entry.server for name, entry in section.mcp_servers.items() if entry},
        skills=_agent_files(skills, hasher, problems),
        concurrency=section.concurrency,
        expose_credentials=section.expose_credentials,
    )


def _agent_files(listed: tuple[SetupFile, ...], hasher: Hasher, problems: Problems) -> tuple[TaskFile, ...]:
    files: dict[str, TaskFile] = {}
    for source, name in listed:
        try:
            if os.path.isdir(source):
                for link in hasher.tree(source).links:
                    if leaves_fetched(source / link, source):
                        problems.error(source / link, "", LEADS_OUT)
                inside = hasher.tree(source).files.values()
                files |= {f"{name}/{file.name}": replace(file, name=f"{name}/{file.name}") for file in inside}
            elif os.path.isfile(source):
                files[name] = hasher.file(source, name)
        except OSError as error:
            problems.unreadable(source, error)
    return tuple(files.values())


def _network(section: NetworkSection) -> Network:
    return Network(section.mode, section.hosts)


# A task's text and files to its steps.

_DIVIDER = re.compile(r"^---[ \t]*$", re.MULTILINE)


def _single_step(text: str, layout: Layout, verification: Path) -> tuple[Step, ...]:
    if layout.step_entries:
        message = (
            f"the task has one step, but files for several ({_listed(layout.step_entries)}); "
            "write `multistep: true` in the frontmatter, or rename them"
        )
        layout.problems.error(layout.directory / INSTRUCTION, "multistep", message)
    return (Step(text, layout.tests(verification), layout.solution()),)


def _several_steps(text: str, layout: Layout, verification: Path) -> tuple[Step, ...]:
    instructions = _instructions(text, layout)
    count = len(instructions)
    if count < 2:
        message = (
            f"the text has {'one step' if count else 'no steps'}, and needs two or more; start each step with a "
            "`---` line, after the part that all steps share"
        )
        layout.problems.error(layout.directory / INSTRUCTION, "multistep", message)
        return (Step(text, layout.tests(verification)),)
    _check_numbers(layout, count)

    tests = [layout.step_tests(number, verification) for number in range(1, count)] + [layout.tests(verification)]
    solutions = [layout.step_solution(number) for number in range(1, count + 1)]
    if whole := layout.solution():
        if numbered := [entry for entry in layout.step_entries if not entry.is_test]:
            message = (
                f"the task has a solution without a number, and solutions of steps ({_listed(numbered)}); "
                f"give it its step's number, as in solution.{count}.patch, or remove it"
            )
            layout.problems.error(layout.directory, "", message)
        solutions[0] = whole
    return tuple(map(Step, instructions, tests, solutions))


def _instructions(text: str, layout: Layout) -> list[str]:
    preamble, *sections = (section.strip() for section in _DIVIDER.split(text))
    while sections and not sections[-1]:
        sections.pop()
    if "" in sections:
        message = f"step {sections.index('') + 1} has no text of its own; write some, or remove its `---` line"
        layout.problems.warn(layout.directory / INSTRUCTION, "multistep", message)
    return [f"{preamble}\n\n{section}\n" for section in sections]


def _check_numbers(layout: Layout, count: int) -> None:
    for entry in layout.step_entries:
        if not 1 <= entry.number <= count:
            message = (
                f"there is no step {entry.number}, as {INSTRUCTION} has steps 1 to {count}; renumber or remove this"
            )
        elif entry.is_test and entry.number == count:
            message = f"step {count} is the last, which the tests without a number grade; take `.{count}` off the name"
        else:
            continue
        layout.problems.error(layout.directory / entry.path, "", message)


def _listed(entries: list[StepEntry]) -> str:
    return ", ".join(sorted(entry.path for entry in entries))


# Reads a task's folder in the gem's format, and hands one with a task.toml on.

# What keeps an empty folder in git, and what file managers leave in one.
_PLACEHOLDERS = frozenset({".gitkeep", ".keep", ".gitignore", "Thumbs.db", "desktop.ini", "._.DS_Store"})


@dataclass(frozen=True)
class TaskReader:
    bench: Config
    overrides: Overrides
    configs: ConfigReader
    hasher: Hasher
    problems: Problems
    linked_folders: set[Path] = field(default_factory=set)
    """Folders outside the tasks that hold tests or solutions."""

    def read(self, directory: Path) -> Task | None:
        """None for a folder that is empty, or too broken to describe. Faults go to `problems`."""
        tree = self.hasher.tree(directory)
        if not tree.links and all(name.rpartition("/")[2] in _PLACEHOLDERS for name in tree.files):
            return None
        file = directory / INSTRUCTION
        config = self._config(directory, tree)
        if os.path.isfile(directory / TASK_TOML):
            # Only benches that have such tasks pay for building their schema.
            from pytest_lemans.bench.harbor.reader import read_task

            name = self._name(TaskLabels(), directory)
            return read_task(directory, name, config, self.overrides, self.hasher, self.problems)
        labels = self._labels(directory, tree)
        instruction = self._instruction(file, tree)
        if instruction is None:
            return None
        validated, text = instruction
        frontmatter = validated.settings.model_copy(update=_left_to(labels, validated.settings))

        layout = Layout(directory, tree, self.hasher, self.problems)
        self.linked_folders.update(layout.linked_folders())
        multistep = frontmatter.multistep or ("multistep" in validated.rejected and bool(layout.step_entries))
        steps = (_several_steps if multistep else _single_step)(text, layout, config.verification)
        settings = EffectiveSettings(config, frontmatter, self.overrides, file, tree, self.hasher, self.problems)
        verifier, graders = settings.verifier(), Graders(self.hasher, self.problems)
        task = Task(
            name=self._name(frontmatter, directory),
            directory=directory,
            instruction_file=file,
            steps=tuple(graders.with_own_grader(step, config.verification, verifier) for step in steps),
            environment=settings.environment(len(steps)),
            agent=settings.agent(),
            verifier=verifier,
            task_digest=tree.digest[:DIGEST_LENGTH],
            files_digest=tree.files_digest[:DIGEST_LENGTH],
            profile_digest=config.digest,
            description=frontmatter.description,
            difficulty=frontmatter.difficulty,
            tags=frontmatter.tags,
            metadata=frontmatter.metadata,
            variants={name: settings.agent(name) for name in self.bench.variants},
        )
        if not config.doubts("verifier"):
            graders.check(task, config.verification, tree.files)
        return task

    def report_faults(self, config: Config) -> None:
        for (key, message), file in config.faults.items():
            if not config.doubts(key) and not (key == "agent.name" and self.overrides.agent):
                self.problems.error(file, key, message)

    def _config(self, directory: Path, tree: Tree) -> Config:
        name = next((name for name in BENCH_FILES if name in tree.contents), None)
        if name is None:
            return self.bench
        config = self.configs.read(directory / name, default_parent=self.bench, content=tree.contents[name])
        self.report_faults(config)
        if "agent" in config.own.model_fields_set and config.own.agent.model not in (
            (),
            self.bench.settings.agent.model,
        ):
            self.problems.warn(config.file, "agent.model", "ignored in a task's file; name models in the bench's")
        if config.variants.keys() != self.bench.variants.keys():
            message = "a task's file can only change the bench's variants; add or remove them in the bench's"
            self.problems.warn(config.file, "agent.variants", message)
        return config

    def _labels(self, directory: Path, tree: Tree) -> TaskLabels:
        if LABELS not in tree.contents:
            return TaskLabels()
        try:
            warn = partial(self.problems.warn, directory / LABELS, "")
            document = parse_mapping(decode(tree.contents[LABELS], warn))
        except DocumentError as error:
            self.problems.error(directory / LABELS, "", str(error))
            return TaskLabels()
        document = replace(document, values=self._without_grading_keys(directory / LABELS, document.values))
        return validate(TaskLabels, document, directory / LABELS, self.problems).settings

    def _name(self, labels: TaskLabels, directory: Path) -> str:
        """With composed accents, so that a task has one name on every machine."""
        name = labels.name or directory.name
        if any(unicodedata.category(character) == "Cs" for character in name):
            self.problems.error(directory, "", "the task's name is not UTF-8 text; rename it")
        return unicodedata.normalize("NFC", name)

    def _instruction(self, file: Path, tree: Tree) -> tuple[Validated[Frontmatter], str] | None:
        if INSTRUCTION not in tree.contents:
            if not file.is_file():
                self.problems.error(file, "", "the file is missing; add it, or move its folder out of the tasks")
            return None
        try:
            warn = partial(self.problems.warn, file, "")
            document, text = split_frontmatter(decode(tree.contents[INSTRUCTION], warn))
        except DocumentError as error:
            self.problems.error(file, "", str(error))
            return None
        if not text.strip():
            self.problems.error(file, "", "the agent gets no text; write the task below the frontmatter")
        document = replace(document, values=self._without_bench_keys(file, document.values))
        return validate(Frontmatter, document, file, self.problems), text

    def _without_bench_keys(self, file: Path, written: dict[Any, Any]) -> dict[Any, Any]:
        """Their author expects them to change the trial, whatever they are called."""
        if "overrides" in written:
            self._refuse(file, "overrides")
        return self._without_grading_keys(file, {key: value for key, value in written.items() if key != "overrides"})

    def _without_grading_keys(self, file: Path, written: dict[Any, Any]) -> dict[Any, Any]:
        """Of the keys under `verifier`, only `setup` has a place outside a bench file."""
        verifier = written.get("verifier")
        if not isinstance(verifier, dict):
            return written
        for key in verifier:
            if key != "setup":
                self._refuse(file, f"verifier.{key}")
        kept = {key: value for key, value in written.items() if key != "verifier"}
        return kept | ({"verifier": {"setup": verifier["setup"]}} if "setup" in verifier else {})

    def _refuse(self, file: Path, key: str) -> None:
        place = LABELS if file.name == LABELS else "frontmatter"
        self.problems.error(file, key, f"not allowed in {place}; put the setting in a bench.yml beside this file")


def _left_to(labels: TaskLabels, frontmatter: Frontmatter) -> dict[str, Any]:
    """The values of `task.yml` for the keys that the frontmatter does not set."""
    return {key: getattr(labels, key) for key in labels.model_fields_set - frontmatter.model_fields_set}
