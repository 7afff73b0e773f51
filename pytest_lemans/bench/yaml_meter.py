"""Holds a YAML document to the limits before it is built."""

from dataclasses import dataclass

import yaml

from pytest_lemans.bench.limits import (
    DEEPEST_NESTING,
    MOST_CHARACTERS,
    MOST_VALUES,
    TOO_DEEP,
    LimitError,
)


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
