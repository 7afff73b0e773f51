"""Holds a task's instruction against its own files, for `lemans check`."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import unified_diff
from functools import lru_cache
from pathlib import PurePosixPath

from pytest_lemans.authoring.fairness.rules import GIVEN_AWAY, UNSTATED, Case, Reading
from pytest_lemans.authoring.fairness.source import changes_of, sources_of
from pytest_lemans.authoring.findings import Finding, toml_of
from pytest_lemans.authoring.leaks import BuildContext, is_patch, named_tests, text_of
from pytest_lemans.authoring.new import FILES
from pytest_lemans.bench.problems import LARGEST_FILE, shown
from pytest_lemans.bench.task import Step, Task
from pytest_lemans.bench.textfiles import TaskFile
from pytest_lemans.graders.checks import REQUIRED_CHECKS
from pytest_lemans.text import listed, one_line
from pytest_lemans.trial.leaks import TEST_FILE

UNEDITED = "unedited-instruction"


def instruction_findings(task: Task, context: BuildContext | None, *, in_image: bool) -> Iterator[Finding]:
    """`context` is that of the image which the task runs in, if it does."""
    yield from _unedited(task)
    file = shown(task.instruction_file)
    for number, (step, starting) in enumerate(zip(task.steps, starting_files(task, context), strict=True)):
        for ahead, later in enumerate(task.steps[number:]):
            solution = _diff({each.name: each for each in later.solution}, {})
            tests = _diff(_tests(later), starting)
            reading = Reading(Case(step.instruction, tests, solution, starting, fail_to_pass(later)))
            for message, sure in reading.giveaways():
                fix = "describe the behaviour that is wanted, and take out how to get it"
                yield Finding(task.name, GIVEN_AWAY, "fault" if sure else "warning", f"{file} {message}", fix)
            yield from named_tests(task, step.instruction, later.tests, reading.is_readable)
            if not ahead and (demands := reading.demands()):
                is_known = _is_wholly_known(task, in_image)
                sure = is_known and any(demand.sure for demand in demands)
                unseen = "" if is_known else " that can be read without a sandbox"
                message = f"the tests demand what neither {file} nor the starting files{unseen} give: "
                fix = "say it in the instruction, or let the tests accept any right answer"
                yield Finding(
                    task.name, UNSTATED, "fault" if sure else "warning", message + listed(map(str, demands)), fix
                )


def as_of_a_draft(finding: Finding) -> Finding:
    return replace(finding, severity="warning") if finding.rule in (UNEDITED, UNSTATED, GIVEN_AWAY) else finding


def _unedited(task: Task) -> Iterator[Finding]:
    """By the note that `lemans new` puts in the frontmatter, and the text that it drafts."""
    file, text = task.instruction_file, task.steps[0].instruction.strip()
    note = re.search(r"^# (EDIT THE TEXT BELOW|A PLACEHOLDER\.)", text_of(file), re.MULTILINE)
    if note and note[1].startswith("EDIT"):
        draft = re.fullmatch(r"Make this change to the project in .*:\n\n((?s:.*))|Fix the bug in \S+\.", text)
        if draft and one_line(draft[1] or "") == task.description:
            message = f'{shown(file)} is still the commit\'s message, under "{note[1]}"'
            yield Finding(task.name, UNEDITED, "fault", message, "describe the symptom, and delete that note")
        else:
            message = f'{shown(file)} still says "{note[1]}"'
            yield Finding(task.name, UNEDITED, "warning", message, "delete that note once the text is yours")
    elif note and "greets the world, whatever name" in text:
        message = f"{shown(file)} is still the placeholder of `lemans new`"
        yield Finding(task.name, UNEDITED, "warning", message, "replace each part that its note lists")


# What the agent starts with.

_LARGEST_PROJECT = 256 * 2**20


def _is_wholly_known(task: Task, in_image: bool) -> bool:
    """An image or a command may bring any file, but an archive is the whole project."""
    environment = task.environment
    commands = environment.setup.commands or any(step.setup for step in task.steps)
    return bool(environment.source) or not (in_image or toml_of(task) or environment.compose or commands)


def starting_files(task: Task, context: BuildContext | None) -> Iterator[dict[str, str]]:
    """For each step. What is no file of the workdir has a name that no patch can have."""
    environment = task.environment
    files = {f"/image/{name}": text for name, text in context.copied_texts.items()} if context else {}
    files |= {f"/given/{file.name}": text_of(file.source) for file in (*environment.setup.files, *task.agent.files)}
    files |= {file.name: text_of(file.source) for file in environment.files}
    files["/setup"] = "\n".join(environment.setup.commands)
    if environment.source:
        files |= _unpacked(environment.source)
    if environment.patch:
        files |= _patched(files, text_of(environment.patch.source, any_size=True))
    for number, step in enumerate(task.steps):
        files |= {file.name: text_of(file.source) for file in step.files}
        files[f"/setup/{number}"] = "\n".join(step.setup)
        yield dict(files)
        files |= _patched(files, _diff({file.name: file for file in step.solution}, {}), f"/{number}")
        files[f"/instruction/{number}"] = step.instruction


@lru_cache(maxsize=4)
def _unpacked(archive: TaskFile) -> dict[str, str]:
    """Its text files. Neighbouring tasks share one archive, and a trial reports one that is damaged."""
    texts, room = {}, _LARGEST_PROJECT
    with suppress(OSError, EOFError, tarfile.TarError, zlib.error), tarfile.open(archive.source) as members:
        for member in members:
            if member.isfile() and member.size <= min(LARGEST_FILE, room) and (file := members.extractfile(member)):
                content = file.read()
                if b"\0" not in content:
                    texts[member.name.removeprefix("./")] = content.decode(errors="replace")
                    room -= member.size
    return texts


def _patched(files: Mapping[str, str], patch: str, script_folder: str = "") -> dict[str, str]:
    patched = {}
    for change in changes_of(patch):
        # Each step may have a script of one name.
        path = f"{script_folder}/{change.path}" if change.path in files and not change.before else change.path
        patched[path] = "\n".join(line for source in sources_of(change, files) for line in source.lines)
    return patched


# The tests and the solution, as diffs.

_MINED_TESTS = "hidden/tests.diff"
_MINED_PLAN = "hidden/plan.json"


def _tests(step: Step) -> dict[str, TaskFile]:
    """By their path in the workdir, for those that go there. Without what only runs them."""
    files = {file.name: file for file in step.tests}
    if _MINED_TESTS in files:
        return {_MINED_TESTS: files[_MINED_TESTS]}
    if "verify" in files and f'"$TESTS/{FILES}/."' in text_of(files["verify"].source):
        return {name.removeprefix(f"{FILES}/"): file for name, file in files.items() if name.startswith(f"{FILES}/")}
    # Other folders hold inputs and libraries.
    tests = (name for name in files if "/" not in name or TEST_FILE.fullmatch(PurePosixPath(name).name))
    return {name: files[name] for name in tests if name not in ("Dockerfile", REQUIRED_CHECKS)}


def fail_to_pass(step: Step) -> Sequence[str]:
    """Empty unless the task records them."""
    for file in (file for file in step.tests if file.name == _MINED_PLAN):
        with suppress(ValueError, LookupError, TypeError):
            return [str(name) for name in json.loads(text_of(file.source))["fail_to_pass"]]
    return ()


def _diff(files: Mapping[str, TaskFile], starting: Mapping[str, str]) -> str:
    parts = []
    for path, file in files.items():
        text = text_of(file.source)
        # A script may carry its patch within it.
        if is_patch(file.source) or (path.endswith(".sh") and any(change.hunks for change in changes_of(text))):
            parts.append(text)
        else:
            old, new = (each.removesuffix("\n").split("\n") if each else [] for each in (starting.get(path, ""), text))
            parts += unified_diff(old, new, f"a/{path}", f"b/{path}", lineterm="")
    return "\n".join(parts)
