"""What `grade` prints."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_lemans.bench.task import Task
from pytest_lemans.errors import GradingError, LemansError
from pytest_lemans.graders.checks import CHECKS, Checks
from pytest_lemans.graders.verdict import Grade
from pytest_lemans.session.option_table import unprefixed
from pytest_lemans.text import one_line, printable
from pytest_lemans.trial.outcomes import outcome_of
from pytest_lemans.trial.record import TrialRecord
from pytest_lemans.trial.stage import Stage

SOLVED, UNSOLVED, NO_GRADE = 0, 1, 2


class Report(NamedTuple):
    text: str
    status: int


def describe(
    task: Task, stage: Stage, record: TrialRecord, ending: Grade | BaseException, refused: list[str]
) -> Report:
    folder = record.directory.path
    notes = list(record.result.warnings or [])
    if refused:
        notes.append(f"the grader's network refused {one_line(', '.join(dict.fromkeys(refused)), 500)}")
    if task.verifier.isolation == "shared" and not task.verifier.keep_processes:
        notes.append("your processes were left running; a trial ends the agent's before it grades")
    verdict, status = _verdict(ending)
    summary = [*(f"note: {note}" for note in notes), f"step {stage.number}: {verdict}" if stage.multistep else verdict]
    sections = [_log(folder / stage.grading_name("verifier.log")), _checks(folder / stage.grading_name(CHECKS))]
    return Report(printable("\n\n".join(filter(None, [*sections, "\n".join(summary)]))) + "\n", status)


def _log(file: Path) -> str:
    return file.read_bytes().decode(errors="replace").strip("\n") if file.is_file() else ""


def _checks(file: Path) -> str:
    checks: dict[str, str] = {}
    with suppress(OSError, GradingError):
        parsed = Checks.parse(file.read_bytes())
        checks = parsed.checks | {name: "fail" for name in parsed.failures if name not in parsed.checks}
    rows = [(one_line(status, 20), one_line(name)) for name, status in checks.items()]
    width = max((len(status) for status, _ in rows), default=0)
    return "\n".join(f"{status:{width}}  {name}" for status, name in rows)


def _verdict(ending: Grade | BaseException) -> tuple[str, int]:
    if isinstance(ending, BaseException):
        detail = str(ending) if isinstance(ending, LemansError) else outcome_of(ending).detail
        return f"INVALID  no grade: {unprefixed(detail or '')}", NO_GRADE
    word = "SOLVED" if ending.reward >= 1 else "PARTIAL" if ending.reward else "UNSOLVED"
    lines = [f"{word}  reward {ending.reward:g}  credit {ending.credit:g}"]
    lines += [f"feature {one_line(name)}: {'pass' if ok else 'fail'}" for name, ok in ending.features.items()]
    return "\n".join(filter(None, [*lines, ending.detail])), SOLVED if ending.reward >= 1 else UNSOLVED
