"""An image's build context, read once however many tasks share it."""

import os
from functools import cached_property
from pathlib import Path

from pytest_lemans.authoring.static.contents import file_fingerprint, squeezed, text_of
from pytest_lemans.bench.task import Task
from pytest_lemans.sandboxes.dockerfile import Dockerfile, parse_dockerfile


def runs_image(task: Task) -> bool:
    return task.environment.image is not None and task.environment.backend != "local"


class BuildContext:
    def __init__(self, dockerfile: Path) -> None:
        self.dockerfile = dockerfile
        self.folder = dockerfile.parent

    @cached_property
    def recipe(self) -> Dockerfile:
        return parse_dockerfile(text_of(self.dockerfile))

    def copying_line(self, name: str) -> int | None:
        """The line of the Dockerfile that puts this file into the final image."""
        return next((copy.line for copy in self.recipe.copies if copy.takes(name)), None)

    def copy_of(self, fingerprint: str) -> str | None:
        """Of several, one that reaches the image."""
        return self._by_fingerprint.get(fingerprint)

    def name_of(self, file: Path) -> str | None:
        return self._by_real_path.get(os.path.realpath(file))

    @cached_property
    def copied_text(self) -> str:
        """All the text that the image gets from here, squeezed."""
        return "\n".join(squeezed(text_of(self.folder / name)) for name in self._names if self.copying_line(name))

    @cached_property
    def _names(self) -> list[str]:
        # The Docker SDK is slow to import, and most benches on `local` never come here.
        from pytest_lemans.sandboxes.docker.buildkit import context_names

        # A link is sent as a link, and brings no content.
        paths = {name: self.folder / name for name in sorted(context_names(self.dockerfile))}
        return [name for name, path in paths.items() if path.is_file() and not path.is_symlink()]

    @cached_property
    def _by_real_path(self) -> dict[str, str]:
        folder = os.path.realpath(self.folder)
        return {os.path.join(folder, name): name for name in self._names}

    @cached_property
    def _by_fingerprint(self) -> dict[str, str]:
        index: dict[str, str] = {}
        for name in sorted(self._names, key=lambda name: self.copying_line(name) is None):
            if fingerprint := file_fingerprint(self.folder / name):
                index.setdefault(fingerprint, name)
        return index


class BuildContexts:
    def __init__(self) -> None:
        self._known: dict[Path, BuildContext] = {}

    def of(self, task: Task) -> BuildContext | None:
        image = task.environment.image
        if image is None or image.dockerfile is None:
            return None
        return self._known.setdefault(image.dockerfile, BuildContext(image.dockerfile))
