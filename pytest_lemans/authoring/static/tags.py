"""Finds images whose name may stand for another image tomorrow."""

import re
from collections.abc import Iterator

from pytest_lemans.authoring.findings import Finding
from pytest_lemans.authoring.spelling import toml_of
from pytest_lemans.authoring.static.context import BuildContext, runs_image
from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import Task

# A full version, a date or a commit.
_ONE_RELEASE = re.compile(r"\d+\.\d+\.\d+|20\d\d-?[01]\d-?[0-3]\d|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-z0-9])")


def reference_findings(task: Task) -> Iterator[Finding]:
    image = task.environment.image
    if image and image.reference and runs_image(task):
        yield from _moving(task, "environment.docker_image" if toml_of(task) else "environment.image", image.reference)


def dockerfile_findings(task: Task, context: BuildContext | None) -> Iterator[Finding]:
    if context and runs_image(task):
        for line, reference in context.recipe.bases:
            yield from _moving(task, f"{shown(context.dockerfile)}:{line}", reference)


def grader_image_findings(task: Task) -> Iterator[Finding]:
    """Such an image is meant to hold the tests, so its tag is all that is checked."""
    environments = filter(None, (task.during(step).verifier.environment for step in task.steps))
    for image in dict.fromkeys(environment.image for environment in environments):
        if image is None or image == task.environment.image or not runs_image(task):
            continue
        if image.dockerfile:
            yield from dockerfile_findings(task, BuildContext(image.dockerfile))
        elif image.reference:
            yield from _moving(task, "verifier.environment.docker_image", image.reference)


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
