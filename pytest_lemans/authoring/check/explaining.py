"""Says why a trial came out as it did."""

from dataclasses import replace

from pytest_lemans.authoring.check.refusals import refusal_of
from pytest_lemans.authoring.findings import Finding
from pytest_lemans.bench.task import Task
from pytest_lemans.results.store import StoredTrial
from pytest_lemans.trial.evidence import grading_lines, quoted

INVALID = "invalid-trial"


def invalid(task: Task, trial: StoredTrial, subject: str) -> Finding:
    outcome = trial.result.outcome
    lines = [f"{subject} got no grade ({outcome.name})", *quoted(outcome.detail or "")]
    fix = "Mend the cause above. In a run, such a trial is INVALID."
    return failure(task, trial, Finding(task.name, INVALID, "fault", "\n".join(lines), fix))


def failure(task: Task, trial: StoredTrial, finding: Finding) -> Finding:
    """`finding`, about work that should have passed, with what the grader said. A refused host is named first."""
    lines = [finding.message]
    if refusal := refusal_of(task, trial):
        lines.append(refusal.cause)
        finding = replace(finding, rule="sealed-network", fix=refusal.fix)
    return located(replace(finding, message="\n".join([*lines, *grading_lines(trial)])), trial)


def located(finding: Finding, *trials: StoredTrial) -> Finding:
    places = [f"trial: {trial.directory.path}" for trial in trials]
    return replace(finding, message="\n".join([finding.message, *places]))
