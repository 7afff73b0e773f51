"""What a run came to."""

from collections import Counter
from dataclasses import dataclass, field

from pytest_lemans.reports.figures import counted
from pytest_lemans.reports.rows import Row
from pytest_lemans.session.budget import BudgetReport
from pytest_lemans.session.status import PASSING, Word


@dataclass
class RunOutcome:
    trials: list[tuple[Word, Row]] = field(default_factory=list)
    """One for each selected cell that has a result."""
    superseded: list[Row] = field(default_factory=list)
    skipped: int = 0
    """Cells that a marker or the budget kept from running."""
    unsupported: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many cells of each task cannot run here, for each reason. They are in no rate."""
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

    def gate(self, fail_under: float, max_invalid: float) -> tuple[bool, str]:
        """Whether the run passes `--lemans-fail-under`, and why."""
        invalid = sum(word == "INVALID" for word, _ in self.trials)
        passed = sum(word in PASSING for word, _ in self.trials)
        scored = len(self.trials) - invalid
        if self.budget_cut:
            return False, "the budget cut the grid"
        if not scored:
            return False, "no trial was scored"
        if self.missing:
            return False, f"no result for {counted(self.missing, 'trial')}"
        if invalid / len(self.trials) > max_invalid:
            return False, f"{invalid} of {len(self.trials)} trials invalid, above --lemans-max-invalid {max_invalid:g}"
        aside = f", with {self.unsupported.total()} more skipped as unsupported" if self.unsupported else ""
        return passed / scored >= fail_under, f"{passed} of {counted(scored, 'scored trial')} passed{aside}"
