"""What a check found, and how that reads in a terminal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from textwrap import indent
from typing import get_args

from pytest_lemans.authoring.check.inquiry import NOT_RUN, Answer, Column
from pytest_lemans.authoring.findings import UNSUPPORTED, Finding
from pytest_lemans.reports.layout import text_table
from pytest_lemans.text import counted, one_line, printable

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
