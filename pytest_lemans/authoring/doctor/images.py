"""Chooses an image to try a backend with, where no task of the bench runs on it."""

from pytest_lemans.bench.digests import sha256
from pytest_lemans.bench.task import Bench, Image

PUBLIC_IMAGE = "debian:stable-slim"

_WITH_BASH = ("debian", "ubuntu", "lemans-", "python", "ruby", "node")
_MOST_TRIED = 4


def spare_images(backend: str, bench: Bench | None) -> list[Image | None]:
    """In the order to try them, since one that the engine happens to hold may have no bash."""
    if backend == "local":
        return [None]
    own = next((task.environment.image for task in (bench.tasks if bench else ()) if task.environment.image), None)
    # Building a bench's image on Daytona would cost more than the question is worth.
    if own and backend != "daytona":
        return [own]
    references = [*(_in_engine() if backend == "docker" else ()), PUBLIC_IMAGE]
    return [Image(sha256(reference.encode()), reference=reference) for reference in references]


def _in_engine() -> list[str]:
    """The likeliest to have bash come first, and of those the smallest."""
    from pytest_lemans.sandboxes.docker.engine import connect, engine_errors

    api = connect()
    with engine_errors("listing its images"):
        sizes = {tag: image["Size"] for image in api.images() for tag in (image.get("RepoTags") or ())[:1]}
    sizes.pop("<none>:<none>", None)

    def rank(tag: str) -> tuple[bool, int, str]:
        return not tag.startswith(_WITH_BASH) or "alpine" in tag, sizes[tag], tag

    return sorted(sizes, key=rank)[:_MOST_TRIED]
