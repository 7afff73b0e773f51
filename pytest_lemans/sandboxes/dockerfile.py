"""What a Dockerfile's text tells of its image, for those who have no engine to ask."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from pytest_lemans.bench.problems import shown
from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import ConfigError, UnsupportedError

_STARTUP = ("ENTRYPOINT", "HEALTHCHECK")
_HEREDOC = re.compile(r"(?<!\S)<<-?[\"']?([A-Za-z_]\w*)")


class Instruction(NamedTuple):
    line: int
    """Its first."""
    verb: str
    """In capitals."""
    arguments: str


def instructions(text: str) -> Iterator[Instruction]:
    """With continued lines joined, and without comments and the bodies of here-documents."""
    numbered = enumerate((line.strip() for line in text.split("\n")), 1)
    for first, opening in numbered:
        if not _says_something(opening):
            continue
        joined = opening
        while joined.endswith("\\"):
            following = next((line for _, line in numbered if _says_something(line)), "")
            joined = f"{joined[:-1]} {following}"
        verb, *rest = joined.split(None, 1) or [""]
        yield Instruction(first, verb.upper(), "".join(rest).strip())
        for ending in _HEREDOC.findall(joined):
            next((line for _, line in numbered if line == ending), None)


def words_of(arguments: str) -> list[str]:
    """Of a COPY or an ADD, which may be written as a JSON list."""
    try:
        return [str(word) for word in json.loads(arguments)] if arguments.startswith("[") else shlex.split(arguments)
    except ValueError:
        return arguments.split()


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
    for _, keyword, arguments in instructions(text):
        words = arguments.split()
        value = " ".join(words).strip("\"'")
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


def _says_something(line: str) -> bool:
    return bool(line) and not line.startswith("#")


def _is_definite(keyword: str, value: str) -> bool:
    if keyword in _STARTUP:
        return re.sub(r"[\s\"]", "", value).upper() not in ("[]", "NONE")
    return "$" not in value and (keyword == "USER" or value.startswith("/"))
