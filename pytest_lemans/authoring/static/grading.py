"""Finds what a task.toml leaves open during grading. A bench file opens these only by a key of its own."""

from collections.abc import Iterator

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.spelling import seal_advice, toml_of
from pytest_lemans.bench.task import Task


def grading_findings(task: Task) -> Iterator[Finding]:
    if not toml_of(task):
        return
    verifiers = [task.during(step).verifier for step in task.steps]
    if any(verifier.network.mode == "public" for verifier in verifiers):
        cause = "the grader keeps a public network, so a failed download can score 0, and the agent's code can call out"
        fix = 'put what the tests need into the image, and set `network_mode = "no-network"` under `[verifier]`'
        yield Finding(task.name, "open-grader-network", "warning", cause, fix)
    if any(verifier.keep_processes and verifier.isolation == "shared" for verifier in verifiers):
        cause = "the agent's processes stay up during grading, so one of them can read the tests or write the reward"
        fix = f"{seal_advice(task)} A task that grades a running service cannot."
        yield Finding(task.name, "kept-processes", "warning", cause, fix)
