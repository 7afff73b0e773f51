"""Finds images whose name may stand for another image tomorrow."""

import re
from collections.abc import Iterator

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.static.context import BuildContext, runs_image
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Task

# A full version, a date or a commit.
_ONE_RELEASE = re.compile(r"\d+\.\d+\.\d+|20\d\d-?[01]\d-?[0-3]\d|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-z0-9])")


def reference_findings(task: Task) -> Iterator[Finding]:
    image = task.environment.image
    if image and image.reference and runs_image(task):
        yield from _moving(task, "environment.image", image.reference)


def dockerfile_findings(task: Task, context: BuildContext | None) -> Iterator[Finding]:
    if context and runs_image(task):
        for line, reference in context.recipe.bases:
            yield from _moving(task, f"{shown(context.dockerfile)}:{line}", reference)


def _moving(task: Task, place: str, reference: str) -> Iterator[Finding]:
    tag = reference.rpartition("/")[2].partition(":")[2]
    if "@" in reference or "$" in reference or _ONE_RELEASE.search(tag):
        return
    cause = f"the tag of `{reference}` moves" if tag else f"`{reference}` has no tag, so it follows `latest`"
    yield Finding(
        task.name,
        "moving-image-tag",
        "warning",
        f"{place}: {cause}, and two runs may get different images",
        f"write `{reference}@sha256:…`, with the digest that `docker pull {reference}` prints",
    )
