"""What a Dockerfile's text tells of its image, for the backends that have no engine to ask."""

import posixpath
import re
from collections.abc import Iterator

from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import ConfigError, UnsupportedError

_STARTUP = ("ENTRYPOINT", "HEALTHCHECK")
_HEREDOC = re.compile(r"(?<!\S)<<-?[\"']?([A-Za-z_]\w*)")


def instructions(text: str) -> Iterator[str]:
    lines = (line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    for line in lines:
        instruction = line
        while instruction.endswith("\\"):
            instruction = f"{instruction[:-1]} {next(lines, '')}"
        yield instruction
        for end in _HEREDOC.findall(instruction):
            while next(lines, end) != end:
                pass


def stated_settings(image: Image | None) -> dict[str, str]:
    """The last stage's WORKDIR, USER, ENTRYPOINT and HEALTHCHECK, where neither a base image nor a variable decides."""
    if image is None or image.dockerfile is None:
        return {}
    try:
        text = image.dockerfile.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read {image.dockerfile}: {error.strerror}") from error
    stages: dict[str, dict[str, str]] = {}
    settings: dict[str, str] = {}
    for instruction in instructions(text):
        keyword, *words = instruction.split() or [""]
        keyword, value = keyword.upper(), " ".join(words).strip("\"'")
        if keyword == "FROM" and (names := [word.lower() for word in words if not word.startswith("--")]):
            settings = dict(stages.get(names[0], {}))
            if len(names) > 1:
                stages[names[-1]] = settings
        elif keyword == "WORKDIR":
            settings[keyword] = posixpath.normpath(posixpath.join(settings.get(keyword, ""), value))
        elif keyword in ("USER", *_STARTUP):
            settings[keyword] = value
    return {keyword: value for keyword, value in settings.items() if _is_definite(keyword, value)}


def refuse_startup(environment: EnvironmentSettings, backend: str) -> None:
    """For a backend that starts nothing of an image's own."""
    image = environment.image
    if not (environment.runs_entrypoint and image and image.dockerfile):
        return
    if needed := sorted(stated_settings(image).keys() & set(_STARTUP)):
        raise UnsupportedError(
            f"The {backend} backend does not run the {needed[0]} of {shown(image.dockerfile)}. "
            "Use --lemans-backend docker."
        )


def _is_definite(keyword: str, value: str) -> bool:
    if keyword in _STARTUP:
        return re.sub(r"[\s\"]", "", value).upper() not in ("[]", "NONE")
    return "$" not in value and (keyword == "USER" or value.startswith("/"))
