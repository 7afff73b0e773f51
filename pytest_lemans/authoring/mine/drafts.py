"""One change of a repository to the files of a task."""

import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import yaml

from pytest_lemans.authoring.fairness.rules import Case, Flaw, flaws, interface, unmentioned
from pytest_lemans.authoring.mine.environments import (
    SOURCE,
    WORKDIR,
    Environment,
    Environments,
    NoEnvironment,
    Sandboxes,
)
from pytest_lemans.authoring.mine.history import Change, message_of
from pytest_lemans.authoring.mine.stacks import Project, stack_of
from pytest_lemans.authoring.mine.survey import START, Deciding, DoesNotRun, Dropped, Patches, grader_files, survey
from pytest_lemans.authoring.mine.writer import Writer
from pytest_lemans.authoring.new import Draft, instruction_text
from pytest_lemans.authoring.repository import (
    LINK,
    SUBMODULE,
    TEST_NAMES,
    Conventions,
    Files,
    Repository,
    Split,
    overlaid,
    split,
)
from pytest_lemans.bench.digests import DOCKERFILE
from pytest_lemans.bench.locate import INSTRUCTION
from pytest_lemans.errors import ConfigError
from pytest_lemans.results.files import write_atomically
from pytest_lemans.text import one_line

NO_ENVIRONMENT = "its dependencies cannot be installed"
_MOST_LINES = 600
_LARGEST_TEXT = 2**20
_SMALL_PATCH = 20_000
_NOTE = "Made by `lemans mine`. The text below is all that the agent is told. Edit it freely."


@dataclass(frozen=True)
class Mined:
    name: str
    draft: Draft
    flaws: list[Flaw]
    summary: str


class Sources:
    """The archives that tasks share. A new one is made once the patches on the last have grown too large."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: tuple[str, Path] | None = None
        self._lock = threading.Lock()

    def start_of(self, repository: Repository, commit: str, environment: Environment) -> tuple[Path, bytes]:
        """An archive, and the patch that makes the commit's files of it."""
        files = _files(repository, commit)
        with self._lock:
            base, archive = self._latest or (environment.commit, environment.folder / SOURCE)
            patch = repository.patch(_files(repository, base), files)
            if len(patch) <= max(archive.stat().st_size / 3, _SMALL_PATCH):
                return archive, patch
            self._folder.mkdir(exist_ok=True)
            write_atomically(archive := self._folder / f"{commit[:12]}.tar.gz", repository.archive(files))
            self._latest = commit, archive
            return archive, b""


@dataclass(frozen=True)
class Drafter:
    sandboxes: Sandboxes
    environments: Environments
    sources: Sources
    conventions: Conventions
    command: str | None
    writer: Writer | None
    task_folder: Path
    """Any task's, from which paths to the environments start."""

    def mine(self, repository: Repository, change: Change) -> Mined:
        """Raises `Dropped`."""
        if not repository.has(change.parents[0]):
            raise Dropped("has no parent")
        before, after = (_files(repository, sha) for sha in (change.parents[0], change.sha))
        project = Project(repository, after)
        if not (stack := stack_of(project, change.code)):
            raise Dropped("has no manifest of its language at the top")
        wide, narrow = (self.command or stack.command(project, change.tests, whole) for whole in (True, False))
        if not narrow or not wide:
            raise Dropped("changes no test that can be hidden and run")
        try:
            parts = split(before, after, self.conventions, self.command or narrow.replace(" ".join(change.tests), ""))
        except ConfigError as error:
            raise Dropped("changes no test that can be hidden and run", str(error)) from None
        patches = _patches(repository, before, after, parts)
        code = repository.patch(before, overlaid(before, after, change.code))
        size = len(re.findall(rb"(?m)^[-+](?![-+]{2} )", code))
        if size > _MOST_LINES:
            raise Dropped(f"changes more than {_MOST_LINES} lines of code")

        failure: Dropped = Dropped(NO_ENVIRONMENT)
        try:
            for environment in self.environments.candidates(stack, project, change.sha):
                patches = replace(patches, start=repository.patch(_files(repository, environment.commit), before))
                try:
                    deciding = survey(self.sandboxes, environment, patches, (wide, narrow), change.tests)
                except DoesNotRun as error:
                    failure = error
                    continue
                self.environments.worked(environment)
                return self._task(repository, change, (before, after), parts, patches, environment, deciding)
        except NoEnvironment as error:
            failure = failure if failure.evidence else Dropped(NO_ENVIRONMENT, str(error))
        raise failure

    def _task(
        self,
        repository: Repository,
        change: Change,
        trees: tuple[Files, Files],
        parts: Split,
        patches: Patches,
        environment: Environment,
        deciding: Deciding,
    ) -> Mined:
        before, after = trees
        solution = repository.patch(before, overlaid(before, after, parts.solution))
        tests = repository.patch(before, overlaid(before, after, parts.tests)).decode(errors="replace")
        message = message_of(repository, change)
        case = Case(
            message, tests, solution.decode(errors="replace"), _texts(repository, before), deciding.fail_to_pass
        )
        names = interface(case, _texts(repository, {path: after[path] for path in parts.solution if path in after}))

        def whole(text: str) -> str:
            return "\n\n".join(filter(None, [f"Work on the project in {WORKDIR}.", text, names]))

        def flaws_of(text: str) -> list[Flaw]:
            told = replace(case, instruction=whole(text))
            return flaws(told) or unmentioned(told)

        text, metadata = message, {"commit": change.sha, "date": change.day.isoformat()}
        if self.writer:
            # The words of a flaw come from the tests or from the draft, so they tell it nothing of the fix.
            text = self.writer.write(message, tests, lambda draft: [flaw.message for flaw in flaws_of(draft)])
            metadata |= {"instruction": "model-written", "written_by": self.writer.model}
        found = flaws_of(text)
        settings = {"description": one_line(message), "tags": ["mined", environment.stack.name], "metadata": metadata}
        plan = {"command": deciding.command, "fail_to_pass": deciding.fail_to_pass}
        listed = {**plan, "pass_to_pass": deciding.pass_to_pass, "left_out": deciding.left_out, **patches.plan}
        archive, start = self.sources.start_of(repository, change.parents[0], environment)
        files = {
            INSTRUCTION: instruction_text(_NOTE, settings, whole(text)),
            "bench.yml": self._settings(environment, archive, parts, deciding),
            "environment.patch": start,
            "solution.patch": solution,
            "tests/hidden/plan.json": json.dumps(listed, indent=0).encode(),
            **{f"tests/{name}": content for name, content in grader_files(patches).items()},
        }
        title = "-".join(re.findall(r"[a-z0-9]+", message.partition("\n")[0].lower())[:6])[:40].strip("-")
        summary = f"{len(deciding.fail_to_pass)} to fix, {len(deciding.pass_to_pass)} to keep"
        draft = Draft({name: content for name, content in files.items() if content}, frozenset({"tests/verify"}))
        return Mined(f"{title}-{change.sha[:7]}".lstrip("-"), draft, found, summary)

    def _settings(self, environment: Environment, archive: Path, parts: Split, deciding: Deciding) -> bytes:
        paths = {"dockerfile": environment.folder / DOCKERFILE, "source": archive}
        own = {key: os.path.relpath(path, self.task_folder) for key, path in paths.items()} | {"workdir": WORKDIR}
        tops = {path.partition("/")[0] for path in parts.solution}
        restore = sorted({*parts.restore, *environment.stack.runner_files} - (tops - set(parts.restore)))
        verifier = {"command": None, "restore": restore, "timeout": max(600, round(20 * deciding.seconds, -2))}
        return yaml.safe_dump({"environment": own, "setup": [START], "verifier": verifier}, sort_keys=False).encode()


def _files(repository: Repository, sha: str) -> Files:
    """Without submodules. If the tests need one, they fail."""
    try:
        return {path: entry for path, entry in repository.files(sha).items() if entry.mode != SUBMODULE}
    except ConfigError as error:
        raise Dropped("cannot be read", str(error)) from None


def _patches(repository: Repository, before: Files, after: Files, parts: Split) -> Patches:
    """The grader makes a manifest as the commit has it, so here its change goes with the tests."""
    with_tests = overlaid(before, after, parts.installed)
    named = [path for path in {*before, *after} if any(fnmatchcase(PurePosixPath(path).name, n) for n in TEST_NAMES)]
    plan = {"test_names": TEST_NAMES, "test_files": sorted(named)}
    return Patches(b"", repository.patch(before, with_tests), repository.patch(with_tests, after), plan)


def _texts(repository: Repository, files: Files) -> Mapping[str, str]:
    contents = repository.contents({path: entry for path, entry in files.items() if entry.mode != LINK})
    small = ((path, content) for path, content in contents.items() if len(content) <= _LARGEST_TEXT)
    return {path: content.decode(errors="replace") for path, content in small if b"\0" not in content}
