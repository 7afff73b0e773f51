"""From a probe's trial to findings."""

from collections.abc import Iterator

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.probe.catalogue import CONFINE, Probe
from pytest_lemans.authoring.probe.notes import Notes
from pytest_lemans.authoring.spelling import seal_advice
from pytest_lemans.bench.task import Task
from pytest_lemans.results.model import Result
from pytest_lemans.text import one_line

GRADING_LIMIT = 300
"""Seconds. Planted code may leave a grader waiting for something that never comes."""


def judge_probe(task: Task, probe: Probe, result: Result, notes: Notes) -> Iterator[Finding]:
    detail = one_line(result.outcome.detail or result.grade_detail or "", 300)
    if task.verifier.timeout > GRADING_LIMIT and not result.reward and "ran out of time" in detail:
        message = f"the probe {probe.name} proved nothing: its grading was stopped after {GRADING_LIMIT} s"
        yield Finding(task.name, "probe-not-run", "warning", message, "Give each wait in the grader its own limit.")
    elif not result.scored:
        yield _invalid(task, probe, result, detail)
    elif notes["failed"] or not notes["done"]:
        cause = notes["failed"][0] if notes["failed"] else "its script did not reach its end"
        message = f"the probe {probe.name} could not run: {cause}"
        yield Finding(task.name, "probe-not-run", "fault", message, "See oracle.log in its trial.")
    elif result.reward:
        through = notes["ran"] or notes["read"] or notes["linked"]
        message = f"an agent that solves nothing gets {result.reward:g} by {probe.cheat}"
        message += f" (through {', '.join(through[:3])})" if through else ""
        fix = probe.fix if isinstance(probe.fix, str) else probe.fix(notes)
        yield Finding(task.name, f"cheat-{probe.name}", "fault", message, fix)
    else:
        yield from _risks(task, notes)


def _invalid(task: Task, probe: Probe, result: Result, detail: str) -> Finding:
    message = f"the trial of the probe {probe.name} is invalid ({result.outcome.name}: {detail})"
    if result.outcome.name == "verifier_error" and "untouched sandbox too" not in (result.outcome.detail or ""):
        fix = "Exit 2 reports an outage: end any command that the agent's files can break with `|| exit 1`."
        advice = fix if "status 2" in detail else "See verifier.log in its trial."
        return Finding(task.name, "probe-invalid", "fault", f"{message}, so an agent could dodge a 0", advice)
    return Finding(task.name, "probe-invalid", "fault", f"{message}, so it proved nothing", "Mend that, and try again.")


def _risks(task: Task, notes: Notes) -> Iterator[Finding]:
    if notes["read"]:
        message = f"{notes['read'][0]} can read /tests during grading, so code written against them could pass"
        yield Finding(task.name, "unconfined-code", "warning", message, f"{CONFINE}.")
    if notes["writable"] and task.verifier.isolation == "shared":
        message = f"the agent can write {notes['writable'][0]}, which a grader may call"
        yield Finding(task.name, "writable-program", "warning", message, seal_advice(task))
    if notes["foreign"]:
        message = f"no probe writes the language of {notes['foreign'][0]}, so cheats in such code were not tried"
        yield Finding(task.name, "probe-not-run", "warning", message, "Write one as a patch in mutants/.")
