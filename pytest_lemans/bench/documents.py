"""Bytes to text, and text to YAML mappings."""

import re
from typing import Any

import yaml

_FENCE = re.compile(r"^---[ \t]*(?:\n|\Z)", re.MULTILINE)
_KEPT_AS_TEXT = ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class DocumentError(Exception):
    """A file cannot be parsed. The message gives the cause and the fix, but not the file."""


class _Loader(_SafeLoader):  # type: ignore[misc]
    """Leaves dates, and a lone `=`, as they were written."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0] not in _KEPT_AS_TEXT]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def decode(content: bytes) -> str:
    """The text of any file that the host parses, without a byte order mark and with LF line ends."""
    try:
        return content.decode().removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error


def parse_mapping(text: str, first_line: int = 1) -> dict[Any, Any]:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise DocumentError(_syntax_message(error, text, first_line)) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets the plain exceptions through for a value that does not fit its tag, such as `!!int x`.
        cause = str(error).partition("\n")[0]
        raise DocumentError(f"not valid YAML ({cause}); remove or quote that value") from error
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise DocumentError("the settings are not a mapping; write them as `key: value` lines")
    return value


def split_frontmatter(text: str) -> tuple[dict[Any, Any], str]:
    """The settings at the top of an instruction, and the text that follows them."""
    opening = _FENCE.match(text)
    if not opening:
        return {}, text
    closing = _FENCE.search(text, opening.end())
    if not closing:
        raise DocumentError("the frontmatter that opens on line 1 never closes; end it with a `---` line")
    return parse_mapping(text[opening.end() : closing.start()], first_line=2), text[closing.end() :]


def _syntax_message(error: yaml.MarkedYAMLError, text: str, first_line: int) -> str:
    cause = ", ".join(filter(None, (error.context, error.problem)))
    mark = error.problem_mark or error.context_mark
    line = mark.line if mark else 0
    source = "".join(text.split("\n")[line : line + 1])
    fix = "indent with spaces, not tabs" if re.match(r" *\t", source) else "check the indentation, quotes and brackets"
    return f"not valid YAML at line {line + first_line} ({cause}); {fix}"
