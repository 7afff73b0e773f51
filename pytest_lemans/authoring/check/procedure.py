"""One check of a bench: read it, run every inquiry's trials in one pytest session, and collect the answers."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_lemans.authoring.check.baselines import nop_inquiry, oracle_inquiry, worked_by
from pytest_lemans.authoring.check.evidence import trial_folder
from pytest_lemans.authoring.check.experiments import counting
from pytest_lemans.authoring.check.inquiry import NOT_RUN, Answer, Inquiry
from pytest_lemans.authoring.check.patches import patch_inquiry
from pytest_lemans.authoring.check.report import Report, static_answer
from pytest_lemans.authoring.findings import unsupported
from pytest_lemans.authoring.probe import probe_experiments
from pytest_lemans.authoring.static import static_findings
from pytest_lemans.bench.candidates import ALTERNATIVES, MUTANTS
from pytest_lemans.bench.load import load_bench
from pytest_lemans.bench.task import Bench, Overrides, Task
from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.session.controller import Embedding
from pytest_lemans.session.embedded import run_pytest
from pytest_lemans.session.fronted import EmbeddedSession
from pytest_lemans.session.grid import LARGEST_GRID, CellSpec, chosen_tasks
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.session.runner import Untried
from pytest_lemans.text import counted, listed, printable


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
    pytest_arguments: Sequence[str] = ()


def check_bench(check: Check, progress: Callable[[str], None]) -> Report:
    """Raises `ConfigError` if the bench does not load. What stops the trials is the report's `error`."""
    bench = _load(check)
    tasks = chosen_tasks(bench, check.names, check.tags)
    if 2 * check.repeat * len(tasks) > LARGEST_GRID:
        raise ConfigError(f"--repeat {check.repeat} is too many: a run holds at most {LARGEST_GRID:,} trials")
    found = static_findings(bench, tasks)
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
            for inquiry in _inquiries(task, check, Path(scratch, str(number)))
        ]
        cells = [cell for inquiry in inquiries for cell in inquiry.cells]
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


def _inquiries(task: Task, check: Check, scratch: Path) -> list[Inquiry]:
    inquiries = [
        oracle_inquiry(task, check.repeat),
        nop_inquiry(task, check.repeat),
        patch_inquiry(task, MUTANTS),
        patch_inquiry(task, ALTERNATIVES),
    ]
    if check.probe:
        scratch.mkdir()
        inquiries.append(counting(task.name, "probes", probe_experiments(worked_by("oracle", task), scratch)))
    return inquiries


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
