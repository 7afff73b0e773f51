"""`--lemans-dry-run`: the plan and its likely cost. No sandbox is started and no model is called."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pytest

from pytest_lemans.errors import ConfigError
from pytest_lemans.graders.grader import is_graded
from pytest_lemans.reports.figures import duration, fixed
from pytest_lemans.reports.forecast import Forecast
from pytest_lemans.reports.layout import text_table
from pytest_lemans.reports.rows import Row
from pytest_lemans.reports.tally import Entrant, entrant_labels
from pytest_lemans.reports.untried import untried_lines
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.session.display import header, warnings
from pytest_lemans.session.grid import Cell
from pytest_lemans.session.run import Run
from pytest_lemans.text import counted, printable


@dataclass(frozen=True)
class _Trial:
    """One that would run. None is unknown."""

    likely_cost: float | None
    likely_seconds: float | None
    worst_cost: float
    worst_seconds: float


class DryRun:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        self.run = run
        self._plan = run.plan
        self._store = Store(run.plan.options.runs_directory)
        run.open(for_real=False)
        self.lines: list[str] = []
        self._workers = len(getattr(config.option, "tx", ())) or 1
        # xdist is configured after this, and then starts no worker.
        config.option.dist, config.option.tx = "no", []

    def pytest_report_header(self) -> list[str]:
        return header(self.run) + warnings(self.run)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        cells = [self._plan.cells[item.nodeid] for item in session.items if item.nodeid in self._plan.cells]
        try:
            self.lines = self._describe(cells) if cells else []
        except ConfigError as error:
            raise pytest.UsageError(printable(str(error))) from None
        return True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.write_sep("=", "lemans dry run")
        for line in self.lines:
            terminalreporter.write_line(line)

    def _describe(self, cells: Sequence[Cell]) -> list[str]:
        to_run = [cell for cell in cells if cell.nodeid not in self._plan.reused]
        # The run may be meant for another machine, so what this one lacks is no fault.
        reasons = self.run.runner.unsupported(to_run, lenient=True)
        skipped = Counter((cell.task.name, reasons[cell.nodeid]) for cell in cells if cell.nodeid in reasons)
        others = [cell for cell in cells if cell.nodeid not in reasons]
        return (self._forecast(others) if others else ["no trial would run"]) + untried_lines({}, skipped)

    def _forecast(self, cells: Sequence[Cell]) -> list[str]:
        rows = [Row.from_result(found.result) for found in self._store.scan() if isinstance(found, StoredTrial)]
        costs, times = Forecast(rows, lambda row: row.cost_usd), Forecast(rows, lambda row: row.duration)
        groups: dict[tuple[str, Entrant], list[_Trial | None]] = {}
        for cell in cells:
            entrant = Entrant(cell.task.agent.name, cell.model, cell.task.variant)
            trial = None if cell.nodeid in self._plan.reused else self._trial(cell, entrant, costs, times)
            groups.setdefault((cell.task.name, entrant), []).append(trial)

        entrants = list({entrant: None for _, entrant in groups})
        labels = dict(zip(entrants, entrant_labels(entrants), strict=True))
        table = [["task", "by", "run", "reuse", "likely cost", "likely time", "worst cost"]]
        for (task, entrant), group in groups.items():
            run = list(filter(None, group))
            cost, seconds = _total(t.likely_cost for t in run), _total(t.likely_seconds for t in run)
            figures = [_dollars(cost), duration(seconds) if seconds is not None else "?"]
            worst = _dollars(math.fsum(trial.worst_cost for trial in run))
            table.append([task, labels[entrant], str(len(run)), str(len(group) - len(run)), *figures, worst])
        to_run = [trial for group in groups.values() for trial in group if trial]
        counts = f"{counted(len(to_run), 'trial')} would run, and {len(cells) - len(to_run)} would be reused"
        return [*text_table(table).splitlines(), "", counts, *(self._totals(to_run) if to_run else ())]

    def _trial(self, cell: Cell, entrant: Entrant, costs: Forecast, times: Forecast) -> _Trial:
        task, tries = cell.task, 1 + self._plan.options.retries
        limit = math.inf if task.agent.cost_limit is None else task.agent.cost_limit
        steps = [(task.during(step), step) for step in task.steps]
        seconds = sum(
            (own.agent.timeout or math.inf) + own.verifier.timeout * is_graded(task, step) for own, step in steps
        )
        return _Trial(
            likely_cost=costs.of(entrant, task.name) if cell.is_paid else 0,
            likely_seconds=times.of(entrant, task.name),
            worst_cost=tries * limit if cell.is_paid else 0,
            worst_seconds=tries * (task.environment.build_timeout + seconds),
        )

    def _totals(self, trials: Sequence[_Trial]) -> list[str]:
        pace = f"{self._workers} at a time"
        lines = []
        known = [(t.likely_cost, t.likely_seconds) for t in trials if None not in (t.likely_cost, t.likely_seconds)]
        if known:
            cost, time = _total(cost for cost, _ in known), self._wall([seconds or 0 for _, seconds in known])
            lines.append(f"likely: {_dollars(cost)} and {time}, {pace}")
        if unknown := len(trials) - len(known):
            lines.append(
                f"no estimate for {counted(unknown, 'trial')}: no scored trial of that agent and model is stored"
            )
        worst = math.fsum(trial.worst_cost for trial in trials)
        advice = " (set agent.cost_limit)" if worst == math.inf else ""
        lines.append(
            f"worst case: {_dollars(worst)}{advice} and {self._wall([t.worst_seconds for t in trials])}, {pace}"
        )
        return lines

    def _wall(self, seconds: Sequence[float]) -> str:
        total = max(math.fsum(seconds) / self._workers, *seconds)
        if total == math.inf:
            return "no time limit"
        return f"{fixed(total / 3600, 1)} hours" if total >= 7200 else duration(total)


def _total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else math.fsum(value or 0 for value in listed)


def _dollars(value: float | None) -> str:
    return "?" if value is None else "unlimited" if value == math.inf else f"${fixed(value, 2)}"
