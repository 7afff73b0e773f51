"""Reading YAML and Markdown."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pytest_lemans.bench.problems import (
    DEEPEST_NESTING,
    LARGEST_FILE,
    LONGEST_NUMBER,
    MOST_CHARACTERS,
    MOST_VALUES,
    TOO_DEEP,
    LimitError,
    check_size,
)
from pytest_lemans.bench.textfiles import Warn, as_text
from pytest_lemans.bench.values import SpeltNumber
from pytest_lemans.results.files import CharsetError
from pytest_lemans.text import one_line

# Holds a YAML document to the limits before it is built.


@dataclass(slots=True)
class _Extent:
    values: int
    characters: int
    depth: int = 0


class YamlMeter:
    """Measures a document from its events, as if its aliases were written out.

    It must come before the document is built: libyaml's builder recurses in C, and merge keys make copies.
    """

    def __init__(self) -> None:
        self._values = self._characters = 0
        # Each open collection's anchor, the totals before it, and the depth of its contents so far.
        self._open: list[tuple[str | None, _Extent]] = []
        self._anchored: dict[str | None, _Extent] = {}

    def count(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._anchored[event.anchor] = extent = _Extent(1, len(event.value))
            self._add(extent)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event.anchor, _Extent(self._values, self._characters)))
            self._add(_Extent(1, 0))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = self._open.pop()
            depth = start.depth + 1
            self._anchored[anchor] = _Extent(self._values - start.values, self._characters - start.characters, depth)
            self._add(_Extent(0, 0, depth))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in self._open):
                raise LimitError("the value contains itself; remove the alias that points back at it")
            self._add(self._anchored.get(event.anchor, _Extent(1, 0)))

    def _add(self, extent: _Extent) -> None:
        self._values += extent.values
        self._characters += extent.characters
        if self._open:
            parent = self._open[-1][1]
            parent.depth = max(parent.depth, extent.depth)
        if len(self._open) + extent.depth > DEEPEST_NESTING:
            raise LimitError(TOO_DEEP)
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise LimitError(
                f"with its aliases written out, the YAML holds more than {MOST_VALUES:,} values or "
                f"{MOST_CHARACTERS >> 20} MB of text; move the data to a setup file"
            )


# Bytes to text, and text to YAML mappings.

_FENCE = re.compile(r"^---[ \t\xa0]*(?:\n|\Z)", re.MULTILINE)
# Below empty lines, only a key tells frontmatter from a Markdown rule.
_EMPTY_LINES_ABOVE = re.compile(r"\s*\n(?=---[ \t\xa0]*\n(?:#.*\n)*[a-z_]+:\s)")
_BLOCK = r"[ \t]*(?:-{3,}|\+{3})[ \t\xa0]*\n"
_COMMENTS = r"(?:[ \t]*+(?:(?:#|//|```).*+|<!--(?>(?s:.*?)-->)[ \t]*+)?\n)*+"
_SETTING = r"(?:restore|multistep|setup|verifier):\s"
_LABEL = r"(?:name|description|difficulty|tags|metadata|environment):\s"
_TOP = 20_000
# Frontmatter that is not at the top, or lacks a fence. Below prose or without the fence, it takes a setting to tell.
_STRAY_FRONTMATTER = re.compile(
    rf"{_COMMENTS}{_BLOCK}{_COMMENTS}(?:{_LABEL}|{_SETTING})(?:.*\n)*?{_BLOCK}"
    rf"|(?:(?:(?!```|~~~|{_BLOCK}).*\n)*+{_BLOCK})?(?:(?:[a-z_]+:|[ #-]).*\n)*?{_SETTING}(?:.*\n)*?{_BLOCK}"
)
# Where YAML gives a space a meaning: at either end of a line, after a colon, dash or comma, and before a comment.
_BLANKS = re.compile(r"(?:^|(?<=[-:,\[{]))[ \xa0]+|(?<![ \xa0])[ \xa0]++(?=$|[#\]}])", re.MULTILINE)
_KEPT_AS_TEXT = ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class DocumentError(Exception):
    """A file cannot be parsed. The message gives the cause and the fix, but not the file."""


KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    """A YAML mapping, with what its values no longer show of how it was written."""

    values: dict[Any, Any] = field(default_factory=dict)
    blank: set[KeyPath] = field(default_factory=set)
    """The keys with nothing after them, not even a `~`."""
    bare: set[KeyPath] = field(default_factory=set)
    """Those of them inside { }."""
    anchored: set[str] = field(default_factory=set)
    """The top-level keys that hold an anchor which another uses."""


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
        number = self.construct_yaml_int(node)
        return SpeltNumber(number, node.value) if re.fullmatch(r"0\d+|\d+:\d+", node.value) else number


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


def parse_mapping(text: str, first_line: int = 1) -> Document:
    try:
        if "\xa0" in text:
            text = _with_plain_spaces(text)
        document = _inspect(text, first_line)
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise DocumentError(_syntax_message(error, text, first_line)) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML lets the plain exceptions through for a value that does not fit its tag, such as `!!int x`.
        cause = str(error).partition("\n")[0]
        raise DocumentError(f"not valid YAML ({cause}); remove or quote that value") from error
    if not isinstance(value, dict | None):
        raise DocumentError("the settings are not a mapping; write them as `key: value` lines")
    document.values.update(value or {})
    return document


def split_frontmatter(text: str) -> tuple[Document, str]:
    """The settings at the top of an instruction, and the text that follows them."""
    above = _EMPTY_LINES_ABOVE.match(text)
    opening = _FENCE.match(text, above.end() if above else 0)
    if not opening:
        if _STRAY_FRONTMATTER.match(text[:_TOP] + "\n"):
            raise DocumentError(
                "the frontmatter does not open on the first line, so the agent would get it as text; start the file "
                "with a `---` line, and move what is above it. If it is meant as text, start with two such lines"
            )
        return Document(), text
    line = text.count("\n", 0, opening.start()) + 1
    closing = _FENCE.search(text, opening.end())
    if not closing:
        raise DocumentError(f"the frontmatter that opens on line {line} never closes; end it with a `---` line")
    return parse_mapping(text[opening.end() : closing.start()], line + 1), text[closing.end() :]


def _inspect(text: str, first_line: int) -> Document:
    """Enforce the limits, and refuse a key that a mapping repeats. The document has no values yet."""
    meter, document = YamlMeter(), Document()
    anchors: dict[str, KeyPath] = {}
    # What each open collection holds so far. In a mapping, keys and values take turns.
    collections: list[list[Any]] = [[]]
    for event in yaml.parse(text, _Loader):
        try:
            meter.count(event)
        except LimitError as error:
            raise DocumentError(f"{_place(event, collections, first_line)}: {error}") from error
        if isinstance(event, yaml.NodeEvent):
            _note(event, collections, anchors, document)
            collections[-1].append(event)
        if isinstance(event, yaml.CollectionStartEvent):
            collections.append([])
        elif isinstance(event, yaml.MappingEndEvent):
            _refuse_repeats(collections.pop(), first_line)
        elif isinstance(event, yaml.SequenceEndEvent):
            collections.pop()
    return document


def _note(event: Any, collections: list[list[Any]], anchors: dict[str, KeyPath], document: Document) -> None:
    is_blank = isinstance(event, yaml.ScalarEvent) and not event.value and not event.style
    if len(collections) < 2 or not (is_blank or event.anchor):
        return
    # An open collection is the last entry of the one around it, and follows its key.
    keys = [*(entries[-2:-1] for entries in collections[1:-1]), collections[-1][-1:]]
    path = tuple(str(getattr(key[0], "value", "")) if key else "" for key in keys)
    if isinstance(event, yaml.AliasEvent):
        document.anchored.update({*anchors.get(event.anchor or "", ())[:1]} - {path[0]})
    elif event.anchor:
        anchors[event.anchor] = path
    else:
        document.blank.add(path)
        if collections[-2][-1].flow_style:
            document.bare.add(path)


def _place(event: yaml.Event, collections: list[list[Any]], first_line: int) -> str:
    """The top-level key that holds the event, or else its line."""
    if len(collections) > 1 and isinstance(collections[0][-1], yaml.MappingStartEvent):
        keys = collections[1][::2]
        if keys and isinstance(keys[-1], yaml.ScalarEvent):
            return one_line(keys[-1].value)
    return f"line {first_line + (event.start_mark.line if event.start_mark else 0)}"


def _refuse_repeats(entries: list[Any], first_line: int) -> None:
    """YAML would drop the first without a word, and all that is below it. One plain value twice does no harm."""
    seen: dict[str, tuple[int, Any]] = {}
    for key, value in zip(entries[::2], entries[1::2], strict=True):
        if isinstance(key, yaml.ScalarEvent) and key.value != "<<" and key.start_mark:
            line, plain = key.start_mark.line + first_line, getattr(value, "value", value)
            first, earlier = seen.setdefault(key.value, (line, plain))
            if earlier != plain:
                raise DocumentError(f"`{one_line(key.value)}` is set on lines {first} and {line}; make them one")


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
