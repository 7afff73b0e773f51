"""Reads a task's folder in Harbor's format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_lemans.bench.config import Config
from pytest_lemans.bench.digests import DOCKERFILE, Hasher
from pytest_lemans.bench.effective import IMAGE_BACKENDS, sandbox_life
from pytest_lemans.bench.graders import Graders
from pytest_lemans.bench.harbor.effective import TEST_SCRIPT, EffectiveSettings, healthcheck, variables
from pytest_lemans.bench.harbor.folder import TaskFolder
from pytest_lemans.bench.harbor.parsing import parse_task_toml
from pytest_lemans.bench.harbor.schema import StepTable
from pytest_lemans.bench.harbor.unsupported import unmet_needs
from pytest_lemans.bench.layout import in_order
from pytest_lemans.bench.locate import INSTRUCTION, TASK_TOML
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.task import EnvironmentSettings, Healthcheck, Overrides, Step, Task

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
    if needs := dict.fromkeys([*unmet_needs(toml, folder), *settings.unmet]):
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
    if task.environment.image is None and task.environment.backend in IMAGE_BACKENDS:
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
    keys += [f"verifier.{key}" for key in bench.verifier.model_fields_set]
    keys += bench.model_fields_set & {"setup"}
    if any("environment" in config.agent(name).model_fields_set for name in (None, *config.variants)):
        keys.append("agent.environment")
    for key in sorted(keys):
        problems.warn(config.file, key, f"does not apply to tasks with a {TASK_TOML}; set it in that file")
