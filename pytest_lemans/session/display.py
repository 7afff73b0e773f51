"""The lines that the plugin adds to pytest's header and summary."""

from contextlib import suppress

from pytest_lemans.errors import LemansError
from pytest_lemans.reports.summary import summary_lines
from pytest_lemans.reports.table import trial_table
from pytest_lemans.reports.untried import untried_lines
from pytest_lemans.reports.versions import what_differs
from pytest_lemans.results.reference import REFERENCE_AGENTS
from pytest_lemans.sandboxes.protocol import granted
from pytest_lemans.session.outcome import RunOutcome
from pytest_lemans.session.resume import Resumption
from pytest_lemans.session.run import Run
from pytest_lemans.session.status import PASSING
from pytest_lemans.text import counted, listed, one_line, printable
from pytest_lemans.trial.provision import sandbox_spec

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
    if plan.bench.variants:
        settings.append(f"variant {listed(plan.bench.variants)}")
    settings.append(f"backend {listed(task.environment.backend for task in tasks)}")
    settings.append(f"isolation {listed(task.verifier.isolation for task in tasks)}")
    if limits := {task.agent.cost_limit for task in tasks if task.agent.name not in REFERENCE_AGENTS}:
        settings.append(f"cost limit {listed('off' if limit is None else f'${limit:g}' for limit in limits)}")
    size = f"{counted(len({task.name for task in tasks}), 'task')}, {counted(plan.options.attempts, 'attempt')}"
    lines = [f"lemans: bench {printable(str(plan.bench.directory))} ({size})", f"lemans: {'; '.join(settings)}"]
    if shard := plan.shard:
        lines.append(
            f"lemans: shard {shard.number}/{shard.count}, with {len(plan.cells)} of {counted(len(grid), 'trial')}"
        )
    if plan.options.resume:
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
            *(_table(outcome) if outcome.trials else ()),
            *summary_lines(outcome.rows, outcome.unreadable, outcome.superseded),
        ]
    return lines + notes(outcome)


def notes(outcome: RunOutcome) -> list[str]:
    lines = []
    for (agent, subject, note), trials in outcome.agent_notes.most_common(_MOST_NOTES):
        lines.append(one_line(f"{agent}, in {counted(trials, 'trial')}: {subject.replace('_', ' ')}: {note}", 300))
    for word, description in _FAULTY_TASKS.items():
        if tasks := [row.task for found, row in outcome.trials if found == word]:
            lines.append(f"{description}: {listed(tasks)}")
    lines += untried_lines(outcome.broken, outcome.unsupported)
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
