"""What a run came to."""

from collections import Counter
from dataclasses import dataclass, field

from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.run_files import RunFiles
from pytest_lemans.session.budget import BudgetReport
from pytest_lemans.session.status import PASSING, Word
from pytest_lemans.text import counted, listed


@dataclass
class RunOutcome:
    trials: list[tuple[Word, Row]] = field(default_factory=list)
    """One for each selected cell that has a result."""
    superseded: list[Row] = field(default_factory=list)
    skipped: int = 0
    """Cells that a marker or the budget kept from running."""
    unsupported: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many cells of each task cannot run here, for each reason. They are in no rate."""
    broken: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Likewise for the tasks that failed their proof."""
    missing: int = 0
    """Cells that should have a result and have none."""
    unreadable: int = 0
    agent_notes: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """How many trials have each agent, subject and note."""
    budget: BudgetReport | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for _, row in self.trials]

    @property
    def budget_cut(self) -> str | None:
        """How the budget cut the grid, if it did."""
        return self.budget.line if self.budget and self.budget.cut_the_grid else None

    @property
    def invalid(self) -> int:
        return sum(word == "INVALID" for word, _ in self.trials)

    def gap(self) -> str | None:
        """Why the trials are not those of the whole grid, if they are not."""
        if self.budget_cut:
            return "the budget cut the grid"
        for tasks, fault in ((self.broken, "broken"), (self.unsupported, "skipped as unsupported")):
            if names := {task for task, _ in tasks}:
                return f"{counted(len(names), 'task')} {fault}: {listed(names)}"
        if self.missing:
            return f"no result for {counted(self.missing, 'trial')}"
        return f"{counted(self.skipped, 'trial')} skipped" if self.skipped else None

    def gate(self, fail_under: float, max_invalid: float) -> tuple[bool, str]:
        """Whether the run passes `--lemans-fail-under`, and why."""
        invalid = self.invalid
        passed = sum(word in PASSING for word, _ in self.trials)
        scored = len(self.trials) - invalid
        if gap := self.gap():
            return False, gap
        if not scored:
            return False, "no trial was scored"
        if invalid / len(self.trials) > max_invalid:
            return False, f"{invalid} of {len(self.trials)} trials invalid, above --lemans-max-invalid {max_invalid:g}"
        return passed / scored >= fail_under, f"{passed} of {counted(scored, 'scored trial')} passed"

    def files(self, run_id: str, **facts: object) -> RunFiles:
        return RunFiles(
            run_id=run_id,
            rows=self.rows,
            superseded=self.superseded,
            skipped=self.skipped + self.missing,
            unsupported=self.unsupported,
            broken=self.broken,
            budget_cut=self.budget_cut,
            facts=facts,
        )
