"""The kinds of value that a `task.toml` holds. Each parser's ValueError gives the cause and the fix."""

import re
import unicodedata
from decimal import Decimal
from pathlib import PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from pytest_lemans.bench.hosts import parse_host_entry
from pytest_lemans.bench.task import HostVariable
from pytest_lemans.bench.values import describe

_NAME_HALF = r"[a-zA-Z0-9][a-zA-Z0-9._-]*"
_OLD_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+) *([GMK])(?:I?B|I)?")
_MEGABYTES = {"G": Decimal(1024), "M": Decimal(1), "K": Decimal(1) / 1024}
_TEMPLATE = re.compile(r"\$\{(?P<name>[^:}]+)(?::-(?P<default>.*))?\}")
_LONGEST_FILE_NAME = 255


def parse_old_size(value: object) -> int | None:
    """Whole megabytes, rounded down. Only text counts, since a bare number has no unit."""
    if not isinstance(value, str):
        return None
    if match := _OLD_SIZE.fullmatch(value.strip().upper()):
        return int(Decimal(match[1]) * _MEGABYTES[match[2]])
    raise ValueError(f'{describe(value)} is not a size; write one such as "512M" or "2G"')


def parse_variable(value: str) -> str | HostVariable:
    match = _TEMPLATE.fullmatch(value)
    return HostVariable(match["name"], match["default"]) if match else value


def step_key(name: str) -> str:
    """Equal for two names that some file system takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def _task_name(name: str) -> str:
    if not re.fullmatch(f"{_NAME_HALF}/{_NAME_HALF}", name) or ".." in name:
        raise ValueError(f'{describe(name)} is not a task name; write "org/name" in letters, digits, `.`, `_` and `-`')
    return name


def _step_name(name: str) -> str:
    unportable = re.search(r'[\x00-\x1f\x7f<>:"/\\|?*]|[. ]\Z', name)
    if not name or unportable or len(name.encode()) > _LONGEST_FILE_NAME:
        raise ValueError(f"{describe(name)} cannot name a folder under steps/; use letters, digits, `_` and `-`")
    return name


def _user(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{describe(value)} is not a user; write a name in quotes, or a number")
    return _without_nul(str(value))


def _host(entry: str) -> str:
    host = entry.strip().lower().removesuffix(".")
    if host == "*":
        raise ValueError('"*" is not a host; to allow every host, write `network_mode = "public"`')
    parse_host_entry(host)
    return host


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("the text holds a NUL character; remove it")
    return text


def _variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError(f"{describe(name)} cannot name a variable; use letters, digits and `_`")
    return name


def _source(path: str) -> str:
    if not path.strip() or ".." in path.split("/"):
        raise ValueError(f"{describe(path)} is not an artifact's path; write a path without `..`")
    return _without_nul(path)


def _destination(path: str) -> str | None:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path and (PureWindowsPath(path).root or "\\" in path or ".." in parts or parts in ([], ["manifest.json"])):
        raise ValueError(
            f"{describe(path)} cannot name a stored artifact; write a relative path without `..`, "
            "other than manifest.json"
        )
    return _without_nul("/".join(parts)) or None


def _min_rewards(value: object) -> object:
    return value if isinstance(value, dict) else {"reward": value}


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_without_nul)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Timeout = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0)]
OldSize = Annotated[int | None, PlainValidator(parse_old_size)]
TaskName = Annotated[str, AfterValidator(_task_name)]
StepName = Annotated[str, AfterValidator(_step_name)]
User = Annotated[str, PlainValidator(_user)]
Host = Annotated[str, AfterValidator(_host)]
Env = dict[Annotated[str, AfterValidator(_variable_name)], Text]
Source = Annotated[str, AfterValidator(_source)]
Destination = Annotated[str, AfterValidator(_destination)]
MinRewards = Annotated[dict[str, Number], BeforeValidator(_min_rewards)]
AnyCase: Any = BeforeValidator(_lower)
