"""settings.md, task-toml.md and results.md: the keys of the files that are read and written."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from bin.reference.markdown import code, listed, paragraphs, required, sentence, table
from bin.reference.source import attribute_doc, docstring, glossary
from pytest_lemans.bench import values
from pytest_lemans.bench.harbor.schema import TaskToml
from pytest_lemans.bench.schema import BenchFile, Frontmatter
from pytest_lemans.reports.run_files import RunFiles
from pytest_lemans.reports.summary import Tally
from pytest_lemans.results.ledger import Spend
from pytest_lemans.results.model import Outcome, OutcomeName, Result

Model = type[BaseModel]
_HEADINGS = ("Key", "Default", "Meaning")


class Key(NamedTuple):
    path: str
    default: str
    meaning: str
    holds: Model | None


def settings_page() -> Iterator[str]:
    yield "## bench.yml"
    yield "See [The bench format](../bench-format.md) for the folder that holds it."
    yield from _sections(BenchFile, "###")
    yield "## Frontmatter"
    yield from paragraphs(docstring(Frontmatter))
    yield table(_HEADINGS, map(_row, _keys(Frontmatter)))


def task_toml_page() -> Iterator[str]:
    yield "See [Harbor's tasks](../harbor.md) for how to run them. `[]` marks the entries of a list."
    yield from _sections(TaskToml, "##", explained=True)


def results_page() -> Iterator[str]:
    yield "See [Results](../results.md) for where these files lie. `[]` marks the entries of a list."
    yield "## result.json"
    yield from paragraphs(docstring(Result))
    keys = _keys(Result)
    derived = glossary([Result._derived.__doc__], Result(trial="", task="", agent="", phases=[])._derived())
    outcome = glossary([Outcome._derived.__doc__], Outcome()._derived())
    derived += [(name.replace("`", "`outcome.", 1), meaning) for name, meaning in outcome]
    yield table(("Key", "Meaning"), [*((code(key.path), key.meaning) for key in keys), *derived])
    yield "## Outcomes"
    yield next(paragraphs(docstring(Outcome)))
    yield table(("Outcome", "Meaning"), glossary([docstring(Outcome)], get_args(OutcomeName)))
    yield "## spend.jsonl"
    yield from paragraphs(docstring(Spend))
    yield table(("Key", "Meaning"), ((code(key.path), key.meaning) for key in _keys(Spend) if "." not in key.path))
    yield "## summary.json"
    yield "Each run replaces it."
    untried = {("task", "reason"): 1}
    summary = RunFiles(run_id="", rows=(), unsupported=untried, broken=untried, budget_cut="spent")._summary()
    yield table(("Key", "Meaning"), glossary([Tally.figures.__doc__, RunFiles._summary.__doc__], summary))


def _sections(root: Model, level: str, *, explained: bool = False) -> Iterator[str]:
    """Each top-level key that holds more than a few others has a heading."""
    keys = _keys(root)
    groups: dict[str, list[Key]] = {}
    for key in keys:
        groups.setdefault(key.path.partition(".")[0].removesuffix("[]"), []).append(key)
    yield from paragraphs(docstring(root))
    yield table(_HEADINGS, (_row(key) for group in groups.values() if len(group) <= 3 for key in group))
    for name, (head, *rest) in groups.items():
        if len(rest) >= 3:
            yield f"{level} {name}"
            yield head.meaning
            yield from paragraphs(docstring(head.holds) if explained and head.holds else None)
            yield table(_HEADINGS, map(_row, rest))


def _row(key: Key) -> tuple[str, str, str]:
    return code(key.path), key.default, key.meaning


def _keys(root: Model) -> list[Key]:
    homes = _homes(root)

    def walk(model: Model, prefix: str, defaults: object) -> Iterator[Key]:
        for name, field in model.model_fields.items():
            path = prefix + name
            meaning = sentence(required(field.description or attribute_doc(model, name), f"{model.__name__}.{name}"))
            if choices := _choices(field.annotation):
                meaning += f" Choices: {listed(choices)}."
            default = getattr(defaults, name, field.default)
            inner, suffix = _nested(field.annotation)
            # A variant has the keys of the section that it lies in, as its description says.
            if inner and issubclass(model, inner):
                inner = None
            if inner and homes[inner] != path + suffix and (len(inner.model_fields) > 2 or inner is Outcome):
                yield Key(path, "", f"{meaning} It has the keys of `{homes[inner]}`.", None)
                continue
            yield Key(path, _shown(field, default), meaning, inner)
            if inner:
                yield from walk(inner, f"{path}{suffix}.", default if isinstance(default, inner) else None)

    return list(walk(root, "", None))


def _homes(root: Model) -> dict[Model, str]:
    """The shortest path to each model. Its keys are spelt out only there."""
    homes, queue = {root: ""}, [root]
    for model in queue:
        for name, field in model.model_fields.items():
            inner, suffix = _nested(field.annotation)
            if inner and inner not in homes:
                homes[inner] = f"{homes[model]}.{name}{suffix}".removeprefix(".")
                queue.append(inner)
    return homes


def _nested(annotation: Any) -> tuple[Model | None, str]:
    """The model within a type, and what leads to it in a path."""
    origin = get_origin(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, ""
    for inner, suffix in map(_nested, get_args(annotation)):
        if inner:
            return inner, (".NAME" if origin is dict else "[]" if origin in (list, tuple) else "") + suffix
    return None, ""


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    optional = type(None) in get_args(annotation)
    return [choice for part in get_args(annotation) for choice in _choices(part)] if optional else []


def _shown(field: FieldInfo, default: Any) -> str:
    parsers = [getattr(each, "func", None) for each in field.metadata]
    if field.is_required():
        return "required"
    if values.parse_duration in parsers:
        return code(f"{default / 60:g}m")
    if values.parse_size in parsers:
        return code(f"{default / 1024:g}GB")
    if isinstance(default, int | float):
        return code(json.dumps(default))
    if isinstance(default, str):
        return default and code(default)
    return listed(default) if isinstance(default, tuple) else ""
