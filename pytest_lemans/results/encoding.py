"""JSON that any strict parser reads, whatever values went in."""

import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def in_utc(time: datetime) -> datetime:
    """A time without a zone is taken to be UTC already."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def timestamp(time: datetime, timespec: str = "microseconds") -> str:
    return in_utc(time).isoformat(timespec=timespec).replace("+00:00", "Z")


def plain(value: Any, convert_text: Callable[[str], str] = str) -> Any:
    """`value` in JSON's own types, with `convert_text` applied to every string and key."""
    if isinstance(value, str):
        return convert_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {convert_text(str(key)): plain(item, convert_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, convert_text) for item in value]
    if isinstance(value, datetime):
        return timestamp(value)
    return plain(to_jsonable_python(value), convert_text)


def json_text(value: Any, indent: int | None = 2) -> str:
    """The text of a file, or with no indent of a line, final newline included. `value` is `plain`."""
    return _LONE_SURROGATE.sub("\ufffd", json.dumps(value, indent=indent, ensure_ascii=False)) + "\n"
