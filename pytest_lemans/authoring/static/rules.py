"""Applies every static rule, and says once what holds for all tasks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_lemans.authoring.findings import Finding, unsupported
from pytest_lemans.authoring.spelling import toml_of
from pytest_lemans.authoring.static.context import BuildContexts
from pytest_lemans.authoring.static.grading import grading_findings
from pytest_lemans.authoring.static.instruction import instruction_findings
from pytest_lemans.authoring.static.leaks import LeakFinder
from pytest_lemans.authoring.static.settings import limit_findings, network_findings
from pytest_lemans.authoring.static.tags import dockerfile_findings, grader_image_findings, reference_findings
from pytest_lemans.bench.locate import bench_file
from pytest_lemans.bench.problems import UNKNOWN_KEY, shown
from pytest_lemans.bench.task import Bench, Task
from pytest_lemans.text import printable


def static_findings(bench: Bench, tasks: Sequence[Task]) -> list[Finding]:
    """Those of the whole bench come first, then each task's, with faults before warnings."""
    contexts = BuildContexts()
    leaks = LeakFinder(contexts)
    in_files: list[Finding] = []
    in_settings: list[Finding] = []
    supported = [task for task in tasks if not task.unsupported]
    for task in supported:
        context = contexts.of(task)
        in_files += (*leaks.findings(task), *instruction_findings(task, context), *dockerfile_findings(task, context))
        in_files += grader_image_findings(task)
        in_settings += (*reference_findings(task), *network_findings(task), *limit_findings(task))
        in_settings += grading_findings(task)
    found = [
        *_loader_findings(bench, tasks),
        *(unsupported(task.name, task.unsupported) for task in tasks if task.unsupported),
        *_said_once(in_files, len(supported)),
        *_with_bench_file(_said_once(in_settings, len(supported)), bench, supported),
    ]
    order = {name: place for place, name in enumerate([None, *(task.name for task in tasks)])}
    found.sort(key=lambda finding: (order[finding.task], finding.severity != "fault"))
    return [replace(finding, message=printable(finding.message), fix=printable(finding.fix)) for finding in found]


def _loader_findings(bench: Bench, tasks: Sequence[Task]) -> Iterator[Finding]:
    owners = {task.directory: task.name for task in bench.tasks}
    chosen = {None, *(task.name for task in tasks)}
    for file, key, message in bench.notices:
        owner = next((owners[folder] for folder in (file, *file.parents) if folder in owners), None)
        if owner in chosen:
            cause, _, fix = message.rpartition("; ") if "; " in message else (message, "", "")
            rule = "unknown-key" if message.startswith(UNKNOWN_KEY) else "bench-file"
            yield Finding(owner, rule, "warning", ": ".join(filter(None, (shown(file), key, cause))), fix)


def _said_once(findings: list[Finding], tasks: int) -> list[Finding]:
    general = {finding: replace(finding, task=None) for finding in findings}
    holders = Counter(general.values())
    return list(dict.fromkeys(whole if holders[whole] == tasks > 1 else own for own, whole in general.items()))


def _with_bench_file(findings: list[Finding], bench: Bench, tasks: Sequence[Task]) -> Iterator[Finding]:
    """Names the file in which a change to the setting takes effect."""
    folders: dict[str | None, Task] = {task.name: task for task in tasks}
    shared = bench_file(bench.directory) or bench.directory
    for finding in findings:
        if task := folders.get(finding.task):
            place = shown(toml_of(task) or bench_file(task.directory) or shared)
        else:
            place = "each task.toml" if all(map(toml_of, tasks)) else shown(shared)
        yield replace(finding, message=f"{place}: {finding.message}")
