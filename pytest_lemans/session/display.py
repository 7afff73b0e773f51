"""The lines that the plugin adds to pytest's header and summary."""

from pytest_lemans.reports.figures import counted
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_table
from pytest_lemans.reports.unsupported import unsupported_lines
from pytest_lemans.session.grid import listed
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.plan import Plan
from pytest_lemans.session.resume import Resumption
from pytest_lemans.session.status import PASSING
from pytest_lemans.text import one_line, printable

_MOST_ROWS = 30
_MOST_WARNINGS = 20
_MOST_NOTES = 6
_FAULTY_TASKS = {
    "BROKEN": "broken tasks, whose own solution scores 0",
    "UNEARNED": "broken tasks, which reward doing nothing",
}


def header(plan: Plan) -> list[str]:
    grid = [*plan.cells.values(), *plan.elsewhere]
    tasks = {(cell.task.name, cell.task.variant): cell.task for cell in grid}.values()
    settings = [f"agent {listed(task.agent.name for task in tasks)}"]
    if models := {cell.model for cell in grid if cell.model}:
        settings.append(f"model {listed(models)}")
    if plan.bench.variants:
        settings.append(f"variant {listed(plan.bench.variants)}")
    settings.append(f"backend {listed(task.environment.backend for task in tasks)}")
    settings.append(f"isolation {listed(task.verifier.isolation for task in tasks)}")
    size = f"{counted(len({task.name for task in tasks}), 'task')}, {counted(plan.options.attempts, 'attempt')}"
    lines = [f"lemans: bench {printable(str(plan.bench.directory))} ({size})", f"lemans: {'; '.join(settings)}"]
    if shard := plan.shard:
        lines.append(
            f"lemans: shard {shard.number}/{shard.count}, with {len(plan.cells)} of {counted(len(grid), 'trial')}"
        )
    if plan.options.resume:
        lines.append(f"lemans: resuming, with {len(plan.reused)} of {counted(len(plan.cells), 'trial')} already scored")
    return lines


def warnings(plan: Plan, resumption: Resumption) -> list[str]:
    unreadable = [f"{entry.path} is not a readable result: {entry.reason}" for entry in resumption.unreadable]
    found = [*plan.bench.warnings, *unreadable]
    lines = [f"lemans: warning: {one_line(warning, 500)}" for warning in found[:_MOST_WARNINGS]]
    if len(found) > _MOST_WARNINGS:
        lines.append(f"lemans: and {counted(len(found) - _MOST_WARNINGS, 'more warning')}")
    return lines


def report(outcome: RunOutcome) -> list[str]:
    lines = []
    if outcome.trials:
        lines += [*_table(outcome), *summary_lines(outcome.rows, outcome.unreadable, outcome.superseded)]
    return lines + notes(outcome)


def notes(outcome: RunOutcome) -> list[str]:
    lines = []
    for (agent, subject, note), trials in outcome.agent_notes.most_common(_MOST_NOTES):
        lines.append(one_line(f"{agent}, in {counted(trials, 'trial')}: {subject.replace('_', ' ')}: {note}", 300))
    for word, description in _FAULTY_TASKS.items():
        if tasks := [row.task for found, row in outcome.trials if found == word]:
            lines.append(f"{description}: {listed(tasks)}")
    lines += unsupported_lines(outcome.unsupported)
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
