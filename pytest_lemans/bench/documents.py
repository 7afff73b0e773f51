"""Bytes to text, and text to YAML mappings."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pytest_lemans.bench.encodings import Warn, as_text
from pytest_lemans.bench.limits import LARGEST_FILE, LONGEST_NUMBER, TOO_DEEP, LimitError, check_size
from pytest_lemans.bench.yaml_meter import YamlMeter
from pytest_lemans.results.charsets import CharsetError
from pytest_lemans.text import one_line

_FENCE = re.compile(r"^---[ \t\xa0]*(?:\n|\Z)", re.MULTILINE)
# Below empty lines, only a key tells frontmatter from a Markdown rule.
_EMPTY_LINES_ABOVE = re.compile(r"\s*\n(?=---[ \t\xa0]*\n(?:#.*\n)*[a-z_]+:\s)")
# Where YAML gives a space a meaning: at either end of a line, after a colon, dash or comma, and before a comment.
_BLANKS = re.compile(r"(?:^|(?<=[-:,\[{]))[ \xa0]+|(?<![ \xa0])[ \xa0]++(?=$|[#\]}])", re.MULTILINE)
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

    def construct_integer(self, node: yaml.ScalarNode) -> Any:
        # The time for one in base 60, such as 1:30:00, grows with the square of its length.
        if len(node.value) > LONGEST_NUMBER:
            raise ValueError(f"a number is longer than {LONGEST_NUMBER} characters")
        return self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def _unheard(message: str) -> None:
    """For a caller that has nobody to warn."""


def read_document(file: Path) -> bytes:
    """Raises OSError too."""
    try:
        check_size(file.stat().st_size)
    except LimitError as error:
        raise DocumentError(str(error)) from error
    with file.open("rb") as stream:
        return stream.read(LARGEST_FILE)


def decode(content: bytes, warn: Warn = _unheard) -> str:
    """The text of any file that the host parses, without a byte order mark and with LF line ends."""
    try:
        text = as_text(content, warn)
    except CharsetError as error:
        raise DocumentError(str(error)) from error
    if "\n" not in text:
        return text.replace("\r", "\n")
    # Among other line ends, a lone carriage return is content, such as a pasted progress bar.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n")


def parse_mapping(text: str, first_line: int = 1, warn: Warn = _unheard) -> dict[Any, Any]:
    try:
        if "\xa0" in text:
            text = _with_plain_spaces(text)
        _inspect(text, first_line, warn)
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise DocumentError(_syntax_message(error, text, first_line)) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets the plain exceptions through for a value that does not fit its tag, such as `!!int x`.
        cause = str(error).partition("\n")[0]
        raise DocumentError(f"not valid YAML ({cause}); remove or quote that value") from error
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise DocumentError("the settings are not a mapping; write them as `key: value` lines")
    return value


def split_frontmatter(text: str, warn: Warn = _unheard) -> tuple[dict[Any, Any], str]:
    """The settings at the top of an instruction, and the text that follows them."""
    above = _EMPTY_LINES_ABOVE.match(text)
    opening = _FENCE.match(text, above.end() if above else 0)
    if not opening:
        return {}, text
    line = text.count("\n", 0, opening.start()) + 1
    closing = _FENCE.search(text, opening.end())
    if not closing:
        raise DocumentError(f"the frontmatter that opens on line {line} never closes; end it with a `---` line")
    return parse_mapping(text[opening.end() : closing.start()], line + 1, warn), text[closing.end() :]


def _inspect(text: str, first_line: int, warn: Warn) -> None:
    """Enforce the limits, and warn of each key that a mapping repeats."""
    meter = YamlMeter()
    # What each open collection holds so far. In a mapping, keys and values take turns.
    collections: list[list[Any]] = [[]]
    for event in yaml.parse(text, _Loader):
        try:
            meter.count(event)
        except LimitError as error:
            raise DocumentError(f"{_place(event, collections, first_line)}: {error}") from error
        if isinstance(event, yaml.NodeEvent):
            collections[-1].append(event)
        if isinstance(event, yaml.CollectionStartEvent):
            collections.append([])
        elif isinstance(event, yaml.MappingEndEvent):
            _warn_of_repeats(collections.pop()[::2], first_line, warn)
        elif isinstance(event, yaml.SequenceEndEvent):
            collections.pop()


def _place(event: yaml.Event, collections: list[list[Any]], first_line: int) -> str:
    """The top-level key that holds the event, or else its line."""
    if len(collections) > 1 and isinstance(collections[0][-1], yaml.MappingStartEvent):
        keys = collections[1][::2]
        if keys and isinstance(keys[-1], yaml.ScalarEvent):
            return one_line(keys[-1].value)
    return f"line {first_line + (event.start_mark.line if event.start_mark else 0)}"


def _warn_of_repeats(keys: list[Any], first_line: int, warn: Warn) -> None:
    lines: dict[str, list[int]] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarEvent) and key.value != "<<" and key.start_mark:
            lines.setdefault(key.value, []).append(key.start_mark.line + first_line)
    for name, (first, *later) in lines.items():
        if later:
            warn(f"`{one_line(name)}` is set on lines {first} and {later[-1]}, and only the last counts; keep one")


def _with_plain_spaces(text: str) -> str:
    """YAML copied from a web page has non-breaking spaces for its layout. Those in quotes and blocks are content."""
    mended = _BLANKS.sub(lambda blanks: " " * len(blanks.group()), text)
    pieces, done, meter = [], 0, YamlMeter()
    with suppress(yaml.YAMLError, LimitError):
        for event in yaml.parse(mended, _Loader):
            meter.count(event)
            if isinstance(event, yaml.ScalarEvent) and event.style and event.start_mark and event.end_mark:
                start, end = event.start_mark.index, event.end_mark.index
                pieces += [mended[done:start], _as_written(text[start:end], mended[start:end])]
                done = end
    return "".join(pieces) + mended[done:]


def _as_written(scalar: str, mended: str) -> str:
    """Only a block's first line, and the indentation that all other lines share, are layout."""
    (head, *lines), (mended_head, *mended_lines) = scalar.split("\n"), mended.split("\n")
    indent = min((len(line) - len(line.lstrip(" ")) for line in mended_lines if line.strip()), default=0)
    body = [line[:indent].replace("\xa0", " ") + line[indent:] for line in lines]
    return "\n".join([head if head.endswith(("'", '"')) else mended_head, *body])


def _syntax_message(error: yaml.MarkedYAMLError, text: str, first_line: int) -> str:
    cause = ", ".join(filter(None, (error.context, error.problem)))
    mark = error.problem_mark or error.context_mark
    line = mark.line if mark else 0
    source = "".join(text.split("\n")[line : line + 1])
    # Newer libyaml has a limit too, and can reach it while it looks ahead.
    if "nesting depth" in cause:
        return f"line {line + first_line}: {TOO_DEEP}"
    if re.match(r" *\t", source):
        fix = "indent with spaces, not tabs"
    elif source.startswith("```"):
        fix = "remove the lines of Markdown's code fence"
    else:
        fix = "check the indentation, quotes and brackets"
    return f"not valid YAML at line {line + first_line} ({cause}); {fix}"
