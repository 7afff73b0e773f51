"""The files of a task that asks for what a real commit did."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pytest_lemans.authoring.new.conventions import Conventions
from pytest_lemans.authoring.new.folder import Draft
from pytest_lemans.authoring.new.instruction import instruction_text, untraceable_message
from pytest_lemans.authoring.new.repository import EXECUTABLE, LINK, SUBMODULE, Commit, Files, Repository, opened
from pytest_lemans.authoring.new.split import listed, split
from pytest_lemans.authoring.new.verify import FILES, verify_script
from pytest_lemans.bench.locate import INSTRUCTION
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

_NOTE = """\
EDIT THE TEXT BELOW THIS FRONTMATTER. It is all that the agent is told, and it is only the commit's message, which
may give the fix away. Describe the symptom, and name every function, option and message that the tests rely on.
`restore` lists the tests and runner configuration that are put back before grading."""


@dataclass(frozen=True)
class Recipe:
    repository: Path
    revision: str
    command: str
    conventions: Conventions
    expected_output: str = ""
    setup: tuple[str, ...] = ()
    without_submodules: bool = False


def draft_from_commit(name: str, workdir: str, recipe: Recipe) -> Draft:
    with opened(recipe.repository) as repository:
        commit = repository.commit(recipe.revision)
        before, after = (_files(repository, sha, recipe) for sha in (_parent(repository, commit), commit.sha))
        parts = split(before, after, recipe.conventions, recipe.command)
        fixed = set(parts.solution)
        solved = {path: entry for path, entry in before.items() if path not in fixed}
        solved |= {path: entry for path, entry in after.items() if path in fixed}

        shipped = {path: repository.content(after[path]) for path in parts.installed if path in after}
        links = {path: os.fsdecode(shipped.pop(path)) for path in list(shipped) if after[path].mode == LINK}
        files = {
            INSTRUCTION: _instruction(commit, workdir, parts.restore, recipe.setup),
            "environment.patch": repository.patch({}, before),
            "solution.patch": repository.patch(before, solved),
            "tests/verify": verify_script(
                task=name,
                command=recipe.command,
                package_scripts=_package_scripts(repository, after),
                expected=recipe.expected_output,
                paths=list(after),
                installed=parts.installed,
                has_files=bool(shipped),
                links=links,
            ),
            **{f"tests/{FILES}/{path}": content for path, content in shipped.items()},
        }
        notes = [f"hidden tests: {listed(parts.tests)}", f"solution: {listed(parts.solution)}"]
        if len(commit.parents) > 1:
            notes.append(f"The commit is a merge. The task starts from its first parent, {commit.parents[0][:12]}.")
        if _uses_lfs(repository, before):
            notes.append("The repository uses Git LFS. The task has the pointers, not the files that they stand for.")
    executables = {"tests/verify", *(f"tests/{FILES}/{path}" for path in shipped if after[path].mode == EXECUTABLE)}
    return Draft(files, frozenset(executables), tuple(notes))


def _parent(repository: Repository, commit: Commit) -> str:
    if not commit.parents:
        raise ConfigError(f"{commit.sha[:12]} is a root commit, so there is no code to start from; choose a later one")
    if not repository.has(commit.parents[0]):
        raise ConfigError(
            f"{repository.directory} lacks the parent of {commit.sha[:12]}, as a shallow clone does; "
            "run `git fetch --unshallow` there"
        )
    return commit.parents[0]


def _files(repository: Repository, sha: str, recipe: Recipe) -> Files:
    files = repository.files(sha)
    submodules = [path for path, entry in files.items() if entry.mode == SUBMODULE]
    if submodules and not recipe.without_submodules:
        raise ConfigError(
            f"{sha[:12]} has submodules, whose files are not in this repository: {listed(submodules)}. "
            "If the tests can do without them, add --without-submodules"
        )
    return {path: entry for path, entry in files.items() if entry.mode != SUBMODULE}


def _instruction(commit: Commit, workdir: str, restore: list[str], setup: tuple[str, ...]) -> bytes:
    message = untraceable_message(commit)
    settings = {
        "description": one_line(message),
        "tags": ["bugfix"],
        "metadata": {"commit": commit.sha},
        **({"setup": list(setup)} if setup else {}),
        "restore": restore,
    }
    text = f"Make this change to the project in {workdir}:\n\n{message}" if message else f"Fix the bug in {workdir}."
    return instruction_text(_NOTE, settings, text)


def _package_scripts(repository: Repository, files: Files) -> str:
    try:
        return "\n".join(json.loads(repository.content(files["package.json"]))["scripts"].values())
    except (KeyError, ValueError, TypeError, AttributeError):
        return ""


def _uses_lfs(repository: Repository, files: Files) -> bool:
    attributes = (entry for path, entry in files.items() if PurePosixPath(path).name == ".gitattributes")
    return any(b"filter=lfs" in repository.content(entry) for entry in attributes)
