"""Docstrings and signatures as the source spells them, since `inspect` prints them differently in each Python."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bin.reference.markdown import bullets, required, sentence


class Member(NamedTuple):
    name: str
    signature: str
    doc: str | None
    is_field: bool


@cache
def module_tree(module: Any) -> ast.Module:
    return ast.parse(Path(module.__file__).read_text(encoding="utf-8"))


def definition(thing: Any) -> Any:
    """Of a module's own class or function."""
    body = module_tree(inspect.getmodule(thing)).body
    return next(node for node in body if getattr(node, "name", None) == thing.__name__)


def docstring(thing: Any) -> str | None:
    """Its own, never one that is inherited or that `dataclass` made up."""
    return ast.get_docstring(definition(thing))


def members(cls: type) -> Iterator[Member]:
    """The attributes and methods that the class itself defines. An attribute's docstring stands below it."""
    for node, following in pairwise([*definition(cls).body, None]):
        if isinstance(node, ast.FunctionDef):
            is_property = any(ast.unparse(each) == "property" for each in node.decorator_list)
            shown = f"{node.name}: {returned(node)}" if is_property else signature(node)
            yield Member(node.name, shown, ast.get_docstring(node), is_field=False)
        elif isinstance(node, ast.AnnAssign):
            name, kind = ast.unparse(node.target), re.sub(r"^ClassVar\[(.*)\]$", r"\1", ast.unparse(node.annotation))
            default = f" = {node.value.value!r}" if isinstance(node.value, ast.Constant) else ""
            doc = ast.get_docstring(ast.Module([following], [])) if following else None
            yield Member(name, f"{name}: {kind}{default}", doc, is_field=True)


def attribute_doc(cls: type, name: str) -> str | None:
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    return next(member.doc for member in members(owner) if member.name == name)


def signature(node: ast.FunctionDef) -> str:
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    parameters = re.sub(r"(?<=\S)=(?=\S)", " = ", parameters)
    return f"{node.name}({parameters}) -> {returned(node)}"


def returned(node: ast.FunctionDef) -> str:
    return ast.unparse(node.returns) if node.returns else "None"


def glossary(docs: Iterable[str | None], names: Iterable[str] = ()) -> list[tuple[str, str]]:
    """The docstrings' items of the form "- `a`, `b`: meaning". Each of `names` must have one."""
    items = [item.partition(": ") for doc in docs for item in bullets(inspect.cleandoc(doc or ""))]
    for name in names:
        required(next((meaning for terms, _, meaning in items if f"`{name}`" in terms), None), name)
    return [(terms, sentence(meaning)) for terms, _, meaning in items]
