"""Checks one parsed file against its model, and says what is wrong in the user's terms."""

import difflib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from pytest_lemans.bench.problems import UNKNOWN_KEY, Problems
from pytest_lemans.bench.schema import Section
from pytest_lemans.bench.values import describe, parse_name

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Validated(Generic[S]):
    """A file without its faulty keys, so that the rest of the bench can still be checked."""

    settings: S
    written: dict[Any, Any]
    rejected: frozenset[str]


def validate(model: type[S], written: dict[Any, Any], file: Path, problems: Problems) -> Validated[S]:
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
    for prefix, key, section in _unknown_keys(settings, written):
        problems.warn(file, prefix + key, f"{UNKNOWN_KEY}; {_advice(model, section, prefix, key)}")
    return Validated(settings, written, frozenset(rejected))


def suggest(word: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else f"use one of: {', '.join(known)}"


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
            return f"{found} is not a choice here; write " + str(error["ctx"]["expected"]).replace("'", "`")
        case "bool_type" | "bool_parsing":
            return f"{found} is not a switch; write `true` or `false`"
        case "model_type" | "dict_type":
            return f"expected a mapping, found {found}; write `key: value` lines below it"
        case _:
            return f"{found} does not fit here; {error['msg'].lower()}"


def _unknown_keys(section: Section, written: Any, prefix: str = "") -> Iterator[tuple[str, str, type[Section]]]:
    if not isinstance(written, dict):
        return
    known = type(section).model_fields
    for key, value in written.items():
        if key not in known:
            yield prefix, str(key), type(section)
        elif isinstance(setting := getattr(section, key), Section):
            yield from _unknown_keys(setting, value, f"{prefix}{key}.")
        elif isinstance(setting, dict) and any(isinstance(entry, Section) for entry in setting.values()):
            for name, entry in value.items():
                if entry is not None:
                    yield from _unknown_keys(setting[parse_name(name)], entry, f"{prefix}{key}.{name}.")


@functools.lru_cache(maxsize=1024)
def _advice(model: type[Section], section: type[Section], prefix: str, key: str) -> str:
    """A right key in the wrong section beats a loose likeness in this one."""
    siblings = list(section.model_fields)
    if not difflib.get_close_matches(key, siblings, n=1, cutoff=0.8):
        elsewhere = [path for path in _known_keys(model) if f".{path}".endswith(f".{key}")]
        if elsewhere:
            nearest = max(elsewhere, key=lambda path: (path.startswith(prefix), -len(path)))
            return f"did you mean `{nearest}`?"
    return suggest(key, siblings)


def _known_keys(model: type[Section]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, Section):
            yield from (f"{name}.{path}" for path in _known_keys(type(field.default)))
