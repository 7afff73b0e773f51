"""Checks one parsed file against its model, and says what is wrong in the user's terms."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from pytest_lemans.bench.documents import Document, KeyPath
from pytest_lemans.bench.locate import INSTRUCTION
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.schema import BenchFile, Frontmatter, Section
from pytest_lemans.bench.unknown_keys import UnknownKey
from pytest_lemans.bench.values import describe, parse_name

S = TypeVar("S", bound=Section)

_OPEN_BY_DEFAULT = ("cost_limit", "network", "isolation")


@dataclass(frozen=True)
class Validated(Generic[S]):
    """A file without its faulty keys, so that the rest of the bench can still be checked."""

    settings: S
    written: dict[Any, Any]
    rejected: frozenset[str]


def validate(model: type[S], document: Document, file: Path, problems: Problems) -> Validated[S]:
    written = document.values
    rejected: set[str] = set()
    while True:
        try:
            settings = model.model_validate(written, context=file.parent)
            break
        except ValidationError as failure:
            faults = [(_locate(written, error["loc"]), _message(error)) for error in failure.errors()]
        for (keys, label), message in faults:
            problems.error(file, label, message)
            rejected.add(label)
            written = _without(written, keys)
    _check_keys(settings, written, document, file, problems)
    return Validated(settings, written, frozenset(rejected))


def _locate(written: Any, location: Sequence[int | str]) -> tuple[list[Any], str]:
    """The mapping keys that lead to a fault, and its label. Steps that only the model has are left out."""
    keys, label = [], ""
    for step in location:
        if isinstance(written, dict):
            matches = [key for key in written if key == step or repr(key) == step]
            if not matches:
                break
            keys.append(matches[0])
            label += f".{step}"
            written = written[matches[0]]
        elif isinstance(written, list) and isinstance(step, int):
            return keys, f"{label[1:]}[{step}]"
    return keys, label[1:]


def _without(written: Any, keys: Sequence[Any]) -> Any:
    """Copies what it changes, since YAML aliases share their mappings."""
    if not keys:
        return {}
    first, *rest = keys
    if first not in written:
        return written
    if rest:
        return {**written, first: _without(written[first], rest)}
    return {key: value for key, value in written.items() if key is not first}


def _message(error: Mapping[str, Any]) -> str:
    found = describe(error["input"])
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            cause = "the value is missing" if error["input"] is None else f"{found} is not a choice here"
            return f"{cause}; write " + str(error["ctx"]["expected"]).replace("'", "`")
        case "bool_type" | "bool_parsing":
            return f"{found} is not a switch; write `true` or `false`"
        case "model_type" | "dict_type":
            return f"expected a mapping, found {found}; write `key: value` lines below it"
        case _:
            return f"{found} does not fit here; {error['msg'].lower()}"


def _sections(section: Section, written: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Section, dict[Any, Any]]]:
    """Each with the mapping that it was read from."""
    if not isinstance(written, dict):
        return
    yield path, section, written
    for key, value in written.items():
        setting = getattr(section, key) if key in type(section).model_fields else None
        if isinstance(setting, Section):
            yield from _sections(setting, value, (*path, key))
        elif isinstance(setting, dict) and any(isinstance(entry, Section) for entry in setting.values()):
            for name, entry in value.items():
                if entry is not None:
                    yield from _sections(setting[parse_name(name)], entry, (*path, key, str(name)))


def _check_keys(settings: Section, written: dict[Any, Any], document: Document, file: Path, problems: Problems) -> None:
    for path, section, mapping in _sections(settings, written):
        known, prefix = list(type(section).model_fields), "".join(f"{key}." for key in path)
        for key, value in mapping.items():
            place = (*path, str(key))
            if key in known:
                if key in _OPEN_BY_DEFAULT and place in document.blank:
                    problems.error(file, prefix + key, "the value is missing; write one, or `~` for the default")
                continue
            unknown = UnknownKey(prefix, str(key), value, known, _places(type(settings)), section.guarded)
            if not path and (key in document.anchored or str(key).startswith("x-")):
                unknown.warn(file, problems)
            elif value is None and ":" not in str(key) and (place in document.bare or not isinstance(key, str)):
                message = "a comma ends a value inside { }; put a list in [ ], and write a number without commas"
                problems.error(file, prefix + str(key), message)
            else:
                unknown.report(file, problems)


@functools.cache
def _places(model: type[Section]) -> dict[str, str]:
    """Where each setting belongs, as told to someone who is writing a file of `model`."""
    places = {path: f"did you mean `{path}`?" for path in _known_keys(model)}
    others: dict[type[Section], str] = {
        Frontmatter: f"the frontmatter of {INSTRUCTION}",
        BenchFile: "a bench.yml beside this file",
    }
    for other, home in others.items():
        taken = {path.rpartition(".")[2] for path in places}
        paths = (path for path in _known_keys(other) if path.rpartition(".")[2] not in taken)
        places |= {path: f"write it as `{path}` in {home}" for path in paths}
    return places


def _known_keys(model: type[Section]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, Section):
            yield from (f"{name}.{path}" for path in _known_keys(type(field.default)))
