"""What a trial's page shows of its files: a bounded part of each, sorted into steps."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from markupsafe import Markup

from pytest_lemans.errors import GradingError
from pytest_lemans.graders.checks import CHECKS, Checks
from pytest_lemans.reports.artifacts import artifact_names, open_artifact, read_artifact
from pytest_lemans.reports.diff import FileDiff, file_diffs
from pytest_lemans.results.model import Result, StepResult
from pytest_lemans.viewer.chat import chat_html, chat_name
from pytest_lemans.viewer.files import SIGNATURE_BYTES, image_type, published_name
from pytest_lemans.viewer.rendering import Site

_PATCH_BYTES, _PATCH_LINES = 400_000, 4000
_LOG_BYTES = 100_000
_CHECKS_BYTES = 16 << 20
_CHAT_BYTES = 64 << 20
_MOST_STEPS = 100
_MOST_IMAGES = 40
_OF_A_STEP = re.compile(r"(?:agent|trajectory|agent\.history)\.([0-9]{1,4})(?:\.\w+)?")


@dataclass(frozen=True)
class Excerpt:
    name: str
    text: str
    cut: bool

    @property
    def diffs(self) -> list[FileDiff]:
        return file_diffs(self.text)


@dataclass(frozen=True)
class Step:
    number: int | None
    """None for a task of one step."""
    result: StepResult | None
    checks_name: str | None
    checks: Checks | None
    """None beside a `checks_name` means that the file is damaged."""
    patch: Excerpt | None
    log: Excerpt | None
    chat: Markup | None


class TrialFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.names = artifact_names(directory)

    def steps(self, result: Result, key: str, site: Site) -> list[Step]:
        ended = dict(enumerate(result.steps or (), 1))
        named = [*self.names, *(phase.name for phase in result.phases)]
        begun = [int(match[1]) for name in named if (match := _OF_A_STEP.fullmatch(name))]
        last = max([len(ended), *begun])
        if not last:
            return [self._step(None, None, key, site, last=True)]
        # The last ones, since the grade comes from the end.
        numbers = range(1, last + 1)[-_MOST_STEPS:]
        return [self._step(number, ended.get(number), key, site, last=number == last) for number in numbers]

    def patch(self, name: str) -> Excerpt | None:
        content = read_artifact(self._directory, name, _PATCH_BYTES + 1)
        if content is None:
            return None
        shown = b"\n".join(content[:_PATCH_BYTES].split(b"\n")[:_PATCH_LINES])
        return Excerpt(name, shown.decode("utf-8-sig", "replace"), len(shown) < len(content))

    def images(self) -> list[str]:
        named_so = [name for name in self.names if published_name(name) == name][:_MOST_IMAGES]
        return [name for name in named_so if image_type(read_artifact(self._directory, name, SIGNATURE_BYTES) or b"")]

    def _step(self, number: int | None, result: StepResult | None, key: str, site: Site, *, last: bool) -> Step:
        def graders(name: str) -> str:
            return name if last and _numbered(name, number) not in self.names else _numbered(name, number)

        checks = read_artifact(self._directory, graders(CHECKS), _CHECKS_BYTES)
        trajectory = read_artifact(self._directory, _numbered("trajectory.json", number), _CHAT_BYTES)
        journal = read_artifact(self._directory, _numbered("agent.history.jsonl", number), _CHAT_BYTES)
        chat = None
        if trajectory is not None or journal is not None:
            chat = chat_html(trajectory, journal, star_prefix=chat_name(key, number), site=site)
        return Step(
            number,
            result,
            None if checks is None else graders(CHECKS),
            None if checks is None else _parsed(checks),
            self.patch(_numbered("agent.patch", number)),
            self._log(graders("verifier.log")),
            chat,
        )

    def _log(self, name: str) -> Excerpt | None:
        """Its end, where a grader sums up."""
        file = open_artifact(self._directory, name)
        if file is None:
            return None
        with file:
            skipped = file.seek(max(file.seek(0, 2) - _LOG_BYTES, 0))
            text = file.read(_LOG_BYTES).decode("utf-8-sig", "replace")
        return Excerpt(name, re.sub(r"\x1b\[[0-9;]*m", "", text), skipped > 0)


def _numbered(name: str, number: int | None) -> str:
    path = PurePosixPath(name)
    return f"{path.stem}.{number}{path.suffix}" if number else name


def _parsed(content: bytes) -> Checks | None:
    try:
        return Checks.parse(content)
    except GradingError:
        return None
