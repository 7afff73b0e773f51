"""One task's effective settings: its bench files, then its frontmatter, then the flags."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_lemans.bench.config import Config, setup_faults
from pytest_lemans.bench.digests import DOCKERFILE, Hasher, Tree
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.problems import Problems, shown
from pytest_lemans.bench.schema import AgentSection, Frontmatter, NetworkSection, SetupFile, SetupSection
from pytest_lemans.bench.task import (
    AgentSettings,
    EnvironmentSettings,
    Image,
    Network,
    Overrides,
    Prices,
    Resources,
    Setup,
    VerifierSettings,
)
from pytest_lemans.bench.unknown_keys import suggest

_PATCH = "environment.patch"
_TASK_DOCKERFILE = f"environment/{DOCKERFILE}"
IMAGE_BACKENDS = ("docker", "daytona")
_DAYTONA_KEYS = ("DAYTONA_API_KEY", "DAYTONA_TOKEN")
_SHORTEST_LIFE = 3600
_LIFE_MARGIN = 600


def default_backend(image: Image | None) -> str:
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
        backend = self.overrides.backend or section.backend or default_backend(image)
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
        )

    def agent(self, variant: str | None = None) -> AgentSettings:
        return agent_settings(self.config.agent(variant), self.overrides, self.hasher, self.problems)

    def verifier(self) -> VerifierSettings:
        section = self.config.settings.verifier
        isolation = self.overrides.isolation or section.isolation
        if section.keep_processes and isolation == "fresh":
            self.problems.error(
                self.config.file,
                "verifier.keep_processes",
                "no process of the agent reaches a `fresh` sandbox; grade with `shared` isolation, or remove this key",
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
    output_cap = overrides.max_output_tokens
    return AgentSettings(
        name=overrides.agent or section.name or "",
        timeout=section.timeout,
        step_limit=section.step_limit,
        cost_limit=section.cost_limit or None,
        exec_timeout=section.exec_timeout,
        max_output_tokens=section.max_output_tokens if output_cap is None else output_cap,
        network=_network(section.environment.network),
        prices={
            model: Prices(prices.input, prices.output, prices.cached_input)
            for model, prices in section.prices.items()
            if prices.input is not None and prices.output is not None
        },
        options=section.options,
        files=_agent_files(section.files, hasher, problems),
        concurrency=section.concurrency,
        expose_credentials=section.expose_credentials,
    )


def _agent_files(listed: tuple[SetupFile, ...], hasher: Hasher, problems: Problems) -> tuple[TaskFile, ...]:
    files: dict[str, TaskFile] = {}
    for source, name in listed:
        try:
            if os.path.isdir(source):
                inside = hasher.tree(source).files.values()
                files |= {f"{name}/{file.name}": replace(file, name=f"{name}/{file.name}") for file in inside}
            elif os.path.isfile(source):
                files[name] = hasher.file(source, name)
        except OSError as error:
            problems.unreadable(source, error)
    return tuple(files.values())


def _network(section: NetworkSection) -> Network:
    return Network(section.mode, section.hosts)
