"""The bytes of a `task.toml` to its checked tables, with what is wrong said in TOML's terms."""

import re
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_lemans.bench.documents import DocumentError, decode
from pytest_lemans.bench.harbor.schema import (
    AgentTable,
    EnvironmentTable,
    HealthcheckTable,
    StepTable,
    Table,
    TaskToml,
    VerifierTable,
)
from pytest_lemans.bench.problems import Problems
from pytest_lemans.bench.unknown_keys import UnknownKey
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
_NETWORK_KEYS = ("allow_internet", "network_mode")
_TABLES: dict[str, type[Table]] = {
    "agent": AgentTable,
    "verifier": VerifierTable,
    "environment": EnvironmentTable,
    "environment.healthcheck": HealthcheckTable,
    "steps": StepTable,
}
_PLACES = {
    **{
        f"{name}.{key}": f"did you mean `{name}.{key}`?"
        for name, table in _TABLES.items()
        for key in table.model_fields
    },
    **dict.fromkeys(TaskToml.model_fields, "move it above the first [heading]"),
    **{name: f"write it as a table of its own, under [{name}]" for name in ("agent", "verifier", "environment")},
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
        _check_keys(toml, written, "", file, problems)
        _check_free_tables(toml, file, problems)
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


def _check_keys(table: Table, written: Any, prefix: str, file: Path, problems: Problems) -> None:
    if not isinstance(written, dict):
        return
    known = list(type(table).model_fields)
    for key, value in written.items():
        if key not in known:
            UnknownKey(prefix, key, value, known, _PLACES).report(file, problems)
        elif isinstance(setting := getattr(table, key), Table):
            _check_keys(setting, value, f"{prefix}{key}.", file, problems)
        elif isinstance(setting, tuple):
            for index, entry in enumerate(setting):
                if isinstance(entry, Table):
                    _check_keys(entry, value[index], f"{prefix}{key}[{index}].", file, problems)
        elif key in ("memory", "storage") and setting is None:
            problems.error(file, prefix + key, f"the size has no unit; write megabytes as `{key}_mb`")


def _check_free_tables(toml: TaskToml, file: Path, problems: Problems) -> None:
    """A key that slid under the heading above it is TOML's commonest slip, and these tables take any key."""
    if not toml.environment.model_fields_set.isdisjoint(_NETWORK_KEYS):
        return
    tables = {
        "metadata": toml.metadata,
        **{f"{name}.env": getattr(toml, name).env for name in ("environment", "verifier", "solution")},
    }
    for name, table in tables.items():
        for key in (key for key in _NETWORK_KEYS if key in table):
            problems.error(file, f"{name}.{key}", "it has no effect here; move it under [environment]")
