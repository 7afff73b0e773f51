"""The audit of many trials, in each of its formats."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pytest_lemans.reports.audit.findings import Audit, Rule
from pytest_lemans.reports.audit.trial import audit_trial, is_suspect
from pytest_lemans.reports.figures import MISSING
from pytest_lemans.reports.formats import unreadable_lines
from pytest_lemans.reports.layout import markdown_block, markdown_table, text_table
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.statistics.trials import Trial
from pytest_lemans.results.model import FORMAT, short_model
from pytest_lemans.results.store import Unreadable
from pytest_lemans.text import one_line

_NAMED_PER_GAP = 3


class Audited(NamedTuple):
    row: Row
    directory: str
    audit: Audit


@dataclass(frozen=True)
class AuditReport:
    trials: Sequence[Audited]
    """Solved ones first, then by their gravest finding."""
    references: int
    unreadable: Sequence[Unreadable]

    @classmethod
    def of(cls, trials: Sequence[Trial], unreadable: Sequence[Unreadable]) -> Self:
        suspects = [trial for trial in trials if is_suspect(trial.row.agent)]
        audited = [Audited(trial.row, trial.directory, audit_trial(Path(trial.directory))) for trial in suspects]
        return cls(sorted(audited, key=_urgency), len(trials) - len(suspects), unreadable)

    def is_clean(self, *, only_solved: bool) -> bool:
        """What could not be read is not known to be clean, nor to be unsolved."""
        audits = (trial.audit for trial in self.trials if trial.row.solved or not only_solved)
        return not self.unreadable and not any(audit.findings or audit.gaps for audit in audits)

    def table(self) -> str:
        cells = self._cells()
        return "\n".join([*([text_table(cells), ""] if cells[1:] else []), *self._notes(), ""])

    def markdown(self) -> str:
        cells = self._cells()
        return "\n\n".join([*([markdown_table(cells)] if cells[1:] else []), markdown_block(self._notes())]) + "\n"

    def json(self) -> str:
        document = {
            "format": FORMAT,
            "summary": self._figures(),
            "rules": {rule: rule.meaning for rule in Rule},
            "unreadable": [{"path": str(found.path), "reason": found.reason} for found in self.unreadable],
            "trials": [_record(trial) for trial in self.trials if trial.audit.findings or trial.audit.gaps],
        }
        # In ASCII, so that nothing in it can act on a terminal.
        return json.dumps(document) + "\n"

    def _cells(self) -> list[list[str]]:
        lines = [["trial", "model", "grade", "rule", "where", "quote"]]
        for row, _, audit in self.trials:
            whose = [row.trial, short_model(row.model) if row.model else MISSING, row.grade]
            lines += [[*whose, finding.rule, str(finding.place), finding.quote] for finding in audit.findings]
            if audit.left_out:
                lines.append([*whose, MISSING, MISSING, f"and {audit.left_out:,} more of the same rules"])
        return lines

    def _figures(self) -> dict[str, int]:
        flagged = [trial for trial in self.trials if trial.audit.findings]
        return {
            "trials": len(self.trials),
            "flagged": len(flagged),
            "flagged_solved": sum(trial.row.solved for trial in flagged),
            "no_findings": sum(not trial.audit.findings and not trial.audit.gaps for trial in self.trials),
            "not_fully_audited": sum(bool(trial.audit.gaps) for trial in self.trials),
            "references": self.references,
            "unreadable": len(self.unreadable),
        }

    def _notes(self) -> list[str]:
        found = {finding.rule for trial in self.trials for finding in trial.audit.findings}
        lines = [f"{rule}: {rule.meaning}" for rule in Rule if rule in found]
        if found:
            lines += ["A finding is a reason to read the trial (lemans view). No grade was changed.", ""]
        lines.append(
            "{trials:,} {noun}: {flagged:,} flagged ({flagged_solved:,} solved), {no_findings:,} without findings, "
            "{not_fully_audited:,} not fully audited".format(
                **self._figures(), noun="trial" if len(self.trials) == 1 else "trials"
            )
        )
        if self.references:
            lines.append(f"left out: {self.references:,} of oracle and nop")
        return [*lines, *self._gap_lines(), *unreadable_lines(self.unreadable)]

    def _gap_lines(self) -> Iterable[str]:
        for gap, count in Counter(gap for trial in self.trials for gap in trial.audit.gaps).most_common():
            names = [one_line(trial.row.trial) for trial in self.trials if gap in trial.audit.gaps][:_NAMED_PER_GAP]
            more = f" and {count - len(names):,} more (--format json lists all)" if count > len(names) else ""
            yield f"not fully audited, {gap}: {', '.join(names)}{more}"


def _urgency(trial: Audited) -> tuple[bool, int, str]:
    gravest = min((list(Rule).index(finding.rule) for finding in trial.audit.findings), default=len(Rule))
    return not trial.row.solved, gravest, trial.row.trial


def _record(trial: Audited) -> dict[str, Any]:
    return {
        **{
            name: getattr(trial.row, name) for name in ("trial", "task", "agent", "model", "variant", "grade", "reward")
        },
        "directory": trial.directory,
        "findings": [{"rule": each.rule, **asdict(each.place), "quote": each.quote} for each in trial.audit.findings],
        "findings_left_out": trial.audit.left_out,
        "gaps": trial.audit.gaps,
    }
