"""Finds tests and solutions among the files that reach the agent's sandbox."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.static.contents import changes_of, file_fingerprint, is_patch, text_fingerprint, text_of
from pytest_lemans.authoring.static.context import BuildContext, BuildContexts, runs_image
from pytest_lemans.authoring.static.hidden import Hidden, hidden_files
from pytest_lemans.bench.files import TaskFile
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Task

_COPIES = re.compile(r"\b(?:cp|mv|install|rsync|cat)\s([^;&|\n]*)")
_ALL_SETUP_FILES = re.compile(r"/lemans/setup(?:/[.*]?)?(?:\s|$)")


@dataclass(frozen=True)
class _Carrier:
    """A file that is sent to the sandbox, other than through the image."""

    rule: str
    place: str
    arrives: bool
    consequence: str
    fix: str


class LeakFinder:
    def __init__(self, contexts: BuildContexts) -> None:
        self._contexts = contexts
        self._fingerprint = cache(file_fingerprint)

    def findings(self, task: Task) -> Iterator[Finding]:
        context = self._contexts.of(task)
        carriers: dict[str | Path | None, dict[_Carrier, None]] = {}
        for key, carrier in self._carriers(task):
            carriers.setdefault(key, {})[carrier] = None
        for hidden, fingerprint in self._secrets(task):
            if context:
                yield from _in_context(task, context, hidden, fingerprint)
            for carrier in carriers.get(fingerprint or hidden.source.resolve(), ()):
                message = f"{carrier.place} holds the {hidden.kind} {shown(hidden.source)}, {carrier.consequence}"
                sure = hidden.decisive and carrier.arrives
                yield Finding(task.name, carrier.rule, "fault" if sure else "warning", message, carrier.fix)

    def _secrets(self, task: Task) -> Iterator[tuple[Hidden, str | None]]:
        for hidden in hidden_files(task):
            yield hidden, self._fingerprint(hidden.source)
            if hidden.kind == "solution" and is_patch(hidden.source):
                yield from _created_files(hidden.source)

    def _carriers(self, task: Task) -> Iterator[tuple[str | Path | None, _Carrier]]:
        environment = task.environment
        for file in environment.setup.files:
            copied = _is_copied(file, environment.setup.commands)
            consequence = "and a setup command copies it" if copied else "which setup could leave for the agent"
            fix = "take it out of `setup.files`; what only grading needs goes in `verifier.setup.files`"
            place = f"the setup file {shown(file.source)}"
            yield self._key(file), _Carrier("leak-in-setup", place, copied, consequence, fix)
        for agent in (task.agent, *task.variants.values()):
            for file in agent.files:
                place, fix = f"the agent file {shown(file.source)}", "take it out of `agent.files`"
                yield self._key(file), _Carrier("leak-in-agent-files", place, True, "which the agent can read", fix)
        for file in (*environment.files, *(file for step in task.steps for file in step.files)):
            place, fix = shown(file.source), "delete it there"
            yield self._key(file), _Carrier("leak-in-starting-state", place, True, "and lands in the workdir", fix)
        if patch := environment.patch:
            for change in changes_of(text_of(patch.source)):
                place, fix = f"{shown(patch.source)}: {change.path}", f"take {change.path} out of the patch"
                carrier = _Carrier("leak-in-starting-state", place, True, "which the agent can read", fix)
                yield text_fingerprint("\n".join(change.added)), carrier

    def _key(self, file: TaskFile) -> str | Path:
        """A file too short for a fingerprint is known by its path."""
        return self._fingerprint(file.source) or file.source.resolve()


def _created_files(patch: Path) -> Iterator[tuple[Hidden, str]]:
    """The new files of a solution, other than those that it only moves."""
    changes = changes_of(text_of(patch))
    moved = {text_fingerprint("\n".join(change.before)) for change in changes}
    for change in changes:
        fingerprint = text_fingerprint("\n".join(change.added))
        if fingerprint and not change.before and fingerprint not in moved:
            yield Hidden(patch, f"new file {change.path} of", decisive=False, excerpt=True), fingerprint


def _is_copied(file: TaskFile, commands: tuple[str, ...]) -> bool:
    copied = (operands for command in commands for operands in _COPIES.findall(command))
    return any(f"/lemans/setup/{file.name}" in operands or _ALL_SETUP_FILES.search(operands) for operands in copied)


def _in_context(task: Task, context: BuildContext, hidden: Hidden, fingerprint: str | None) -> Iterator[Finding]:
    itself = None if hidden.excerpt else context.name_of(hidden.source)
    names = [name for name in (itself, fingerprint and context.copy_of(fingerprint)) if name]
    if not names:
        return
    name = next(filter(context.copying_line, names), names[0])
    line, dockerfile = context.copying_line(name), shown(context.dockerfile)
    what = f"the {hidden.kind} {shown(hidden.source)}"
    if name == itself:
        fix = f"move the Dockerfile to a folder of its own, or add `{name}` to the .dockerignore beside it"
    else:
        what = f"{shown(context.folder / name)} is a copy of {what}, and"
        fix = f"delete the copy, or add `{name}` to the .dockerignore beside the Dockerfile"
    if line is None:
        consequence = "one COPY would put it into the image"
    else:
        consequence = f"line {line} copies it into the image" + ("" if runs_image(task) else ", which `local` skips")
    sure = hidden.decisive and line is not None and runs_image(task)
    message = f"{what} is in the build context of {dockerfile}; {consequence}"
    yield Finding(task.name, "leak-in-build-context", "fault" if sure else "warning", message, fix)
