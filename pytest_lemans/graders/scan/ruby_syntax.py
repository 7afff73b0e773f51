"""Reading literals and calls from a Ruby syntax tree."""

import re
from collections.abc import Iterator

import tree_sitter_ruby
from tree_sitter import Language, Node, Parser

_RUBY = Language(tree_sitter_ruby.language())
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", "r": "\r", **{character: character for character in "\"'\\#"}}


def parse(source: bytes) -> Node:
    return Parser(_RUBY).parse(source.removeprefix(b"\xef\xbb\xbf")).root_node


def text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def part(node: Node, field: str) -> str:
    return text(node.child_by_field_name(field))


def descendants(node: Node) -> Iterator[Node]:
    """The node and all below it, in source order."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(reversed(node.named_children))


def items(node: Node, field: str) -> list[Node]:
    """The statements of a `body`, or the members of `arguments` or `parameters`."""
    holder = node.child_by_field_name(field)
    return [child for child in holder.named_children if child.type != "comment"] if holder else []


def called(node: Node) -> str | None:
    """The method's name, for a call on `self`."""
    if node.type == "identifier":
        return text(node)
    return part(node, "method") if node.type == "call" and part(node, "receiver") in ("", "self") else None


def string(node: Node) -> str | None:
    """The value of a string literal, or None unless it is beyond doubt."""
    if node.type == "chained_string":
        pieces = [string(child) for child in node.named_children]
    elif node.type == "string":
        pieces = [_piece(child, text(node.children[0])) for child in node.named_children]
    else:
        return None
    return None if None in pieces else "".join(filter(None, pieces))


def _piece(node: Node, quote: str) -> str | None:
    content = text(node)
    if node.type == "escape_sequence":
        return _ESCAPES.get(content[1:])
    if node.type != "string_content" or "\ufffd" in content:
        return None
    if quote == "'":
        return re.sub(r"\\([\\'])", r"\1", content)
    return None if "\\" in content else content


def number(node: Node | None) -> float | None:
    digits = text(node).replace("_", "")
    if re.fullmatch(r"0|[1-9]\d{0,15}", digits):
        return int(digits)
    return float(digits) if node and node.type == "float" else None
