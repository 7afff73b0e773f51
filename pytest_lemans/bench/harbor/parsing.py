"""The bytes of a `task.toml` to its checked tables, with what is wrong said in TOML's terms."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_lemans.bench.documents import DocumentError, decode
from pytest_lemans.bench.harbor.schema import EnvironmentTable, Table, TaskToml
from pytest_lemans.bench.problems import UNKNOWN_KEY, Problems
from pytest_lemans.bench.validation import suggest
from pytest_lemans.bench.values import describe

_EXPECTED = {
    "string": "text; write it in quotes",
    "float": "a number; write one such as 600",
    "finite": "a finite number; write one such as 600",
    "int": "a whole number; write one such as 2048",
    "bool": "a switch; write `true` or `false`",
    "tuple": "a list; write its entries in [ ], or each table under a [[double]] heading",
    "model": "a table; write its keys under a [heading]",
    "dict": "a table; write its keys under a [heading]",
}


def parse_task_toml(content: bytes, file: Path, problems: Problems) -> TaskToml | None:
    """None for a file with faults, which go to `problems`."""
    try:
        text = decode(content, partial(problems.warn, file, ""))
        written = tomllib.loads(text)
        toml = TaskToml.model_validate(written)
    except DocumentError as error:
        problems.error(file, "", str(error))
    except ValidationError as failure:
        for fault in failure.errors():
            problems.error(file, _label(written, fault), _message(fault))
    except ValueError as error:
        problems.error(file, "", f"not valid TOML: {error}; {_syntax_fix(text, error)}")
    except RecursionError:
        problems.error(file, "", "the TOML nests too deeply; flatten it")
    else:
        for key, message in _ignored(toml, written, ""):
            problems.warn(file, key, message)
        return toml
    return None


def _syntax_fix(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if line.startswith("```"):
        return "remove the lines of Markdown's code fence"
    if "\xa0" in line:
        return "replace the line's non-breaking spaces with plain ones"
    return "check the quotes and brackets, and that no key repeats"


def _label(written: Any, fault: Mapping[str, Any]) -> str:
    """Leaves out the keys that a short spelling, such as an artifact's bare path, does not have."""
    label = ""
    for step in fault["loc"]:
        if isinstance(written, list) and isinstance(step, int):
            label, written = f"{label}[{step}]", written[step]
        elif isinstance(written, dict):
            label, written = f"{label}.{step}", written.get(step)
    return label[1:]


def _message(fault: Mapping[str, Any]) -> str:
    kind = fault["type"]
    found = "a table" if isinstance(fault["input"], dict) else describe(fault["input"])
    if kind == "value_error" and fault["loc"] == ("metadata",):
        kind = "dict"
    match kind:
        case "value_error":
            return str(fault["ctx"]["error"])
        case "missing":
            return "the key is required; add it"
        case "literal_error":
            return f"{found} is not a choice here; write " + str(fault["ctx"]["expected"]).replace("'", '"')
        case "greater_than":
            return f"{found} leaves no time; write seconds above 0, or remove the key"
        case "greater_than_equal":
            return f"{found} is negative; write 0 or more, or remove the key"
        case "string_too_short":
            return "the text is empty; write some, or remove the key"
    expected = _EXPECTED.get(kind.partition("_")[0])
    return f"{found} is not {expected}" if expected else f"{found} does not fit here; {fault['msg'].lower()}"


def _ignored(table: Table, written: Any, prefix: str) -> Iterator[tuple[str, str]]:
    if not isinstance(written, dict):
        return
    for key, value in written.items():
        if key not in type(table).model_fields:
            yield prefix + key, f"{UNKNOWN_KEY}; {_advice(table, key)}"
        elif isinstance(setting := getattr(table, key), Table):
            yield from _ignored(setting, value, f"{prefix}{key}.")
        elif isinstance(setting, tuple):
            for index, entry in enumerate(setting):
                if isinstance(entry, Table):
                    yield from _ignored(entry, value[index], f"{prefix}{key}[{index}].")
        elif isinstance(table, EnvironmentTable) and key in ("memory", "storage") and setting is None:
            yield prefix + key, f"ignored, since it has no unit; write megabytes as `{key}_mb`"


def _advice(table: Table, key: str) -> str:
    """A key that slid under the heading above it is TOML's commonest slip."""
    siblings = list(type(table).model_fields)
    if not difflib.get_close_matches(key, siblings, n=1, cutoff=0.8):
        if key in TaskToml.model_fields and key not in ("environment", "agent", "verifier"):
            return "move it above the first [heading]"
        if key in EnvironmentTable.model_fields:
            return f"did you mean `environment.{key}`?"
    return suggest(key, siblings)
