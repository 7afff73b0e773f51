"""`lemans check`: one check of a bench, and its report."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from textwrap import indent
from typing import get_args
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement, tostring

from pytest_lemans.authoring.fairness.tasks import as_of_a_draft
from pytest_lemans.authoring.findings import NOT_RUN, UNSUPPORTED, Answer, Column, Finding, Inquiry, unsupported
from pytest_lemans.authoring.inquiries import INVALID, counting, nop_inquiry, oracle_inquiry, patch_inquiry, worked_by
from pytest_lemans.authoring.lint import static_findings
from pytest_lemans.authoring.probe import probe_experiments
from pytest_lemans.authoring.suspects import suspect_findings
from pytest_lemans.bench.layout import ALTERNATIVES, MUTANTS
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.locate import user_cache
from pytest_lemans.bench.task import Bench, Overrides, Task
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.reports.layout import text_table
from pytest_lemans.results.files import claim, is_claimed, release
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.sandboxes import builtin_backends
from pytest_lemans.sandboxes.protocol import Backend, Capabilities, capabilities
from pytest_lemans.session.controller import Embedding
from pytest_lemans.session.embedded import EmbeddedSession, known_parts, run_pytest
from pytest_lemans.session.options import unprefixed
from pytest_lemans.session.plan import LARGEST_GRID, CellSpec, chosen_tasks
from pytest_lemans.session.runner import Untried
from pytest_lemans.text import counted, listed, one_line, printable

# Where a check's trials are stored: out of every report's way, and no longer than they are of use.

KEPT_CHECKS = 10
# The store reads no hidden folder.
_HIDDEN = ".check"


@contextmanager
def trial_folder(runs: Path | None, evidence: Collection[Path]) -> Iterator[Path]:
    """A new folder for one check. Without `runs`, it keeps only the trials that `evidence` holds at the end."""
    cache = user_cache("pytest-lemans", "checks")
    parent = (runs / _HIDDEN if runs else cache).absolute()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=parent))
    except OSError as error:
        message = f"trials cannot be stored in {parent}: {error.strerror}. Name another folder with --runs-dir"
        raise ConfigError(message) from error
    claim(folder)
    try:
        yield folder
    finally:
        _tidy(folder, None if runs else evidence)
        if not runs:
            _forget_old_checks(parent)
        release(folder)


def _tidy(folder: Path, kept: Collection[Path] | None) -> None:
    with suppress(OSError):
        for entry in list(folder.iterdir()):
            if entry.is_file():
                # The session's summary counts a mutant that fails as a broken task.
                entry.unlink()
                continue
            for trial in list(entry.iterdir()):
                if kept is not None and trial not in kept:
                    shutil.rmtree(trial, ignore_errors=True)
            with suppress(OSError):
                entry.rmdir()
        folder.rmdir()


def _forget_old_checks(parent: Path) -> None:
    """A check that is still running has claimed its folder."""
    with suppress(OSError):
        for folder in sorted(parent.iterdir(), reverse=True)[KEPT_CHECKS:]:
            if not is_claimed(folder):
                shutil.rmtree(folder, ignore_errors=True)


# What a check found, and how that reads in a terminal.

BENCH = "(bench)"


@dataclass
class Report:
    strict: bool
    tasks: dict[str, dict[Column, Answer]] = field(default_factory=dict)
    of_the_bench: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the check could not be finished."""
    notes: list[str] = field(default_factory=list)

    def fails(self, finding: Finding) -> bool:
        return self.strict or finding.severity == "fault"

    @property
    def rows(self) -> list[tuple[str, dict[Column, Answer]]]:
        bench: dict[Column, Answer] = {"static": static_answer(self.of_the_bench)}
        return [*([(BENCH, bench)] if self.of_the_bench else []), *self.tasks.items()]

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, answers in self.rows for finding in _findings(answers)]

    @property
    def passed(self) -> bool:
        return self.error is None and not any(map(self.fails, self.findings))

    def text(self) -> str:
        columns = [each for each in get_args(Column) if any(each in answers for answers in self.tasks.values())]
        table = [["task", *columns, "verdict"]]
        for name, answers in self.rows:
            cells = [answers[column].shown if column in answers else "-" for column in columns]
            table.append([name, *cells, self._verdict(answers)])
        # Faults come last, where a terminal still shows them.
        findings = sorted(self.findings, key=lambda finding: finding.severity == "fault")
        return "\n\n".join([text_table(table), *map(described, findings), "\n".join([*self.notes, self._summary()])])

    def _verdict(self, answers: dict[Column, Answer]) -> str:
        findings = list(_findings(answers))
        if any(map(self.fails, findings)):
            return "FAILED"
        if any(finding.rule == UNSUPPORTED for finding in findings):
            return "SKIPPED"
        if any(answer is NOT_RUN for answer in answers.values()):
            return "UNCHECKED"
        return "warning" if findings else "ok"

    def _summary(self) -> str:
        verdict = "passed" if self.passed else "stopped early" if self.error else "failed"
        strictly = ", which --strict counts as faults" if self.strict and _count(self.findings, "warning") else ""
        found = _tally(self.findings) or "nothing found"
        skipped = sum(finding.rule == UNSUPPORTED for finding in self.findings)
        tasks = counted(len(self.tasks), "task") + (f" ({skipped} skipped)" if skipped else "")
        return f"check {verdict}: {tasks}, {found}{strictly}"


def static_answer(findings: list[Finding]) -> Answer:
    return Answer(_tally(findings) or "ok", findings)


def described(finding: Finding) -> str:
    """All but the heading is indented, so that nothing quoted can pass for one."""
    body = "\n".join([finding.message, *([f"fix: {finding.fix}"] if finding.fix else [])])
    heading = f"{finding.severity}: {one_line(finding.task or BENCH)}: {finding.rule}"
    return f"{heading}\n{indent(printable(body), '  ')}"


def _findings(answers: dict[Column, Answer]) -> Iterator[Finding]:
    return (finding for answer in answers.values() for finding in answer.findings)


def _count(findings: Iterable[Finding], severity: str) -> int:
    return sum(finding.severity == severity for finding in findings)


def _tally(findings: list[Finding]) -> str:
    return ", ".join(counted(count, kind) for kind in ("fault", "warning") if (count := _count(findings, kind)))


# A check's report as JUnit XML: a case for each cell of the table. It fails exactly when the check does.


def write_junit(report: Report, file: Path) -> None:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="lemans check")
    for task, answers in report.rows:
        for column, answer in answers.items():
            if answer.findings or answer.shown not in ("-", "skipped"):
                _fill(SubElement(suite, "testcase", classname=one_line(task), name=column), answer, report)
    if report.error is not None:
        case = SubElement(suite, "testcase", classname=BENCH, name="check")
        SubElement(case, "error", message=one_line(report.error)).text = printable(report.error)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(tostring(root, encoding="utf-8", xml_declaration=True) + b"\n")
    except OSError as error:
        raise ConfigError(f"{file} cannot be written: {error.strerror}. Name another file with --junit-xml") from error


def _fill(case: Element, answer: Answer, report: Report) -> None:
    if answer is NOT_RUN:
        SubElement(case, "skipped", message="the check stopped early")
    if failing := [finding for finding in answer.findings if report.fails(finding)]:
        tag = "error" if all(finding.rule == INVALID for finding in failing) else "failure"
        message = f"{failing[0].rule}: {one_line(failing[0].message)}"
        SubElement(case, tag, message=message).text = "\n\n".join(map(described, failing))
    elif skip := next((finding for finding in answer.findings if finding.rule == UNSUPPORTED), None):
        SubElement(case, "skipped", message=one_line(skip.message, 600))
    if others := [finding for finding in answer.findings if not report.fails(finding)]:
        SubElement(case, "system-out").text = "\n\n".join(map(described, others))


# One check of a bench: read it, run every inquiry's trials in one pytest session, and collect the answers.


@dataclass(frozen=True)
class Check:
    bench: Path
    names: Sequence[str] = ()
    tags: Sequence[str] = ()
    overrides: Overrides = Overrides()  # noqa: RUF009 (it is frozen)
    static_only: bool = False
    strict: bool = False
    repeat: int = 1
    probe: bool = False
    runs: Path | None = None
    """Where to keep every trial."""
    stored: Path | None = None
    """The runs directory whose attempts may show a test to be suspect."""
    drafted: bool = False
    """Whether `lemans new` just wrote the instructions, so that their author has had no chance to edit them."""
    pytest_arguments: Sequence[str] = ()
    required: Sequence[Path] = ()
    """The extensions that `pytest_arguments` load."""


def check_bench(check: Check, progress: Callable[[str], None]) -> Report:
    """Raises `ConfigError` if the bench does not load. What stops the trials is the report's `error`."""
    bench = _load(check)
    tasks = chosen_tasks(bench, check.names, check.tags)
    if 2 * check.repeat * len(tasks) > LARGEST_GRID:
        raise ConfigError(f"--repeat {check.repeat} is too many: a run holds at most {LARGEST_GRID:,} trials")
    kinds = _backends(bench, check)
    found = static_findings(bench, tasks, kinds)
    if check.drafted:
        found = list(map(as_of_a_draft, found))
    if check.stored:
        found += suspect_findings(tasks, check.stored)
    report = Report(check.strict, of_the_bench=[finding for finding in found if finding.task is None])
    for task in tasks:
        report.tasks[task.name] = {"static": static_answer([each for each in found if each.task == task.name])}
    tasks = [task for task in tasks if not task.unsupported]
    if check.static_only or not tasks:
        return report

    evidence: set[Path] = set()
    with tempfile.TemporaryDirectory(prefix="lemans-check-") as scratch, trial_folder(check.runs, evidence) as folder:
        inquiries = [
            inquiry
            for number, task in enumerate(tasks)
            for inquiry in _inquiries(
                task, capabilities(kinds.get(task.environment.backend)), check, Path(scratch, str(number))
            )
        ]
        real = {task.name: task for task in tasks}
        cells = [_graded_like(real[inquiry.task], cell) for inquiry in inquiries for cell in inquiry.cells]
        backends = listed(task.environment.backend for task in tasks)
        progress(f"checking {counted(len(tasks), 'task')} with {counted(len(cells), 'trial')} on {backends}")
        stored, skipped = _run(cells, check, folder, report)
        trials = iter(stored)
        for inquiry in inquiries:
            own = list(filter(None, [next(trials) for _ in inquiry.cells]))
            if len(own) == len(inquiry.cells):
                answer = inquiry.answer(own)
            elif inquiry.task in skipped:
                told = any(each.shown == "skipped" for each in report.tasks[inquiry.task].values())
                answer = Answer("skipped", [] if told else [unsupported(inquiry.task, skipped[inquiry.task])])
            else:
                answer = NOT_RUN
            report.tasks[inquiry.task][inquiry.column] = answer
            evidence.update(answer.evidence)
    if check.runs and folder.exists():
        report.notes.append(f"the trials are in {printable(str(folder))}")
    return report


def _load(check: Check) -> Bench:
    try:
        bench = load_bench(check.bench, check.overrides)
    except ConfigError:
        # A bench may leave its agent to --agent. Any other error comes again.
        bench = load_bench(check.bench, replace(check.overrides, agent="oracle"))
    if not bench.tasks:
        raise ConfigError(f"{bench.directory} has no tasks: add one with `lemans new NAME`")
    return bench


def _backends(bench: Bench, check: Check) -> Mapping[str, type[Backend]]:
    """Extensions are loaded only if a task needs one. The trials report one that fails to load."""
    if not {task.environment.backend for task in bench.tasks} <= builtin_backends().keys():
        with suppress(ConfigError):
            return known_parts(check.required, bench.directory)[1]
    return builtin_backends()


def _inquiries(task: Task, backend: Capabilities, check: Check, scratch: Path) -> list[Inquiry]:
    inquiries = [
        oracle_inquiry(task, check.repeat),
        nop_inquiry(task, check.repeat),
        patch_inquiry(task, MUTANTS),
        patch_inquiry(task, ALTERNATIVES),
    ]
    if check.probe:
        scratch.mkdir()
        inquiries.append(counting(task.name, "probes", probe_experiments(worked_by("oracle", task), backend, scratch)))
    return inquiries


def _graded_like(task: Task, cell: CellSpec) -> CellSpec:
    """A probe or a mutant is graded as an agent's work would be, which the task's proof decides."""
    is_experiment = cell.task.steps is not task.steps and task.is_sealed
    return replace(cell, stands_for=task) if is_experiment else cell


def _run(
    cells: list[CellSpec], check: Check, folder: Path, report: Report
) -> tuple[list[StoredTrial | None], dict[str, str]]:
    """A trial for each cell, and why each skipped task is. Where another is missing, `report.error` says why."""
    session = EmbeddedSession(Embedding(lambda bench: cells, quiet=True))
    try:
        run_pytest(
            check.bench, [*check.pytest_arguments, "--lemans-agent=oracle", f"--lemans-runs-dir={folder}"], session
        )
        session.require_a_whole_run()
    except LemansError as error:
        report.error = str(error)
    if session.leader:
        report.notes += [line for line in session.leader.run.closing_lines if line.startswith("warning:")]
    trials: list[StoredTrial | None] = [None] * len(cells)
    skipped = {}
    for number, ending in session.endings().items():
        if isinstance(ending, Untried):
            skipped[number] = unprefixed(ending.reason)
            continue
        with suppress(OSError, ValueError):
            trials[number] = StoredTrial(ending, ending.load())
    if report.error is None and (lost := trials.count(None) - len(skipped)):
        report.error = f"{counted(lost, 'trial')} left no result"
    return trials, {cells[number].task.name: reason for number, reason in skipped.items()}
