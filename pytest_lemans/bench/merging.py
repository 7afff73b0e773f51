"""Lays one bench file over the settings that it inherits."""

from typing import Any, TypeVar

from pytest_lemans.bench.schema import Section
from pytest_lemans.bench.values import parse_name

S = TypeVar("S", bound=Section)


def merge(parent: S, child: Section, written: dict[Any, Any]) -> S:
    """Mappings merge by key, and anything else replaces.

    `written` is the child as its file has it. Only that tells a key left out from a `~`, for which the child already
    holds the default, and a bare `setup` list from a mapping.
    """
    # `version` may hold anything, and is never read.
    declared = (written.keys() & type(child).model_fields.keys()) - {"version"}
    changes = {key: _merge_value(getattr(parent, key), getattr(child, key), written[key]) for key in declared}
    return parent.model_copy(update=changes)


def _merge_value(inherited: Any, own: Any, written: object) -> Any:
    if not isinstance(written, dict):
        return own
    if isinstance(own, Section):
        return merge(inherited, own, written)
    return _merge_entries(inherited, own, written)


def _merge_entries(inherited: dict[Any, Any], own: dict[Any, Any], written: dict[Any, Any]) -> dict[Any, Any]:
    """Entries with free names, such as profiles. `~` removes one."""
    entries = dict(inherited)
    for key, value in written.items():
        if value is None:
            entries.pop(str(key), None)
        else:
            name = key if key in own else parse_name(key)
            mergeable = name in entries and isinstance(own[name], Section)
            entries[name] = _merge_value(entries[name], own[name], value) if mergeable else own[name]
    return entries
