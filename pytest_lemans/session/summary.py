"""What a run says before and after its trials."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pytest

from pytest_lemans.errors import ConfigError, LemansError
from pytest_lemans.graders.grader import is_graded
from pytest_lemans.reports.layout import duration, fixed, text_table
from pytest_lemans.reports.rows import Row, what_differs
from pytest_lemans.reports.run_files import untried_lines
from pytest_lemans.reports.summary import Entrant, Forecast, entrant_labels, summary_lines
from pytest_lemans.reports.tables import trial_table
from pytest_lemans.results.model import REFERENCE_AGENTS
from pytest_lemans.results.store import Store, StoredTrial
from pytest_lemans.sandboxes.protocol import granted
from pytest_lemans.session.experiment import planning_lines
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Cell
from pytest_lemans.session.resume import Resumption
from pytest_lemans.session.run import Run
from pytest_lemans.session.runner import PASSING
from pytest_lemans.text import counted, listed, one_line, printable
from pytest_lemans.trial.agent import refusal_lines
from pytest_lemans.trial.environment import sandbox_spec

# The lines that the plugin adds to pytest's header and summary.

_MOST_ROWS = 30
_MOST_WARNINGS = 20
_MOST_NOTES = 6
_FAULTY_TASKS = {
    "BROKEN": "broken tasks, whose own solution scores 0",
    "UNEARNED": "broken tasks, which reward doing nothing",
}


def header(run: Run) -> list[str]:
    plan = run.plan
    grid = [*plan.cells.values(), *plan.elsewhere]
    tasks = {(cell.task.name, cell.task.variant): cell.task for cell in grid}.values()
    settings = [f"agent {listed(task.agent.name for task in tasks)}"]
    if models := {cell.model for cell in grid if cell.model}:
        settings.append(f"model {listed(models)}")
    if variants := {task.variant for task in tasks if task.variant}:
        settings.append(f"variant {listed(variants)}")
    settings.append(f"backend {listed(task.environment.backend for task in tasks)}")
    settings.append(f"isolation {listed(task.verifier.isolation for task in tasks)}")
    if limits := {task.agent.cost_limit for task in tasks if task.agent.name not in REFERENCE_AGENTS}:
        settings.append(f"cost limit {listed('off' if limit is None else f'${limit:g}' for limit in limits)}")
    size = f"{counted(len({task.name for task in tasks}), 'task')}, {counted(plan.options.attempts, 'attempt')}"
    if design := plan.design:
        sides = f"A is {one_line(design.a)}, B is {one_line(design.b)}"
        size = f"{counted(design.tasks, 'task')}; {sides}; at most {counted(plan.options.max_trials, 'trial')}"
    lines = [f"lemans: bench {printable(str(plan.bench.directory))} ({size})", f"lemans: {'; '.join(settings)}"]
    if shard := plan.shard:
        lines.append(
            f"lemans: shard {shard.number}/{shard.count}, with {len(plan.cells)} of {counted(len(grid), 'trial')}"
        )
    if design and plan.reused:
        lines.append(f"lemans: resuming, with {counted(len(plan.reused), 'trial')} already scored")
    elif plan.options.resume and not design:
        lines.append(f"lemans: resuming, with {len(plan.reused)} of {counted(len(plan.cells), 'trial')} already scored")
    if line := not_reused(run.resumption):
        lines.append(f"lemans: {line}")
    return lines


def not_reused(resumption: Resumption) -> str | None:
    if not resumption.others:
        return None
    trials = counted(len(resumption.others), "stored trial")
    return f"{trials} will not be reused. What differs: {what_differs(resumption.others)}"


def resource_lines(run: Run) -> list[str]:
    """Where tasks do not get what they ask for."""
    cells = run.plan.cells.values()
    kinds = {(cell.task.environment.backend, cell.task.environment.resources): cell for cell in cells}
    found: dict[str, dict[str, None]] = {}
    for (backend, resources), cell in kinds.items():
        # The checks before the first trial report what is wrong.
        with suppress(LemansError):
            request = run.runner.request(cell)
            for name, given in granted(request.backend, sandbox_spec(request, "header")).items():
                if given != (asked := getattr(resources, name)):
                    unit = "" if name == "cpus" else " MB"
                    shown = (
                        given if isinstance(given, str) else f"{given:g}{unit} granted, of {asked:g}{unit} asked for"
                    )
                    found.setdefault(backend, {})[f"{name} {shown}"] = None
    return [f"lemans: on {one_line(backend)}: {one_line('; '.join(notes), 300)}" for backend, notes in found.items()]


def warnings(run: Run) -> list[str]:
    unreadable = [f"{entry.path} is not a readable result: {entry.reason}" for entry in run.resumption.unreadable]
    found = [*run.plan.bench.warnings, *unreadable]
    lines = [f"lemans: warning: {one_line(warning, 500)}" for warning in found[:_MOST_WARNINGS]]
    if len(found) > _MOST_WARNINGS:
        lines.append(f"lemans: and {counted(len(found) - _MOST_WARNINGS, 'more warning')}")
    return lines


def report(outcome: RunOutcome) -> list[str]:
    lines = []
    if outcome.trials or outcome.superseded:
        lines += [
            *(_table(outcome) if outcome.trials and not outcome.finding else ()),
            *summary_lines(outcome.rows, outcome.unreadable, outcome.superseded, outcome.sides),
        ]
    return lines + notes(outcome)


def notes(outcome: RunOutcome) -> list[str]:
    lines = []
    for (agent, subject, note), trials in outcome.agent_notes.most_common(_MOST_NOTES):
        lines.append(one_line(f"{agent}, in {counted(trials, 'trial')}: {subject.replace('_', ' ')}: {note}", 300))
    lines += refusal_lines(outcome.refusals)
    for word, description in _FAULTY_TASKS.items():
        if tasks := [row.task for found, row in outcome.trials if found == word]:
            lines.append(f"{description}: {listed(tasks)}")
    lines += untried_lines(outcome.broken, outcome.unsupported) + outcome.flagged.lines()
    if outcome.missing:
        lines.append(f"{counted(outcome.missing, 'trial')} not run; --lemans-resume runs what is left")
    return lines


def _table(outcome: RunOutcome) -> list[str]:
    """A long run shows only the trials that need a look, the invalid ones first."""
    if len(outcome.trials) <= _MOST_ROWS:
        return [*trial_table(outcome.rows).splitlines(), ""]
    unpassed = sorted(
        (word != "INVALID", index) for index, (word, _) in enumerate(outcome.trials) if word not in PASSING
    )
    shown = [outcome.trials[index][1] for _, index in unpassed[:_MOST_ROWS]]
    if not shown:
        return []
    return [*trial_table(shown).splitlines(), f"({len(outcome.trials) - len(shown)} more trials are in report.csv)", ""]


# `--lemans-dry-run`: the plan and its likely cost. No sandbox is started and no model is called.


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
        untried = [(cell.task, reasons[cell.nodeid]) for cell in cells if cell.nodeid in reasons]
        broken = Counter((task.name, reason) for task, reason in untried if task.broken)
        skipped = Counter((task.name, reason) for task, reason in untried if not task.broken)
        others = [cell for cell in cells if cell.nodeid not in reasons]
        return (self._forecast(others) if others else ["no trial would run"]) + untried_lines(broken, skipped)

    def _forecast(self, cells: Sequence[Cell]) -> list[str]:
        rows = [Row.from_result(found.result) for found in self._store.scan() if isinstance(found, StoredTrial)]
        if self._plan.design:
            return planning_lines(self._plan, self._plan.design, rows)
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
        pace = f"{self.run.plan.at_once} at a time"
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
        total = max(math.fsum(seconds) / self.run.plan.at_once, *seconds)
        if total == math.inf:
            return "no time limit"
        return f"{fixed(total / 3600, 1)} hours" if total >= 7200 else duration(total)


def _total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else math.fsum(value or 0 for value in listed)


def _dollars(value: float | None) -> str:
    return "?" if value is None else "unlimited" if value == math.inf else f"${fixed(value, 2)}"
