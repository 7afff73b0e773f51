"""One orchestrator's part of a run, with its id and its variables."""

import os
import re
import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pytest_lemans.bench.revision import bench_revision
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.model import short_model

_LONGEST_PART = 48
_VARIABLES = (
    *("DAYTONA_API_KEY", "DAYTONA_TOKEN", "DAYTONA_JWT_TOKEN", "DAYTONA_ORGANIZATION_ID"),
    *("DAYTONA_API_URL", "DAYTONA_SERVER_URL", "DAYTONA_TARGET"),
    *("LEMANS_PROVIDER_ORDER", "OPENROUTER_PROVIDER_ORDER", "CLAUDE_CODE_OAUTH_TOKEN"),
)
# Named one by one, since not every *_API_KEY on a machine is a model provider's.
_PROVIDERS = ("anthropic", "deepseek", "gemini", "mistral", "openai", "openrouter", "perplexity", "xai")
_PROVIDER_SETTINGS = ("API_KEY", "AUTH_TOKEN", "API_BASE", "BASE_URL", "API_VERSION")


@dataclass(frozen=True)
class Assignment:
    tasks: Sequence[Task]
    models: Sequence[str]
    commands: list[list[str]]
    """Arguments of `lemans`, without the bench, the runs directory and the extensions."""
    names_tasks: bool = True
    attempt: int | None = None
    sources: Sequence[Path] = ()
    """Stored trials that go along."""
    retried: Sequence[Path] = ()
    """Stored trials that go to the trash once this is launched."""


def run_id(bench: Bench, assignment: Assignment, now: datetime) -> str:
    tasks, models = assignment.tasks if assignment.names_tasks else (), assignment.models
    parts = [
        bench.directory.name,
        f"{len(tasks)}tasks" if len(tasks) > 1 else "".join(task.name for task in tasks),
        short_model(models[0]) + (f"+{len(models) - 1}" if len(models) > 1 else "") if models else "",
        f"a{assignment.attempt}" if assignment.attempt else "",
        os.environ.get("LEMANS_REMOTE_USER") or os.environ.get("USER") or "anon",
        f"{now:%Y%m%dT%H%M%S}",
        "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(4)),
    ]
    cleaned = (re.sub(r"[^a-z0-9._+]+", "-", part.lower())[:_LONGEST_PART].strip("-.") for part in parts)
    return "-".join(filter(None, cleaned))


def forwarded_variables(bench: Bench, models: Iterable[str], asked: Sequence[str]) -> dict[str, str]:
    if any("=" in name for name in asked):
        raise ConfigError("--env takes a variable's name, without a value: export the variable, then name it")
    if unset := [name for name in asked if name not in os.environ]:
        raise ConfigError(f"--env {', '.join(unset)}: not set here; export it first")
    used = [*models, *bench.models, *(model for each in bench.variants.values() for model in each)]
    providers = {*_PROVIDERS, *(model.partition("/")[0] for model in used)}
    keys = [f"{provider.upper()}_{setting}" for provider in providers for setting in _PROVIDER_SETTINGS]
    keys += [f"{provider.upper().replace('_', '')}_API_KEY" for provider in providers]
    variables = {name: os.environ[name] for name in (*_VARIABLES, *keys, *asked) if name in os.environ}
    revision = bench_revision(bench.directory)
    if revision.commit:
        variables["COMMIT_SHA"] = revision.commit + ("~!" if revision.dirty else "")
    return variables


def backend_arguments(backends: Iterable[str]) -> list[str]:
    """An orchestrator has neither Docker nor bubblewrap. An extension's backend is left alone."""
    return ["--backend=daytona"] if set(backends) <= {"local", "docker", "daytona"} else []
