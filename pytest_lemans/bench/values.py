"""The kinds of value that settings take."""

import ipaddress
import json
import math
import os
import posixpath
import re
import unicodedata
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo, WithJsonSchema

from pytest_lemans.bench.fetch import bench_at, is_url
from pytest_lemans.bench.locate import fetched_home, leaves_fetched
from pytest_lemans.errors import ConfigError
from pytest_lemans.text import one_line

# The entries of an allowlist.

AddressRange = ipaddress.IPv4Network | ipaddress.IPv6Network

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)\Z)[a-z0-9_-]{1,63}")
_LONGEST_NAME = 253
_WITH_EXTRAS = re.compile(r"(?:[a-z][a-z0-9+.-]*://)?(?:[^/@]*@)?(\[[^]]*\]|[^:/?#]+)(?::[0-9]*)?(?:[/?#].*)?")


def is_host_name(text: str) -> bool:
    """Lower case, without a final dot. A name that ends in a number would be taken for an address."""
    return len(text) <= _LONGEST_NAME and _NAME.fullmatch(text) is not None


def parse_host_entry(entry: str) -> str | AddressRange:
    """A name or `*.suffix` as DNS spells it, or a range. The ValueError gives the cause and the fix."""
    if (parsed := _parse(entry.lower())) is not None:
        return parsed
    raise ValueError(f'"{one_line(entry, 60)}" is not a host; {_fix(entry.lower())}')


def _parse(entry: str) -> str | AddressRange | None:
    with suppress(ValueError):
        return ipaddress.ip_network(re.sub(r"\A\[(.*)\]\Z", r"\1", entry), strict=False)
    with suppress(UnicodeError):
        name = (entry if entry.isascii() else entry.encode("idna").decode()).removesuffix(".")
        if is_host_name(name.removeprefix("*.")):
            return name
    return None


def _fix(entry: str) -> str:
    if entry == "*":
        return "to allow every host, write `mode: public`"
    if entry.startswith(".") and _parse(f"*{entry}"):
        return f'write "*{entry}" for every name below it'
    if re.search(r"[,\s]", entry):
        return "write each host as its own entry of a list"
    if re.fullmatch(r"[0-9.*/]+", entry):
        return "write an address such as 10.1.2.3, or a range such as 10.0.0.0/8"
    if (match := _WITH_EXTRAS.fullmatch(entry)) and _parse(match[1]):
        return f'write "{match[1].strip("[]")}", which allows every port and path'
    return 'write a name, "*.suffix", an address or a range such as 10.0.0.0/8'


# Amounts, texts and paths. Each parser's ValueError gives the cause and the fix.

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_SECONDS = {"ms": Decimal("0.001"), "s": Decimal(1), "m": Decimal(60), "h": Decimal(3600), "d": Decimal(86400)}
_DURATION_PART = re.compile(rf"({_NUMBER}) *(ms|s|m|h|d) *")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
_MEGABYTES = {"m": 1, "g": 1024, "t": 1024 * 1024}
_SIZE = re.compile(rf"({_NUMBER}) *(?:([MGTmgt])[Ii]?[Bb]?)?")
_COUNT = r"\+?[0-9]{1,15}"
_PLATFORM = re.compile(r"linux/[a-z0-9_]+(?:/[a-z0-9.]+)?")
_LARGEST = 1e15


class SpeltNumber(int):
    """One that YAML reads in base 8 or 60, as in 0600 and 1:30. Nobody means an amount that way."""

    text: str

    def __new__(cls, number: int, text: str = "") -> "SpeltNumber":
        self = super().__new__(cls, number)
        self.text = text
        return self


def describe(value: object) -> str:
    """A value as an error message quotes it."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    return one_line(json.dumps(value, default=str, ensure_ascii=False), 60)


def parse_duration(value: object) -> float:
    """Seconds."""
    value = _as_spelt(value)
    if _is_amount(value) or (isinstance(value, str) and re.fullmatch(_NUMBER, value.strip())):
        return float(str(value))
    if isinstance(value, str) and _DURATION.fullmatch(value.strip()):
        return float(sum(Decimal(amount) * _SECONDS[unit] for amount, unit in _DURATION_PART.findall(value)))
    raise ValueError(f"{describe(value)} is not a duration; write seconds, or a time such as 45s, 10m or 1h30m")


def flag_duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from error


def parse_size(value: object) -> int:
    """Whole megabytes, with halves rounded up."""
    value = _as_spelt(value)
    if _is_amount(value):
        megabytes = Decimal(str(value))
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        megabytes = Decimal(match[1]) * _MEGABYTES[(match[2] or "m").lower()]
    else:
        raise ValueError(f"{describe(value)} is not a size; write megabytes, or a size such as 512MB or 2GB")
    return int(megabytes.to_integral_value(ROUND_HALF_UP))


def parse_count(value: object) -> int:
    value = _as_spelt(value)
    if _is_amount(value) or (isinstance(value, str) and re.fullmatch(_COUNT, value.strip())):
        return int(Decimal(str(value)))
    raise ValueError(f"{describe(value)} is not a count; write a whole number, 0 or more")


def parse_dollars(value: object) -> float:
    value = _as_spelt(value)
    try:
        amount = float(value) if isinstance(value, str) else value
    except ValueError:
        amount = None
    if _is_amount(amount):
        return float(str(amount))
    raise ValueError(f"{describe(value)} is not an amount of dollars; write a plain number, 0 or more, such as 2.5")


def _parse_text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected text, found {describe(value)}; write one value, in quotes if it holds `: `")
    if "\0" in str(value):
        raise ValueError("the text holds a NUL character; remove it")
    return str(value)


def parse_name(value: object) -> str:
    name = _parse_text(value).strip()
    if not name or "\n" in name:
        raise ValueError(f"{describe(value)} is not a name; write some text on one line")
    return name


def _parse_allowed_host(value: object) -> str:
    entry = parse_name(value)
    parse_host_entry(entry)
    return entry


def _parse_command(value: object) -> str | None:
    """A blank command is none: bash would take it for a success."""
    if isinstance(value, bool):
        raise ValueError(f"{describe(value)} is not a shell command; write `~` for none, or put the command in quotes")
    command = _parse_text(value)
    return command if command.strip() else None


def parse_host_path(value: object, info: ValidationInfo) -> Path:
    """Starts at the directory of the file that declares it, which is the validation context."""
    name, folder = parse_name(value), Path(str(info.context))
    if is_url(name) and not fetched_home(folder):
        try:
            return bench_at(name)
        except ConfigError as error:
            raise ValueError(str(error)) from None
    path = _as_on_disk(Path(os.path.normpath(folder / name)))
    if leaves_fetched(path, folder):
        raise ValueError(f"{describe(value)} lies outside the fetched repository, which may not read your files")
    return path


def _parse_platform(value: object) -> str:
    platform = parse_name(value).lower()
    if not _PLATFORM.fullmatch(platform):
        raise ValueError(f"{describe(value)} is not a Linux platform; write one such as linux/amd64 or linux/arm64")
    return platform


def parse_absolute_path(value: object) -> str:
    path = parse_name(value)
    if not path.startswith("/"):
        raise ValueError(f"{describe(value)} is not an absolute path; start it with `/`")
    return posixpath.normpath("/" + path.lstrip("/"))


def parse_inner_path(value: object) -> str:
    """A path that stays strictly below the folder it starts in."""
    path = parse_name(value)
    if path.startswith("/") or ".." in path.split("/") or posixpath.normpath(path) == ".":
        raise ValueError(
            f"{describe(value)} is not below its folder; write a relative path other than `.`, without `..`"
        )
    return posixpath.normpath(path)


def _parse_restored_paths(value: object) -> object:
    """A path that is not there is restored by leaving it absent, so a misread one would protect nothing."""
    for path in value if isinstance(value, list) else [value]:
        if not isinstance(path, str):
            continue
        if "*" in path:
            raise ValueError(f"{describe(path)} is a pattern, which is not expanded; list the files, or their folder")
        if re.search(r", " if isinstance(value, list) else r"[,;\s]", path.strip()):
            paths = ", ".join(re.findall(r"[^,;\s]+", path))
            raise ValueError(f"{describe(path)} would be one path; write a list, such as [{one_line(paths)}]")
    return as_list(value)


def _parse_metadata(value: object) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f"expected a mapping, found {describe(value)}; write `key: value` lines below it")
    return _json_value(value)


def as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_on_disk(path: Path) -> Path:
    """An accent may be one character or two. Editors write the first kind, and macOS has named files in the second."""
    if str(path).isascii() or os.path.lexists(path):
        return path
    found = Path(path.anchor)
    for part in path.parts[1:]:
        spellings = (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part))
        found /= next((name for name in spellings if os.path.lexists(found / name)), part)
    return found


def _as_spelt(value: object) -> object:
    return value.text if isinstance(value, SpeltNumber) else value


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LARGEST


def _json_value(value: object) -> Any:
    if isinstance(value, dict):
        return {_json_key(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, set):
        return sorted(map(_json_key, value))
    if isinstance(value, SpeltNumber):
        return int(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _json_key(key: object) -> str:
    plain = _json_value(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _spelt(pattern: str, *other_types: str, **rules: object) -> WithJsonSchema:
    """What an editor should accept: text that matches `pattern`, or a value of another type."""
    return WithJsonSchema({"type": ["string", *other_types], "pattern": rf"^\s*(?:{pattern})\s*$", **rules})


_INNER_PATH = r"(?!(?:.*/)?\.\.(?:/|$))(?!(?:\./*)+$)[^\s/].*"
_ONE_LINE = _spelt(r"\S.*", "number", "boolean")

Duration = Annotated[
    float, BeforeValidator(parse_duration), _spelt(f"{_NUMBER}|{_DURATION.pattern}", "number", minimum=0)
]
Size = Annotated[int, BeforeValidator(parse_size), _spelt(_SIZE.pattern, "number", minimum=0)]
Count = Annotated[int, BeforeValidator(parse_count), _spelt(_COUNT, "number", minimum=0)]
Dollars = Annotated[
    float, BeforeValidator(parse_dollars), _spelt(r"\+?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", "number", minimum=0)
]
Text = Annotated[str, BeforeValidator(_parse_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Name = Annotated[str, BeforeValidator(parse_name), _ONE_LINE]
Platform = Annotated[str, BeforeValidator(_parse_platform), _spelt(r"[Ll][Ii][Nn][Uu][Xx]/\w+(?:/[A-Za-z0-9.]+)?")]
AllowedHost = Annotated[str, BeforeValidator(_parse_allowed_host), _spelt(r"(?!.*://)[^\s,]+")]
Command = Annotated[str | None, BeforeValidator(_parse_command), WithJsonSchema({"type": ["string", "number"]})]
HostPath = Annotated[Path, BeforeValidator(parse_host_path), _ONE_LINE]
AbsolutePath = Annotated[str, BeforeValidator(parse_absolute_path), _spelt("/.*")]
InnerPath = Annotated[str, BeforeValidator(parse_inner_path), _spelt(_INNER_PATH, "number", "boolean")]
InnerPathText = Annotated[str, _spelt(_INNER_PATH)]
Metadata = Annotated[dict[str, Any], BeforeValidator(_parse_metadata)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list, json_schema_input_type=Text | list[Text])]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list, json_schema_input_type=Name | list[Name])]
AllowedHosts = Annotated[
    tuple[AllowedHost, ...], BeforeValidator(as_list, json_schema_input_type=AllowedHost | list[AllowedHost])
]
_LonePath = Annotated[str, _spelt(rf"(?=[^,;*\s]+\s*$){_INNER_PATH}", "number", "boolean")]
RestoredPaths = Annotated[
    tuple[InnerPath, ...], BeforeValidator(_parse_restored_paths, json_schema_input_type=_LonePath | list[InnerPath])
]
