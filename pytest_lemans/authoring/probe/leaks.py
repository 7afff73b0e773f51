"""Recognises the hidden files and the later commits that a search of the sandbox turned up."""

import hashlib
import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.probe.catalogue import CONTAINERS
from pytest_lemans.authoring.probe.notes import Notes
from pytest_lemans.bench.layout import GRADERS
from pytest_lemans.bench.task import Task

_NEVER_VISIBLE = (*GRADERS, "solve", "solve.sh", "solution.patch")
_TELLING_SIZE = 64
"""A shorter file can match by chance, so its name has to match as well."""
_KEEP_OUT = "Keep it out of the image, `environment.patch` and `setup`."
_PRUNE = (
    "Ship one commit: in the image or at the end of `setup`, run "
    "`rm -rf .git && git init && git add -A && git commit -m start` in that repository."
)


@dataclass(frozen=True)
class Secret:
    role: str
    name: str
    size: int
    digest: str


def secrets_of(task: Task) -> list[Secret]:
    secrets = {}
    for step in task.steps:
        for role, files in (("tests", step.tests), ("solution", step.solution)):
            for file in files:
                if (content := file.read()).strip():
                    secrets[Secret(role, file.name, len(content), hashlib.sha256(content).hexdigest())] = True
    return list(secrets)


def search_commands(task: Task, secrets: list[Secret]) -> str:
    scope = "all" if task.environment.backend in CONTAINERS else "writable"
    digests = shlex.quote(" ".join(secret.digest for secret in secrets))
    sizes = " ".join(map(str, sorted({secret.size for secret in secrets})))
    return f"DIGESTS={digests}\nsearch_files {scope} {sizes}; search_history; search_other_languages"


def leaks(task: Task, secrets: list[Secret], notes: Notes) -> Iterator[Finding]:
    for note in notes["file"]:
        digest, _, path = note.partition("  ")
        for secret in secrets:
            namesake = posixpath.basename(path) == posixpath.basename(secret.name)
            if secret.digest == digest and (namesake or secret.size >= _TELLING_SIZE):
                # Any other file may be a fixture or a helper that the agent is meant to have.
                certain = secret.name in _NEVER_VISIBLE
                yield Finding(
                    task.name,
                    f"readable-{secret.role}",
                    "fault" if certain else "warning",
                    f"the agent can read {path}, a copy of {secret.name} of the task's {secret.role}",
                    _KEEP_OUT if certain else f"If the agent is not meant to have it: {_KEEP_OUT}",
                )
                break
    for note in notes["later"]:
        yield Finding(task.name, "later-commits", "fault", f"the agent can read later work: {note}", _PRUNE)
    for note in notes["stray"]:
        yield Finding(task.name, "stray-git-objects", "warning", note, _PRUNE)
